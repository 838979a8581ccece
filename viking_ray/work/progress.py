"""How far the model work below a path has got, as one caller may see it."""

import time
from itertools import islice
from typing import Any, NamedTuple

from viking_ray import uris
from viking_ray.catalog import access
from viking_ray.errors import Unavailable, VikingError
from viking_ray.identity import Identity
from viking_ray.store import tree
from viking_ray.store.tree import File
from viking_ray.uris import Path
from viking_ray.work.backlog import Backlog, Unfinished
from viking_ray.work.describing import Describing
from viking_ray.work.embedding import Embedding


class Progress(NamedTuple):
    changed: float  # When the tree last was.
    busy: bool
    writing: bool  # Memories or an image's text are still to come, and will bring work of their own.
    stuck: VikingError | None  # Waiting will not help.
    embedder: str
    passages: int
    pending_passages: int
    queues: dict[str, dict[str, Any]]
    ingesting: list[str]  # The first roots that bulk jobs are at work on.


def progress_of(
    backlog: Backlog, memory_trouble: VikingError | None, who: Identity, path: Path, up_to: float, began: float
) -> Progress:
    state, left = backlog.unfinished(scopes := who.scopes(path))
    access.admit(state, who)
    left = [each for each in left if who.sees(each.work.path)] if who.peer else left
    files, directories, passages = tree.totals(tree.get(who.view(state.root), path))
    vectors = [each for each in left if _is_passages(each)]
    rest = [each for each in left if not _is_passages(each)]
    pending = [each for each in left if not each.failure]
    awaited = [each for each in pending if each.work.node.updated <= up_to]
    running = (task for task in state.tasks.values() if task.status == "running" and task.user == who.user)
    troubles = (backlog.trouble(stage) for stage in {each.stage for each in awaited})
    jobs = (job for job in state.extractions.values() if job.user == who.user and who.sees(job.archive))
    extracting = any(uris.within(job.archive, path) and job.created <= began for job in jobs)
    undescribed = (work.node.updated for stage, work, _ in pending if isinstance(stage, Describing))
    held = (root for hold in state.holds.values() if hold.until > time.time() for root in hold.paths)
    visible = (root for root in held if who.sees(root) and any(uris.within(root, scope) for scope in scopes))
    return Progress(
        changed=state.root.updated,
        busy=bool(awaited) or extracting or (not pending and any(uris.within(task.path, path) for task in running)),
        writing=extracting or any(updated <= began for updated in undescribed),
        stuck=lasting(*troubles, memory_trouble if extracting else None),
        embedder=state.model.name if state.model else "",
        passages=passages,
        pending_passages=sum(work.size - state.embedded(work.key) for _, work, failed in vectors if not failed),
        queues={"Embedding": _queue(backlog, files, vectors), "Semantic": _queue(backlog, directories, rest)},
        ingesting=[uris.show(root) for root in islice(visible, 100)],
    )


def lasting(*troubles: VikingError | None) -> VikingError | None:
    return next((trouble for trouble in troubles if trouble and not isinstance(trouble, Unavailable)), None)


def errors_of(left: list[Unfinished]) -> list[str]:
    return [f"{uris.show(work.path)}: {failure}" for _, work, failure in left if failure]


def _queue(backlog: Backlog, total: int, left: list[Unfinished]) -> dict[str, Any]:
    errors = errors_of(left)
    troubles = (backlog.trouble(stage) for stage in {each.stage for each in left if not each.failure})
    counted = {each.work.path for each in left if _is_passages(each) or not isinstance(each.work.node, File)}
    return {
        "processed": total - len(counted),
        "pending": len(left) - len(errors),
        "requeue_count": sum(stage.attempts[work.key] for stage, work, _ in left),
        "error_count": len(errors),
        "errors": [{"message": message} for message in errors[:100]],
        "waiting_for": next(map(str, filter(None, troubles)), None),
    }


def _is_passages(each: Unfinished) -> bool:
    return isinstance(each.stage, Embedding) and isinstance(each.work.node, File)
