"""When a memory or a transcript was said, and which texts a memory had before its current one."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from viking_ray import uris
from viking_ray.catalog.entries import iso
from viking_ray.store import tree
from viking_ray.store.account import Draft
from viking_ray.store.records import PutFile
from viking_ray.store.tree import File, Period, Revision, Timeline
from viking_ray.uris import Path

PERIOD_SECONDS = 3600
MAX_MEMORY_BYTES = 16_000  # Extraction ignores a larger file among the memories, and it gets no history.


def build_periods(times: Iterable[float]) -> tuple[Period, ...]:
    """Group consecutive `times` that lie within PERIOD_SECONDS after the first of their group."""
    periods: list[Period] = []
    for index, time in enumerate(times):
        if periods and 0 <= time - periods[-1].start <= PERIOD_SECONDS:
            periods[-1] = replace(periods[-1], end=max(periods[-1].end, time))
        else:
            periods.append(Period(time, time, index))
    return tuple(periods)


def find_period(periods: Sequence[Period], turn_index: int) -> Period:
    """Return the period of a transcript that contains the turn at `turn_index`."""
    return periods[max(bisect_right(periods, turn_index, key=lambda period: period.first_turn) - 1, 0)]


def get_timeline(file: File) -> Timeline | None:
    """Return the stored timeline. A memory that was stored without one gets it from its sources."""
    if file.timeline or not file.sources:
        return file.timeline
    return Timeline(build_periods(sorted(min(source.time, file.updated) for source in file.sources)))


def get_stated_time(file: File) -> float:
    """Return the time at which a memory's current text was last stated or edited."""
    timeline = get_timeline(file)
    if timeline is None or not timeline.periods:
        return file.updated
    return max(period.end for period in timeline.periods)


def update_timeline(draft: Draft, path: Path, old: File | None, new: File) -> Timeline | None:
    """Return the timeline of `new`, which replaces `old` at `path`. A write that brings none is a manual edit."""
    if new.timeline or old is None or (timeline := get_timeline(old)) is None:
        return new.timeline
    if old.text == new.text:
        return old.timeline
    if uris.context_type(path) != "memory":
        return None
    history = timeline.history
    if old.size <= MAX_MEMORY_BYTES:
        old_text = draft.read(old.text).decode().strip()
        is_append = new.size > old.size and draft.read(new.text).decode().startswith(old_text)
        if not is_append:
            history += (Revision(old_text, get_stated_time(old), draft.time, "edit"),)
    return Timeline(build_periods([draft.time]), history, edited=draft.time)


def drop_history_on_move(draft: Draft, source: Path, target: Path) -> None:
    """After a move out of a user's space, drop the timelines below `target`, so that no replaced text is shared."""
    if source[0] != "user" or target[:2] == source[:2]:
        return
    for path, node in tree.walk_all(draft.state.root, [target]):
        if isinstance(node, File) and node.timeline:
            draft.do(PutFile(path, replace(node, timeline=None)))


def describe_timeline(file: File) -> dict[str, Any]:
    """Return the `stated_at` and `history` fields of a memory's attrs."""
    history = [
        {"text": each.text, "stated_at": iso(each.stated), "replaced_at": iso(each.replaced), "reason": each.reason}
        for each in (file.timeline.history if file.timeline else ())
    ]
    return {"stated_at": iso(get_stated_time(file)), "history": history}
