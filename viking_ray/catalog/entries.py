"""Finding the entry that a URI names, and describing entries on the wire."""

import hashlib
import re
import struct
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from viking_ray import uris
from viking_ray.identity import Identity
from viking_ray.store import tree
from viking_ray.store.records import PutSession
from viking_ray.store.state import State
from viking_ray.store.tree import Directory, File, Node
from viking_ray.summaries import summarise
from viking_ray.uris import Path


class Sidecar(NamedTuple):
    """A directory's L0 or L1, seen as a hidden file in it."""

    directory: Directory
    level: int
    tags: tuple[str, ...] = ()

    @property
    def updated(self) -> float:
        return self.directory.updated

    @property
    def body(self) -> str:
        return summarise(self.directory)[self.level]

    def text(self, path: Path) -> bytes:
        uri = msgspec.json.encode(uris.show(path[:-1])).decode()  # A JSON string is a YAML string.
        return f"---\ndirectory: {uri}\nlevel: {self.level}\n---\n\n{self.body}\n".encode()


class Live(NamedTuple):
    """A session's live messages, seen as a hidden file in it."""

    state: State
    session: PutSession
    tags: tuple[str, ...] = ()

    @property
    def updated(self) -> float:
        return self.session.updated

    def text(self, path: Path) -> bytes:
        keys = map(self.session.key_of, range(self.session.first, self.session.end))
        return b"".join(self.state.messages[key].body + b"\n" for key in keys)


Virtual = Sidecar | Live
Entry = Node | Virtual


def locate(state: State, who: Identity, uri: str) -> tuple[Path, Entry]:
    root = who.view(state.root)
    if len(uri) == 32 and re.fullmatch("[0-9a-f]+", uri):
        matches = ((path, node) for path, node in tree.walk(root, ()) if uris.file_id(path) == uri)
        return next(matches, None) or ((uri,), tree.require(root, (uri,)))
    path = who.resolve(uri)
    if path and path[-1] in uris.SIDECARS and isinstance(directory := tree.get(root, path[:-1]), Directory):
        return path, Sidecar(directory, uris.SIDECARS.index(path[-1]))
    if path[-1:] == (uris.MESSAGES,) and (session := state.sessions.get(uris.show(path[:-1]))):
        return path, Live(state, session)
    return path, tree.require(root, path)


def describe(path: Path, entry: Entry) -> dict[str, Any]:
    is_directory = isinstance(entry, Directory)
    size = len(entry.text(path)) if isinstance(entry, Virtual) else 0 if isinstance(entry, Directory) else entry.size
    return {
        "name": path[-1] if path else "",
        "size": size,
        "mode": 0o755 if is_directory else 0o644,
        "modTime": iso(entry.updated),
        "isDir": is_directory,
        "uri": uris.show(path),
    }


def get_timestamp_version(file: File) -> int:
    """Changes whenever the file's bytes do. It is opaque, and small enough for a JavaScript number."""
    return int.from_bytes(hashlib.sha256(file.content + struct.pack("<d", file.updated)).digest()[:6])


def extra_fields(path: Path, entry: Entry) -> dict[str, Any]:
    own = {"count": entry.files} if isinstance(entry, Directory) else {"id": uris.file_id(path)}
    return {"isLocked": False, **own}


@lru_cache(1024)  # The entries of one import share a time.
def iso(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
