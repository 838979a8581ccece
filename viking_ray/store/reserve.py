"""Disk space that a local store holds back, so that a removal and a vacuum can run on a full disk.

The reserve is one file: a header with its two target sizes, then padding. An ordinary write first grows the file to its
target, and fails if it cannot. A write that leads to free space may shrink the file instead. Processes need no lock for
this, because a race changes only how much space is held.
"""

import errno
import os
import shutil
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import IntEnum
from io import FileIO
from pathlib import Path

from viking_ray.limits import MIB

RESERVE = "reserve"
BASE_BYTES = 2 * MIB  # For log records and a small checkpoint.
OVERHEAD_BYTES = 32 * 1024  # What a file may need beyond its length: a partial block, and directory blocks.
# The target size for metadata (records and a checkpoint), the target size for rewriting the largest pack, and a CRC-32.
_HEADER = struct.Struct("<QQI")


class ReserveAccess(IntEnum):
    """How much of the reserve a write may use. Each level leaves what the higher ones need."""

    NONE = 0
    REMOVAL = 1  # Half of the space for metadata.
    COMPACTION = 2  # That, and the space for a pack.
    CHECKPOINT = 3  # All of it.


_access = ContextVar("reserve_access", default=ReserveAccess.NONE)


@contextmanager
def use_reserve(access: ReserveAccess) -> Iterator[None]:
    """Give the writes of this thread `access`."""
    token = _access.set(access)
    try:
        yield
    finally:
        _access.reset(token)


class Reserve:
    def __init__(self, store_directory: Path) -> None:
        self._path = store_directory / RESERVE
        self._checkpoint_bytes = 0

    def create(self) -> None:
        """Hold the minimum size, if the disk has space for it."""
        with suppress(OSError):
            self._grow(0, 0)

    def expect_checkpoint(self, byte_count: int) -> None:
        """From the next write on, hold enough space for a checkpoint of `byte_count` bytes."""
        self._checkpoint_bytes = max(self._checkpoint_bytes, byte_count)

    def run_write(self, write: Callable[[], None], byte_count: int, is_pack: bool) -> None:
        """Call `write`, which stores `byte_count` bytes, with the access that `use_reserve` has set."""
        access = _access.get()
        if access == ReserveAccess.NONE:
            self._grow(byte_count, byte_count if is_pack else 0)
        has_released = False
        try:
            while True:
                try:
                    return write()
                except OSError as error:
                    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                    if not is_full or not self._release(byte_count + OVERHEAD_BYTES, access):
                        raise
                    has_released = True
        finally:
            if has_released:  # Otherwise the program that filled the disk would take what the write did not use.
                self.refill()

    def refill(self) -> None:
        """Take back as much of the released space as is free."""
        with suppress(OSError), FileIO(self._path, "r+") as file:
            size = _get_size(file)
            missing_bytes = min(sum(_read_targets(file)) - size, shutil.disk_usage(self._path).free)
            if missing_bytes > 0:
                _allocate(file, size + missing_bytes)

    def _grow(self, write_bytes: int, pack_bytes: int) -> None:
        """Raises ENOSPC unless the disk holds the whole reserve. It does not grow for a write that cannot fit."""
        with FileIO(os.open(self._path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666), "r+") as file:
            size, old_targets = _get_size(file), _read_targets(file)
            metadata_bytes = BASE_BYTES + self._checkpoint_bytes // MIB * MIB
            if metadata_bytes <= old_targets[0] and pack_bytes <= old_targets[1] and size >= sum(old_targets):
                return
            usage = shutil.disk_usage(self._path)
            if not usage.total:  # Some FUSE mounts report no capacity.
                return
            targets = (
                max(old_targets[0], min(metadata_bytes, usage.total // 8)),
                max(old_targets[1], min(pack_bytes, usage.total // 4)),
            )
            if size < sum(targets):
                if sum(targets) - size + write_bytes > usage.free:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                _allocate(file, sum(targets))
            file.seek(0)
            file.write(_encode_header(*targets))

    def _release(self, byte_count: int, access: ReserveAccess) -> bool:
        """Free up to `byte_count` bytes. False if `access` allows no more."""
        with suppress(FileNotFoundError), FileIO(self._path, "r+") as file:
            size, (metadata_bytes, pack_bytes) = _get_size(file), _read_targets(file)
            minimum_size = {
                ReserveAccess.NONE: size,
                ReserveAccess.REMOVAL: metadata_bytes // 2 + pack_bytes,
                ReserveAccess.COMPACTION: metadata_bytes // 2,
                ReserveAccess.CHECKPOINT: 0,
            }[access]
            new_size = max(size - byte_count, minimum_size, _HEADER.size)
            if new_size < size:
                file.truncate(new_size)
                return True
        return False


def _get_size(file: FileIO) -> int:
    return os.fstat(file.fileno()).st_size


def _read_targets(file: FileIO) -> tuple[int, int]:
    """Zeros for a new file, and for a header that is damaged."""
    header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
    metadata_bytes, pack_bytes, _ = _HEADER.unpack(header)
    return (metadata_bytes, pack_bytes) if header == _encode_header(metadata_bytes, pack_bytes) else (0, 0)


def _encode_header(metadata_bytes: int, pack_bytes: int) -> bytes:
    return _HEADER.pack(metadata_bytes, pack_bytes, zlib.crc32(f"{metadata_bytes} {pack_bytes}".encode()))


def _allocate(file: FileIO, size: int) -> None:
    """Extend the file to `size` bytes that occupy disk blocks. On failure it keeps its old size."""
    old_size = file.seek(0, os.SEEK_END)
    try:
        while (missing_bytes := size - file.tell()) > 0:
            # Random bytes, because a filesystem that compresses would store zeros in no space.
            file.write(os.urandom(min(missing_bytes, MIB)))
    except OSError:
        file.truncate(old_size)
        raise
