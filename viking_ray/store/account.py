"""One account's log: following it, and committing to it.

Invariant: a change has happened exactly when its record exists. Record n + 1 is made with put-if-absent, by a writer
that validated against records 1 to n. A writer that loses the race reads what it missed and validates again, so any
number of processes may share a store without locks or leases.

Records up to the floor may be erased, and their names taken again by a writer that was paused. So neither a record nor
its absence is believed, and no record is acknowledged, unless it is known to lie above the floor.

A writer whose plan is slow would lose every race to a busy one. So it commits a reservation: a record with no ops,
which asks other writers to wait for the next record. A reservation is only advice, and no invariant depends on it.
"""

import math
import random
import struct
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from itertools import count, takewhile
from typing import Any, NamedTuple, TypeVar

import msgspec
from cachetools import FIFOCache

from viking_ray.errors import DeadlineExceeded, FailedPrecondition, Unavailable, VikingError
from viking_ray.store import checkpoints, floors, tree
from viking_ray.store.blobs import Blobs, Pack, Staged, Stager
from viking_ray.store.checkpoints import Result
from viking_ray.store.failures import Contended, Erased, Full, add_rollback
from viking_ray.store.floors import Floors
from viking_ray.store.footprints import Footprint
from viking_ray.store.heads import find_last_record_number, write_head_marker
from viking_ray.store.objects import ID, Objects, damaged, seal
from viking_ray.store.records import AnyOp, Change, ClosePack, PutBlob, Record
from viking_ray.store.reserve import ReserveAccess, use_reserve
from viking_ray.store.state import State, birth, blobs_of

R = TypeVar("R")
_TRAILER = struct.Struct("<Q")  # Where the record starts, behind the blobs that ride with it.
RESULTS, RESULT_SECONDS = 10_000, 3600  # How many changes, and for how long, a repeat is known as one.
AHEAD = 200  # The most records that wait to be applied.
RECORD_WEIGHT = 100  # Fetching a record takes as long as applying so many ops.
COMMIT_TIMEOUT_SECONDS, MIN_COMMIT_ATTEMPTS = 20, 5  # A commit that keeps losing races fails once both are reached.
SLOW_PLAN_SECONDS = 0.02  # A faster plan is about as likely to win a race as its reservation.
MAX_RESERVATION_SECONDS, RESERVATION_POLL_SECONDS = 30, 0.05
CHECKPOINT_BYTES_PER_ENTRY = 1024  # An upper estimate, for a file, a directory or a live message.


class Draft:
    """A change being planned. `state` shows the ops so far, and those of the changes ahead of it in the record."""

    def __init__(self, key: str, state: State, pack: Pack, blobs: Blobs, time: float, account: str = "") -> None:
        self.key, self.state, self.pack, self.time, self._blobs = key, state, pack, time, blobs
        self._account = account
        self.ops: list[AnyOp] = []
        self.user = ""  # Whose change it is.
        self.reserve_access = ReserveAccess.NONE  # How much reserved disk space its record may use.
        self.stagers: list[Stager] = []

    def do(self, op: AnyOp) -> None:
        self.require(blobs_of(op))
        self.state = self.state.apply(op, self.time)
        self.ops.append(op)

    def require(self, blobs: Iterable[bytes]) -> None:
        if not all(key in self.state.blobs for key in blobs):
            raise Erased("Its content was removed, and erased by a vacuum, while it was being stored. Retry it.")

    def close_packs(self, staged: Staged) -> None:
        for name in dict.fromkeys(blob.location.object for blob in staged.packed):
            if name in self.state.closed or birth(name) < self.state.fence:
                raise Erased(f"A vacuum took {name} for abandoned. Retry; if it recurs, check this machine's clock.")
            self.do(ClosePack(name))

    def attach(self, staged: Staged) -> None:
        self.close_packs(staged)
        for blob in staged.packed:
            if blob.key not in self.state.blobs:
                self.do(blob)
        for key, frame in staged.inline.items():
            if key not in self.state.blobs:
                self.do(PutBlob(key, self.pack.add(frame)))

    def stager(self) -> Stager:
        """For what can only be made from the state that is being changed."""
        self.stagers.append(Stager(self._blobs.objects, self._account, self.state.blobs, fence=self.state.fence))
        return self.stagers[-1]

    def read(self, key: bytes) -> bytes:
        location = self.state.blobs[key]
        if isinstance(location, tuple):
            return b"".join(self.read(part_key) for part_key in self.state.blobs.get_part_keys(key))
        if location.object == self.pack.name:
            return self._blobs.opened(bytes(self.pack.data[location.start : location.end]), location)
        return self._blobs.cached(location)


class _Waiting(NamedTuple):
    key: str
    plan: Callable[[Draft], Any]
    outcome: Future[Any]


class _Reservation(NamedTuple):
    number: int = 0  # Of its record.
    key: str = ""
    deadline: float = 0  # By this process's monotonic clock.


class Account:
    def __init__(self, objects: Objects, name: str, store_id: bytes | None = None) -> None:
        self.objects, self.name, self.blobs = objects, name, Blobs(objects)
        self.folder = objects.folder(name)
        self.state, self.floors = State(), Floors(objects, self.folder)
        self._results = FIFOCache[str, Result](RESULTS)
        self._ahead: dict[int, Record] = {}  # Fetched, and not yet applied.
        self.footprints: list[Footprint] = []  # Of the last records that were fetched.
        self._waiting: deque[_Waiting] = deque()
        self._looking, self._writing = threading.RLock(), threading.Lock()
        self._looks = self._floor_seen = 0
        self.store_id, self._identified = store_id, -math.inf
        self._failure: Unavailable | None = None  # Of the last look.
        self._plan_ended = 0.0  # When the last attempt to commit had run its plans.
        self._reservation, self._own_reservation_key = _Reservation(), uuid.uuid4().hex
        last_number = find_last_record_number(objects, self.folder)  # Before the look, which must reach it.
        if self.look().number < last_number:
            problem = f"is missing, though the log had reached record {last_number}"
            raise damaged(self._record_name(self.state.number + 1), problem)
        self._marked_number = self.state.number  # No head marker is written until the log grows past it.

    def look(self) -> State:
        """The state with every write that was acknowledged before this call, by any process."""
        with self._fetched(peeking=False):
            return self.catch_up()

    def peek(self) -> int:
        """As `look`, but new records are only fetched, not applied. Returns the last one's number."""
        with self._fetched(peeking=True):
            return self.state.number + len(self._ahead)

    def catch_up(self) -> State:
        """Apply the records that were fetched. It takes no lock that a peek needs for more than a moment."""
        while record := self._ahead.get((state := self.state).number + 1):
            for change in record.changes:
                for op in change.ops:
                    state = state.apply(op, record.time)
            with self._looking:
                if self.state.number < record.number:
                    self._adopt(record, state)
        return self.state

    @contextmanager
    def _fetched(self, peeking: bool) -> Iterator[None]:
        arrived = self._looks
        with self._looking:
            if self._looks <= arrived + 1:  # Otherwise a look began after this call did, and has ended.
                try:
                    self._check_same_store()
                    while self._fetch():
                        if not peeking or len(self._ahead) > AHEAD:
                            self.catch_up()
                    self._failure = None
                except Unavailable as error:  # It is shared too: in an outage, callers must not each wait their turn.
                    self._failure = error
                self._looks += 1
            if self._failure:
                raise copy(self._failure)
            yield

    def snapshot(self) -> tuple[State, list[tuple[str, Result]]]:
        """What a checkpoint holds."""
        self.look()
        with self._looking:
            state, results, oldest = self.state, list(self._results.items()), time.time() - RESULT_SECONDS
        return state, list(takewhile(lambda each: each[1].time > oldest, reversed(results)))[::-1]

    def has_record(self, number: int) -> bool:
        return self.objects.get(self._record_name(number), 0, 1) is not None

    def growth(self) -> Callable[[], bool]:
        """Tells, without keeping the tree, whether the log has grown since."""
        objects, name = self.objects, self._record_name(self.state.number + 1)
        return lambda: objects.get(name, 0, 1) is not None

    def read(self, state: State, key: bytes) -> bytes:
        return self.blobs.read(state.blobs[key])

    def stager(self) -> Stager:
        """If the enclosing `starting_again` operation fails, the packs that it has not committed are deleted."""
        stager = Stager(self.objects, self.name, self.state.blobs, fence=self.state.fence)
        add_rollback(lambda error: self.discard_packs(stager.pack_names, error))
        return stager

    def discard_packs(self, pack_names: Collection[str], error: Exception | None = None) -> None:
        """Delete those that were not committed, once their operation has succeeded or has failed with `error`.

        After an outage a commit may still be in flight, so its packs are left to the vacuum. So are any that cannot be
        deleted now.
        """
        if not pack_names or type(error) in (Unavailable, DeadlineExceeded):
            return
        is_final = error is None or isinstance(error, Erased | Contended)
        if isinstance(error, VikingError) and not isinstance(error, FailedPrecondition):  # That one may be storage's.
            is_final |= error.status < 500
        with suppress(VikingError):
            open_packs = _filter_open_packs(self.look(), pack_names)
            # A pack whose put failed needs no record. On a full disk, each one would use up some of the reserve.
            open_packs = [name for name in open_packs if self.objects.get(name, 0, 1) is not None]
            if open_packs and not is_final:  # Closing them first stops a commit that is in flight.
                open_packs = self.commit(uuid.uuid4().hex, partial(_close_open_packs, pack_names=open_packs))
            for name in open_packs:
                self.objects.delete(name)

    def mark_head(self) -> None:
        """Store how far the log has grown, so that the loss of its newest records is detected at the next start."""
        number = self.state.number
        if number > self._marked_number and not self.objects.read_only:
            with self._looking:
                self._identified = -math.inf  # A marker in a store that replaced this one would be a false alarm.
                self._check_same_store()
            write_head_marker(self.objects, self.folder, number)
            self._marked_number = number

    def commit(self, key: str, plan: Callable[[Draft], R]) -> R:
        """Run `plan` on the latest state and make its ops durable, all or none. It may run more than once.

        Whoever gets the lock commits every change that is waiting, in one record.
        """
        self.objects.check_writable()
        mine = _Waiting(key, plan, Future())
        self._waiting.append(mine)
        with self._writing:
            if not mine.outcome.done():
                self._commit_group([self._waiting.popleft() for _ in range(len(self._waiting))])
        result, has_packs = mine.outcome.result()
        if has_packs:  # Without a marker, a pack whose record was lost looks like one that a crash left.
            with suppress(VikingError):
                self.mark_head()
        return result

    def _commit_group(self, group: list[_Waiting]) -> None:
        """Give each change its result or its error."""
        try:
            self._retry_commit(group)
        except Exception as error:
            for waiting in group:
                if isinstance(error, Full) and len(group) > 1:  # Alone, a removal may use the reserve.
                    self._commit_group([waiting])
                elif not waiting.outcome.done():
                    waiting.outcome.set_exception(error)

    def _retry_commit(self, group: list[_Waiting]) -> None:
        deadline, plan_seconds = time.monotonic() + COMMIT_TIMEOUT_SECONDS, math.inf
        for attempt in count(1):
            state = self.look()
            if self._is_reserved(state):
                self._wait_for_reservation()
            else:
                started = time.monotonic()
                if self._try_commit(group, state):
                    return
                plan_seconds = min(plan_seconds, self._plan_ended - started)
            if attempt >= MIN_COMMIT_ATTEMPTS and time.monotonic() > deadline:
                self._resolve_applied_changes(group)
                raise Contended(
                    f"Another process committed to this account first, {attempt} times in a row, so this change was "
                    "not applied. Retry it, or split it into smaller changes."
                )
            if attempt > 1 and SLOW_PLAN_SECONDS < plan_seconds < math.inf:
                self._reserve_next_record(min(2 * plan_seconds + 0.5, MAX_RESERVATION_SECONDS), deadline)
            elif attempt > 1:
                _back_off(attempt)

    def _resolve_applied_changes(self, group: list[_Waiting]) -> None:
        """Give their stored results to the changes that are in the log, such as one whose record the floor passed."""
        self.look()
        for key, _, outcome in group:
            if earlier := self._results.get(key):
                outcome.set_result((msgspec.msgpack.decode(earlier.encoded), False))

    def _is_reserved(self, state: State) -> bool:
        """Whether another writer has asked for the record after `state`."""
        number, key, deadline = self._reservation
        return number == state.number and key != self._own_reservation_key and time.monotonic() < deadline

    def _wait_for_reservation(self) -> None:
        reservation = self._reservation
        for _ in range(math.ceil(MAX_RESERVATION_SECONDS / RESERVATION_POLL_SECONDS)):
            time.sleep(RESERVATION_POLL_SECONDS)
            if time.monotonic() >= reservation.deadline or self.look().number != reservation.number:
                return

    def _reserve_next_record(self, duration_seconds: float, deadline: float) -> None:
        """Commit a reservation, unless another writer has one. It gives up at `deadline`."""
        for attempt in count(1):
            if self._is_reserved(state := self.look()):
                return
            self._own_reservation_key = uuid.uuid4().hex
            record = Record(state.number + 1, time.time(), [Change(self._own_reservation_key, [], duration_seconds)])
            pack = Pack(self._record_name(record.number), self.objects.encrypt)
            if self._create_record(record, pack, ReserveAccess.REMOVAL) or time.monotonic() > deadline:
                return
            _back_off(attempt)

    def _try_commit(self, group: list[_Waiting], state: State) -> bool:
        number, now, known = state.number + 1, time.time(), self._results
        pack = Pack(self._record_name(number), self.objects.encrypt)
        changes: list[Change] = []
        results: dict[str, Any] = {}
        refusals: dict[str, Exception] = {}
        drafts: list[Draft] = []
        reserve_access = ReserveAccess.CHECKPOINT
        for key, plan, _ in group:
            if earlier := known.get(key):
                results[key] = msgspec.msgpack.decode(earlier.encoded)
            elif key not in results and key not in refusals:
                draft, size = Draft(key, state, pack, self.blobs, now, self.name), len(pack.data)
                try:
                    results[key] = plan(draft)
                except Exception as error:
                    refusals[key] = error
                    del pack.data[size:]
                    self._delete_packs_of([draft])
                    continue
                drafts.append(draft)
                if draft.ops:
                    changes.append(Change(key, draft.ops, results[key], draft.user))
                    reserve_access = min(reserve_access, _get_reserve_access(draft, state))
                state = draft.state
        self._plan_ended = time.monotonic()
        if changes:
            if self.objects.reserve:
                entry_count = state.root.files + state.root.directories + len(state.messages)
                self.objects.reserve.expect_checkpoint(CHECKPOINT_BYTES_PER_ENTRY * entry_count)
            record = Record(number, now, changes)
            try:
                created = self._create_record(record, pack, reserve_access)
            except Full:
                if self.objects.local and not self.has_record(number):  # No put to a disk is still in flight.
                    self._delete_packs_of(drafts)
                raise
            if (self.floors.read() if created else self.floors.recent()).number >= number:
                self._check_knowable(number, changes[0].key)
                return False
            if not created:
                self._delete_packs_of(drafts)
                return False
            with self._looking:
                if self.state.number < number:
                    self._adopt(record, state)
        keys_with_packs = {change.key for change in changes if any(type(op) is ClosePack for op in change.ops)}
        for key, _, outcome in group:
            if key in refusals:
                outcome.set_exception(refusals[key])
            else:
                outcome.set_result((results[key], key in keys_with_packs))
        return True

    def _create_record(self, record: Record, pack: Pack, reserve_access: ReserveAccess) -> bool:
        start = pack.add(seal(msgspec.msgpack.encode(record))).start
        with use_reserve(reserve_access):
            return self.objects.create(pack.name, bytes(pack.data) + _TRAILER.pack(start))

    def _delete_packs_of(self, drafts: list[Draft]) -> None:
        """Delete the packs that these plans wrote themselves. No record refers to them, and none will."""
        with suppress(VikingError):
            for draft in drafts:
                for stager in draft.stagers:
                    for name in stager.pack_names:
                        self.objects.delete(name)

    def _check_knowable(self, number: int, key: str) -> None:
        """The floor passed this record as it was put. The results in the checkpoint say whether the put counted."""
        self.look()
        with self._looking:
            if key not in self._results and all(result.number >= number for result in self._results.values()):
                raise Unavailable("This change was held up so long that its fate is unknown. Read, then retry it.")

    def _check_same_store(self) -> None:
        """A folder that was restored, unmounted or is another machine's would give wrong answers, and lose writes."""
        if (now := time.monotonic()) >= self._identified + floors.TRUST_SECONDS:
            if (found := self.objects.get(ID)) != (self.store_id or found):
                raise FailedPrecondition(
                    "The store was replaced or removed while it was open, or a machine of the cluster does not see it. "
                    "Restart, with the store on S3 or on a mount that every machine has."
                )
            self.objects.check_key(found)
            self.store_id, self._identified = found, now if found else -math.inf

    def _fetch(self) -> bool:
        last = self.state.number + len(self._ahead)
        data = self.objects.get(name := self._record_name(last + 1))
        if (floor := self.floors.recent()).index != self._floor_seen:
            self._floor_seen = floor.index
            self.blobs.uncache_erased(self.floors)
        if floor.number > last:
            state, results = checkpoints.load(self.floors, self.state)
            known = FIFOCache[str, Result](RESULTS)
            known.update(results)
            self._results, self.state, self._ahead = known, state, {}
        elif data is None:
            return False
        else:
            record = self._ahead[last + 1] = decode_record(self.objects, data, name)
            self.footprints = [*self.footprints[-AHEAD:], Footprint.of(record)]
        return True

    def _adopt(self, record: Record, state: State) -> None:
        for change in record.changes:
            if not change.ops:
                self._reservation = _Reservation(record.number, change.key, time.monotonic() + change.result)
                continue
            # Results name URIs, which must not outlast their user. "" stands for every user.
            if (erased := getattr(change.ops[0], "erased_user", None)) is not None:
                for key in [key for key, result in self._results.items() if erased in ("", result.user)]:
                    del self._results[key]
            encoded = msgspec.msgpack.encode(change.result)
            self._results[change.key] = Result(record.number, record.time, encoded, change.user)
        weight = state.weight + RECORD_WEIGHT + sum(len(change.ops) for change in record.changes)
        self.state = msgspec.structs.replace(
            state, number=record.number, weight=weight, swept=state.swept or record.time
        )
        self._ahead.pop(record.number, None)

    def _record_name(self, number: int) -> str:
        return f"{self.folder}/log/{number:020}"


def _back_off(attempt: int) -> None:
    time.sleep(random.uniform(0, 0.001 * 2 ** min(attempt, 5)))


def _get_reserve_access(draft: Draft, before: State) -> ReserveAccess:
    """A change that shrinks the tree, or deletes a user or the account, is a removal."""
    is_smaller = sum(tree.totals(draft.state.root)[:2]) < sum(tree.totals(before.root)[:2])
    if is_smaller or draft.state.erasures > before.erasures:
        return max(draft.reserve_access, ReserveAccess.REMOVAL)
    return draft.reserve_access


def _filter_open_packs(state: State, pack_names: Iterable[str]) -> list[str]:
    return [name for name in pack_names if name not in state.closed and birth(name) >= state.fence]


def _close_open_packs(draft: Draft, pack_names: Iterable[str]) -> list[str]:
    draft.reserve_access = ReserveAccess.CHECKPOINT
    open_packs = _filter_open_packs(draft.state, pack_names)
    for name in open_packs:
        draft.do(ClosePack(name))
    return open_packs


def decode_record(objects: Objects, data: bytes, name: str) -> Record:
    (start,) = _TRAILER.unpack(data[-_TRAILER.size :].ljust(_TRAILER.size))
    try:
        record = msgspec.msgpack.decode(objects.unseal(data[start : -_TRAILER.size], name, start), type=Record)
    except msgspec.ValidationError as error:
        raise FailedPrecondition(f"{name} was written by a later release ({error}). Upgrade viking-ray.") from None
    if not name.endswith(f"{record.number:020}"):
        raise damaged(name, f"holds record {record.number}")
    return record
