"""A table: the segments that hold one kind of entry, files or directories, kept few by merging."""

from collections.abc import Callable, Iterable, Sequence

from cachetools import LRUCache

from viking_ray.index.conditions import Condition
from viking_ray.index.segment import Row, Segment
from viking_ray.index.selection import Selection
from viking_ray.index.shelf import Shelf
from viking_ray.parsing.document import Document
from viking_ray.store.state import State
from viking_ray.uris import Path

SEGMENT_CELLS = 2**16  # Two bytes name each. It also bounds the time and memory of building or merging a segment.
_FEW_ROWS = 100  # Not worth a look at the shelf.
MOST_SPARED = 6  # Heavy segments with room to spare, beyond which they are merged even under load.


class Table:
    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf
        self.segments: list[Segment] = []
        self.spared = False  # Heavy segments were left as they were, and may need merging.
        self._selections = LRUCache[Condition, Selection](32)

    def select(self, condition: Condition) -> Selection:
        known = self._selections  # Read first, and replaced last: an update may be running.
        if (selection := known.get(condition)) is None:
            selection = known[condition] = Selection(self.segments, condition)
        return selection

    def locate(self, path: Path) -> tuple[Segment, int] | None:
        return next(((s, index) for s in self.segments if (index := s.index_of(path)) is not None), None)

    def update(
        self, state: State, dropped: Sequence[Path], added: list[Row], read: Callable[[Row], Document], busy: bool
    ) -> None:
        """`added` is in path order. If reading it fails, nothing has changed.

        Merging a heavy segment holds queries up, so while the host is `busy` with them that is put off. But not for
        one that is half dead, which slows every query, on a host that may never have a pause.
        """
        new: list[Segment] = []
        if len(added) >= _FEW_ROWS or not self.segments:
            wanted = {row.digest(): row for row in added}
            new, added = list(self.shelf.take(wanted)), list(wanted.values())
            for segment in new:
                segment.check_vectors(state)
        new += map(_build, _batches((row, read(row)) for row in added))
        if not new and not dropped and (busy or not self.spared):
            return
        for segment, index in filter(None, map(self.locate, dropped)):
            segment.live[index] = False
        living = [segment for segment in self.segments + new if segment.live.any()]
        spare = busy and sum(each.heavy and 2 * each.live_cells < SEGMENT_CELLS for each in living) <= MOST_SPARED
        spared, kept = list[Segment](), list[Segment]()
        for segment in living:
            parts, size, cells = [segment], segment.live_cells, len(segment.postings.lengths)
            if spare and segment.heavy and 2 * size > cells:
                spared.append(segment)
                continue
            # Each segment is several times the next, so there are few, and a row is merged only a few times.
            while kept and (before := kept[-1].live_cells) <= 4 * size and before + size <= SEGMENT_CELLS:
                parts.append(kept.pop())
                size += before
            kept.append(Segment.merge(parts) if len(parts) > 1 or size < 0.75 * cells else segment)
        self.segments, self.spared = spared + kept, bool(spared)
        self._selections = LRUCache(self._selections.maxsize)

    def purge(self) -> None:
        """Leave no trace of a dropped row, here or on the shelf."""
        self.segments = [segment if segment.live.all() else Segment.merge([segment]) for segment in self.segments]
        self._selections = LRUCache(self._selections.maxsize)


def _batches(added: Iterable[tuple[Row, Document]]) -> Iterable[list[tuple[Row, Document]]]:
    batch: list[tuple[Row, Document]] = []
    cells = 0
    for row, document in added:
        if (cells := cells + len(document.spans) + 2) > SEGMENT_CELLS and batch:
            yield batch
            batch, cells = [], len(document.spans) + 2
        batch.append((row, document))
    if batch:
        yield batch


def _build(batch: list[tuple[Row, Document]]) -> Segment:
    return Segment.build([row for row, _ in batch], [document for _, document in batch])
