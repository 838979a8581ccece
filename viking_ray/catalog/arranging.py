"""mkdir, rm, mv, cp and tags. Each is one change, however much lies below the path."""

from typing import Any

from msgspec.structs import replace

from viking_ray import limits, requests, uris
from viking_ray.catalog.placing import check_room, is_fixed, put_file, put_tags
from viking_ray.errors import Conflict, InvalidArgument
from viking_ray.identity import Identity
from viking_ray.memory import forgetting, timeline
from viking_ray.store import tree
from viking_ray.store.account import Draft
from viking_ray.store.records import Move, PutDirectory, PutSummary, Remove
from viking_ray.store.tree import Directory, File, Node
from viking_ray.uris import Path


def mkdir(draft: Draft, who: Identity, request: requests.Mkdir) -> dict[str, Any]:
    path = who.writable(request.uri)
    if tree.get(who.view(draft.state.root), path):
        raise Conflict(f"{uris.show(path)} already exists. Use it, or choose another name.", resource=uris.show(path))
    check_room(draft.state.root, path)
    draft.do(PutDirectory(path, request.description))
    return {"uri": uris.show(path)}


def rm(draft: Draft, who: Identity, request: requests.Remove) -> dict[str, Any]:
    path = _below_namespace(who, request.uri)
    node = tree.get(draft.state.root, path)
    if isinstance(node, Directory) and not request.recursive:
        raise InvalidArgument(f"{uris.show(path)} is a directory. Set recursive to remove it with all that it holds.")
    if node:
        draft.do(Remove(path))
        forgetting.forget(draft, who.user, path, node)
    return {"uri": uris.show(path), "estimated_deleted_count": sum(tree.totals(node)[:2])}


def mv(draft: Draft, who: Identity, request: requests.Move) -> dict[str, Any]:
    source, target = who.writable(request.from_uri), who.writable(request.to_uri)
    if is_fixed(who, source):
        raise InvalidArgument(f"{uris.show(source)} is built in and cannot move. Move what it holds instead.")
    if draft.state.sessions_within(source):
        raise InvalidArgument(f"{uris.show(source)} holds sessions, which cannot move. Move its memories instead.")
    _transferable(draft, who, source, target)
    if source != target:
        draft.do(Move(source, target))
        timeline.drop_history_on_move(draft, source, target)
    return {"from": uris.show(source), "to": uris.show(target)}


def cp(draft: Draft, who: Identity, request: requests.Copy) -> dict[str, Any]:
    source, target = who.resolve(request.from_uri), who.writable(request.to_uri)
    copied = _transferable(draft, who, source, target)
    if isinstance(copied, Directory) and not request.recursive:
        raise InvalidArgument(f"{uris.show(source)} is a directory. Set recursive to copy it with all that it holds.")
    if sum(tree.totals(copied)[:2]) > limits.COPIED_ENTRIES:
        raise InvalidArgument(f"The copy is over the limit of {limits.COPIED_ENTRIES:,} entries. Copy it in parts.")
    for path, node in tree.walk(copied, target) if source != target else ():
        if isinstance(node, File):
            copy = replace(node, sources=(), uses=0, timeline=None)
            put_file(draft, who, path, copy, requests.Tagging(tags=list(node.tags)))
        else:
            draft.do(PutDirectory(path, node.description, node.tags, node.imported))
            if node.written:
                draft.do(PutSummary(node.written, path))
    return {
        "from": uris.show(source),
        "to": uris.show(target),
        "recursive": request.recursive,
        "operation": "copy",
        "operation_id": draft.key,
        "phase": "completed",
        "files_created": tree.totals(copied)[0] if source != target else 0,
    }


def set_tags(draft: Draft, who: Identity, request: requests.SetTags) -> dict[str, Any]:
    root = _below_namespace(who, request.uri)
    top = tree.require(who.view(draft.state.root), root)
    nodes = list(tree.walk(top, root)) if request.recursive else [(root, top)]
    tagging = requests.Tagging(tags=request.tags, tag_mode=request.mode)
    updated = [uris.show(path) for path, node in nodes if put_tags(draft, path, node, tagging)]
    return {
        "uri": uris.show(root),
        "root_uri": uris.show(root if isinstance(top, Directory) else root[:-1]),
        "context_type": uris.context_type(root),
        "tags": request.tags,
        "mode": request.mode,
        "updated_uris": updated,
        "success_count": len(updated),
        "skipped_count": len(nodes) - len(updated),
        "failed_count": 0,
        "tags_updated": bool(updated),
    }


def _below_namespace(who: Identity, uri: str) -> Path:
    if len(path := who.removable(uri)) < 2:
        raise InvalidArgument(f"{uris.show(path)} is built in. Name something inside it.")
    return path


def _transferable(draft: Draft, who: Identity, source: Path, target: Path) -> Node:
    """The node at `source`, if it may go to `target`. Only a file may replace something, and only a file."""
    root = who.view(draft.state.root)
    node, replaced = tree.require(root, source), tree.get(root, target)
    if source == target:
        return node
    if uris.within(target, source):
        raise InvalidArgument(f"{uris.show(source)} cannot go inside itself. Choose a target outside it.")
    if replaced and not (isinstance(node, File) and isinstance(replaced, File)):
        message = f"{uris.show(target)} already exists. Give the full new URI, or remove what is there."
        raise Conflict(message, resource=uris.show(target))
    tree.require(root, target[:-1])
    check_room(root, target)
    if len(target) > len(source):
        uris.check_depth(max((path for path, _ in tree.walk(node, target)), key=len))
    return node
