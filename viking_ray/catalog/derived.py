"""The catalog's side of model work: which results it keeps, and which it asks for again."""

from typing import Any

from msgspec.structs import replace

from viking_ray import requests, uris
from viking_ray.catalog import access, tasks
from viking_ray.catalog.placing import put_tags, with_text_of
from viking_ray.errors import FailedPrecondition, PermissionDenied
from viking_ray.identity import Identity
from viking_ray.store import tree
from viking_ray.store.account import Draft
from viking_ray.store.blobs import Staged
from viking_ray.store.records import AddUsage, AnyOp, Forget, PutDescription, PutFile, PutSummary, PutVectors, UseModel
from viking_ray.store.state import blobs_of
from viking_ray.store.tree import File, Node
from viking_ray.summaries import basis_of, summarise, summary_failure
from viking_ray.uris import Path


def use_model(draft: Draft, model: UseModel, switch: bool = False) -> None:
    current = draft.state.model
    if current and current.fingerprint == model.fingerprint:
        return
    if current and draft.state.width(current) and not switch:
        raise FailedPrecondition(
            f"This store was embedded with {current.name} ({current.fingerprint}), not {model.name} "
            f"({model.fingerprint}). Use the embedder {current.name}, or run `viking-ray reindex` with the new one."
        )
    draft.do(model)


def put_results(draft: Draft, model: UseModel, results: list[AnyOp], staged: Staged, erasures: int = 0) -> None:
    """The tree may have changed since the work was taken, and another process may have been quicker."""
    if draft.state.model is None:
        draft.do(model)
    # The stage has allowed for the erasures that it saw. After a later one, any result may be a deleted user's.
    if erasures != draft.state.erasures:
        results, staged = [op for op in results if isinstance(op, AddUsage)], Staged()
    draft.attach(staged)
    for op in results:
        match op:
            case _ if any(key not in draft.state.blobs for key in blobs_of(op)):  # A vacuum took it meanwhile.
                pass
            case PutVectors() if op.start != draft.state.embedded(op.key):
                pass
            case PutSummary():
                node = tree.get(draft.state.root, op.path)
                draft.do(op if node and basis_of(node) == op.written.basis else PutSummary(op.written))
            case PutFile():
                draft.do(PutDescription(op.file))
                if isinstance(old := tree.get(draft.state.root, op.path), File) and old.content == op.file.content:
                    draft.do(PutFile(op.path, with_text_of(old, op.file)))
            case _:
                draft.do(op)


def reindex(draft: Draft, who: Identity, request: requests.Reindex) -> dict[str, Any]:
    root = who.resolve(request.uri)
    if access.role_of(draft.state, who) == "user" and (request.force or not uris.within(root, who.home)):
        # Vectors go by content, so those of a private copy are those of the shared file too.
        raise PermissionDenied("Only an admin may reindex what is shared, or use force. Name something in viking://~.")
    top = tree.require(who.view(draft.state.root), root)
    nodes = list(tree.walk(top, root)) if request.recursive else [(root, top)]
    rewrite = request.regenerate or request.mode != "vectors_only"
    rebuilt = 0
    for path, node in nodes:
        rebuilt += redo(draft, path, node, draft.state.model, request.force, rewrite)
        if len(path) > 1:
            put_tags(draft, path, tree.get(draft.state.root, path) or node, request)
    result = {
        "status": "completed",
        "uri": uris.show(root),
        "object_type": uris.context_type(root),
        "mode": request.mode,
        "scanned_records": len(nodes),
        "rebuilt_records": rebuilt,
        "deleted_records": 0,
        "unsupported_records": 0,
        "warnings": [],
    }
    return tasks.start(draft, who, "reindex", root, result)


def redo(draft: Draft, path: Path, node: Node, model: UseModel | None, force: bool, rewrite: bool) -> bool:
    """Make what failed pending again. A summary that is due costs a call only if its model or prompt is new."""
    before = len(draft.ops)
    slots = [model.slot(document_of(node))] if model else []
    failed = [*slots, summary_failure(node), *([node.content] if isinstance(node, File) else [])]
    keys = [key for key in failed if key in draft.state.failures]
    if force:
        keys += [key for key in slots if key in draft.state.vectors]
    if rewrite and node.written:
        keys += [node.written.key] * force
        draft.do(PutSummary(replace(node.written, due=True), path))
    if force and rewrite and isinstance(file := tree.get(draft.state.root, path), File) and file.described:
        keys.append(file.content)
        draft.do(PutFile(path, replace(file, described=False)))
    for key in keys:
        draft.do(Forget(key))
    return len(draft.ops) > before


def document_of(node: Node) -> bytes:
    return node.document if isinstance(node, File) else summarise(node).key
