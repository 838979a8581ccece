"""A client's side of packs. It imports nothing of the engine."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from viking_ray.errors import InvalidArgument

SUFFIX = ".ovpack"


class Arrived(str):
    """The URI that a pack came to, as OpenViking's clients return it. `report` is the route's whole result."""

    report: Any


def destination(to: str | os.PathLike[str], uri: str) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(to)))
    if os.path.isdir(path):
        path /= uri.removeprefix("viking://").rstrip("/").rpartition("/")[2] or "backup"
    return path if path.suffix == SUFFIX else Path(f"{path}{SUFFIX}")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A failed export leaves an earlier pack as it was."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidArgument(f"{path} cannot be written: {error.strerror}. Choose another place.") from None
