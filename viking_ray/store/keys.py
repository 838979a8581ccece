"""The key of an encrypted store. It wraps the accounts' keys, and lies in the store, wrapped by the root key.

So a rotation replaces one small object, and a process that is running, or making an account, needs no root key.
"""

import os
from contextlib import suppress

from msgspec import msgpack
from pydantic import SecretBytes

from viking_ray.config import Encryption
from viking_ray.errors import Conflict, Damaged, FailedPrecondition, VikingError
from viking_ray.identity import ACCOUNT
from viking_ray.store import cipher, root_keys
from viking_ray.store.disk import DRAFT
from viking_ray.store.heads import find_last_record_number, list_numbers
from viking_ray.store.objects import ID, NEEDS_KEY, Objects, damaged, seal, unseal

FOLDER = "keys"


def unlock(objects: Objects, root: Encryption | None, create: bool = False) -> Objects:
    """Give `objects` the store's key. With `create`, a store that holds nothing yet gets one."""
    found = objects.get(ID)
    if root is None:
        if found is None and list_numbers(objects, FOLDER):
            raise FailedPrecondition(NEEDS_KEY)
    elif root.store_key:
        objects.key = root.store_key
    else:
        used = found is not None or objects.names("accounts")  # Before the keys are listed, since they are made first.
        if numbers := list_numbers(objects, FOLDER):
            objects.key = _unwrap(objects, root, numbers)
        elif found and found.startswith(cipher.MAGIC):
            raise damaged(FOLDER, "is missing")
        elif used or not create:
            cure = "Convert it with `viking-ray encrypt`, or leave [encryption] out."
            raise FailedPrecondition(f"The store is not encrypted. {cure}")
        else:
            key = SecretBytes(os.urandom(cipher.KEY_BYTES))
            objects.key = key if _put(objects, root, key, 1) else _unwrap(objects, root, [1])
    objects.check_key(found)
    return objects


def unlock_damaged(objects: Objects, root: Encryption | None) -> Objects:
    """As `unlock`, for a store that must exist, and whose id may be damaged or missing."""
    objects.check_whole()
    prefixes = (f"accounts/{name}" for name in objects.names("accounts") if ACCOUNT.fullmatch(name))
    if not any(find_last_record_number(objects, prefix) for prefix in prefixes):
        objects.check_exists()
    if root is None and list_numbers(objects, FOLDER):
        raise FailedPrecondition(NEEDS_KEY)
    try:
        unlock(objects, root)
    except Damaged as error:
        if error.details["object"] != ID:
            raise
    return objects


def rotate(objects: Objects, old: Encryption, new: Encryption) -> None:
    """The new wrapping is durable before the old is deleted. If it stops between the two, both keys open the store."""
    numbers = list_numbers(objects, FOLDER)
    try:
        unlock(objects, old)
    except FailedPrecondition:
        with suppress(VikingError):  # It may have been done already.
            unlock(objects, new)
        if not objects.key:
            raise
    assert objects.key
    if not _put(objects, new, objects.key, max(numbers, default=1) + 1):
        raise Conflict("Another rotation is under way. See which key opens the store, then retry.")
    drafts = [f"{FOLDER}/{name}" for name in objects.sizes(FOLDER) if DRAFT.fullmatch(name)]
    for name in [*map(_name, numbers), *drafts]:
        objects.delete(name)


def _put(objects: Objects, root: Encryption, key: SecretBytes, number: int) -> bool:
    wrapped = root_keys.wrap(root, key.get_secret_value())
    return objects.create(_name(number), seal(msgpack.encode((root.provider, wrapped))))


def _unwrap(objects: Objects, root: Encryption, numbers: list[int]) -> SecretBytes:
    refusal = None
    for name in map(_name, reversed(numbers)):
        if (data := objects.get(name)) is not None:
            provider, wrapped = msgpack.decode(unseal(data, name), type=tuple[str, bytes])
            try:
                if provider == root.provider and (key := root_keys.unwrap(root, wrapped)):
                    return SecretBytes(key)
            except FailedPrecondition as error:
                refusal = refusal or error
    cure = "Give [encryption] the key that it was made with, or last rotated to."
    raise refusal or FailedPrecondition(f"This is the wrong key for the store. {cure}")


def _name(number: int) -> str:
    return f"{FOLDER}/{number:020}"
