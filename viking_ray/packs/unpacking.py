"""Opening a pack and checking all of it, and telling OpenViking's own additions from what a user stored."""

import re
from dataclasses import dataclass
from typing import IO

from viking_ray import limits, uris
from viking_ray.errors import InvalidArgument
from viking_ray.ingest import folders
from viking_ray.ingest.archives import files_of_zip
from viking_ray.ingest.confidential import reason_by_content
from viking_ray.packs.manifest import MANIFEST, Entry, Manifest, digest_of, sha256
from viking_ray.uris import Path

_FRONT_MATTER = re.compile(r"---\n(.*?)\n---\n", re.DOTALL)
# A summary that no LLM wrote, that it failed to write, or that is of children which have since changed.
_NOT_WRITTEN = re.compile(r"^  (component: (?!SemanticProcessor$)|pending_child_changes: [1-9])", re.MULTILINE)
_PLACEHOLDER = re.compile(r"\[[^\]\n]* not (generated|ready)\]")
_MEMORY_FIELDS = "<!-- MEMORY_FIELDS"


@dataclass
class Opened:
    name: str
    origin: Path
    entries: dict[Path, Entry]  # Parents first, and without sidecars.
    members: dict[str, folders.Entry]

    def read(self, member: str) -> bytes:
        if not (found := self.members.get(member)) or not found.read:
            raise damaged(f"{member!r} is missing, or is a link")
        if found.size > limits.FILE_BYTES:
            limit = limits.FILE_BYTES // limits.MIB
            raise InvalidArgument(f"The pack's {member!r} is over the limit of {limit} MiB. Export it without that.")
        try:
            return found.read()
        except folders.UNREADABLE as error:
            raise damaged(f"{member!r} cannot be read: {error}") from None


def damaged(cause: str) -> InvalidArgument:
    return InvalidArgument(f"The pack is damaged: {cause}. Export it again.")


def opened(file: IO[bytes]) -> Opened:
    members = files_of_zip(file)
    if len(tops := [top for top, _, rest in (name.partition("/") for name in members) if rest == MANIFEST]) != 1:
        raise InvalidArgument(f"This zip is not a pack: it has no one <name>/{MANIFEST}. Use add_resource for it.")
    pack = Opened("", (), {}, {name.removeprefix(tops[0] + "/"): each for name, each in members.items()})
    listing = pack.read(MANIFEST)
    try:
        manifest = Manifest.parse(listing)
    except InvalidArgument as error:
        cause = str(error).removeprefix("Invalid request. ")
        raise InvalidArgument(f"The pack's manifest is not of format 3. {cause} Export it again.") from None
    if digest_of(manifest.entries) != manifest.content_sha256:
        raise damaged("its list of files fails its checksum")
    if extra := {name for name in pack.members if name.startswith("files/")} - {e.member for e in manifest.entries}:
        raise damaged(f"its manifest does not list {min(extra)!r}")
    pack.name, pack.origin = uris.usable_name(manifest.root.name), uris.parse(manifest.root.uri)

    entries = {place_of(entry.path): entry for entry in manifest.entries}
    if len(entries) < len(manifest.entries):
        raise damaged("its manifest lists a path twice")
    for place, entry in sorted(entries.items()):
        if not (parent := entries.get(place[:-1])) or parent.kind == "file":
            raise damaged(f"{entry.path!r} is in no directory")
        if entry.kind == "file":
            data, text = pack.read(entry.member), entry.text_member
            if (sha256(data), len(data)) != (entry.sha256, entry.size) or (
                text and sha256(pack.read(text)) != entry.text
            ):
                raise damaged(f"{entry.path!r} fails its checksum")
            if place[-1] in uris.SIDECARS:
                _take_sidecar(parent, uris.SIDECARS.index(place[-1]), data)
                continue
        pack.entries[place] = entry
    return pack


def place_of(path: str) -> Path:
    if {"", ".", ".."} & set(names := path.split("/") if path else []):
        raise damaged(f"the path {path[:300]!r} is not a plain one below its root")
    return tuple(name if name in uris.SIDECARS else uris.usable_name(name) for name in names)


def without_fields(memory: str) -> str:
    text, found, comment = memory.rpartition(_MEMORY_FIELDS)
    return text.rstrip() if found and comment.rstrip().endswith("-->") else memory


def _take_sidecar(directory: Entry, level: int, data: bytes) -> None:
    matter = _FRONT_MATTER.match(text := data.decode(errors="replace"))
    head, body = (matter[1], text[matter.end() :]) if matter else ("", text)
    if not (body := body.strip()[: limits.QUERY_CHARS]) or _PLACEHOLDER.search(body) or reason_by_content(data):
        return
    if "\n  trigger: mkdir" in head:  # Without a description it is a heading of the name.
        directory.description = directory.description or ("" if re.fullmatch("# .*", body) else body)
    elif not _NOT_WRITTEN.search(head) and (level == 0 or directory.summary):
        directory.summary = (directory.summary[0], body) if level and directory.summary else (body, "")
