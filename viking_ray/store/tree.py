"""The tree of one account, as an immutable value.

A change copies only the directories above it and shares the rest. So a reader holds a consistent snapshot without
a lock, a move costs the same at any size, and two trees are compared by skipping every node that they share.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property

from msgspec import Struct, field
from msgspec.structs import force_setattr, replace
from rpds import HashTrieMap

from viking_ray.errors import NotFound
from viking_ray.store.imported import Imported
from viking_ray.uris import Path, show


class Written(Struct, frozen=True, gc=False, omit_defaults=True):
    """A summary by an LLM."""

    key: bytes  # Of the model, the prompt and the basis.
    basis: bytes  # Of what it summarises. It is shown only while that stays the same.
    abstract: str
    overview: str
    due: bool = False  # To be written again.


class Source(Struct, frozen=True, array_like=True):
    """A message that a memory came from."""

    archive: Path
    commit: str  # Tells that archive from a later one at its path.
    index: int
    message: str
    time: float
    words: bytes = b""  # A hash, by which it is known if it is sent again.


class Period(Struct, frozen=True, array_like=True, gc=False):
    """The times of the first and the last of some messages that were sent close together."""

    start: float
    end: float
    first_turn: int = 0  # In a transcript, the index of the first of these messages.


class Revision(Struct, frozen=True, gc=False):
    """A text that a memory had before its current one."""

    text: str
    stated: float
    replaced: float
    reason: str  # "statement", "merge" or "edit".


class Timeline(Struct, frozen=True, gc=False, omit_defaults=True):
    """The message times of a memory or a transcript, which time filters use, and what in it was superseded."""

    periods: tuple[Period, ...] = ()
    history: tuple[Revision, ...] = ()  # Of a memory, oldest first.
    edited: float = 0  # The time of a memory's last manual edit.
    superseded_lines: tuple[int, ...] = ()  # Of a transcript, numbered from 1.


class File(Struct, frozen=True, gc=False, omit_defaults=True):
    content: bytes  # The key of the original bytes: their SHA-256.
    text: bytes  # The key of the text in UTF-8. For most files it equals `content`.
    document: bytes  # The key of the passages and their terms, and of their vectors.
    size: int
    passages: int
    abstract: str
    topics: str
    created: float = 0
    updated: float = 0
    tags: tuple[str, ...] = ()
    import_mark: str = ""  # Ties the file to the import that put it at this path.
    stamp: str = ""  # While the source gives the same one, the file need not be read again.
    media: str = ""  # "image", or "scan" for a PDF with pages that are pictures.
    described: bool = False  # Its text holds what a vision model saw.
    written: Written | None = None
    indexed: bool = True  # If not, it is a record: it can be read, but no search, summary or model meets it.
    sources: tuple[Source, ...] = ()
    uses: int = 0
    timeline: Timeline | None = None
    import_base: str = ""  # For an edited imported file: "<import_mark>:<content key in hex>" before the first edit.
    extractive: bool = False  # It was written with processing_mode vectors_only, so nothing of it goes to an LLM.
    # True if `text` was scanned and has no secret. Otherwise it is masked when it is shown.
    secret_free: bool = field(default=False, name="scan_clean")

    def __post_init__(self) -> None:
        """Equal values become one object, since several processes each hold every file."""
        if self.text == self.content:
            force_setattr(self, "text", self.content)
        if self.updated == self.created:
            force_setattr(self, "updated", self.created)

    @property
    def blobs(self) -> tuple[bytes, ...]:
        return self.content, self.text, self.document


class Directory(Struct, frozen=True, eq=False, dict=True):
    children: HashTrieMap[str, Node] = HashTrieMap()
    description: str = ""
    created: float = 0
    updated: float = 0
    tags: tuple[str, ...] = ()
    imported: Imported | None = None
    written: Written | None = None
    # Totals for everything below.
    files: int = 0
    directories: int = 0
    passages: int = 0

    @cached_property
    def listing(self) -> list[tuple[str, Node]]:
        return sorted(self.children.items())


Node = File | Directory


def get(root: Node | None, path: Path) -> Node | None:
    for name in path:
        root = root.children.get(name) if isinstance(root, Directory) else None
    return root


def import_over(root: Directory, path: Path) -> Imported | None:
    """The innermost import that holds a path."""
    node: Node | None = root
    found = None
    for name in path:
        if isinstance(node := get(node, (name,)), Directory):
            found = node.imported or found
    return found


def require(root: Directory, path: Path) -> Node:
    if (node := get(root, path)) is None:
        raise NotFound(f"{show(path)} does not exist. List its parent with ls.", type="file", resource=show(path))
    return node


def put(root: Directory, path: Path, node: Node | None, time: float) -> Directory:
    """A tree with `node` at `path`, and any missing directories above it."""
    old = root.children.get(path[0])
    if len(path) > 1:
        below = old if isinstance(old, Directory) else Directory(created=time)
        node = put(below, path[1:], node, time)
    gained, lost = totals(node), totals(old)
    return replace(
        root,
        children=root.children.insert(path[0], node) if node else root.children.discard(path[0]),
        updated=max(time, root.updated),
        files=root.files + gained[0] - lost[0],
        directories=root.directories + gained[1] - lost[1],
        passages=root.passages + gained[2] - lost[2],
    )


def remove(root: Directory, path: Path, time: float) -> Directory:
    return put(root, path, None, time) if get(root, path) else root


def totals(node: Node | None) -> tuple[int, int, int]:
    """Files, directories and passages, the node itself included."""
    if isinstance(node, Directory):
        return node.files, node.directories + 1, node.passages
    return (1, 0, node.passages) if node else (0, 0, 0)


def size_of(node: Node) -> int:
    if isinstance(node, File):
        return node.size
    if "size" not in vars(node):  # Kept on the node, which a change replaces.
        vars(node)["size"] = sum(map(size_of, node.children.values()))
    return vars(node)["size"]


def walk(node: Node, path: Path) -> Iterator[tuple[Path, Node]]:
    """The node and everything below it, in path order."""
    yield path, node
    entered = [(path, iter(node.listing))] if isinstance(node, Directory) else []
    while entered:  # Nested generators would pass each node up through every level.
        path, children = entered[-1]
        for name, child in children:
            yield (below := path + (name,)), child  # noqa: RUF005  Faster.
            if isinstance(child, Directory):
                entered.append((below, iter(child.listing)))
                break
        else:
            entered.pop()


def walk_all(root: Directory, scopes: Iterable[Path]) -> Iterator[tuple[Path, Node]]:
    for scope in scopes:
        if node := get(root, scope):
            yield from walk(node, scope)


def changes(old: Node | None, new: Node | None, path: Path = ()) -> Iterator[tuple[Path, Node | None]]:
    """Each path whose node differs, with its new node. A directory differs when anything below it does."""
    if old is new:
        return
    yield path, new
    before = dict(old.children.items()) if isinstance(old, Directory) else {}
    for name, child in new.children.items() if isinstance(new, Directory) else ():
        if (previous := before.pop(name, None)) is not child:
            yield from changes(previous, child, (*path, name))
    for name, previous in before.items():
        yield from changes(previous, None, (*path, name))
