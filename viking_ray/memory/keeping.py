"""Where memories are kept, and the change that stores an extraction's."""

import re
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from viking_ray import requests, uris
from viking_ray.catalog import tasks
from viking_ray.catalog.entries import iso
from viking_ray.catalog.placing import put_file
from viking_ray.errors import VikingError
from viking_ray.identity import Identity
from viking_ray.memory import forgetting, timeline
from viking_ray.memory.superseding import MarkedTranscript
from viking_ray.models.kinds import Usage
from viking_ray.parsing.document import derive, unindexed
from viking_ray.sessions.requests import MemoryStats
from viking_ray.store import tree
from viking_ray.store.account import Account, Draft
from viking_ray.store.blobs import Staged, Stager
from viking_ray.store.records import AddUsage, DropExtraction, Move, PutExtraction, PutFile, PutSession, Remove
from viking_ray.store.state import State
from viking_ray.store.tree import File, Revision, Source, Timeline
from viking_ray.uris import Path

Json = dict[str, Any]
AGENTS = ("instructions", "cases", "patterns", "tools", "skills")
KINDS = ("profile", "preferences", "entities", "events", *AGENTS)
ADDED = ("events", "cases")  # The others are merged.
OF_A_PERSON = ("profile", "preferences", "entities", "instructions")
DAY = 86400
CONFIRMED = "confirmed=true"  # The tag of what the user asked to have remembered, or said again.
LINKED_PROJECTS = 20  # A memory is tagged with the last so many in which it was said.
_HERE = re.compile(
    r"\b(?:here|(?:this|our) (?:project|repo(?:sitory)?|code ?base|app|service))\b|这个?项目|本项目", re.I
)
_EVERYWHERE = re.compile(r"\b(?:everywhere|(?:every|any|all(?: of)?(?: my)?) (?:projects?|repo\w*))\b|所有项目", re.I)


@dataclass(eq=False)
class Memory:
    """A memory while an extraction works on it."""

    path: Path
    text: str
    sources: dict[Source, None]  # An ordered set.
    stated: float
    times: list[float] = field(default_factory=list)  # When its current text was stated.
    history: list[Revision] = field(default_factory=list)
    edited: float = 0
    confirmed: bool = False
    stored: tuple[Path, File] | None = None
    stored_text: str = ""
    absorbed: list[tuple[Path, File]] = field(default_factory=list)  # The other stored memories that it replaces.
    _marked_count: int = 0

    def take_unmarked_sources(self) -> list[Source]:
        """Return the sources that were added since the last call."""
        sources = list(islice(reversed(self.sources), len(self.sources) - self._marked_count))
        self._marked_count = len(self.sources)
        return sources


class Change(NamedTuple):
    """What one candidate did, for the task's result and memory_diff.json."""

    action: str
    kind: str
    path: Path
    before: list[tuple[Path, str]]
    after: str
    messages: list[str]


class Write(NamedTuple):
    path: Path
    file: File
    confirmed: bool
    replaced: list[tuple[Path, File]]  # As they were read. The first one moves to `path`.


class Outcome(NamedTuple):
    """All that an extraction stores. Its blobs are staged before the transaction, so that no other writer waits."""

    writes: list[Write]
    transcripts: list[MarkedTranscript]
    difference: File
    staged: Staged
    basis: dict[Path, float]
    result: Json  # For the task.


def prepare_write(memory: Memory, stager: Stager) -> Write:
    if memory.stored and memory.text == memory.stored_text:
        file = memory.stored[1]
    else:
        file = derive(memory.path[-1], memory.text.encode(), memory.text, stager)
    history = tuple(sorted(memory.history, key=lambda revision: (revision.replaced, revision.stated)))
    periods = tuple(replace(period, first_turn=0) for period in timeline.build_periods(sorted(memory.times)))
    file = replace(file, sources=tuple(memory.sources), timeline=Timeline(periods, history, memory.edited))
    return Write(memory.path, file, memory.confirmed, [*([memory.stored] if memory.stored else []), *memory.absorbed])


def prepare_difference(changes: list[Change], stager: Stager) -> File:
    entries = [
        {
            "action": change.action,
            "uri": uris.show(change.path),
            "before": [{"uri": uris.show(path), "text": text} for path, text in change.before],
            "after": change.after,
            "messages": change.messages,
        }
        for change in changes
    ]
    content = {"extracted_at": iso(time.time()), "changes": entries}
    return unindexed(msgspec.json.format(msgspec.json.encode(content)), stager)


def summarize_changes(changes: list[Change]) -> Json:
    made = [change for change in changes if change.action != "skip"]
    return {
        "memories_extracted": dict(Counter(change.kind for change in made)),
        "memories": list(dict.fromkeys(uris.show(change.path) for change in made)),
        "already_known": len(changes) - len(made),
    }


def folder_of(job: PutExtraction, peer: str, kind: str, text: str) -> Path:
    """What is learned with a peer stays with that peer, and what is learned of a project stays with that project."""
    general = not _HERE.search(text) and (kind in ("profile", "preferences") or _EVERYWHERE.search(text))
    within = ("projects", job.project) if job.project and not general else ("personal",) * job.personal
    owner = ("peers", peer) if peer else ("agent",) * (kind in AGENTS and not within)
    return ("user", job.user, *owner, "memories", *within, kind)


def project_tags(project: str) -> tuple[str, ...]:
    return (f"project={project}",) * bool(project)


def changed_at(state: State, folder: Path) -> float:
    return node.updated if (node := tree.get(state.root, folder)) else 0


def store(draft: Draft, job_id: str, outcome: Outcome) -> bool:
    """False, with nothing changed, if the memories are no longer those that it was decided on."""
    if (job := draft.state.extractions.get(job_id)) is None:  # Another process was first, or its user is gone.
        return True
    if not _is_current(draft.state, outcome):
        return False
    draft.user, who = job.user, Identity(user=job.user)
    draft.do(DropExtraction(job.id))
    draft.attach(outcome.staged)
    for write in outcome.writes:
        _apply(draft, who, write, job.project)
    for marked in outcome.transcripts:
        draft.do(PutFile(marked.path, marked.file))
    difference_uri = None
    if forgetting.holds(draft.state, job):
        path = (*job.archive, uris.DIFFERENCE)
        draft.do(PutFile(path, replace(outcome.difference, created=draft.time, updated=draft.time)))
        difference_uri = uris.show(path)
    if session := _find_session(draft.state, job.archive, job.session):
        kinds = Counter[str](outcome.result["memories_extracted"])
        draft.do(replace(session, memories=dict(Counter(session.memories) + kinds)))
    if task := draft.state.tasks.get(job.id):
        result = task.result | outcome.result | {"memory_diff_uri": difference_uri}
        draft.do(replace(task, result=result, updated=draft.time))
    return True


def add_usage(draft: Draft, archive: Path, session_id: str, usage: Usage) -> None:
    """Count the tokens of one LLM call, whatever becomes of its extraction."""
    draft.do(AddUsage("extracting", usage.calls, usage.input_tokens, usage.output_tokens))
    if session := _find_session(draft.state, archive, session_id):
        spent = (session.llm_tokens[0] + usage.input_tokens, session.llm_tokens[1] + usage.output_tokens)
        draft.do(replace(session, llm_tokens=spent))


def give_up(draft: Draft, job_id: str, error: str) -> None:
    tasks.end(draft, job_id, "failed", f"The archive is stored and searchable, but gave no memories: {error}")


def made_by(account: Account, who: Identity, task_id: str) -> list[Json] | None:
    """None while it is still to be extracted."""
    if task_id in (state := account.look()).extractions:
        return None
    task = tasks.finished(state, who, task_id)
    files = ((path, tree.get(state.root, path)) for path in map(uris.parse, task.result.get("memories", ())))
    return [
        {
            "uri": uris.show(path),
            "abstract": account.read(state, file.text).decode().strip(),
            "category": path[-2],
            "context_type": "memory",
            "is_leaf": True,
        }
        for path, file in files
        if isinstance(file, File)
    ]


def count_uses(draft: Draft, who: Identity, used: Iterable[str]) -> None:
    """Only of the caller's own files: a count on a shared one would tell others, and move their rankings."""
    for uri in set(used):
        try:
            path = who.resolve(uri)
        except VikingError:
            continue
        if uris.within(path, who.home) and isinstance(file := tree.get(draft.state.root, path), File):
            draft.do(PutFile(path, replace(file, uses=file.uses + 1)))


def stats(account: Account, who: Identity, request: MemoryStats) -> Json:
    nodes = tree.walk_all(who.view(account.look().root), [who.home])
    found = [(uris.category(path), node) for path, node in nodes if uris.context_type(path) == "memory"]
    files = [(kind, file) for kind, file in found if isinstance(file, File) and request.category in ("", kind)]
    ages = [(time.time() - file.updated) / DAY for _, file in files]
    heat = Counter("hot" if file.uses > 2 else "warm" if file.uses else "cold" for _, file in files)
    return {
        "total_memories": len(files),
        "by_category": dict.fromkeys(KINDS, 0) | Counter(kind or "other" for kind, _ in files),
        "hotness_distribution": {name: heat[name] for name in ("cold", "warm", "hot")},
        "staleness": {
            **{f"not_updated_{days}d": sum(age > days for age in ages) for days in (7, 30)},
            "oldest_memory_age_days": int(max(ages, default=0)),
        },
    }


def _is_current(state: State, outcome: Outcome) -> bool:
    if any(changed_at(state, folder) != then for folder, then in outcome.basis.items()):
        return False
    for write in outcome.writes:
        for path, old in write.replaced:
            file = tree.get(state.root, path)
            if not isinstance(file, File) or (file.text, file.sources) != (old.text, old.sources):
                return False
        if tree.get(state.root, write.path) and all(path != write.path for path, _ in write.replaced):
            return False
    transcripts = ((tree.get(state.root, marked.path), marked.old_text) for marked in outcome.transcripts)
    return all(isinstance(file, File) and file.text == old_text for file, old_text in transcripts)


def _find_session(state: State, archive: Path, session_id: str) -> PutSession | None:
    session = state.sessions.get(uris.show(archive[:-2]))
    return session if session and session.id == session_id else None


def _apply(draft: Draft, who: Identity, write: Write, project: str) -> None:
    old_paths = [path for path, _ in write.replaced]
    if old_paths and old_paths[0] != write.path:  # It keeps its tags, uses and relations.
        draft.do(Move(old_paths[0], write.path))
    for path in old_paths[1:]:
        draft.do(Remove(path))
    old_tags = old.tags if (old := tree.get(draft.state.root, write.path)) else ()
    dropped = [*[tag for tag in old_tags if tag.startswith("project=")][:-LINKED_PROJECTS], CONFIRMED]
    tags = [*(tag for tag in old_tags if tag not in dropped), *project_tags(project)]
    if write.confirmed:
        tags.append(CONFIRMED)
    tagging = requests.Tagging.model_construct(tags=tags, tag_mode="replace" if tags else "clear")
    put_file(draft, who, write.path, write.file, tagging)
