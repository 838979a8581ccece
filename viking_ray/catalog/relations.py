"""Relations: links from one entry to others. They follow moves, and end with either entry.

One is shown only to a caller who can see both its ends.
"""

from collections.abc import Collection
from typing import Any

from viking_ray import limits, requests, uris
from viking_ray.catalog.entries import Virtual, locate
from viking_ray.errors import InvalidArgument
from viking_ray.identity import Identity
from viking_ray.store import tree
from viking_ray.store.account import Account, Draft
from viking_ray.store.records import PutRelations
from viking_ray.store.state import State
from viking_ray.store.tree import Node
from viking_ray.summaries import get_listed_abstract
from viking_ray.uris import Path

Json = dict[str, Any]
WITH_A_HIT = 10


def link(draft: Draft, who: Identity, request: requests.Link) -> Json:
    source, *targets = (_entry(draft.state, who, uri) for uri in (request.from_uri, *request.to_uris))
    links = _links(draft.state, source) | dict.fromkeys(targets, request.reason)
    draft.do(PutRelations(source, tuple(links.items())))
    if len(_visible(draft.state, who, source)) > limits.RELATIONS:
        raise InvalidArgument(f"An entry's relations are over the limit of {limits.RELATIONS:,}. Link a directory.")
    return {"from": uris.show(source), "to": list(map(uris.show, targets))}


def unlink(draft: Draft, who: Identity, request: requests.Unlink) -> Json:
    source, target = who.resolve(request.from_uri), who.resolve(request.to_uri)
    if target in (links := _links(draft.state, source)):
        draft.do(PutRelations(source, tuple(each for each in links.items() if each[0] != target)))
    return {"from": uris.show(source), "to": uris.show(target)}


def listed(account: Account, who: Identity, request: requests.At) -> list[Json]:
    found = _visible(state := account.look(), who, _entry(state, who, request.uri))
    return [{"uri": uris.show(path), "reason": reason} for path, reason, _ in found]


def of_hits(account: Account, who: Identity, hits: list[str]) -> list[list[Json]]:
    state, paths = account.look(), (path[: -1 if path[-1] in uris.SIDECARS else None] for path in map(uris.parse, hits))
    found = (_visible(state, who, path)[:WITH_A_HIT] for path in paths)
    return [
        [
            {"uri": uris.show(path), "abstract": get_listed_abstract(path, node), "reason": why}
            for path, why, node in own
        ]
        for own in found
    ]


def detach_relations(draft: Draft, paths: Collection[Path]) -> list[PutRelations]:
    """Delete and return every entry's relations that have an end at one of paths, for `restore_relations`."""
    if not any(uris.show(path) in draft.state.linked for path in paths):
        return []
    detached = [
        entry
        for entry in draft.state.relations.values()
        if entry.path in paths or any(target in paths for target, _ in entry.links)
    ]
    for entry in detached:
        draft.do(PutRelations(entry.path, ()))
    return detached


def restore_relations(draft: Draft, detached: list[PutRelations], moves: dict[Path, Path]) -> None:
    """Store the detached relations with their ends at the new paths in moves. One with a missing end is dropped."""
    for entry in detached:
        source = moves.get(entry.path, entry.path)
        if tree.get(draft.state.root, source):
            links = _links(draft.state, source) | {moves.get(target, target): reason for target, reason in entry.links}
            existing_links = (link for link in links.items() if tree.get(draft.state.root, link[0]))
            draft.do(PutRelations(source, tuple(existing_links)))


def _entry(state: State, who: Identity, uri: str) -> Path:
    """A summary stands for its directory."""
    path, entry = locate(state, who, uri)
    return path[:-1] if isinstance(entry, Virtual) else path


def _links(state: State, source: Path) -> dict[Path, str]:
    return dict(found.links) if (found := state.relations.get(uris.show(source))) else {}


def _visible(state: State, who: Identity, source: Path) -> list[tuple[Path, str, Node]]:
    view = who.view(state.root)
    return [(path, why, node) for path, why in _links(state, source).items() if (node := tree.get(view, path))]
