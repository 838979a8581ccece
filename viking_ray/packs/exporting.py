"""Making a pack. The catalog lists it from one state; whoever answers the caller reads the contents, one at a time."""

import zipfile
from typing import IO, Any, NamedTuple

from msgspec.structs import asdict, astuple

from viking_ray import limits, scratch, uris
from viking_ray.catalog.entries import Live
from viking_ray.errors import InvalidArgument
from viking_ray.hosts import lengthy
from viking_ray.identity import Identity
from viking_ray.ingest.archives import check_limits
from viking_ray.memory.timeline import get_timeline
from viking_ray.packs import requests
from viking_ray.packs.manifest import MANIFEST, RECORDS, Entry, Manifest, Root, digest_of, sha256
from viking_ray.requests import has_too_many_values
from viking_ray.store import tree
from viking_ray.store.account import Account
from viking_ray.store.blobs import Blobs
from viking_ray.store.objects import Objects
from viking_ray.store.records import BlobAddress
from viking_ray.store.state import State
from viking_ray.store.tree import Directory, File, Node
from viking_ray.summaries import written_of
from viking_ray.uris import Path

Members = dict[str, BlobAddress | bytes]


class Pack(NamedTuple):
    name: str
    file: IO[bytes]  # Whoever reads it closes it.


@lengthy
def listed(account: Account, who: Identity, request: requests.Backup) -> tuple[str, Members]:
    if request.include_vectors:
        raise InvalidArgument("A pack holds no vectors, since an import makes its own. Leave include_vectors out.")
    if request.to:
        raise InvalidArgument("The server writes no pack to its own disk. Leave out to, and save the answer's body.")
    root = who.resolve(request.uri) if isinstance(request, requests.Export) else ()
    if not isinstance(top := tree.require(view := who.view((state := account.look()).root), root), Directory):
        raise InvalidArgument(f"{uris.show(root)} is a file. Download it, or export its directory.")
    check_limits("pack", top.files + top.directories, tree.size_of(top))

    entries, members = [], Members()
    for place, node in tree.walk(top, ()):
        entries.append(entry := Entry.parse(_fields(state, view, root, place, node)))
        if isinstance(node, File):
            members[entry.member] = state.blobs[node.content]
            members |= {entry.text_member: state.blobs[node.text]} if entry.text_member else {}
            continue
        members[entry.member + "/" * bool(place)] = b""
        if session := state.sessions.get(uris.show(root + place)):
            live, path = Live(state, session).text(()), "/".join((*place, uris.MESSAGES))
            entries.append(Entry(kind="file", path=path, size=len(live), sha256=sha256(live), indexed=False))
            members[entries[-1].member] = live

    name = root[-1].replace("\\", "_") if root else "openviking-backup"
    manifest = Manifest(
        kind="openviking.ovpack",
        format_version=3,
        root=Root(name=name, scope=(*root, "root")[0], uri=uris.show(root), package_type="" if root else "backup"),
        entries=entries,
        content_sha256=digest_of(entries),
        index={"records": {"count": 0, "path": RECORDS, "sha256": sha256(b"")}},
        scopes=[] if root else ["resources", "user"],
    )
    encoded = manifest.model_dump_json(exclude_defaults=True).encode()
    check_limits("pack", len(members) + 2, listing=sum(len(f"{name}/{each}".encode()) + 46 for each in members))
    if len(encoded) > limits.FILE_BYTES or has_too_many_values(encoded):
        raise InvalidArgument("The pack's list of entries would be too long to import. Export it in parts.")
    return name, members | {RECORDS: b"", MANIFEST: encoded}


def zipped(objects: Objects, name: str, members: Members) -> Pack:
    """All of it is made before any is sent, so that a failure is an error and not a pack cut short."""
    file, blobs, size = scratch.file(), Blobs(objects), 0
    with zipfile.ZipFile(file, "w") as archive:
        for member, source in members.items():
            data = source if isinstance(source, bytes) else blobs.read(source)
            method = zipfile.ZIP_DEFLATED if data else zipfile.ZIP_STORED
            archive.writestr(info := zipfile.ZipInfo(f"{name}/{member}"), data, method, compresslevel=1)
            check_limits("pack", 0, max(size := size + max(len(data), info.compress_size), file.tell()))
    file.seek(0)
    return Pack(f"{name}.ovpack", file)


def _fields(state: State, view: Directory, root: Path, place: Path, node: Node) -> dict[str, Any]:
    def below(path: Path) -> str | None:
        return "/".join(path[len(root) :]) if uris.within(path, root) and tree.get(view, path) else None

    written, related = written_of(node), state.relations.get(uri := uris.show(root + place))
    fields: dict[str, Any] = {
        "path": "/".join(place),
        "tags": node.tags,
        "summary": written and (written.abstract, written.overview),
        "links": related and [(at, why) for path, why in related.links if (at := below(path)) is not None],
    }
    if isinstance(node, File):
        if uris.context_type(root + place) == "memory" and (timeline := get_timeline(node)):
            fields["periods"] = list(map(astuple, timeline.periods))
            fields["history"] = list(map(astuple, timeline.history))
            fields["edited"] = timeline.edited
        return fields | {
            "kind": "file",
            "sha256": node.content.hex(),
            "text": node.text.hex(),
            "sources": [(at, s.index, s.message, s.time) for s in node.sources if (at := below(s.archive))],
            **{name: getattr(node, name) for name in ("size", "media", "described", "indexed", "import_mark")},
            "extractive": node.extractive,
        }
    if session := state.sessions.get(uri):
        fields |= {name: getattr(session, name) for name in ("unwanted", "project", "personal", "sequence")}
        fields["policy"] = session.policy or None
    imported = node.imported if place else tree.import_over(view, root)  # It may keep all below from the LLM.
    return fields | {"kind": "directory", "description": node.description, "imported": imported and asdict(imported)}
