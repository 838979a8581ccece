"""The live rows that meet a condition, and their raw scores for a batch of queries.

BM25's statistics are counted over these rows alone, and summed across hosts. So a score depends neither on how the
tree is sharded nor on anything that the caller cannot see.

Keywords are always scored in full. So are vectors, up to `EXACT_PASSAGES`. Above that, a first pass guesses each row's
cosine, and only the rows that then lead are scored exactly, and returned.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain, pairwise, starmap
from typing import NamedTuple

import numpy as np

from viking_ray.index.conditions import Condition
from viking_ray.index.postings import Array, Matches, ranges
from viking_ray.index.segment import FIELDS, PASSAGE, Row, Segment
from viking_ray.uris import Path

COSINE = len(FIELDS)  # The signals are BM25 for each field, then this.
SEEN = np.float32(1e-6)  # The least cosine of a row that has a vector. Zero means that it has none yet.
EXACT_PASSAGES = 100_000
K1, B = 1.2, 0.75


class Batch(NamedTuple):
    """Several queries' terms end to end, and their vectors."""

    keys: Array  # By field and term.
    weights: Array
    query_of: Array
    vectors: Array
    fluency: Array
    scales: Array  # By query, in a column: its fluency over its vector's length.


class Statistics(NamedTuple):
    """By field and term, or by field alone."""

    holding: Array
    cells: Array
    length: Array


class Passages(NamedTuple):
    """One part's scores, by query and passage."""

    keywords: Array
    cosines: Array  # Not yet scaled for the query.


class Scores(NamedTuple):
    rows: Array  # Those of the selection that were scored.
    signals: Array  # By signal, query and scored row.
    passages: list[Passages]
    ideal: Array  # By query: the BM25 of a passage that held every term once.


class Part:
    """The rows of one segment from the first that is selected to the last."""

    def __init__(self, segment: Segment, mask: Array, offset: int) -> None:
        chosen, count = np.flatnonzero(mask), len(mask)
        self.segment = segment
        self.rows = slice(int(chosen[0]), int(chosen[-1]) + 1)
        self.passages = slice(int(segment.first[self.rows.start]), int(segment.first[self.rows.stop]))
        self.first = segment.first[self.rows.start : self.rows.stop + 1]
        self.first = self.first - self.passages.start if self.passages.start else self.first
        self.mask = mask[self.rows]
        self.own = slice(offset, offset + len(self.mask))  # Among the rows of all parts.
        cells = np.concatenate([mask, mask, mask.repeat(segment.sizes)])
        self._cells = None if mask.all() else cells
        # From a cell of the segment to one of this part, by field.
        skipped = np.array([self.rows.start, self.rows.start, self.passages.start])
        self._shifts = (np.array(FIELDS) * (len(self.mask) - count) - skipped)[:, None]
        by_field = np.array(FIELDS) * count
        self.totals = np.add.reduceat([cells, segment.postings.lengths * cells], by_field, axis=1, dtype=float)

    def match(self, batch: Batch) -> Matches:
        return self.segment.postings.find(batch.keys.ravel(), self._cells)

    def bm25(self, found: Matches, batch: Batch, weights: Array, slopes: Array, signals: Array) -> Array:
        """Fills the rows' signals, and returns the scores by query and passage."""
        rows, queries = len(self.mask), len(batch.vectors)
        width = 2 * rows + int(self.first[-1])
        cells, values = found.row.astype(np.intp), found.times.astype(np.float32)
        damping = self.segment.postings.lengths.take(cells)
        damping *= slopes.repeat(found.sizes)
        damping += values
        damping += K1 * (1 - B)
        values *= weights.repeat(found.sizes)
        values /= damping
        cells += (batch.query_of * width + self._shifts).repeat(found.sizes)
        scores = np.zeros((queries, width), np.float32)
        np.add.at(scores.ravel(), cells, values)
        signals[:PASSAGE] = scores[:, : 2 * rows].reshape(queries, 2, rows).swapaxes(0, 1)
        signals[PASSAGE] = _largest(keywords := scores[:, 2 * rows :], self.first[:-1])
        return keywords

    def guess(self, vector: Array, fluency: float) -> Array:
        """By row, about its cosine. One with no passage among the nearest gets the most that it is likely to have."""
        mask = None if self._cells is None else self._cells[2 * len(self.segment.rows) :]
        near, cosines = self.segment.vectors.nearest(vector, self.passages, mask)
        cosines = np.maximum(cosines * fluency, SEEN)
        guesses = np.full(len(self.segment.rows), cosines[-1] if len(near) else SEEN, np.float32)
        np.maximum.at(guesses, self.segment.owners.take(near), cosines)
        return guesses[self.rows] * self._has_vector(slice(None))

    def cosines(self, batch: Batch, rows: Array | slice) -> tuple[Array, Array]:
        """Exactly: by query and row, and by query and passage."""
        starts = self.first[:-1][rows]
        if isinstance(rows, slice):
            nearest = _largest(cosines := self.segment.vectors.cosines(batch.vectors, self.passages), starts)
        else:
            places = ranges(starts, sizes := self.first[rows + 1] - starts)
            cosines = np.zeros((len(batch.vectors), self.first[-1]), np.float32)
            cosines[:, places] = found = self.segment.vectors.cosines(batch.vectors, places + self.passages.start)
            nearest = _largest(found, sizes.cumsum() - sizes) if len(rows) else found
        nearest *= batch.scales
        return np.maximum(nearest, SEEN) * self._has_vector(rows), cosines

    def best_spans(self, scores: Passages, queries: Array, rows: Array, factors: Array) -> Array:
        """For pairs of a query and a row, the passage that answers best. `factors` weigh each pair's two `scores`."""
        places = ranges(starts := self.first[rows], sizes := self.first[rows + 1] - starts)
        at, (keywords, cosines) = (queries.repeat(sizes), places), factors.repeat(sizes, axis=1)
        values = scores.keywords[at] * keywords + scores.cosines[at] * cosines
        starts = sizes.cumsum() - sizes
        (leading,) = (values == np.maximum.reduceat(values, starts).repeat(sizes)).nonzero()
        return self.segment.spans[places[leading[leading.searchsorted(starts)]] + self.passages.start]

    def _has_vector(self, rows: Array | slice) -> Array:
        return self.mask[rows] & (self.segment.vectors.scales.take(self.segment.first[self.rows][rows]) > 0)


class Selection:
    """Its rows are numbered through all parts, with the unselected ones that lie between."""

    def __init__(self, segments: Sequence[Segment], condition: Condition) -> None:
        self.parts: list[Part] = []
        self.size = 0
        for segment in segments:
            if (mask := segment.live & condition.mask(segment)).any():
                self.parts.append(Part(segment, mask, self.size))
                self.size = self.parts[-1].own.stop
        self.passages = sum(int(part.first[-1]) for part in self.parts)
        self._cells, self._length = sum((part.totals for part in self.parts), np.zeros((2, len(FIELDS))))[:, :, None]
        self._offsets = [part.own.start for part in self.parts]
        self._under: dict[Path, list[slice]] = {}

    @property
    def selected(self) -> int:
        """Its own passages, without those that lie between."""
        return int(self._cells[PASSAGE, 0])

    @property
    def exact(self) -> bool:
        return self.selected <= EXACT_PASSAGES

    @cached_property
    def rows(self) -> list[Row]:
        return list(chain.from_iterable(part.segment.rows[part.rows] for part in self.parts))

    @cached_property
    def depths(self) -> Array:
        return np.concatenate([part.segment.depths[part.rows] for part in self.parts]).astype(np.uint8)

    @cached_property
    def asides(self) -> Array:
        return np.concatenate([part.segment.asides[part.rows] for part in self.parts])

    @cached_property
    def kinds(self) -> Array:
        return np.concatenate([part.segment.column("kind")[part.rows] for part in self.parts])

    def under(self, root: Path) -> list[slice]:
        if (runs := self._under.get(root)) is None:
            runs = self._under[root] = []
            for part in self.parts:
                rows, shift = part.segment.under(root), part.own.start - part.rows.start
                start, stop = max(rows.start, part.rows.start), min(rows.stop, part.rows.stop)
                runs += [slice(start + shift, stop + shift)] if start < stop else []
        return runs

    def match(self, batch: Batch) -> tuple[list[Matches], Statistics]:
        matches = [part.match(batch) for part in self.parts]
        holding = sum((found.sizes for found in matches), np.zeros(batch.keys.size))
        return matches, Statistics(holding.reshape(batch.keys.shape), self._cells, self._length)

    def score(
        self, batch: Batch, matches: list[Matches], statistics: Statistics, leaders: Callable[[Array], Array]
    ) -> Scores:
        """`leaders` is given signals with guessed cosines, and names the rows that are worth exact ones."""
        holding, cells, length = statistics
        weights = np.log((cells + 1) / (holding + 0.5)) * batch.weights
        ideal = np.maximum(np.bincount(batch.query_of, weights[PASSAGE], len(batch.vectors)), 1e-9)
        factors = np.empty((2, *weights.shape), np.float32)
        factors[0], factors[1] = weights * (K1 + 1), K1 * B * cells / np.maximum(length, 1)
        signals = np.empty((COSINE + 1, len(batch.vectors), self.size), np.float32)
        keywords = [
            part.bm25(found, batch, factors[0], factors[1], signals[:, :, part.own])
            for part, found in zip(self.parts, matches, strict=True)
        ]
        shares: list[tuple[slice, Array | slice]]  # For each part, its place among the chosen rows, and those rows.
        if self.exact and self.passages <= 3 * EXACT_PASSAGES:  # Scanning in place beats picking out the selected.
            chosen, shares = np.arange(self.size), [(part.own, slice(None)) for part in self.parts]
        else:
            if self.exact:
                chosen = np.flatnonzero(np.concatenate([part.mask for part in self.parts]))
            else:
                for part in self.parts:
                    signals[COSINE, :, part.own] = list(map(part.guess, batch.vectors, batch.fluency))
                chosen = np.unique(leaders(signals))
            signals, runs = signals[:, :, chosen], starmap(slice, pairwise(self._bounds(chosen)))
            shares = [(run, chosen[run] - offset) for run, offset in zip(runs, self._offsets, strict=True)]
        passages = []
        for part, own, (run, rows) in zip(self.parts, keywords, shares, strict=True):
            signals[COSINE, :, run], cosines = part.cosines(batch, rows)
            passages.append(Passages(own, cosines))
        return Scores(chosen, signals, passages, ideal)

    def best_spans(self, batch: Batch, scores: Scores, queries: Array, places: Array) -> Array:
        """For pairs of a query and a scored row, in the order of the rows. No other row has a say."""
        rows, keywords = scores.rows[places], scores.signals[PASSAGE, queries, places]
        factors = np.array([1 / np.maximum(keywords, 1e-9), batch.scales[queries, 0]])
        runs = starmap(slice, pairwise(self._bounds(rows)))
        spans = [
            part.best_spans(passages, queries[run], rows[run] - part.own.start, factors[:, run])
            for part, passages, run in zip(self.parts, scores.passages, runs, strict=True)
            if run.start < run.stop
        ]
        return np.concatenate(spans) if spans else rows

    def _bounds(self, rows: Array) -> list[int]:
        """Where each part's share of these sorted rows begins, and where the last ends."""
        return rows.searchsorted([*self._offsets, self.size]).tolist()


def best(scores: Array, count: int) -> Array:
    """The places of the `count` largest along the last axis, in no order. Of equals, the earlier; none is negative."""
    size = scores.shape[-1]
    keys = np.multiply(scores.view(np.int32), -(2**32), dtype=np.int64)
    keys += np.arange(size)
    keys.partition(min(count, size) - 1)
    return keys[..., :count] & (2**32 - 1)


def _largest(values: Array, starts: Array) -> Array:
    """In each run of each query's values, unless all are negative. Integers order as floats do, at twice the speed."""
    return np.maximum.reduceat(values.view(np.int32), starts, axis=1).view(np.float32)
