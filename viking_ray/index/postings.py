"""Inverted lists in flat arrays."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Matches(NamedTuple):
    """The rows that hold each term that was asked for, end to end."""

    sizes: Array  # By term.
    row: Array
    times: Array


class Postings(NamedTuple):
    terms: Array
    starts: Array  # Where each term's rows begin.
    rows: Array
    counts: Array
    lengths: Array  # By row.

    @classmethod
    def of(cls, terms: Array, rows: Array, counts: Array, size: int) -> "Postings":
        """The entries are in the order of their terms. A term may repeat in a row, if those entries are together."""
        new_term = np.append(True, terms[1:] != terms[:-1])[: len(terms)]
        new = new_term | np.append(True, rows[1:] != rows[:-1])[: len(terms)]
        terms = terms[new_term]
        if not new.all():
            kept = np.flatnonzero(new)
            counts = np.diff(np.append(0, counts.cumsum(dtype=np.int64))[np.append(kept, len(new))]).clip(max=255)
            rows, new_term = rows[kept], new_term[kept]
        return cls(
            np.append(terms, np.uint64(2**64 - 1)),  # A last term with no rows gives every search somewhere to land.
            np.append(np.flatnonzero(new_term), [len(rows), len(rows)]).astype(np.int32),
            rows.astype(np.uint16 if size <= 2**16 else np.int32),
            counts.astype(np.uint8),
            np.bincount(rows, counts, size).astype(np.float32),
        )

    @classmethod
    def merge(cls, parts: Iterable[tuple["Postings", Array]], size: int) -> "Postings":
        """Each part comes with the new number of every row, or -1 to drop it."""
        columns = []
        for part, renumbered in parts:
            rows = renumbered[part.rows]
            kept = rows >= 0
            columns.append((np.repeat(part.terms, np.diff(part.starts))[kept], rows[kept], part.counts[kept]))
        return cls.of(*by_term(*map(np.concatenate, zip(*columns, strict=True))), size)

    def find(self, terms: Array, mask: Array | None) -> Matches:
        at = self.terms.searchsorted(terms)
        starts = self.starts[at]
        sizes = (self.starts[at + 1] - starts) * (self.terms[at] == terms)
        if sizes.sum() > 400 * len(terms):  # Long lists are copied faster than gathered.
            runs = list(map(slice, starts.tolist(), (starts + sizes).tolist()))
            rows, times = (np.concatenate([column[run] for run in runs]) for column in (self.rows, self.counts))
        else:
            rows, times = self.rows.take(places := ranges(starts, sizes)), self.counts.take(places)
        if mask is None:
            return Matches(sizes, rows, times)
        kept = np.flatnonzero(mask.take(rows))
        ends = kept.searchsorted(sizes.cumsum())
        ends[1:] -= ends[:-1]
        return Matches(ends, rows.take(kept), times.take(kept))


def by_term(terms: Array, rows: Array, counts: Array) -> tuple[Array, Array, Array]:
    """A stable sort. Plain numbers sort many times faster, so each term first carries its place in its low bits."""
    low = np.uint64(2 ** len(terms).bit_length() - 1)
    order = (np.sort(terms & ~low | np.arange(len(terms), dtype=np.uint64)) & low).view(np.int64)
    if ((ordered := terms[order])[1:] < ordered[:-1]).any():
        order = order[np.argsort(ordered, kind="stable")]
        ordered = terms[order]
    return ordered, rows[order], counts[order]


def ranges(starts: Array, sizes: Array) -> Array:
    """The ranges of these starts and sizes, end to end."""
    places = (starts - sizes.cumsum() + sizes).repeat(sizes)
    places += np.arange(len(places))
    return places
