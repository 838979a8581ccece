"""Watches. One repeats an import on a schedule; a root has at most one."""

from typing import Annotated, Any

from msgspec.structs import replace
from pydantic import Field

from viking_ray import uris
from viking_ray.catalog.entries import iso
from viking_ray.errors import FailedPrecondition, NotFound
from viking_ray.identity import Identity
from viking_ray.requests import Add, Minutes, Request
from viking_ray.store import tree
from viking_ray.store.account import Account, Draft
from viking_ray.store.records import DropWatch, PutWatch
from viking_ray.store.state import State
from viking_ray.uris import Path

# What holds for the first import alone.
_ONCE = {"to", "parent", "target", "create_parent", "wait", "timeout", "watch_interval", "is_active", "confirm_removal"}

MAX_CLOCK_SKEW_SECONDS = 24 * 3600


class Watches(Request):
    to_uri: str = ""
    active_only: bool = False


class Watch(Request):
    task_id: str = ""
    to_uri: str = ""


class WatchChange(Watch):
    watch_interval: Annotated[Minutes, Field(gt=0)] | None = None
    is_active: bool | None = None
    reason: str | None = Field(default=None, max_length=2000)
    instruction: str | None = Field(default=None, max_length=2000)


def start(draft: Draft, who: Identity, root: Path, request: Add) -> None:
    old = next((watch.id for watch in draft.state.watches.values() if watch.path == root), draft.key)
    fields, minutes = request.model_dump(exclude_defaults=True, exclude=_ONCE), request.watch_interval
    source, now, due = _source_at(draft.state, root), draft.time, draft.time + 60 * minutes
    draft.do(PutWatch(old, who.user, who.local, root, source, fields, minutes, request.is_active, now, due, last=now))


def listed(account: Account, who: Identity, request: Watches) -> dict[str, Any]:
    if request.to_uri:
        return get(account, who, Watch(to_uri=request.to_uri))
    found = [w for w in _own(account.look(), who, "") if w.active or not request.active_only]
    return {"tasks": list(map(_describe, found)), "total": len(found)}


def get(account: Account, who: Identity, request: Watch) -> dict[str, Any]:
    return _describe(_named(account.look(), who, request))


def update(draft: Draft, who: Identity, request: WatchChange) -> dict[str, Any]:
    old = _named(draft.state, who, request)
    minutes = request.watch_interval or old.minutes
    new = replace(
        old,
        minutes=minutes,
        next=old.last + 60 * minutes,
        active=old.active if request.is_active is None else request.is_active,
        request=old.request | request.model_dump(include={"reason", "instruction"}, exclude_none=True),
    )
    draft.do(new)
    return _describe(new)


def delete(draft: Draft, who: Identity, request: Watch) -> dict[str, Any]:
    draft.do(DropWatch((watch := _named(draft.state, who, request)).id))
    return _describe(watch) | {"deleted": True}


def trigger(draft: Draft, who: Identity, request: Watch) -> dict[str, Any]:
    draft.do(watch := replace(_named(draft.state, who, request), next=0))
    return _describe(watch) | {"scheduled": True}


def due(state: State, time: float) -> list[PutWatch]:
    """A triggered watch runs once even if it is paused. One that was scheduled by a clock that was ahead is due.

    With a time of 0, only triggered watches are due.
    """

    def is_due(watch: PutWatch) -> bool:
        if not watch.active or not time:
            return watch.next <= 0
        return not time < watch.next <= time + 60 * watch.minutes + MAX_CLOCK_SKEW_SECONDS

    return sorted(filter(is_due, state.watches.values()), key=lambda watch: watch.next)


def claim(draft: Draft, watch: PutWatch) -> bool:
    """Whether this run is the caller's. Of several servers, one gets it."""
    if draft.state.watches.get(watch.id) != watch:
        return False
    if _source_at(draft.state, watch.path) != watch.source:  # What the user removed or replaced must not come back.
        draft.do(DropWatch(watch.id))
        return False
    draft.do(replace(watch, next=draft.time + 60 * watch.minutes))
    return True


def check_root(state: State, watch: PutWatch) -> None:
    """Refuse to commit a run of the watch if its root was removed, moved or replaced during that run."""
    if _source_at(state, watch.path) != watch.source:
        raise FailedPrecondition(f"{uris.show(watch.path)} was removed or replaced during its watch's import.")


def finish(draft: Draft, watch_id: str, error: str) -> None:
    if watch := draft.state.watches.get(watch_id):
        draft.do(replace(watch, last=draft.time, error=error))


def _source_at(state: State, path: Path) -> tuple[str, ...]:
    node = tree.get(state.root, path)
    return (node.imported.id, node.imported.origin) if isinstance(node, tree.Directory) and node.imported else ()


def _own(state: State, who: Identity, to_uri: str) -> list[PutWatch]:
    path = who.resolve(to_uri) if to_uri else None
    own = (watch for watch in state.watches.values() if watch.user == who.user and path in (None, watch.path))
    own = (watch for watch in own if who.sees(watch.path))
    return sorted(
        (watch for watch in own if _source_at(state, watch.path) == watch.source), key=lambda watch: watch.path
    )


def _named(state: State, who: Identity, request: Watch) -> PutWatch:
    for watch in _own(state, who, request.to_uri):
        if watch.id == request.task_id or (request.to_uri and not request.task_id):
            return watch
    name = request.task_id or request.to_uri
    raise NotFound(f"There is no watch '{name}'. List the watches for its task_id.", type="watch", resource=name)


def _describe(watch: PutWatch) -> dict[str, Any]:
    return {
        "task_id": watch.id,
        "to_uri": uris.show(watch.path),
        "parent_uri": None,
        **{field: watch.request.get(field, "") for field in ("path", "reason", "instruction")},
        "watch_interval": watch.minutes,
        "is_active": watch.active,
        "created_at": iso(watch.created),
        "last_execution_time": iso(watch.last),
        "next_execution_time": iso(max(watch.next, watch.last)) if watch.active else None,
        "last_error": watch.error or None,
    }
