"""The schema of the log. These classes, and those that they hold, are the store's format: names are stored names.

An op is a resolved fact. Whoever commits it has validated it, so applying it cannot fail.
"""

import hashlib
from functools import cache
from typing import Any, ClassVar

from msgspec import Struct

from viking_ray.store.imported import Imported
from viking_ray.store.tree import File, Written
from viking_ray.uris import Path, show

TAG_BYTES = 8
Cuts = tuple[tuple[Path, int], ...]


class Location(Struct, frozen=True, array_like=True, gc=False, omit_defaults=True):
    """Where a sealed blob lies, in a pack or in front of a log record."""

    object: str
    start: int
    end: int
    checksum: int = 0  # Of a frame in the log, since a writer that was paused may reuse an erased record's name.


BlobAddress = Location | tuple[Location, ...]  # Of a stored blob, or of each part of a composite blob.


class BlobPart(Struct, frozen=True, array_like=True, gc=False):
    key: bytes  # Of a stored blob, never of another composite.
    size: int  # In bytes, before compression.


class Composite(Struct, frozen=True, omit_defaults=True, gc=False):
    """A blob that is the concatenation of stored blobs, so that an append need not store the earlier bytes again."""

    parts: tuple[BlobPart, ...]
    # Only for a document: the document before the append, and how many leading passages both have in common.
    previous_document: bytes = b""
    shared_passages: int = 0


class Op(Struct, frozen=True, tag=True, tag_field="op", omit_defaults=True, gc=False):
    pass


class PutBlob(Op, frozen=True):
    key: bytes
    location: Location


class PutComposite(Op, frozen=True):
    key: bytes
    composite: Composite


class ClosePack(Op, frozen=True):
    """No later change may bring this pack's blobs. So once nothing refers to it, nothing ever will."""

    name: str


class Sweep(Op, frozen=True):
    """A round of vacuum."""

    dropped: list[bytes]  # Of blobs, vectors, summaries, descriptions and failures.
    dying: list[bytes]  # Unused now. The next round may drop those that no op has used by then.
    outdated: list[Path]  # Directories whose summary is of children that they no longer have.
    tasks: list[str]  # To forget.
    fence: int  # Every pack whose name has an earlier time is closed.


class PutFile(Op, frozen=True):
    path: Path
    file: File


class PutDirectory(Op, frozen=True):
    """Makes a directory, or sets the attributes of one that exists."""

    path: Path
    description: str = ""
    tags: tuple[str, ...] = ()
    imported: Imported | None = None


class Remove(Op, frozen=True):
    path: Path


class Move(Op, frozen=True):
    source: Path
    target: Path


class UseModel(Op, frozen=True):
    """Names the embedding model whose vectors are searched."""

    name: str
    fingerprint: str

    def slot(self, document: bytes) -> bytes:
        """The key of a document's vectors. Each model has its own, so one can be filled while another serves."""
        return _tag(self.fingerprint) + document


@cache
def _tag(fingerprint: str) -> bytes:
    return hashlib.sha256(fingerprint.encode()).digest()[:TAG_BYTES]


class PutVectors(Op, frozen=True):
    """The vectors of passages `start` to `end` of a document: the leading rows of `blob`. Runs arrive in order."""

    key: bytes
    start: int
    end: int
    blob: bytes
    width: int

    @property
    def byte_count(self) -> int:
        return (self.end - self.start) * self.width


class PutVectorRuns(Op, frozen=True):
    """All the vector runs that an appended document takes over from an earlier version of it."""

    key: bytes
    runs: tuple[tuple[int, int, bytes], ...]  # The start, end and blob of each, as in `PutVectors`.
    width: int


class PutSummary(Op, frozen=True):
    """Kept for whatever has the same key later, and given to the entry at `path`, if there is one."""

    written: Written
    path: Path = ()


class PutDescription(Op, frozen=True):
    """An image or a scan with the text that a vision model gave it, kept for any file of the same content."""

    file: File


class Forget(Op, frozen=True):
    """Drops the vectors, summary, description or failure with this key, so that the work is done again."""

    key: bytes


class PutFailure(Op, frozen=True):
    key: bytes
    reason: str


class AddUsage(Op, frozen=True):
    stage: str
    calls: int
    input_tokens: int
    output_tokens: int


class PutHold(Op, frozen=True):
    """Asks other workers to leave these subtrees to a job. It saves model calls; nothing depends on it."""

    id: str
    paths: tuple[Path, ...]
    until: float


class PutWatch(Op, frozen=True):
    id: str
    user: str
    local: bool
    path: Path
    source: tuple[str, ...]  # The id and origin of the import at that path. With another there, the watch is over.
    request: dict[str, Any]  # Of the import that it repeats.
    minutes: float
    active: bool
    created: float
    next: float
    last: float = 0
    error: str = ""


class DropWatch(Op, frozen=True):
    id: str


class PutTask(Op, frozen=True):
    id: str
    user: str
    kind: str
    path: Path
    status: str
    created: float
    updated: float
    result: dict[str, Any]
    error: str = ""


class PutCuts(Op, frozen=True):
    """The shard map: each shard's first path and its number, in path order."""

    cuts: Cuts
    size: int = 0  # The most passages in a shard, by which every worker splits and merges. 0 is the default.


class PutAccount(Op, frozen=True):
    created: float = 0
    quota: dict[str, int | float] = {}  # The limits that it has in place of the configured ones.
    deleted: bool = False


class DropAccount(Op, frozen=True):
    """Empties it, but for its audit log. The log goes on, so that whoever follows it needs no other news."""

    erased_user: ClassVar[str] = ""


class PutUser(Op, frozen=True):
    id: str
    role: str
    digest: bytes  # Of their key. A trusted gateway's user has none.
    incarnation: bytes  # Tells them from an earlier user with this id.
    created: float


class DropUser(Op, frozen=True):
    """With their space, and all else that is theirs."""

    id: str

    @property
    def erased_user(self) -> str:
        return self.id


class Act(Op, frozen=True):
    """A line of the audit log."""

    time: float
    actor: str
    action: str
    user_id: str = ""
    detail: str = ""


class SecretVersion(Struct, frozen=True):
    values: bytes  # JSON, which holds numbers that MessagePack cannot.
    created: float
    reason: str
    seal: bytes = b""  # Of the shared skill that it was given to, if any.


class PutSecrets(Op, frozen=True):
    """A privacy config."""

    user: str
    category: str
    key: str
    versions: tuple[SecretVersion, ...] = ()  # Numbered from 1.
    active: int = 0
    updated: float = 0
    labels: bytes = b"{}"

    @property
    def name(self) -> str:
        return f"{self.user}/{self.category}/{self.key}"

    @property
    def current(self) -> SecretVersion:
        return self.versions[self.active - 1]


class DropSecrets(Op, frozen=True):
    name: str


class PutSession(Op, frozen=True):
    """Its messages before `first` leave the state. It ends with its directory."""

    id: str  # Tells it from an earlier session at this path.
    user: str
    path: Path
    created: float
    updated: float
    first: int = 0  # The numbers of its live messages, and what they add up to.
    end: int = 0
    size: int = 0
    tokens: int = 0
    commits: int = 0
    committed: float = 0
    reset_at: int = 0  # Its context has no archive up to this one.
    policy: dict[str, int] = {}  # For automatic commits.
    unwanted: tuple[str, ...] = ()  # Kinds of memory, "self" or "peer".
    memories: dict[str, int] = {}
    used: tuple[int, int] = (0, 0)  # Contexts and skills.
    llm_tokens: tuple[int, int] = (0, 0)
    project: str = ""
    personal: bool = False
    sequence: int = 0  # The highest that its sender has given a message.

    @property
    def uri(self) -> str:
        return show(self.path)

    def key_of(self, number: int) -> str:
        return f"{self.id}/{number}"


class PutMessage(Op, frozen=True):
    key: str
    body: bytes  # JSON, as on the wire.
    tokens: int


class Call(Struct, frozen=True):
    name: str
    input: str
    output: str
    failed: bool


class Turn(Struct, frozen=True):
    index: int  # In its archive.
    id: str
    role: str
    peer: str
    time: float
    day: str  # Where it was said.
    text: str
    calls: tuple[Call, ...] = ()


class PutExtraction(Op, frozen=True):
    """Turns that are still to become memories. It has its task's id, and holds the turns, to outlive their session."""

    id: str
    user: str
    archive: Path
    session: str
    created: float
    turns: tuple[Turn, ...]
    unwanted: tuple[str, ...] = ()
    language: str = ""
    project: str = ""
    personal: bool = False


class DropExtraction(Op, frozen=True):
    id: str


class PutForgotten(Op, frozen=True):
    key: bytes  # A hash of its user and its words.
    user: str
    time: float
    word_count: int = 0  # If `key` is of a memory's key words alone, how many they are.


class PutRelations(Op, frozen=True):
    """All the links from one entry: where each leads, and why."""

    path: Path
    links: tuple[tuple[Path, str], ...]


AnyOp = (
    PutBlob
    | PutComposite
    | ClosePack
    | Sweep
    | PutFile
    | PutDirectory
    | Remove
    | Move
    | UseModel
    | PutVectors
    | PutVectorRuns
    | PutSummary
    | PutDescription
    | Forget
    | PutFailure
    | AddUsage
    | PutHold
    | PutWatch
    | DropWatch
    | PutTask
    | PutCuts
    | PutAccount
    | DropAccount
    | PutUser
    | DropUser
    | Act
    | PutSecrets
    | DropSecrets
    | PutSession
    | PutMessage
    | PutExtraction
    | DropExtraction
    | PutForgotten
    | PutRelations
)


class Change(Struct, frozen=True, omit_defaults=True):
    """One caller's operation. A repeat with the same key gets the same result and changes nothing."""

    key: str
    ops: list[AnyOp]
    result: Any
    user: str = ""  # Whose result it is, so that it goes when that user does.


class Record(Struct, frozen=True):
    number: int
    time: float
    changes: list[Change]
