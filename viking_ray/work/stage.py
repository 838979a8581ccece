"""A stage: one kind of model work for one account.

Pending work is computed, not queued: it is the entries whose result is missing from the log. So a restart finds it
again, and a lost worker costs only the batch that it had. A bad item fails alone, after a few attempts. An outage is
no item's failure: the stage waits.
"""

import heapq
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from viking_ray import uris
from viking_ray.errors import FailedPrecondition, Unavailable, VikingError
from viking_ray.models.kinds import Refused, Truncated
from viking_ray.store.blobs import Stager
from viking_ray.store.records import AddUsage, AnyOp, PutFailure
from viking_ray.store.state import State
from viking_ray.store.tree import Directory, File, Node
from viking_ray.uris import Path
from viking_ray.work.pool import Pool, Reply

ATTEMPTS = 3
COMMIT_SECONDS, BULK_COMMIT_SECONDS = 2, 30  # How much finished work a crash may cost.
LONGEST_PAUSE = 15
SMALL, LAST = 32, 2**62  # As a job's size.


class Work(NamedTuple):
    path: Path
    node: Node
    key: bytes  # Work with one key is done once, and its failure is recorded under it.
    size: int = 1
    job: int = 0  # The size of all that arrived with it. Small jobs go first.


class Piece(NamedTuple):
    work: Work
    start: int
    end: int


class Stage:
    """Its methods are called under the worker's lock."""

    activity: str
    batch_size: int

    def __init__(self, pool: Pool, wake: Callable[[], None]) -> None:
        self.pool, self._wake = pool, wake
        self.state = State()
        self.pending: dict[Path, Work] = {}
        self.failed: dict[Path, Work] = {}
        self.attempts = Counter[bytes]()
        self.trouble: VikingError | None = None  # Why the model is not being called.
        self.finished = 0  # In units of `Work.size`.
        self.tokens = 0  # Spent, and not yet in the log.
        self._results: list[AnyOp | tuple[Piece, Any]] = []
        self._queue: list[tuple[int, int, Path]] = []
        self._running: dict[Future[Reply], list[Piece]] = {}
        self._uncommitted: list[Work] = []
        self._ahead: dict[bytes, int] = {}  # How far each key has got, counting what is not committed yet.
        self._flying: set[bytes] = set()
        self._parked: dict[bytes, list[Path]] = defaultdict(list)  # Behind other work with the same key.
        self._early: set[Path] = set()
        self._held: set[Path] = set()
        self._aside: set[Path] = set()  # What met the present trouble. Other work goes first, in case it is the cause.
        self._unlucky: set[Path] = set()  # What met the last.
        self._oldest = self._resume_at = self._pause = 0.0
        self._busy_since = math.inf  # Its first result since it was last idle.

    def wanted(self, path: Path, node: Node) -> Work | None:
        raise NotImplementedError

    def call(self, batch: list[Piece]) -> tuple[Any, ...]:
        """The function and arguments for the pool. It returns a result, or an exception, for each piece."""
        raise NotImplementedError

    def result(self, piece: Piece, made: Any, stager: Stager) -> AnyOp:
        raise NotImplementedError

    def stored(self, work: Work) -> AnyOp | None:
        """The result, if the same work was done for another path."""
        return None

    def is_whole(self, work: Work, made: Any) -> bool:
        """If not, the work is called for again."""
        return True

    def done(self, work: Work) -> int:
        return 0

    def ready(self, work: Work) -> bool:
        return True

    def order(self, work: Work, done: int) -> int:
        """Within a job."""
        return 0

    def end_of_piece(self, work: Work, start: int) -> int:
        return work.size

    def follow(self, state: State, changes: list[tuple[Path, Node | None]]) -> None:
        old, self.state = self.state, state
        self._busy_since = self._busy_since if self._queue or self._running else math.inf
        failed = list(self.failed.values()) if old.failures is not state.failures else []
        found = {work.path: self.failed.pop(work.path) for work in failed if work.key not in state.failures}
        # A directory stays in the job that it waits for. Otherwise each would be a small job, and a batch, of its own.
        jobs = {
            path: self.pending[path].job
            for path, node in changes
            if isinstance(node, Directory) and path in self.pending
        }
        for path, node in changes:
            for known in (self.pending, self.failed, found):
                known.pop(path, None)
            if node and (work := self.wanted(path, node)) and self.done(work) < work.size:
                found[path] = work
        sizes = {path: work.size - self.done(work) for path, work in found.items()}
        files = {path: bool(work.node.import_mark) for path, work in found.items() if isinstance(work.node, File)}
        # What was written is no part of an import that happened to arrive with it.
        written = {path for path, imported in files.items() if not imported} if any(files.values()) else set()
        job, own = sum(sizes.values()), sum(sizes[path] for path in written)
        for path, work in found.items():
            self.pending[path] = work._replace(job=own if path in written else max(job, jobs.get(path, 0)))
            self._enqueue(path)

    def unfinished(self, scopes: list[Path]) -> Iterator[tuple[Work, str]]:
        """What is pending in these subtrees, and what has failed there, with the reason."""
        for work in [*self.pending.values(), *self.failed.values()]:
            if any(uris.within(work.path, scope) for scope in scopes):
                if work.path in self.pending and self._is_open(work):
                    yield work, ""
                elif work.path in self.failed:
                    yield work, self.state.failures[work.key]

    @property
    def waiting(self) -> int:
        """How many entries are pending, less those held for another worker."""
        return max(len(self.pending) - len(self._held), 0)

    @property
    def idle(self) -> bool:
        return not (self._running or self._results)

    def release(self) -> None:
        """What was held for another worker is looked at again."""
        while self._held:
            self._enqueue(self._held.pop())

    def dispatch(self, held: Callable[[Work], bool]) -> None:
        while self._early:
            self._enqueue(self._early.pop())
        if self._aside and not self.trouble:
            self._unlucky = set(self._aside)
        # After trouble, one call finds out whether it is over.
        while len(self._running) < (1 if self.trouble else self.pool.depth) and time.monotonic() >= self._resume_at:
            if not (self.trouble and (batch := self._take(held))):
                while self._aside:
                    self._enqueue(self._aside.pop())
                if not (batch := self._take(held)):
                    break
            future = self.pool.in_turn(self, batch[0].work.job <= SMALL, self.call(batch))
            self._running[future] = batch
            future.add_done_callback(lambda _: self._wake())

    def collect(self) -> None:
        for future in [future for future in self._running if future.done()]:
            batch, (made, usage) = self._running.pop(future), future.result()
            if usage.calls:
                self._keep(AddUsage(self.activity, usage.calls, usage.input_tokens, usage.output_tokens))
                self.tokens += usage.input_tokens + usage.output_tokens
            outage = isinstance(made, Unavailable | FailedPrecondition)
            if outage and time.monotonic() >= self._resume_at:
                self._pause = min(2 * self._pause + 0.5, LONGEST_PAUSE)
                self._resume_at = time.monotonic() + max(self._pause, min(made.details.get("retry_after") or 0, 300))
            self.trouble, self._pause = (made, self._pause) if outage else (None, 0)
            for piece, each in zip(batch, [made] * len(batch) if isinstance(made, Exception) else made, strict=True):
                self._flying.discard(piece.work.key)
                if not outage:
                    self._settle(piece, each)
                for path in (piece.work.path, *self._parked.pop(piece.work.key, ())):
                    self._set_aside(path) if outage else self._enqueue(path)

    def should_commit(self, stopping: bool) -> bool:
        """Now and then, and as soon as a job is over, since someone may be waiting for that job alone."""
        if not self._results:
            return False
        others = [batch[0].work.job for batch in self._running.values()] + [job for job, _, _ in self._queue[:1]]
        smallest = min((work.job for work in self._uncommitted), default=0)
        # Each commit is a request to storage, so a large job commits less often the longer it has run.
        bulk = (self._oldest - self._busy_since) / 4 if smallest > 4 * self.batch_size else 0
        overdue = time.monotonic() - self._oldest > max(COMMIT_SECONDS, min(bulk, BULK_COMMIT_SECONDS))
        return stopping or smallest < min(others, default=math.inf) or overdue

    def results(self, stager: Stager) -> list[AnyOp]:
        """They are kept until `committed`, so a failure of storage costs no model call."""
        kept = (each for each in self._results if not isinstance(each, tuple) or self._may_keep(each[0].work))
        return [self.result(*each, stager) if isinstance(each, tuple) else each for each in kept]

    def committed(self) -> None:
        """Call after `follow`. Whatever the commit left undone is queued again."""
        works, self._uncommitted, self._results, self.tokens = self._uncommitted, [], [], 0
        for work in works:
            self._ahead.pop(work.key, None)
        for work in works:
            for path in (work.path, *(() if work.key in self._flying else self._parked.pop(work.key, ()))):
                if path in self.pending and self._is_open(self.pending[path]):
                    self._enqueue(path)

    def _may_keep(self, work: Work) -> bool:
        """What has left its place may have been a deleted user's."""
        return not self.state.erasures or getattr(self.pending.get(work.path), "key", None) == work.key

    def _is_open(self, work: Work) -> bool:
        if work.key in self.state.failures:
            self.failed[work.path] = self.pending.pop(work.path)
        elif self.done(work) >= work.size:
            del self.pending[work.path]
        return work.path in self.pending

    def _set_aside(self, path: Path) -> None:
        self._aside.add(path)
        if path in self._unlucky and path in self.pending:
            self.pending[path] = self.pending[path]._replace(job=LAST)

    def _enqueue(self, path: Path) -> None:
        if work := self.pending.get(path):
            if (done := self._ahead.get(work.key, self.done(work))) >= work.size and work.key in self._ahead:
                self._parked[work.key].append(path)
            else:
                heapq.heappush(self._queue, (work.job, self.order(work, done), path))

    def _take(self, held: Callable[[Work], bool]) -> list[Piece]:
        batch: list[Piece] = []
        room, share = self.batch_size, math.ceil(len(self.pending) / self.pool.depth)
        largest = LAST if len(self._running) < self.pool.depth - self.pool.spare else SMALL
        # A small job is not made to wait for a batch of a large one.
        while self._queue and self._queue[0][0] <= largest and room > 0 and len(batch) < share:
            if batch and self._queue[0][0] > max(8 * batch[0].work.job, self.batch_size):
                break
            job, _, path = entry = heapq.heappop(self._queue)
            if not (work := self.pending.get(path)) or work.job != job or not self._is_open(work):
                continue
            start = self._ahead.get(work.key, self.done(work))
            if work.key in self._flying or start >= work.size:
                self._parked[work.key].append(path)
            elif held(work):
                self._held.add(path)
            elif not self.ready(work):
                self._early.add(path)
            elif stored := self.stored(work):
                self._keep(stored, work)
            elif (suspect := self.attempts[work.key] == ATTEMPTS - 1) and batch:
                heapq.heappush(self._queue, entry)
                break
            else:
                batch.append(Piece(work, start, end := self.end_of_piece(work, start)))
                self._flying.add(work.key)
                room = 0 if suspect else room - (end - start)  # A last attempt is made alone.
        return batch

    def _settle(self, piece: Piece, made: Any) -> None:
        work = piece.work
        if not isinstance(made, Exception):
            if self.is_whole(work, made):
                self._keep((piece, made), work)
                self._ahead[work.key] = piece.end
                self.finished += piece.end - piece.start
            self.attempts.pop(work.key, None)
            return
        self.attempts[work.key] += 1
        is_permanent = isinstance(made, Refused) and not isinstance(made, Truncated)
        if is_permanent or self.attempts[work.key] >= ATTEMPTS:
            self._keep(PutFailure(work.key, f"{self.activity} failed: {made}"[:500]), work)
            self._ahead[work.key] = work.size
            del self.attempts[work.key]

    def _keep(self, result: AnyOp | tuple[Piece, Any], work: Work | None = None) -> None:
        self._oldest = self._oldest if self._results else time.monotonic()
        self._busy_since = min(self._busy_since, self._oldest)
        self._results.append(result)
        self._uncommitted += [work] if work else []
