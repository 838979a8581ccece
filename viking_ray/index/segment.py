"""A segment: some entries in path order, with their postings and vectors.

Its rows never change. An entry that is removed or replaced is only marked dead, and vectors are filled in as they
arrive. Being sorted, a subtree is one run of rows, and so one run of passages.

Keywords are counted in cells: one for each row's whole text, then one for each row's names, then one for each passage.
A term is listed under a key for each of those fields, so one search finds a query's postings in all three.
"""

import hashlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate

import msgspec
import numpy as np
from msgspec import Struct

from viking_ray import __version__, uris
from viking_ray.index.asides import is_aside
from viking_ray.index.postings import Array, Postings, by_term, ranges
from viking_ray.index.vectors import Vectors
from viking_ray.parsing.document import RECIPE, Document
from viking_ray.parsing.terms import count_terms
from viking_ray.store.blobs import Blobs
from viking_ray.store.records import PutVectors
from viking_ray.store.state import State
from viking_ray.store.tree import Period
from viking_ray.uris import Path

FIELDS = WHOLE, NAMES, PASSAGE = range(3)
LARGE_POSTINGS = 500_000
LAYOUT = 2  # Of `Segment.arrays`.
_TAGS = np.array(FIELDS, np.uint64)[:, None] << np.uint64(62)


def keys_of(terms: Array, fields: int | slice = slice(None)) -> Array:
    """For one field, or by field and term."""
    return terms & np.uint64(2**62 - 1) | _TAGS[fields]


class Row(Struct, frozen=True, array_like=True, gc=False):
    path: Path
    key: bytes  # Of its document.
    text: bytes | str  # The key of a file's text, or a directory's overview.
    abstract: str
    tags: tuple[str, ...]
    size: int
    created_at: float
    updated_at: float
    uses: int = 0
    periods: tuple[Period, ...] = ()  # If there are any, time filters use them instead of created_at and updated_at.
    superseded_lines: tuple[int, ...] = ()
    secret_free: bool = False  # As File.secret_free.

    @property
    def among_equals(self) -> tuple[int, float, Path]:
        """Of files that match equally well, the most used goes first, and then the newest."""
        return -self.uses, -self.updated_at * isinstance(self.text, bytes), self.path

    @property
    def kind(self) -> str:
        """Its context type, or "turns" for a transcript."""
        return uris.context_type(self.path) if uris.below_sessions(self.path) is None else "turns"

    @property
    def aside(self) -> bool:
        return isinstance(self.text, bytes) and is_aside(self.path)

    def digest(self) -> bytes:
        """Of all that its postings are made from."""
        source = (__version__, LAYOUT, RECIPE, self.path, self.key, self.text)
        return hashlib.blake2b(msgspec.msgpack.encode(source), digest_size=16).digest()


class Segment:
    def __init__(self, rows: list[Row], digests: Array, sizes: Array, spans: Array, postings: Postings) -> None:
        self.rows, self.digests, self.sizes, self.spans, self.postings = rows, digests, sizes, spans, postings
        self.paths = [row.path for row in rows]
        self.first = np.append(0, sizes.cumsum())  # Each row's first passage.
        self.live = np.ones(len(rows), bool)
        self.vectors = Vectors(np.zeros((len(spans), 0), np.int8))
        self.embedded = np.zeros(len(rows), np.int64)  # How many of each row's passages have a vector.
        self.stamps = np.zeros(len(rows), np.int64)  # Which vectors those are.
        self.name = ""  # On the shelf. It changes when the last vector has arrived, not with each.
        self._columns: dict[str, Array] = {}

    @classmethod
    def build(cls, rows: list[Row], documents: Sequence[Document]) -> "Segment":
        sizes = np.array([len(document.spans) for document in documents])
        spans, term_counts, terms, counts, _ = map(np.concatenate, zip(*documents, strict=True))
        passages = np.arange(len(spans), dtype=np.int32).repeat(term_counts)
        entries = np.arange(len(rows), dtype=np.int32)
        names = [
            np.concatenate([document.names, *map(_name_terms, row.path), _name_terms(row.path[-1])])
            for row, document in zip(rows, documents, strict=True)
        ]
        named = entries.repeat(list(map(len, names)))
        keys, passages, counts = by_term(keys_of(terms, WHOLE), passages, counts)
        fields = [
            (keys, entries.repeat(sizes)[passages], counts),
            by_term(keys_of(np.concatenate(names), NAMES), named + len(rows), np.ones(len(named), np.uint8)),
            (keys | _TAGS[PASSAGE], passages + 2 * len(rows), counts),
        ]
        keys, cells, counts = map(np.concatenate, zip(*fields, strict=True))
        postings = Postings.of(keys, cells, counts, 2 * len(rows) + len(spans))
        return cls(rows, np.array([row.digest() for row in rows], "V16"), sizes, spans, postings)

    @classmethod
    def merge(cls, parts: Sequence["Segment"]) -> "Segment":
        """The live rows of several segments in one, without reading anything again."""
        rows = [row for part in parts for row in part.rows]
        order = np.array(sorted(np.flatnonzero(np.concatenate([p.live for p in parts])), key=lambda i: rows[i].path))
        sizes = np.concatenate([part.sizes for part in parts])
        passages = ranges((sizes.cumsum() - sizes)[order], sizes[order])
        new_rows = _renumbering(order, [len(part.rows) for part in parts])
        new_passages = _renumbering(passages, [len(part.spans) for part in parts])
        new_cells = (
            np.concatenate([np.where(new < 0, -1, new + field * len(order)) for field, new in enumerate(fields)])
            for fields in zip(new_rows, new_rows, new_passages, strict=True)
        )
        renumbered = zip((part.postings for part in parts), new_cells, strict=True)
        postings = Postings.merge(renumbered, 2 * len(order) + len(passages))
        spans = np.concatenate([part.spans for part in parts])[passages]
        digests = np.concatenate([part.digests for part in parts])[order]
        merged = cls([rows[index] for index in order], digests, sizes[order], spans, postings)
        merged.embedded = np.concatenate([part.embedded for part in parts])[order]
        merged.stamps = np.concatenate([part.stamps for part in parts])[order]
        for part, places in zip(parts, new_passages, strict=True):
            if part.embedded.any():
                merged.vectors.put(places[places >= 0], part.vectors.values[places >= 0])
        return merged

    def arrays(self) -> list[Array]:
        """All but the rows, and so no text and no name."""
        vectors = [self.vectors.values, self.embedded.copy(), self.stamps.copy()]
        return [self.digests, self.sizes, self.spans, *vectors, *self.postings]

    @classmethod
    def restore(cls, rows: list[Row | None], arrays: list[Array]) -> "Segment":
        """A row that is not given is dead. The one before stands in for it, which keeps the paths in order."""
        digests, sizes, spans, values, embedded, stamps, *postings = arrays
        filled = accumulate(rows, lambda last, row: row or last, initial=Row((), b"", "", "", (), 0, 0, 0))
        segment = cls(list(filled)[1:], digests, sizes, spans, Postings(*postings))
        segment.live = np.array([row is not None for row in rows])
        values[ranges(segment.first[:-1] + embedded, sizes - embedded)] = 0
        segment.vectors, segment.embedded, segment.stamps = Vectors(values), embedded, stamps
        return segment

    def check_vectors(self, state: State) -> None:
        """Forget those that are no longer the log's."""
        stale = [
            index
            for index in np.flatnonzero(self.live & (self.embedded > 0)).tolist()
            if self.stamps[index] != _stamp(_runs(state, self.rows[index]), self.embedded[index])
        ]
        self.embedded[stale] = self.stamps[stale] = 0
        if not self.embedded[self.live].any():  # The next may be of another width.
            self.vectors, self.embedded[:] = Vectors(np.zeros((len(self.spans), 0), np.int8)), 0
        elif stale:
            passages, values = ranges(self.first[stale], self.sizes[stale]), self.vectors.values.copy()
            values[passages] = 0  # In a copy, since the shelf may be saving them.
            self.vectors = Vectors(values)

    def load_vectors(self, state: State, blobs: Blobs) -> None:
        waiting = np.flatnonzero(self.live & (self.embedded < self.sizes))
        arrived = [
            (index, runs, end)
            for index, end in zip(waiting.tolist(), self.embedded[waiting].tolist(), strict=True)
            if (runs := _runs(state, self.rows[index])) and runs[-1].end > end
        ]
        if new := [(index, run) for index, runs, end in arrived for run in runs if run.end > end]:
            rows = (blobs.read(state.blobs[run.blob])[: run.byte_count] for _, run in new)
            values = np.frombuffer(b"".join(rows), np.int8)
            indexes, starts, ends = np.array([(index, run.start, run.end) for index, run in new]).T
            vectors = self.vectors.copy()  # A query may be reading them.
            vectors.put(ranges(self.first[indexes] + starts, ends - starts), values.reshape(-1, new[0][1].width))
            self.vectors = vectors
        for index, runs, _ in arrived:
            self.embedded[index], self.stamps[index] = runs[-1].end, _stamp(runs, runs[-1].end)
        if len(waiting) or not self.name:
            waiting = waiting[self.embedded[waiting] < self.sizes[waiting]]
            whole = all(state.model and state.model.slot(self.rows[i].key) in state.failures for i in waiting)
            self.name = hashlib.sha256(self.digests.tobytes() + self.stamps.tobytes() * whole).hexdigest()[:32]

    def lacks_vectors(self, root: Path) -> bool:
        rows = self.under(root)
        return bool((self.live[rows] & (self.embedded[rows] < self.sizes[rows])).any())

    def index_of(self, path: Path) -> int | None:
        index = bisect_left(self.paths, path)
        return index if index < len(self.paths) and self.paths[index] == path and self.live[index] else None

    def under(self, root: Path) -> slice:
        return slice(bisect_left(self.paths, root), bisect_left(self.paths, uris.after(root)))

    @property
    def large(self) -> bool:
        """Another is soon built, and soon merged away."""
        return len(self.postings.rows) >= LARGE_POSTINGS

    @property
    def heavy(self) -> bool:
        """Merged with its like, it would be large."""
        return 2 * len(self.postings.rows) >= LARGE_POSTINGS

    @property
    def live_cells(self) -> int:
        return int((self.sizes[self.live] + 2).sum())

    def column(self, field: str) -> Array:
        if field not in self._columns:
            self._columns[field] = np.array([getattr(row, field) for row in self.rows])
        return self._columns[field]

    @cached_property
    def owners(self) -> Array:
        """Each passage's row."""
        return np.arange(len(self.rows), dtype=np.min_scalar_type(len(self.rows))).repeat(self.sizes)

    @cached_property
    def periods(self) -> tuple[Array, Array, Array]:
        """The row index, start and end of each period of each row."""
        found = [(index, period.start, period.end) for index, row in enumerate(self.rows) for period in row.periods]
        row_indexes, starts, ends = np.array(found, np.float64).reshape(-1, 3).T
        return row_indexes.astype(np.int64), starts, ends

    @cached_property
    def depths(self) -> Array:
        return np.array(list(map(len, self.paths)))

    @cached_property
    def asides(self) -> Array:
        return np.array([row.aside for row in self.rows])

    @cached_property
    def labelled(self) -> dict[tuple[str, str], list[int]]:
        """The rows that have each tag, each tag's key, and each context type."""
        found = defaultdict(list)
        for index, row in enumerate(self.rows):
            found["context_type", uris.context_type(row.path)].append(index)
            for tag in row.tags:
                found["tags", tag].append(index)
                found["tag_keys", tag.partition("=")[0]].append(index)
        return dict(found)


def _runs(state: State, row: Row) -> Sequence[PutVectors]:
    return state.vectors.get(state.model.slot(row.key), ()) if state.model else ()


def _stamp(runs: Sequence[PutVectors], end: int) -> int:
    blobs = b"".join([run.blob for run in runs if run.end <= end])
    return int.from_bytes(hashlib.blake2b(blobs, digest_size=7).digest())


@lru_cache(20_000)
def _name_terms(name: str) -> Array:
    return np.fromiter(count_terms(name), np.uint64)


def _renumbering(order: Array, sizes: list[int]) -> list[Array]:
    """For each part, the place in `order` of each of its elements, or -1."""
    places = np.full(sum(sizes), -1, np.int32)
    places[order] = np.arange(len(order))
    return np.split(places, np.cumsum(sizes)[:-1])
