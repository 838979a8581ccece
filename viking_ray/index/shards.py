"""The shards of one account that one host holds.

Invariant: they are a cache of the log. Before it answers, the host looks for new records and applies the difference
between the tree that it had and the tree that is, so no answer is older than an acknowledged write. Its shards share
segments: a shard is only a range of paths, so a split costs nothing unless the new shard goes to another host.

A query does not wait for records that cannot affect its scope. They are applied beside it, which changes only rows that
it has masked: lists of segments and their vectors are replaced whole.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice, pairwise

import numpy as np

from viking_ray import summaries, uris
from viking_ray.allocator import give_back_memory
from viking_ray.hosts import lengthy
from viking_ray.identity import Identity
from viking_ray.index import shard_map
from viking_ray.index.precedence import Precedence
from viking_ray.index.segment import Row
from viking_ray.index.shelf import Shelf
from viking_ray.index.table import Table
from viking_ray.memory.timeline import get_timeline
from viking_ray.parsing.document import Document
from viking_ray.store import tree
from viking_ray.store.account import Account
from viking_ray.store.state import ShardMap, State
from viking_ray.store.tree import Directory, File, Node
from viking_ray.uris import Path

LITTLE_WORK = 100  # Of footprints. It takes about as long as a batch of queries.
CHECK_BATCH_SIZE = 500  # Entries that a consistency check looks up each time it holds the query lock.


class StaleMap(Exception):
    """The caller routed by a shard map that has changed. It should take this one and ask again."""

    def __init__(self, current: ShardMap) -> None:
        super().__init__(current)
        self.current = current


class Shards:
    def __init__(self, account: Account, host: int, hosts: int, precedence: Precedence | None = None) -> None:
        self.account, self.host, self.hosts = account, host, hosts
        self.files, self.directories = Table(Shelf(account, "files")), Table(Shelf(account, "directories"))
        self.state = State()
        self.behind_since = math.inf  # When it learnt of records that the tables still lack.
        self.signatures: dict[bytes, bytes] = {}  # For grep, by the text's key.
        self.grepped: tuple[object, list[tuple[Path, bytes]]] = None, []  # Its last scope, and the files in that.
        # For large selections. The allocator would keep their scratch memory for each thread that ever scored one.
        self.scorer = ThreadPoolExecutor(1)
        self._following, self._answering = threading.Lock(), threading.Lock()
        self._precedence = precedence or Precedence()  # The accounts of a process share one.
        self._goal = 0  # The last record that the tables may hold any part of.
        self._unsure: list[Path] = []  # What a follow that failed may have changed.
        self._catch_up_failed = False

    @property
    def far_behind(self) -> bool:
        """Whether catching up takes long enough for queries to go on beside it."""
        return sum(each.work for each in self.account.footprints if each.number > self.state.number) > LITTLE_WORK

    @contextmanager
    def still(self) -> Iterator[Callable[[Sequence[Path]], bool]]:
        """Hold the tables still. It gives a test of whether they are up to date within some scopes."""
        with self._precedence:
            last = self.account.peek()  # Outside the lock, so that waiting calls share it, and another scores.
            with self._answering:
                yield partial(self._unaffected, last=max(last, self._goal))

    @contextmanager
    def current(self, scopes: Sequence[Path]) -> Iterator[State]:
        """Hold the tables still, once they are up to date within these scopes."""
        with self.still() as covers:
            if covers(scopes):
                yield self.state
                return
        with self._precedence.awaiting(self), self._following:
            with self._precedence.yielded(self) if self.far_behind else nullcontext():
                self._catch_up()
            with self._answering:
                yield self.state

    def tick(self) -> None:
        """Follow the log between queries, so that the first one after an import does not pay for it."""
        self.account.peek()
        with self._following, self._precedence.yielded(self):
            self._catch_up()
            if (self.files.spared or self.directories.spared) and not self._precedence.busy:
                self._follow(self.state, self.state)
            for table in (self.files, self.directories):
                table.shelf.keep(table.segments)

    def check_ready(self) -> None:
        """Raise if queries cannot be answered. It waits for the first load of the index, but for no later catch-up."""
        if self.state.number == 0 or self._catch_up_failed:
            self.tick()
        else:
            self.account.peek()

    def check_map(self, state: State, epoch: int) -> None:
        """Hosts that answer at one epoch saw no move between them, so together they see every entry once."""
        if self.hosts > 1 and state.shard_map.epoch != epoch:
            raise StaleMap(state.shard_map)

    def owns(self, state: State, path: Path) -> bool:
        return self.hosts == 1 or shard_map.owner(state.shard_map.cuts, path, self.hosts) == self.host

    @lengthy
    def missing(self, epoch: int, who: Identity, scopes: list[Path]) -> tuple[int, list[tuple[Path, int]]]:
        """How many entries should be searchable here, and the path and level of those that are not, or not wholly."""
        with self.current(scopes) as state:
            self.check_map(state, epoch)
        # The tree is immutable, so it is walked without the query lock.
        paths = (
            path
            for path, _ in tree.walk_all(state.root, scopes)
            if self.owns(state, path) and who.sees(path) and not who.is_above_peers(path)
        )
        expected_count, missing = 0, []
        while batch := list(islice(paths, CHECK_BATCH_SIZE)):
            with self.current(scopes) as latest:
                self.check_map(latest, epoch)
                for path in batch:
                    node = tree.get(latest.root, path)  # It may have changed since the walk began.
                    if node and summaries.searchable(path, node):
                        expected_count += 1
                        if not self._is_embedded(path, node):
                            missing.append((path, 2 if isinstance(node, File) else 0))
        return expected_count, missing

    def _is_embedded(self, path: Path, node: Node) -> bool:
        """True if the index has `path`, with a vector for each of its passages."""
        table = self.files if isinstance(node, File) else self.directories
        if not (location := table.locate(path)):
            return False
        segment, row_index = location
        return bool(segment.embedded[row_index] >= segment.sizes[row_index])

    def _unaffected(self, scopes: Sequence[Path], last: int) -> bool:
        """By the records up to the `last`."""
        if (first := self.state.number + 1) > last:
            return True
        missed = [each for each in self.account.footprints if first <= each.number <= last]
        if len(missed) <= last - first or any(e.overlaps(scopes) or (e.cuts and self.hosts > 1) for e in missed):
            return False
        segments = self.files.segments + self.directories.segments if any(each.vectors for each in missed) else []
        return not any(segment.lacks_vectors(scope) for segment in segments for scope in scopes)

    def _catch_up(self) -> None:
        if (state := self.account.catch_up()) is not self.state:
            self.behind_since = min(self.behind_since, time.monotonic())
            with self._answering:  # From here on, every query that runs knows which rows may change.
                self._goal = state.number
            try:
                self._follow(self.state, state)
            except Exception:
                self._catch_up_failed = True
                raise
            self._catch_up_failed = False
            with self._answering:
                self.state, self.behind_since = state, math.inf

    def _follow(self, old: State, new: State) -> None:
        changed = dict(tree.changes(old.root, new.root)) | {path: tree.get(new.root, path) for path in self._unsure}
        moved = [each for span in self._moved(old, new) for each in _between(new.root, (), *span)] if old.number else []
        changed.update(moved)
        self._unsure = list(changed)
        owned = sorted((path, node) for path, node in changed.items() if node and self.owns(new, path))
        for shelf in (self.files.shelf, self.directories.shelf):
            if moved:
                shelf.mine.clear()  # The range's next host may want them.
            elif not old.number and self.hosts == 1:
                shelf.mine.update(shelf.names())  # What it does not use now, nobody will.

        def read(row: Row) -> Document:
            return Document.decode(self.account.read(new, row.key))

        if old.vector_drops != new.vector_drops:
            for segment in self.files.segments + self.directories.segments:
                segment.check_vectors(new)
        large, busy = self._large(), self._precedence.busy
        self.files.update(new, self._unsure, list(_file_rows(owned)), read, busy)
        self.directories.update(new, self._unsure, list(_directory_rows(owned)), _overview_document, busy)
        if old.erasures != new.erasures:
            self.files.purge()
            self.directories.purge()
        for segment in self.files.segments + self.directories.segments:
            segment.load_vectors(new, self.account.blobs)
        self._unsure = []
        if large != self._large():
            give_back_memory()

    def _moved(self, old: State, new: State) -> Iterator[tuple[Path, Path]]:
        """The ranges that this host has gained or lost."""
        if old.shard_map.cuts != new.shard_map.cuts:
            bounds = sorted({start for start, _ in old.shard_map.cuts + new.shard_map.cuts})
            for start, end in pairwise([*bounds, uris.after(())]):
                if self.owns(old, start) != self.owns(new, start):
                    yield start, end

    def _large(self) -> list[str]:
        return [segment.name for segment in self.files.segments + self.directories.segments if segment.large]


def _between(node: Node, path: Path, start: Path, end: Path) -> Iterator[tuple[Path, Node]]:
    if path < end and uris.after(path) > start:
        if path >= start:
            yield path, node
        for name, child in node.children.items() if isinstance(node, Directory) else ():
            yield from _between(child, (*path, name), start, end)


def _file_rows(nodes: Iterable[tuple[Path, Node]]) -> Iterator[Row]:
    for path, file in nodes:
        if isinstance(file, File) and summaries.searchable(path, file):
            abstract, times = summaries.abstract_of(file), (file.created, file.updated)
            timeline = get_timeline(file)
            dated = (timeline.periods, timeline.superseded_lines) if timeline else ((), ())
            keys = (file.document, file.text)
            yield Row(path, *keys, abstract, file.tags, file.size, *times, file.uses, *dated, file.secret_free)


def _directory_rows(nodes: Iterable[tuple[Path, Node]]) -> Iterator[Row]:
    for path, node in nodes:
        if isinstance(node, Directory) and summaries.searchable(path, node):
            summary = summaries.summarise(node)
            yield Row(path, summary.key, summary.overview, summary.abstract, node.tags, 0, node.created, node.updated)


def _overview_document(row: Row) -> Document:
    text = str(row.text).encode()
    return Document.of(text, np.array([[0, len(text), 1, text.count(b"\n") + 1]], np.uint32))
