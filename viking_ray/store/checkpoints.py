"""A checkpoint: the state after some record, so that nobody need read the log up to it."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from typing import Any, NamedTuple, get_type_hints

from msgspec import Raw, Struct, ValidationError, msgpack
from msgspec.structs import asdict
from rpds import HashTrieMap, HashTrieSet

from viking_ray.errors import FailedPrecondition, VikingError
from viking_ray.store import tree
from viking_ray.store.floors import LENGTH_BYTES, Floors, Keep
from viking_ray.store.heads import write_head_marker
from viking_ray.store.objects import Objects, damaged
from viking_ray.store.packed import Packed
from viking_ray.store.reserve import ReserveAccess, use_reserve
from viking_ray.store.state import State
from viking_ray.store.tree import Directory, File, Node
from viking_ray.uris import Path

DIRECTORIES = 500  # In a frame.
Row = tuple[Path, dict[str, Raw], dict[str, File]]  # A directory's path, its own fields and its files.


class Result(NamedTuple):
    """Of a change, for a repeat of it."""

    number: int
    time: float
    encoded: bytes
    user: str = ""


def publish(floors: Floors, state: State, results: list[tuple[str, Result]]) -> None:
    """Write it, and make it the floor."""
    used = frozenset(location.object for _, location in state.blobs.entries())
    heads = Keep(state.number, used, frozenset(state.closed), state.fence), (_fields(state, "root"), results)
    name, rows = floors.checkpoint_name(state.number), _rows(state.root, ())
    data = _joined(floors.objects, chain(heads, iter(lambda: list(islice(rows, DIRECTORIES)), [])), name)
    # It is about to be the only copy.
    if _decode(_frames(floors.objects, data, name), name, state.root)[0].root is not state.root:
        raise VikingError(f"{name} would not read back as it was written, so the log is kept. Report this.")
    if floors.objects.reserve:
        floors.objects.reserve.expect_checkpoint(2 * len(data))
    with use_reserve(ReserveAccess.CHECKPOINT):
        floors.objects.create(name, data)
        floors.publish(state.number, state.weight)
    write_head_marker(floors.objects, floors.folder, state.number)


def load(floors: Floors, old: State) -> tuple[State, list[tuple[str, Result]]]:
    """The floor's. It shares every unchanged node with `old`, so that those who follow the tree see only the change."""
    floor = floors.recent()
    while (data := floors.objects.get(name := floors.checkpoint_name(floor.number))) is None:
        floor = floors.after(floor)
    return decode(floors.objects, data, name, old.root)


def decode(objects: Objects, data: bytes, name: str, old_root: Directory) -> tuple[State, list[tuple[str, Result]]]:
    try:
        return _decode(_frames(objects, data, name), name, old_root)
    except (ValidationError, KeyError) as error:
        raise FailedPrecondition(f"{name} was written by a later release ({error}). Upgrade viking-ray.") from None


def decode_intact_frames(frames: Iterable[bytes]) -> tuple[State | None, dict[Path, Directory]]:
    """What is left of a damaged checkpoint: the state with no tree, and directories with only their files."""
    state, directories = None, {}
    for frame in frames:  # Each kind of frame fails to validate as another.
        with suppress(ValidationError):
            stored, _ = msgpack.decode(frame, type=tuple[dict[str, Raw], Raw])
            state = State(**_values(State, stored))
        with suppress(ValidationError):
            for path, stored, files in msgpack.decode(frame, type=list[Row]):
                directories[path] = Directory(HashTrieMap(files), **_values(Directory, stored))
    return state, directories


def _decode(frames: Iterator[bytes], name: str, old: Directory) -> tuple[State, list[tuple[str, Result]]]:
    below = defaultdict[Path, dict[str, Node]](dict)
    for frame in islice(frames, 1, 2):
        stored, results = msgpack.decode(frame, type=tuple[dict[str, Raw], list[tuple[str, Result]]])
        values = _values(State, stored)
    for frame in frames:
        for path, stored, files in msgpack.decode(frame, type=list[Row]):
            own, children = _values(Directory, stored), below.pop(path, {}) | files
            directory = _shared(own, children, tree.get(old, path))
            if not path:
                return State(root=directory, **values), results
            below[path[:-1]][path[-1]] = directory
    raise damaged(name, "is cut short")


def _shared(own: dict[str, Any], children: dict[str, Node], old: Node | None) -> Directory:
    if isinstance(old, Directory):
        children |= {name: child for name, child in old.children.items() if children.get(name) == child}
        if own == _fields(old, "children") and children == dict(old.children.items()):
            return old
    return Directory(HashTrieMap(children), **own)


def _rows(directory: Directory, path: Path) -> Iterator[tuple[Path, dict[str, Any], dict[str, File]]]:
    """Each directory after those below it."""
    files = {}
    for name, child in directory.children.items():
        if isinstance(child, File):
            files[name] = child
        else:
            yield from _rows(child, (*path, name))
    yield path, _fields(directory, "children"), files


def _fields(value: Struct, without: str) -> dict[str, Any]:
    return {name: each for name, each in asdict(value).items() if name != without}


def _values(kind: type[Struct], stored: dict[str, Raw]) -> dict[str, Any]:
    found = {}
    for name, raw in stored.items():
        hint, default = _schema(kind)[name]
        value = msgpack.decode(raw, type=dict[int, bytes] if isinstance(default, Packed) else hint)
        found[name] = type(default)(value) if isinstance(default, Packed | HashTrieMap | HashTrieSet) else value
    return found


@cache
def _schema(kind: type[Struct]) -> dict[str, tuple[Any, Any]]:
    names = vars(sys.modules[kind.__module__]) | {"HashTrieMap": dict, "HashTrieSet": set}
    hints = get_type_hints(kind, names, names)
    return {name: (hints[name], default) for name, default in asdict(kind()).items()}


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, HashTrieSet) else dict(getattr(value, "buckets", value).items())


def _joined(objects: Objects, values: Iterable[Any], name: str) -> bytes:
    data = bytearray()
    for value in values:
        frame = objects.seal(msgpack.encode(value, enc_hook=_plain), name, len(data) + LENGTH_BYTES)
        data += len(frame).to_bytes(LENGTH_BYTES, "little") + frame
    return bytes(data)


def _frames(objects: Objects, data: bytes, name: str) -> Iterator[bytes]:
    end = 0
    while (start := end + LENGTH_BYTES) < len(data):
        if (end := start + int.from_bytes(data[end:start], "little")) > len(data):
            raise damaged(name, "is cut short")
        yield objects.unseal(data[start:end], name, start)
