"""One order from several signals. The default weights serve every corpus; docs/benchmarks.md says how."""

from collections.abc import Sequence

import numpy as np

from viking_ray.config import Ranking
from viking_ray.index.postings import Array
from viking_ray.index.selection import COSINE

DECAY = 0.5  # What is left of a directory's score for each further level.
DIRECTORIES = 8  # How many the drill-down starts from.


def weights_of(rankings: Sequence[Ranking]) -> Array:
    """By signal and query, in a column. The last is what an aside keeps."""
    weights = [(each.whole, each.names, each.passage, each.meaning, 1 - each.asides) for each in rankings]
    return np.array(weights, np.float32).T[:, :, None]


def fuse(signals: Array, weights: Array, asides: Array) -> Array:
    """By signal, query and row, to by query and row. Zero means that nothing speaks for the row.

    BM25 has no fixed scale, so each field is measured against the best row. A cosine has one, and keeps it.
    """
    fields, tops = weights[:COSINE], signals.max(axis=-1, keepdims=True)
    keywords = (signals[:COSINE] * (fields / np.maximum(tops[:COSINE], 1e-9))).sum(axis=0)
    # A row whose vector has not arrived is taken to be as near as its keywords suggest.
    guessed = keywords * (tops[COSINE] / np.maximum(fields.sum(axis=0), 1e-9))
    fused = keywords + weights[COSINE] * np.where(signals[COSINE] > 0, signals[COSINE], guessed)
    return np.multiply(fused, weights[-1], out=fused, where=asides)
