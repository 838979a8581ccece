"""Checkpoints, compaction and vacuum of one account. Any number may run at once, and stop at any step.

A round drops what two rounds running found unused, moves the live blobs out of every object that should go, and
publishes a checkpoint as the floor. A grace period later, what that floor does not keep is erased.
"""

import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, groupby
from typing import Any

from viking_ray.allocator import give_back_memory
from viking_ray.catalog import tasks
from viking_ray.config import Upkeep as Schedule
from viking_ray.errors import Damaged, FailedPrecondition, VikingError
from viking_ray.hosts import commit
from viking_ray.identity import Identity
from viking_ray.index.shelf import Shelf
from viking_ray.store import checkpoints, floors, uploads
from viking_ray.store.account import Account
from viking_ray.store.blobs import PACK_BYTES, Stager, by_object, in_log
from viking_ray.store.disk import DRAFT
from viking_ray.store.failures import Erased, Full
from viking_ray.store.floors import Floor
from viking_ray.store.reserve import ReserveAccess, use_reserve
from viking_ray.store.state import State, birth
from viking_ray.upkeep import sweeping

ABANDONED_SECONDS = 24 * 3600  # An import may take this long to commit a pack.
MOVED = "m"  # Ends the name of a vacuum's own packs, which the next round need not wait for.
SMALL_BYTES, SMALL_PACKS = PACK_BYTES // 8, 8  # More small packs than this are merged.
THOROUGH_ROUNDS = 24  # One round in so many also rewrites the large packs that have little waste.
REPLAY_WEIGHT = 50_000  # With two for each file, how far the log may run ahead of its checkpoint.
HEAD_MARKER_SECONDS = 30  # How often a running worker writes a head marker, if the log has grown.
FOLDERS = ("log", "packs", "checkpoints", "floors", "heads")
log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, account: Account, commit: Callable[..., Any], schedule: Schedule) -> None:
        self._account, self._commit, self._grace = account, commit, schedule.grace_seconds
        self._objects, self._folder = account.objects, account.folder
        self._period = max(schedule.interval_seconds, schedule.grace_seconds)
        self._pause = min(schedule.interval_seconds / 4, 5)
        self._thread, self._ended = threading.Thread(), threading.Event()
        self._run_at, self._round_at = time.monotonic() + self._pause, 0.0
        self._erased = 0  # The last floor whose garbage is gone.
        self._ending = False
        self._mark_at = time.monotonic() + HEAD_MARKER_SECONDS
        self.due = 0.0  # When it next has work, if the log does not grow. 0 until a run has succeeded.
        self.damage: list[Damaged] = []  # What the last round could not move, and so cannot be erased.

    @classmethod
    def alone(cls, account: Account, schedule: Schedule) -> "Upkeep":
        """For a process with no catalog."""
        return cls(account, lambda *change: commit(account, uuid.uuid4().hex, *change), schedule)

    def tick(self) -> None:
        if not self._thread.is_alive() and time.monotonic() >= self._run_at:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def end(self) -> None:
        """Scripts may never stay open long enough for upkeep. So what has been left a whole period is done now."""
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()
        state, floor, now = self._account.state, self._account.floors.recent(), time.time()
        unswept = (state.number > floor.number or state.dying) and abs(now - state.swept) > 2 * self._period
        unerased = abs(now - floor.time) > self._grace + self._period and self._account.has_record(floor.number)
        if unswept or unerased or self._is_long() or tasks.erasures(self._account.look()):
            self._ending = True
            self._ended.clear()
            self._run()

    def vacuum(self) -> tuple[int, int]:
        """All of it, now. Returns how many objects it erased, and their bytes."""
        try:
            for _ in range(2):
                while not (self.compact(thorough=True) or self._ended.is_set()):
                    pass
        except Full:
            return self._vacuum_full_disk()
        else:
            return self.erase(0)
        finally:
            uploads.expire(self._objects, self._account.name)

    def checkpoint(self) -> None:
        """If a start would have too much to replay."""
        if self._is_long():
            self._publish_checkpoint()

    def compact(self, thorough: bool = False) -> bool:
        """False if another process was quicker. Its round may have begun before a deletion."""
        state, now, cycle = self._account.look(), time.time(), THOROUGH_ROUNDS * self._period
        thorough = thorough or now // cycle != state.swept // cycle
        sizes, unused = self._list("packs"), sweeping.survey(state, now)
        old = [birth(name) for name in (*sizes, *state.closed) if birth(name) < now - ABANDONED_SECONDS]
        fence = max(old, default=-1) + 1
        abandoned = [name for name in sizes if name not in state.closed and self._is_abandoned(name, state, now)]
        changed = state.number > self._account.floors.read().number or fence > state.fence
        if not (changed or unused.doomed or unused.dying or abandoned or self._to_move(sizes, thorough)):
            return True
        if not self._commit(sweeping.sweep, unused, abandoned, fence):
            return False
        self.damage = []
        with suppress(Erased):  # A later round, in another process, has taken over.
            self._move(self._to_move(self._list("packs"), thorough))
        if not self._ended.is_set():
            self._publish_checkpoint()
        return True

    def erase(self, grace: float) -> tuple[int, int]:
        """What the newest floor that is older than `grace` does not keep, and what killed writers left."""
        floor = self._account.floors.read()
        while floor.index > self._erased and abs(time.time() - floor.time) < grace:
            floor = self._account.floors.at(floor.index - 1) or Floor()
        if grace and floor.index <= self._erased:
            return 0, 0
        newest, keep = self._account.floors.keep(floor)
        if newest != floor:  # Another process has erased more than that.
            return 0, 0
        found = {name: size for folder in FOLDERS for name, size in self._list(folder).items()}
        names = [name for name in found if keep.erases(name)]
        names += [name for name in found if DRAFT.fullmatch(name.rpartition("/")[2])]  # A live writer tries again.
        if names and self._ended.wait(floors.ERASE_SECONDS):
            return 0, 0
        refusals: list[FailedPrecondition] = []

        def delete_object(name: str) -> None:
            try:
                if not self._ended.is_set():
                    self._objects.delete(name)
            except FailedPrecondition as error:  # One object that may not be deleted does not keep the others.
                refusals.append(error)

        with ThreadPoolExecutor(8) as pool:
            each = map if self._ending else pool.map  # An interpreter that is exiting starts no thread.
            list(each(delete_object, names))
        if self._objects.reserve:
            self._objects.reserve.refill()
        self._account.blobs.uncache_erased(self._account.floors)
        self._erased = floor.index
        if refusals:
            raise refusals[0]
        return len(names), sum(found[name] for name in names)

    def _vacuum_full_disk(self) -> tuple[int, int]:
        """Vacuum in steps that fit in the reserve. Each erases what it has moved, which makes space for the next."""
        uploads.expire(self._objects, self._account.name)
        erased = [self.erase(0)]
        for _ in range(2):  # Before anything is moved, so that no removed blob is copied.
            while not self._commit(sweeping.sweep, sweeping.survey(self._account.look(), time.time()), [], 0):
                pass
        self.damage, sizes = [], self._list("packs")
        live_bytes = self._to_move(sizes, thorough=True)
        # Those that free the most space for each byte copied come first.
        names = sorted(live_bytes, key=lambda name: live_bytes[name] / max(sizes.get(name, 0), live_bytes[name]))
        pending = {name: live_bytes[name] for name in names}
        while not self._ended.is_set():
            self._publish_checkpoint()
            erased.append(self.erase(0))
            if not pending:
                break
            for name in self._move_first_that_fit(pending):
                del pending[name]
        return sum(object_count for object_count, _ in erased), sum(byte_count for _, byte_count in erased)

    def _move_first_that_fit(self, pending: dict[str, int]) -> list[str]:
        """Move as many objects from the start of `pending` as the disk has space for, and return their names."""
        names, object_count, moved = list(pending), len(pending), set[str]()
        while True:
            batch = names[:object_count]
            try:
                with use_reserve(ReserveAccess.COMPACTION), suppress(Erased):
                    self._move({name: pending[name] for name in batch}, moved)
                return batch
            except Full:
                if moved:
                    return list(moved)
                if len(names) == 1:
                    raise
                if object_count == 1:  # It may fit once others have been erased.
                    del names[0]
                object_count = max(object_count // 2, 1)

    def _publish_checkpoint(self) -> None:
        checkpoints.publish(self._account.floors, *self._account.snapshot())

    def _is_abandoned(self, open_pack: str, state: State, now: float) -> bool:
        """Whether to close a pack that the fence will not close in time."""
        if open_pack.endswith(MOVED):
            return True
        if birth(open_pack) < max(now + ABANDONED_SECONDS, state.fence):
            return False
        modified = self._objects.get_modified_time(open_pack)  # Its name has the time of a clock that was ahead.
        return modified is not None and abs(now - modified) > ABANDONED_SECONDS

    def _run(self) -> None:
        started, pause, self.due = time.thread_time(), self._pause, 0
        try:
            if time.monotonic() >= self._mark_at:
                self._mark_at = time.monotonic() + HEAD_MARKER_SECONDS
                self._account.look()
                self._account.mark_head()
            if erasures := tasks.erasures(self._account.state):
                self._erase_deleted(erasures)
            if self._account.floors.recent().index > self._erased:
                self.erase(self._grace)
            if abs(time.time() - self._account.look().swept) >= self._period and time.monotonic() >= self._round_at:
                try:
                    self.compact()
                except Full:
                    self._vacuum_full_disk()
                give_back_memory()
                # An idle store's round commits nothing. A listing may have been stale, so it erases once more.
                self._round_at, self._erased = time.monotonic() + self._period, max(self._erased - 1, 0)
                uploads.expire(self._objects, self._account.name)
            self.checkpoint()
            now, floor = time.time(), self._account.floors.recent()
            next_round = now + self._period - (now - self._account.state.swept) % self._period
            self.due = min(next_round, floor.time + self._grace) if floor.index > self._erased else next_round
        except Exception as error:
            log.warning("Upkeep is waiting: %s", error, exc_info=not isinstance(error, VikingError))
            pause *= 6
        self._run_at = time.monotonic() + max(pause, 5 * (time.thread_time() - started))

    def _erase_deleted(self, erasures: list[str]) -> None:
        """A deleted user or account does not wait for the rounds."""
        error = ""
        try:
            self.vacuum()
            self._discard_uploads(erasures)
        except FailedPrecondition as refusal:
            error = f"Some of it could not be erased. {refusal} Then run `viking-ray vacuum`."
        for shelf in (Shelf(self._account, table) for table in ("files", "directories")):
            for name in shelf.names():  # Its shards may not be loaded, and so would not purge them.
                self._objects.cache.discard(name)
        if not self._ended.is_set():
            if self.damage:
                error = f"Some of it may be left in damaged objects. {self.damage[0]}"
            self._commit(tasks.end_all, dict.fromkeys(erasures, error))

    def _discard_uploads(self, erasures: list[str]) -> None:
        """The call that deleted their owner has tried this too, but may have failed. A new owner's uploads stay."""
        state = self._account.look()
        if state.account.deleted:
            uploads.discard_account(self._objects, self._account.name)
        for task in filter(None, map(state.tasks.get, erasures)):
            if task.path and task.path[-1] not in state.users:
                uploads.discard_all(self._objects, Identity(self._account.name, task.path[-1]))

    def _is_long(self) -> bool:
        state = self._account.state
        return state.weight - self._account.floors.recent().weight > REPLAY_WEIGHT + 2 * state.root.files

    def _to_move(self, sizes: dict[str, int], thorough: bool) -> dict[str, int]:
        """The log's objects, and the packs that are worth rewriting, with their live bytes."""
        live = Counter[str]()
        for _, location in self._account.look().blobs.entries():
            live[location.object] += location.end - location.start
        small = {name for name in live if sizes.get(name, SMALL_BYTES) < SMALL_BYTES}

        def is_due(name: str) -> bool:
            waste = sizes.get(name, 0) - live[name]
            if name in small:
                return waste > 0 or len(small) > SMALL_PACKS
            return in_log(name) or waste > (0 if thorough else sizes.get(name, 0) / 4)

        return {name: live[name] for name in sorted(live) if is_due(name)}

    def _move(self, objects: dict[str, int], moved: set[str] | None = None) -> None:
        """A pack's worth at a time. Each takes a pass over the state, so a large state gets more at a time.

        The names of the objects that are done are added to `moved`.
        """
        account = self._account
        share = PACK_BYTES * (1 + account.state.root.files // 50_000)
        ends = dict(zip(objects, accumulate(objects.values()), strict=True))
        for names in (set(group) for _, group in groupby(objects, lambda name: ends[name] // share)):
            stager = Stager(self._objects, account.name, (), MOVED, account.state.fence)
            entries = account.state.blobs.entries()
            try:
                for name, blobs in by_object(each for each in entries if each[1].object in names).items():
                    if self._ended.is_set():
                        return
                    try:
                        for key, frame in account.blobs.frames(name, blobs):
                            stager.add_frame(key, frame)
                    except Damaged as error:  # It stays where it is, and does not hold up the rest.
                        log.warning("%s", error)
                        self.damage.append(error)
                self._commit(sweeping.relocate, stager.finish(0))
            except Full as error:
                account.discard_packs(stager.pack_names, error)
                raise
            if moved is not None:
                moved |= names

    def _list(self, folder: str) -> dict[str, int]:
        folder = f"{self._folder}/{folder}"
        return {f"{folder}/{name}": size for name, size in self._objects.sizes(folder).items()}
