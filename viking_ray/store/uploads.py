"""Uploads wait in the store between two requests, so that any gateway can take the second."""

import re
import time
import uuid
from itertools import count
from typing import IO

from viking_ray import limits
from viking_ray.errors import InvalidArgument, NotFound
from viking_ray.identity import Identity
from viking_ray.store.objects import Objects
from viking_ray.store.state import birth

PART_BYTES = 16 * limits.MIB
KEPT_SECONDS = 24 * 3600


def save(objects: Objects, who: Identity, name: str, file: IO[bytes]) -> str:
    if (size := file.seek(0, 2)) > limits.ARCHIVE_BYTES:
        raise InvalidArgument(f"An upload may have at most {limits.ARCHIVE_BYTES // limits.MIB} MiB. Split it.")
    file.seek(0)
    upload = f"{int(time.time())}-{uuid.uuid4().hex}"
    for number, part in enumerate(iter(lambda: file.read(PART_BYTES), b"")):
        _put(objects, f"{_folder(objects, who)}/{upload}/{number}", part)
    name_and_size = name.replace("\0", "_") + f"\0{size}"
    _put(objects, f"{_folder(objects, who)}/{upload}/name", name_and_size.encode(errors="replace"))
    return upload


def load(objects: Objects, who: Identity, upload: str, file: IO[bytes]) -> str:
    """Copy an upload into `file`, and return the name that it came with."""
    folder = f"{_folder(objects, who)}/{upload}"
    if not _is_id(upload) or (name := objects.get(f"{folder}/name")) is None:
        message = "There is no such upload: each is used once and kept for a day. Upload the file again."
        raise NotFound(message, type="upload", resource=upload)
    for number in count():
        if (part := objects.get(f"{folder}/{number}")) is None:
            break
        file.write(objects.unseal(part, f"{folder}/{number}"))
    # The last object holds the name, a NUL and the size in bytes. An earlier version stored only the name.
    file_name, _, size = objects.unseal(name, f"{folder}/name").decode().partition("\0")
    if size and size != str(file.tell()):
        message = f"The upload was discarded while it was read, after {file.tell()} of {size} bytes. Upload it again."
        raise NotFound(message, type="upload", resource=upload)
    file.seek(0)
    return file_name


def discard(objects: Objects, who: Identity, upload: str) -> None:
    if _is_id(upload):
        objects.delete(f"{_folder(objects, who)}/{upload}", folder=True)


def discard_all(objects: Objects, who: Identity) -> None:
    objects.delete(_folder(objects, who), folder=True)


def discard_account(objects: Objects, account: str) -> None:
    objects.delete(f"{objects.folder(account)}/uploads", folder=True)


def expire(objects: Objects, account: str) -> None:
    for folder in _waiting(objects, account):
        if abs(time.time() - birth(folder)) > KEPT_SECONDS:  # Or its clock was ahead.
            objects.delete(folder, folder=True)


def pending_bytes(objects: Objects, account: str) -> int:
    """As they are stored, which is compressed."""
    return sum(size for folder in _waiting(objects, account) for size in objects.sizes(folder).values())


def _waiting(objects: Objects, account: str) -> list[str]:
    top = f"{objects.folder(account)}/uploads"
    users = [f"{top}/{user}" for user in objects.names(top)]
    return [f"{user}/{upload}" for user in users for upload in objects.names(user) if _is_id(upload)]


def _put(objects: Objects, name: str, data: bytes) -> None:
    objects.create(name, objects.seal(data, name))


def _is_id(upload: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,12}-[0-9a-f]{32}", upload))


def _folder(objects: Objects, who: Identity) -> str:
    user = objects.alias(f"{who.account}/{who.user}") if objects.key else who.user
    return f"{objects.folder(who.account)}/uploads/{user}"
