"""The one shape in which every kind of source is listed, and a folder on disk in that shape. No link is followed."""

import os
import stat
import threading
import time
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple

from viking_ray import limits

UNREADABLE = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error, NotImplementedError)
SUBMODULE = "a submodule; add its repository as a source of its own"
_CLOCK_STEP_NS = 2 * 10**9  # FAT's. A second write within one step would leave the same time.

Children = Callable[[], Iterable["Entry"]]


class Entry(NamedTuple):
    """A child of a folder. A file can be read, and a folder listed. If neither, `skip` may say why."""

    name: str
    size: int = 0
    read: Callable[[], bytes] | None = None
    children: Children | None = None
    stamp: str = ""
    skip: str = ""


def on_disk(folder: str) -> Iterator[Entry]:
    with os.scandir(folder) as children:
        check_direct(folder)
        for child in children:
            with suppress(FileNotFoundError):  # Removed a moment ago.
                yield entry_on_disk(child.name, child.path, child.stat(follow_symlinks=False))


def entry_on_disk(name: str, path: str, status: os.stat_result) -> Entry:
    if stat.S_ISDIR(status.st_mode):
        return Entry(name, children=partial(on_disk, path))
    settled = time.time_ns() - status.st_mtime_ns > _CLOCK_STEP_NS
    stamp = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}" if settled else ""
    return Entry(name, status.st_size, partial(_read, path) if stat.S_ISREG(status.st_mode) else None, stamp=stamp)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        check_direct(path, file.fileno())
        return file.read(limits.FILE_BYTES + 1)


def check_direct(path: str, descriptor: int | None = None) -> None:
    """A link may have taken the place of a file, or of a folder above it, since that was listed."""
    if os.path.realpath(path) != path or not (descriptor is None or os.stat(descriptor).st_ino == os.stat(path).st_ino):
        raise OSError("it was replaced, or is behind a link")


def read_part(file: IO[bytes], lock: threading.Lock, start: int, length: int) -> bytes:
    with lock:
        file.seek(start)
        return file.read(length)


def nested(files: Iterable[tuple[str, Entry]]) -> Children:
    """Folders from a flat list of paths. Each entry takes its name from its path."""
    top: dict[str, Any] = {}
    for path, entry in files:
        *parents, name = path.split("/", limits.DEPTH)
        folder = top
        for parent in parents:
            folder = folder.setdefault(parent + "/", {})
        folder[name] = entry
    return partial(_children, top)


def _children(folder: dict[str, Any]) -> Iterator[Entry]:
    for name, child in folder.items():
        if isinstance(child, dict):
            yield Entry(name[:-1], children=partial(_children, child))
        else:
            yield child._replace(name=name)
