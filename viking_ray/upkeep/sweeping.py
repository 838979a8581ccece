"""The catalog's side of a vacuum: what is no longer used, and dropping it from the state.

The search is long, so it runs on a snapshot, outside the commit. That is safe because only what the sweep before marked
as dying is dropped, and any op that has used a key since then has taken its mark away.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from viking_ray import summaries
from viking_ray.catalog.derived import document_of
from viking_ray.store import tree
from viking_ray.store.account import RESULT_SECONDS, Draft
from viking_ray.store.blobs import Staged
from viking_ray.store.records import TAG_BYTES, ClosePack, PutHold, PutTask, Sweep
from viking_ray.store.reserve import ReserveAccess
from viking_ray.store.state import State
from viking_ray.store.tree import Directory, File
from viking_ray.uris import Path

OTHER_MODEL_SECONDS = 7 * 24 * 3600  # How long a reindex may pause, or be undone, and keep its vectors.
MAX_CLOCK_SKEW_SECONDS = 3600  # A stored time that is further in the future came from a wrong clock.


class Unused(NamedTuple):
    sweeps: int  # Of the snapshot.
    doomed: set[bytes]  # Unused at the last sweep too.
    dying: set[bytes]
    outdated: list[Path]


def survey(state: State, time: float) -> Unused:
    used, outdated = set[bytes](), {}
    for path, node in tree.walk(state.root, ()):
        used.update(node.blobs if isinstance(node, File) else [document_of(node)])
        if state.summaries or state.failures:
            used.update((summaries.basis_of(node), summaries.summary_failure(node)))
        if isinstance(node, Directory) and node.written and not summaries.written_of(node):
            outdated[path] = node.written.key
    tags = [tag for tag, last in state.embedded_at.items() if abs(time - last) < OTHER_MODEL_SECONDS]
    tags += [state.model.slot(b"")] if state.model else []
    slots = [key for key in (*state.vectors, *state.failures) if key[:TAG_BYTES] in tags and key[TAG_BYTES:] in used]
    written = [key for key, summary in state.summaries.items() if summary.basis in used]
    used = _with_blobs(state, [*used, *slots, *written])
    stored = (state.blobs, state.vectors, state.summaries, state.descriptions, state.failures, outdated.values())
    unused = {key for keys in stored for key in keys if key not in used}
    doomed = unused - _with_blobs(state, (key for key in unused if key not in state.dying))
    return Unused(state.sweeps, doomed, unused - doomed, [path for path, key in outdated.items() if key in doomed])


def sweep(draft: Draft, unused: Unused, abandoned: list[str], fence: int) -> bool:
    """False if another vacuum was quicker."""
    state, draft.reserve_access = draft.state, ReserveAccess.CHECKPOINT
    if state.sweeps != unused.sweeps:
        return False

    def is_used(key: bytes) -> bool:
        document = key[TAG_BYTES:] if state.model and key.startswith(state.model.slot(b"")) else b""
        return key not in state.dying or (document in state.blobs and document not in state.dying)

    dropped = unused.doomed - _with_blobs(state, filter(is_used, unused.doomed))
    outdated = [
        path
        for path in unused.outdated
        if isinstance(node := tree.get(state.root, path), Directory) and not summaries.written_of(node)
    ]
    far_future = draft.time + MAX_CLOCK_SKEW_SECONDS
    for hold in state.holds.values():
        if hold.until > far_future:  # A job that is still running renews it.
            draft.do(PutHold(hold.id, (), 0))
    forgotten = []
    for task in (task for task in state.tasks.values() if task.status != "running"):
        top = tree.get(state.root, task.path)
        if top is None and abs(draft.time - task.updated) > RESULT_SECONDS:
            forgotten.append(task.id)
        elif (top is None or top.updated > task.created or task.created > far_future) and (bare := _bare(task)) != task:
            draft.do(bare)
    for name in abandoned:
        draft.do(ClosePack(name))
    draft.do(Sweep(list(dropped), list(unused.dying), outdated, forgotten, fence))
    return True


def relocate(draft: Draft, staged: Staged) -> None:
    draft.reserve_access = ReserveAccess.CHECKPOINT
    draft.close_packs(staged)
    for blob in staged.packed:
        if blob.key in draft.state.blobs:
            draft.do(blob)


def _with_blobs(state: State, keys: Iterable[bytes]) -> set[bytes]:
    """These keys, and the blobs of the vectors, descriptions and composites that have them."""
    found, left = set[bytes](), list(keys)
    while left:
        if (key := left.pop()) not in found:
            found.add(key)
            left += [run.blob for run in state.vectors.get(key, ())] if len(key) == state.vectors.key_bytes else []
            left += state.descriptions[key].blobs if key in state.descriptions else ()
            left += state.blobs.get_part_keys(key)
    return found


def _bare(task: PutTask) -> PutTask:
    """Without its lists of files and its errors, which may quote text that has been removed since."""

    def counts(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: counts(each) for name, each in value.items()}
        return [] if isinstance(value, list) else value

    return replace(task, result=counts(task.result), error=task.error and "Some of its files failed.")
