"""A pack's manifest. What is ours alone is in further fields of its entries, which OpenViking passes over."""

import hashlib
import json
from typing import Annotated, Literal

from pydantic import Field

from viking_ray import limits
from viking_ray.requests import Offset, Request, Strings, Tag
from viking_ray.sessions.requests import AutoCommit, Project, Sequence
from viking_ray.store.blobs import NO_TEXT

MANIFEST, RECORDS = "_ovpack/manifest.json", "_ovpack/index_records.jsonl"
Time = Annotated[float, Field(ge=-3e9, le=4e10)]


class Origin(Request):
    """As `store.imported.Imported`."""

    id: str
    origin: str = ""
    commit: str = ""
    guidance: str = ""
    extractive: bool = False
    upload_name: str = ""
    ref: str = ""
    conflicts: tuple[str, ...] = ()
    kept_count: Offset = 0
    missing_directories: tuple[tuple[str, ...], ...] = ()


class Entry(Request):
    kind: Literal["file", "directory"]
    path: str  # Below the root, as are those of links and sources.
    size: Offset | None = None
    sha256: str = ""
    tags: list[Tag] = Field(default=[])
    summary: tuple[str, str] | None = None  # An LLM's abstract and overview.
    links: list[tuple[str, Annotated[str, Field(max_length=500)]]] = Field(default=[], max_length=limits.RELATIONS)
    # Of a directory, and of a session's.
    description: str = ""
    imported: Origin | None = None
    policy: AutoCommit | None = None
    unwanted: Strings = Field(default=[])
    project: Project = ""
    personal: bool = False
    sequence: Sequence = 0
    # Of a file.
    text: str = ""  # The SHA-256 of its text. One that is neither its content nor empty is a member too.
    media: Literal["", "image", "scan"] = ""
    described: bool = False
    indexed: bool = True
    import_mark: str = ""
    extractive: bool = False
    sources: list[tuple[str, Offset, str, Time]] = Field(default=[])
    periods: list[tuple[Time, Time, Offset]] = Field(default=[])  # These three are the fields of `tree.Timeline`.
    history: list[tuple[str, Time, Time, str]] = Field(default=[])
    edited: Time = 0

    @property
    def member(self) -> str:
        """A zip takes a backslash for a slash. No name holds the control character that stands for it."""
        return "files/" + self.path.replace("\\", "\x1a")

    @property
    def text_member(self) -> str:
        return (
            f"_ovpack/texts/{sha256(self.path.encode())}" if self.text not in ("", NO_TEXT.hex(), self.sha256) else ""
        )


class Root(Request):
    name: str
    scope: str = ""
    uri: str
    package_type: str = ""


class Manifest(Request):
    kind: Literal["openviking.ovpack"]
    format_version: Literal[3]
    root: Root
    entries: list[Entry] = Field(min_length=1, max_length=limits.ARCHIVE_ENTRIES)
    content_sha256: str
    index: dict[str, object] = Field(default={})
    scopes: list[str] = Field(default=[])


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of(entries: list[Entry]) -> str:
    files = sorted((entry for entry in entries if entry.kind == "file"), key=lambda entry: entry.path)
    listed = [{"path": file.path, "sha256": file.sha256, "size": file.size} for file in files]
    return sha256(json.dumps(listed, separators=(",", ":"), ensure_ascii=False).encode())
