"""Rebuilding an account's state from whatever is intact of its checkpoints and its log."""

import os
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec import DecodeError, msgpack
from msgspec.structs import replace

from viking_ray import uris
from viking_ray.catalog import tasks
from viking_ray.errors import Damaged, NotFound
from viking_ray.store import checkpoints, tree
from viking_ray.store import records as op
from viking_ray.store.account import decode_record
from viking_ray.store.floors import Floors
from viking_ray.store.heads import find_last_record_number, list_numbers
from viking_ray.store.objects import Objects
from viking_ray.store.state import State
from viking_ray.store.tree import Directory, File
from viking_ray.upkeep.scanning import MAX_GAP_BYTES, read_object, scan_frames

_UNDONE = (
    "Files may be missing or at an older version, and files, users and secrets that were removed then may be back."
)


class Loss(NamedTuple):
    subject: str  # A URI, an object's name, or a user.
    problem: str


class Replay:
    """The state is complete only if there is no loss. Otherwise it may refer to blobs and entries that it lacks."""

    def __init__(self, objects: Objects, account: str) -> None:
        self._objects, self._prefix = objects, objects.folder(account)
        self._floors = Floors(objects, self._prefix)
        self.state = State()
        self.losses: list[Loss] = []
        self.damaged_records: set[str] = set()
        self.dropped_keys: set[bytes] = set()  # By a vacuum, in the records that were replayed.
        self.is_tree_incomplete = False
        self._gap_count = 0
        self._unconfirmed_users: set[str] = set()  # Whose key a lost record may have revoked.
        self._record_time = 0.0

    def run(self) -> None:
        checkpoint_numbers = list_numbers(self._objects, f"{self._prefix}/checkpoints")
        newest_checkpoint = max([*checkpoint_numbers, self._find_floor_number()])
        for number in reversed(checkpoint_numbers):
            with suppress(Damaged):
                name = self._floors.checkpoint_name(number)
                self.state = checkpoints.decode(self._objects, read_object(self._objects, name), name, Directory())[0]
                break
        if self.state.number < newest_checkpoint:
            self._replay_records(newest_checkpoint)
            if self._gap_count:
                self._merge_damaged_checkpoint(newest_checkpoint)
        last_number = max(find_last_record_number(self._objects, self._prefix), newest_checkpoint)
        while read_object(self._objects, self._get_record_name(last_number + 1)):  # A listing may be stale.
            last_number += 1
        self._replay_records(last_number)
        self._revoke_unconfirmed_keys()

    def _find_floor_number(self) -> int:
        for index in reversed(list_numbers(self._objects, f"{self._prefix}/floors")):
            with suppress(Damaged):
                if floor := self._floors.at(index):
                    return floor.number
        return 0

    def _replay_records(self, last_number: int) -> None:
        numbers = {*list_numbers(self._objects, f"{self._prefix}/log"), last_number}
        for number in sorted(number for number in numbers if self.state.number < number <= last_number):
            if record := self._read_record(number):
                self._skip_records(number - 1, record.time)
                for change in record.changes:
                    self._apply_change(change, record.time)
                self.state, self._record_time = replace(self.state, number=number), record.time
        self._skip_records(last_number, 0)

    def _read_record(self, number: int) -> op.Record | None:
        stored = read_object(self._objects, name := self._get_record_name(number))
        with suppress(Damaged):
            return decode_record(self._objects, stored, name)
        for frame in scan_frames(self._objects, name, stored):
            if frame.end >= len(stored) - MAX_GAP_BYTES:  # Only the trailer may be damaged.
                with suppress(DecodeError):
                    if (record := msgpack.decode(frame.data, type=op.Record)).number == number:
                        return record
        self.damaged_records.add(name)
        return None

    def _skip_records(self, last_number: int, next_time: float) -> None:
        """Record the loss of any records between the state and `last_number`."""
        first_number = self.state.number + 1
        if first_number > last_number:
            return
        records = f"Records {first_number} to {last_number} are"
        if first_number == last_number:
            records = f"Record {first_number} is"
        start = _format_time(self._record_time, "the last checkpoint" if first_number > 1 else "the account's creation")
        problem = f"{records} lost, from between {start} and {_format_time(next_time, 'now')}. {_UNDONE}"
        self.losses.append(Loss(self._get_record_name(first_number), problem))
        self._gap_count += 1
        self._unconfirmed_users = set(self.state.users)
        self.state = replace(self.state, number=last_number)

    def _apply_change(self, change: op.Change, time: float) -> None:
        for deletion in self._infer_lost_deletions(change) if self._gap_count else ():
            self.state = self.state.apply(deletion, time)
        for fact in change.ops:
            if isinstance(fact, op.Sweep):
                self.dropped_keys.update(fact.dropped)
            elif isinstance(fact, op.PutBlob):
                self.dropped_keys.discard(fact.key)
            elif isinstance(fact, op.PutUser):
                self._unconfirmed_users.discard(fact.id)
            for adapted in self._adapt_op(fact) if self._gap_count else [fact]:
                with suppress(NotFound):  # A summary of an entry that is lost.
                    self.state = self.state.apply(adapted, time)

    def _infer_lost_deletions(self, change: op.Change) -> list[op.AnyOp]:
        """The deletions of users and of the account that `change` shows to have been in a lost record."""
        state, deletions = self.state, list[op.AnyOp]()
        for fact in change.ops:
            match fact:
                case op.Act(action="create_account"):
                    deletions.append(op.DropAccount())
                case op.PutUser() if state.users.get(fact.id, fact).incarnation != fact.incarnation:
                    deletions.append(op.DropUser(fact.id))
                case op.PutTask() if fact.kind in tasks.ERASURES and fact.id not in state.tasks:
                    owner = state.users.get(fact.path[-1]) if fact.path else state.account
                    if fact.status != "running" and owner and owner.created < fact.created:
                        deletions.append(op.DropUser(fact.path[-1]) if fact.path else op.DropAccount())
        return deletions

    def _adapt_op(self, fact: op.AnyOp) -> list[op.AnyOp]:
        """The ops to apply for `fact`, which was validated against records that are lost."""
        root = self.state.root
        match fact:
            case op.Move() if tree.get(root, fact.source) is None:
                problem = f"It was moved here from {uris.show(fact.source)}, which is lost."
                self.losses.append(Loss(uris.show(fact.target), problem))
                return [op.Remove(fact.target)]
            case op.PutDirectory() if isinstance(tree.get(root, fact.path), File):
                return [op.Remove(fact.path), fact]
            case op.Sweep():
                return [replace(fact, outdated=[path for path in fact.outdated if tree.get(root, path)])]
            case op.PutVectors(start=0):
                return [op.Forget(fact.key), fact]
        return [fact]

    def _merge_damaged_checkpoint(self, number: int) -> None:
        """Its intact frames take precedence over the state that the incomplete log has given."""
        name = self._floors.checkpoint_name(number)
        frames = (frame.data for frame in scan_frames(self._objects, name, read_object(self._objects, name)))
        fields, directories = checkpoints.decode_intact_frames(frames)
        root, lost_parts = self.state.root, []
        # Every directory is stored after those below it, and counts them.
        self.is_tree_incomplete = () not in directories or directories[()].directories != len(directories) - 1
        if self.is_tree_incomplete:
            lost_parts.append("the names of some or all files")
        else:
            root = Directory()
        for path in sorted(directories):
            old = tree.get(root, path)
            children = old.children.items() if isinstance(old, Directory) else ()
            subdirectories = {child_name: child for child_name, child in children if isinstance(child, Directory)}
            directory = replace(directories[path], children=Directory().children, files=0, directories=0, passages=0)
            for child_name, child in (subdirectories | dict(directories[path].children.items())).items():
                directory = tree.put(directory, (child_name,), child, 0)
            root = tree.put(root, path, directory, 0) if path else directory
        if fields is None:
            lost_parts.append("users, quotas, live sessions, secrets, relations, watches and vectors")
        else:
            self._unconfirmed_users = set()
        self.state, self.losses = replace(fields or self.state, root=root), []
        if lost_parts:
            problem = f"The checkpoint is damaged or missing, and with it {', and '.join(lost_parts)}. {_UNDONE}"
            self.losses.append(Loss(name, problem))

    def _revoke_unconfirmed_keys(self) -> None:
        for user in sorted(self.state.users.values(), key=lambda user: user.id):
            if user.digest and user.id in self._unconfirmed_users:
                self.state = self.state.apply(replace(user, digest=os.urandom(len(user.digest))), 0)
                problem = (
                    "The key is revoked, because a lost record may have revoked it. Check that this user should "
                    f"exist, with the role {user.role}, then give them a new key with `viking-ray admin`."
                )
                self.losses.append(Loss(f"user {user.id}", problem))

    def _get_record_name(self, number: int) -> str:
        return f"{self._prefix}/log/{number:020}"


def _format_time(time: float, default: str) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds") if time else default
