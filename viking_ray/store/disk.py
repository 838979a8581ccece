"""Objects as files, on a local disk or a NAS."""

import os
import re
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from viking_ray.errors import FailedPrecondition

DRAFT = re.compile(r"\.[0-9a-f]{32}")  # A file that is being written, or whose writer was killed.


def create(path: Path, data: bytes) -> None:
    """fsspec's own exclusive create is not atomic on a local disk, and syncs nothing. A hard link is atomic."""
    make_directory(path.parent)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.link(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()


def read(path: str, start: int | None = None, end: int | None = None) -> bytes:
    """Every query looks for the next record, and fsspec is slow to find that there is none."""
    with open(path, "rb") as file:
        file.seek(start or 0)
        return file.read(-1 if end is None else max(end - (start or 0), 0))


def revalidate(folder: str) -> None:
    """NFS remembers for up to a minute that a name is absent. Opening its folder makes it ask the server again."""
    with suppress(PermissionError, FileNotFoundError):  # Windows cannot open a folder.
        try:
            os.close(os.open(folder, os.O_RDONLY))
        except FileNotFoundError:
            revalidate(os.path.dirname(folder))
            os.close(os.open(folder, os.O_RDONLY))


def check_mount(folder: Path) -> None:
    """With nocto, opening a folder asks the server nothing."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    if mounts and "nocto" in (mount := max(mounts, key=lambda mount: len(mount.mountpoint))).opts.split(","):
        raise FailedPrecondition(f"{mount.mountpoint} is mounted with nocto, so reads could be stale. Use cto.")


def sync_folder(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder, and journals its entries itself.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_directory(folder: Path) -> None:
    if not folder.is_dir():
        make_directory(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        sync_folder(folder.parent)
