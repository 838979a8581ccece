"""Giving an appended document the vectors of the passages that it shares with its earlier versions."""

from msgspec.structs import replace

from viking_ray.store.blobs import Stager, key_of
from viking_ray.store.composites import MERGE_RATIO, ReadBlob
from viking_ray.store.records import Composite, PutVectorRuns, PutVectors, UseModel
from viking_ray.store.state import State

MAX_VERSIONS = 500  # How many appends the embedder may lag behind without its results being lost.
MAX_MERGED_ROWS = 256


def reuse_vectors(
    state: State, document: bytes, composite: Composite, read_blob: ReadBlob, stager: Stager
) -> PutVectorRuns | None:
    """The op that gives `document`, which is `composite`, the longest prefix of vectors that an earlier version has."""
    if state.model is None:
        return None
    runs = _find_longest_prefix(state, state.model, composite)
    if not runs:
        return None
    runs = _merge_last_runs(runs, read_blob, stager)
    return PutVectorRuns(
        state.model.slot(document), tuple((run.start, run.end, run.blob) for run in runs), runs[0].width
    )


def _find_longest_prefix(state: State, model: UseModel, composite: Composite) -> list[PutVectors]:
    """When appends are faster than the embedder, its results are for a version that is no longer the latest."""
    longest: list[PutVectors] = []
    longest_end = 0
    version: Composite | None = composite
    for _ in range(MAX_VERSIONS):
        if version is None or version.shared_passages <= longest_end:
            break
        shared = version.shared_passages
        runs = [run for run in state.vectors.get(model.slot(version.previous_document), ()) if run.start < shared]
        if runs and (end := min(runs[-1].end, shared)) > longest_end:
            longest, longest_end = [*runs[:-1], replace(runs[-1], end=end)], end
        version = state.blobs.get_composite(version.previous_document)
    return longest


def _merge_last_runs(runs: list[PutVectors], read_blob: ReadBlob, stager: Stager) -> list[PutVectors]:
    """Each append adds a short run. They are merged as a composite's parts are, so that their number stays small."""
    first, end = len(runs) - 1, runs[-1].end
    while first > 0:
        previous = runs[first - 1]
        is_much_longer = previous.end - previous.start > MERGE_RATIO * (end - previous.end)
        if is_much_longer or end - previous.start > MAX_MERGED_ROWS:
            break
        first -= 1
    if first == len(runs) - 1:
        return runs
    values = b"".join(read_blob(run.blob)[: run.byte_count] for run in runs[first:])
    blob = key_of(values)
    stager.add(blob, values)
    return [*runs[:first], replace(runs[first], end=end, blob=blob)]
