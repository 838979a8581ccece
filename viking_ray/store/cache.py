"""A machine's disk cache: what is slow to fetch or to build, kept within a bound. Any of it may vanish at any time.

The processes of a machine share it. Its place and size come from their environment, since they are that machine's.
"""

import os
import threading
import uuid
from contextlib import suppress
from pathlib import Path

import platformdirs

from viking_ray.errors import InvalidArgument

DEFAULT_GIB = 10


class DiskCache:
    """The files of one store. It checks no content: a reader does, and discards what is damaged."""

    def __init__(self, store: str) -> None:
        default = platformdirs.user_cache_path("viking-ray") / "stores"
        self._root = Path(os.environ.get("VIKING_RAY_CACHE_DIR") or default)
        self._folder = self._root / f"store-{store}"
        try:
            self._limit = int(float(os.environ.get("VIKING_RAY_CACHE_GIB") or DEFAULT_GIB) * 2**30)
        except (ValueError, OverflowError):
            raise InvalidArgument("VIKING_RAY_CACHE_GIB is not a number. Give GiB, or 0 for no cache.") from None
        self._room, self._trimming = 0, threading.Lock()

    def get(self, name: str, start: int = 0, end: int | None = None) -> bytes | None:
        with suppress(OSError), (self._folder / name).open("rb") as file:
            os.utime(file.fileno())
            file.seek(start)
            return file.read(-1 if end is None else end - start)
        return None

    def put(self, name: str, data: bytes) -> None:
        """A disk that is full or read-only costs only speed."""
        if len(data) > self._limit // 2:
            return
        draft = self._folder / f".{uuid.uuid4().hex}"
        with suppress(OSError):
            self._make_room(len(data))
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            draft.write_bytes(data)
            draft.replace(self._folder / name)
        self.discard(draft.name)

    def discard(self, name: str) -> None:
        with suppress(OSError):
            (self._folder / name).unlink()

    def names(self, prefix: str) -> list[str]:
        return [path.name for path in self._folder.glob("*") if path.name.startswith(prefix)]

    def _make_room(self, size: int) -> None:
        """Drop what was used longest ago, of any store. Other processes write too, so it looks again soon."""
        with self._trimming:
            if size > self._room:
                files, self._room = [], max(size, self._limit // 50)
                for path in self._root.glob("store-*/*"):
                    with suppress(OSError):
                        files.append(((stat := path.stat()).st_mtime, stat.st_size, path))
                held = self._room
                for _, length, path in sorted(files, reverse=True):
                    if (held := held + length) > self._limit:
                        path.unlink(missing_ok=True)
            self._room -= size
