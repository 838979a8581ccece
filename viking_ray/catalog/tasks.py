"""Tasks. One is not a queue entry but a name for pending work: it runs until everything at its path is embedded.

An erasure is the task of a deleted user or account. It runs until a vacuum has erased their data, and is no user's.
"""

from typing import Any, ClassVar

from msgspec.structs import replace

from viking_ray import uris
from viking_ray.catalog import access
from viking_ray.catalog.entries import iso
from viking_ray.errors import FailedPrecondition, NotFound, ProcessingError
from viking_ray.identity import Identity
from viking_ray.request_fields import UnsupportedField
from viking_ray.requests import Count, Request
from viking_ray.store.account import Account, Draft
from viking_ray.store.records import DropExtraction, PutTask
from viking_ray.store.state import State
from viking_ray.uris import Path

ERASURES = ("delete_user", "delete_account")


class Task(Request):
    task_id: str


class Tasks(Request):
    ignored_fields: ClassVar = frozenset({"include_internal"})  # No task is internal.
    unsupported_fields: ClassVar = {
        "q": UnsupportedField("Filter by task_type, status or resource_id."),
        "pagination": UnsupportedField("Raise limit instead."),
        "cursor": UnsupportedField("Raise limit instead."),
    }

    task_type: str = ""
    status: str = ""
    resource_id: str = ""
    limit: Count = 50


def start(draft: Draft, who: Identity, kind: str, path: Path, result: dict[str, Any]) -> dict[str, Any]:
    draft.do(PutTask(draft.key, who.user, kind, path, "running", draft.time, draft.time, result))
    return result | {"task_id": draft.key}


def start_erasure(draft: Draft, account: str, kind: str, path: Path) -> dict[str, Any]:
    """Its id names the account, since root has none."""
    draft.do(task := PutTask(f"{account}.{draft.key}", "", kind, path, "running", draft.time, draft.time, {}))
    return {"status": "deleting", "task_id": task.id}


def erasures(state: State) -> list[str]:
    return [task.id for task in state.tasks.values() if task.status == "running" and task.kind in ERASURES]


def erasure(account: Account, task_id: str) -> dict[str, Any]:
    if (task := account.look().tasks.get(task_id)) is None or task.kind not in ERASURES:
        raise unknown(task_id)
    return _describe(task)


def unknown(task_id: str) -> NotFound:
    return NotFound(f"There is no task {task_id}. Old tasks are forgotten.", type="task", resource=task_id)


def end(draft: Draft, task_id: str, status: str, error: str = "") -> None:
    if (task := draft.state.tasks.get(task_id)) and task.status == "running":
        draft.do(replace(task, status=status, error=error, updated=draft.time))
    if task_id in draft.state.extractions:
        draft.do(DropExtraction(task_id))


def end_all(draft: Draft, errors: dict[str, str]) -> None:
    for task_id, error in errors.items():
        end(draft, task_id, "failed" if error else "completed", error)


def cancel(draft: Draft, who: Identity, request: Task) -> dict[str, Any]:
    if (task := _own(draft.state, who, request.task_id)).kind in ERASURES:
        raise FailedPrecondition("An erasure cannot be cancelled. Restore a backup to bring the data back.")
    end(draft, task.id, "cancelled")
    return _describe(draft.state.tasks[request.task_id])


def get(account: Account, who: Identity, request: Task) -> dict[str, Any]:
    return _describe(_own(account.look(), who, request.task_id))


def finished(state: State, who: Identity, task_id: str) -> PutTask:
    """A commit whose memories have been made."""
    if "memories" not in (task := _own(state, who, task_id)).result:
        raise ProcessingError(task.error or "The task was cancelled. The archive is stored and searchable.")
    return task


def newest(account: Account, who: Identity, request: Tasks) -> list[dict[str, Any]]:
    state = account.look()
    chosen = [
        task
        for task in state.tasks.values()
        if _is_theirs(state, who, task)
        and request.task_type in ("", task.kind)
        and request.status in ("", task.status)
        and request.resource_id in ("", uris.show(task.path))
    ]
    return [_describe(task) for task in sorted(chosen, key=lambda task: -task.created)[: request.limit]]


def _own(state: State, who: Identity, task_id: str) -> PutTask:
    if (task := state.tasks.get(task_id)) is None or not _is_theirs(state, who, task):
        raise unknown(task_id)
    return task


def _is_theirs(state: State, who: Identity, task: PutTask) -> bool:
    if task.kind in ERASURES:
        return access.role_of(state, who) == "admin" and task.created >= state.account.created
    return task.user == who.user and who.sees(task.path) and not (who.peer and uris.within(who.peers, task.path))


def _describe(task: PutTask) -> dict[str, Any]:
    return {
        "task_id": task.id,
        "task_type": task.kind,
        "status": task.status,
        "stage": task.status if task.status != "running" else "erasing" if task.kind in ERASURES else "embedding",
        "resource_id": uris.show(task.path),
        "meta": {},
        "result": task.result if task.status == "completed" else None,
        "error": task.error or None,
        "created_at": task.created,
        "updated_at": task.updated,
        "created_at_iso": iso(task.created),
        "updated_at_iso": iso(task.updated),
        "processing_seconds": task.updated - task.created,
    }
