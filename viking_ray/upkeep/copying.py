"""Backup and restore. A backup is itself a store: for each account, one checkpoint and the blobs that it refers to."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace
from rpds import HashTrieSet

from viking_ray.config import Encryption
from viking_ray.errors import AlreadyExists, InvalidArgument
from viking_ray.store import checkpoints, keys
from viking_ray.store.account import Account, Draft
from viking_ray.store.blobs import Blobs, Pack, Stager, by_object
from viking_ray.store.failures import Erased
from viking_ray.store.floors import Floors
from viking_ray.store.objects import INCOMPLETE, Objects, seal
from viking_ray.store.packed import Locations
from viking_ray.store.reach import Reach
from viking_ray.store.records import PutBlob
from viking_ray.store.state import State
from viking_ray.upkeep import sweeping


def copy(source: Objects, target: Objects, encryption: Encryption | None = None) -> dict[str, int]:
    """With `encryption`, the copy gets new keys under that root key. Returns how many files each account has."""
    source.check_exists()
    names = source.accounts()
    with create_store(source, target, encryption):
        return {name: _copy_account(Account(source, name), target) for name in names}


@contextmanager
def create_store(source: Objects, target: Objects, encryption: Encryption | None) -> Iterator[None]:
    """Make an empty store at `target` for a copy of `source`. Nothing opens it unless the block completes."""
    if f"{target.url}/".startswith(f"{source.url.rstrip('/')}/accounts/"):
        raise InvalidArgument("The target is among the store's own objects. Name a place outside it.")
    if target.names("") or not target.create(INCOMPLETE, seal(uuid.uuid4().bytes)):
        raise AlreadyExists("The target is not empty, and nothing is ever overwritten. Name a new one.", type="store")
    target.reserve = None  # A backup needs none. Opening the copy for writing makes one.
    keys.unlock(target, encryption, create=True)
    yield
    Reach.mark(target)
    target.delete(INCOMPLETE)


def _copy_account(account: Account, target: Objects) -> int:
    """If a vacuum takes an object first, it goes on from a later state, and keeps what it has copied."""
    stager = Stager(target, account.name, ())
    copied = set[bytes]()
    while True:
        state = drop_unused(account.look(), account.blobs)
        try:
            for name, blobs in by_object(each for each in state.blobs.entries() if each[0] not in copied).items():
                for key, frame in account.blobs.frames(name, blobs):
                    stager.add_frame(key, frame)
                    copied.add(key)
            break
        except Erased:
            continue
    publish_account(target, account.name, state, [blob for blob in stager.finish(0).packed if blob.key in state.blobs])
    return state.root.files


def publish_account(target: Objects, account: str, state: State, packed: list[PutBlob]) -> None:
    """Write `state` as the account's only checkpoint, with its blobs at the locations in `packed`."""
    locations = Locations()
    for key, composite in state.blobs.iterate_composites():
        locations = locations.insert(key, composite)
    for blob in packed:
        locations = locations.insert(blob.key, blob.location)
    closed = HashTrieSet({blob.location.object for blob in packed})
    if state.number:
        floors = Floors(target, target.folder(account))
        checkpoints.publish(floors, replace(state, blobs=locations, closed=closed, fence=0), [])


def drop_unused(state: State, blobs: Blobs) -> State:
    """The state as two rounds of vacuum would leave it. None will come to the copy, so removed text must stay out."""
    draft = Draft("", state, Pack(""), blobs, time.time())
    for _ in range(2):
        sweeping.sweep(draft, sweeping.survey(draft.state, draft.time), [], 0)
    return draft.state
