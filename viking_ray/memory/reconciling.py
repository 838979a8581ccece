"""What to do with each candidate, given the memories that are there: skip, create, merge or replace."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from viking_ray import masking, uris
from viking_ray.memory import corrections, dates, keeping, mentions, personas, timeline, verdicts
from viking_ray.memory.asking import Decision
from viking_ray.memory.forgetting import source_of
from viking_ray.memory.keeping import Change, Memory
from viking_ray.memory.rules import Candidate
from viking_ray.memory.statements import (
    Statement,
    competes,
    ends,
    get_index_keys,
    get_lookup_keys,
    repeats,
    statement_of,
)
from viking_ray.parsing.terms import STOP_WORDS, count_terms
from viking_ray.store import tree
from viking_ray.store.records import PutExtraction, Turn
from viking_ray.store.state import State
from viking_ray.store.tree import File, Revision, Source, Timeline
from viking_ray.uris import Path

# Given a new text and some memories: the number of the one that it bears on, and how. None leaves it to the rules.
Judge = Callable[[str, str, Sequence[Memory]], Decision | None]


class Resolution(NamedTuple):
    action: str  # skip, create, merge, replace; or outdated, if a memory has superseded the candidate already.
    text: str
    olds: list[Memory]


class Known:
    """One directory's memories, indexed so that a statement is compared only with those that it may be related to."""

    def __init__(self, memories: Iterable[Memory]) -> None:
        self.memories: dict[Path, Memory] = {}
        self._index = defaultdict[object, dict[Path, Statement]](dict)
        self._keys: dict[Path, set[object]] = {}
        for memory in memories:
            self.put(memory)

    def put(self, memory: Memory) -> None:
        statement = statement_of(memory.text)
        keys = get_index_keys(statement) | {("supersedes", key) for key in get_lookup_keys(statement) if key}
        self.memories[memory.path], self._keys[memory.path] = memory, keys
        for key in keys:
            self._index[key][memory.path] = statement

    def remove(self, memory: Memory) -> None:
        del self.memories[memory.path]
        for key in self._keys.pop(memory.path):
            del self._index[key][memory.path]

    def near(self, new: Statement) -> list[tuple[Memory, Statement]]:
        """Return the memories that `new` may repeat or supersede."""
        return self._look_up(get_lookup_keys(new))

    def find_superseding(self, old: Statement) -> list[tuple[Memory, Statement]]:
        """Return the memories that may supersede `old`."""
        return self._look_up(("supersedes", key) for key in get_index_keys(old))

    def _look_up(self, keys: Iterable[object]) -> list[tuple[Memory, Statement]]:
        found = {path: statement for key in keys for path, statement in self._index.get(key, {}).items()}
        return [(self.memories[path], found[path]) for path in sorted(found)]


class Reconciler:
    """Each candidate meets the memories as those before it have left them."""

    def __init__(self, state: State, read: Callable[[bytes], bytes], job: PutExtraction, judge: Judge | None) -> None:
        self._state, self._read, self._job, self._judge = state, read, job, judge
        self._folders: dict[Path, Known] = {}
        self._revised = defaultdict[Path, list[tuple[Memory, Revision, Statement]]](list)  # Stored ones, by directory.
        self._name_counts = Counter[tuple[Path, str]]()
        self._changed: dict[Memory, None] = {}
        self._answered_peers = _list_answered_peers(job.turns)
        self._scenario_indexes = personas.find_scenario_turns(job.turns)
        self._introductions = {turn.index: personas.find_introduction(turn) for turn in job.turns}
        self._earliest_time = min((turn.time for turn in job.turns), default=0)
        self.changes: list[Change] = []
        self.superseded_facts: dict[tuple[Path, str], list[mentions.Fact]] = {}
        self.superseded_sources: set[Source] = set()

    @property
    def basis(self) -> dict[Path, float]:
        """When each folder that was looked at last changed."""
        return {folder: keeping.changed_at(self._state, folder) for folder in self._folders}

    @property
    def changed_memories(self) -> list[Memory]:
        """Each memory that a candidate has touched, in its final state."""
        return list(self._changed)

    def peer_of(self, candidate: Candidate) -> str:
        """Whoever said most of it, or else whoever was being answered."""
        terms, last = count_terms(candidate.text).keys(), candidate.turns[-1]
        if spoken := [turn for turn in candidate.turns if turn.role == "user"]:
            if len({turn.peer for turn in spoken}) == 1:
                return spoken[0].peer
            return max(spoken, key=lambda turn: len(terms & count_terms(turn.text).keys())).peer
        return last.peer or self._answered_peers[last.index]

    def add(self, candidate: Candidate) -> None:
        kind, last = candidate.kind, max(candidate.turns, key=lambda turn: turn.time)
        peer = self.peer_of(candidate)
        if ("peer" if peer else "self") in self._job.unwanted:
            return
        if kind in self._job.unwanted and not candidate.replaces_only:
            return
        if kind != "cases" and all(self._is_in_persona(turn, candidate.requested) for turn in candidate.turns):
            return
        text = candidate.text if kind == "cases" else dates.absolute(candidate.text, last.day)
        if kind == "events" and not re.search(r"\b\d{4}\b", text):
            text = f"{last.day}: {text}"
        text, stated = masking.masked(text), min(last.time, self._job.created)
        directory = self._get_directory(peer, kind, text)
        action, text, olds = self._decide(candidate, text, stated, last.day, peer)
        if action == "replace" and (newer := [old for old in olds if old.stated > stated]):  # It was sent late.
            action, olds = "outdated", newer[:1]
        if candidate.replaces_only and action in ("create", "skip"):
            return
        sources = [source_of(self._job, turn) for turn in candidate.turns]
        before = [(old.path, old.text) for old in olds]
        if action == "create":
            memory = Memory(self._allocate_path(directory, candidate, last.day, None), text, {}, stated)
            self._known(directory).put(memory)
        elif action == "replace":
            memory = self._replace(olds, candidate, text, stated, last)
            kind = uris.category(memory.path) or kind
        else:
            memory = olds[0]
            self._update(memory, action, text, stated, sources)
        memory.sources.update(dict.fromkeys(sources))
        if action != "outdated":
            memory.times.append(stated)
            memory.stated = max(memory.stated, stated)
            memory.confirmed |= candidate.requested or (action == "skip" and last.role == "user")
        self._changed[memory] = None
        messages = [source.message for source in sources]
        action = "skip" if action == "outdated" else action
        self.changes.append(Change(action, kind, memory.path, before, memory.text, messages))

    def _is_in_persona(self, turn: Turn, is_requested: bool) -> bool:
        """True if `turn` is part of a role play, or its author has another name than the sender's stored one."""
        if turn.index in self._scenario_indexes and not is_requested:
            return True
        if not (introduction := self._introductions.get(turn.index)):
            return False
        profile = self._known(self._get_directory(turn.peer, "profile", ""))
        names = [old for _, old in profile.near(introduction) if old.slot == introduction.slot]
        return bool(names) and all(old.value.isdisjoint(introduction.value) for old in names)

    def _decide(self, candidate: Candidate, text: str, stated: float, day: str, peer: str) -> Resolution:
        statement = statement_of(text, candidate.marker)
        if candidate.may_be_pasted:
            statement = statement._replace(is_single_valued=False)
        directory = self._get_directory(peer, candidate.kind, text)
        near = self._known(directory).near(statement)
        same = [memory for memory, old in near if repeats(statement, old)]
        if candidate.kind in keeping.ADDED:
            return Resolution("skip" if same else "create", text, same[:1])
        directories = [directory]
        if corrections.is_explicit(statement.correction):  # What it corrects may be of another kind.
            kinds = (kind for kind in keeping.OF_A_PERSON if kind not in self._job.unwanted)
            directories = list(dict.fromkeys(self._get_directory(peer, kind, text) for kind in kinds))
            near = [pair for each in directories for pair in self._known(each).near(statement)]
        if same:
            # It may have been stated before, and only now be said to be the only value.
            ended = [memory for memory, old in near if corrections.corrects(statement.correction, old.correction)]
            return Resolution("replace", text, [same[0], *ended]) if ended else Resolution("skip", text, same[:1])
        if newer := self._find_newer(statement, stated, directory):
            return Resolution("outdated", text, [newer])
        if superseded := _find_superseded(statement, text, near):
            return superseded
        offered = list(self._known(directory).memories.values()) if self._judge and not candidate.replaces_only else []
        if self._judge and offered and (decision := self._judge(text, day, offered)):
            return Resolution(*verdicts.check_decision(decision, offered, candidate, text, stated, day))
        return Resolution("create", text, [])

    def _find_newer(self, statement: Statement, stated: float, directory: Path) -> Memory | None:
        """Return the memory that superseded `statement`, or was edited by hand, after it was `stated`."""
        known = self._known(directory)
        for memory, other in known.find_superseding(statement):
            if memory.stated > stated and ends(other, statement):
                return memory
        for memory, revision, other in self._revised[directory]:
            if revision.replaced <= stated or known.memories.get(memory.path) is not memory:
                continue
            if repeats(statement, other) or (revision.reason == "edit" and competes(statement, other)):
                return memory
            if self._judge and verdicts.restates_revision(statement.correction.text, revision.text, memory.text):
                return memory
        rivals = known.near(statement._replace(is_single_valued=True))
        return next((memory for memory, other in rivals if memory.edited > stated and competes(statement, other)), None)

    def _update(self, memory: Memory, action: str, text: str, stated: float, sources: list[Source]) -> None:
        if action == "merge":
            known = self._known_holding(memory)
            known.remove(memory)
            if memory.text not in text:
                memory.history.append(Revision(memory.text, memory.stated, stated, "merge"))
            memory.text = text
            known.put(memory)
        elif action == "outdated":
            if all(revision.text != text for revision in memory.history):
                memory.history.append(Revision(text, stated, memory.stated, "statement"))
            self._note_superseded(memory.path, text, (memory.stated, -1), sources)

    def _replace(self, olds: list[Memory], candidate: Candidate, text: str, stated: float, last: Turn) -> Memory:
        """Give the first of `olds` the new text, and the history and the sources of them all."""
        memory, known = olds[0], self._known_holding(olds[0])
        directory = next(path for path, each in self._folders.items() if each is known)
        for old in olds:
            self._known_holding(old).remove(old)
            if old.text != text:
                self._note_superseded(old.path, old.text, (last.time, last.index), old.take_unmarked_sources())
                old.history.append(Revision(old.text, old.stated, stated, "statement"))
        for old in olds[1:]:
            memory.history += old.history
            memory.sources |= old.sources
            memory.absorbed += [*old.absorbed, *([old.stored] if old.stored else [])]
            self._changed.pop(old, None)
        memory.path = self._allocate_path(directory, candidate._replace(text=text), last.day, memory)
        memory.text, memory.times, memory.edited, memory.confirmed = text, [], 0, False
        known.put(memory)
        return memory

    def _note_superseded(self, path: Path, text: str, until: tuple[float, int], sources: Iterable[Source]) -> None:
        self.superseded_facts[path[:-1], text] = mentions.build_facts(path, text, until)
        self.superseded_sources.update(sources)

    def _get_directory(self, peer: str, kind: str, text: str) -> Path:
        directory = keeping.folder_of(self._job, peer, kind, text)
        is_taken = isinstance(tree.get(self._state.root, directory), File)
        return directory[:-1] if is_taken else directory

    def _known_holding(self, memory: Memory) -> Known:
        return next(known for known in self._folders.values() if known.memories.get(memory.path) is memory)

    def _known(self, folder: Path) -> Known:
        if folder not in self._folders:
            # A directory lies inside another that is loaded only if a file has taken the name of a kind.
            loaded = {memory.stored[0] for memory in self._changed if memory.stored}
            loaded.update(path for known in self._folders.values() for path in known.memories)
            memories = [
                self._load_memory(path, file)
                for path, file in tree.walk_all(self._state.root, [folder])
                if isinstance(file, File) and file.size <= timeline.MAX_MEMORY_BYTES and path not in loaded
            ]
            self._folders[folder] = Known(memories)
            self._revised[folder] = [
                (memory, revision, statement_of(revision.text))
                for memory in memories
                for revision in memory.history
                if revision.replaced > self._earliest_time
            ]
        return self._folders[folder]

    def _load_memory(self, path: Path, file: File) -> Memory:
        stored = timeline.get_timeline(file) or Timeline(edited=file.updated)  # Without one, it was written by hand.
        stated, text = timeline.get_stated_time(file), self._read(file.text).decode().strip()
        return Memory(
            path=path,
            text=text,
            sources=dict.fromkeys(file.sources),
            stated=stated,
            times=[time for period in stored.periods for time in (period.start, period.end)] or [stated],
            history=list(stored.history),
            edited=stored.edited,
            confirmed=keeping.CONFIRMED in file.tags,
            stored=(path, file),
            stored_text=text,
        )

    def _allocate_path(self, directory: Path, candidate: Candidate, day: str, owner: Memory | None) -> Path:
        """Return an unused path that is named after `candidate`. The stored path of `owner` counts as unused."""
        title = candidate.title or candidate.text
        title = f"{day} {title}" if candidate.kind == "events" else title
        title = masking.masked(title[:300]).replace(masking.MASK, "").lower()
        words = [word for word in re.findall(r"[^\W_]+", title) if word not in STOP_WORDS - {"no", "not"}]
        stem = "-".join(words[:8])[:48].strip("-") or "memory"
        own_path = owner.stored[0] if owner and owner.stored else None
        number = 1
        while True:
            path = (*directory, uris.usable_name(f"{stem}-{number}.md" if number > 1 else f"{stem}.md"))
            if path not in self._known(directory).memories and (
                path == own_path or not tree.get(self._state.root, path)
            ):
                return path
            number = self._name_counts[directory, stem] = max(number, self._name_counts[directory, stem]) + 1


def dated(memory: Memory) -> str:
    return f"{datetime.fromtimestamp(memory.stated, UTC).date()} {memory.text}"


def _find_superseded(new: Statement, text: str, near: list[tuple[Memory, Statement]]) -> Resolution | None:
    """A memory of several sentences is never replaced: its other facts may still hold."""
    near = [(memory, old) for memory, old in near if verdicts.is_one_sentence(memory.text)]
    if ended := [memory for memory, old in near if ends(new, old)]:
        return Resolution("replace", text, ended)
    # These two do not say all of what they correct, so they apply only where one memory can be meant.
    substituted = [
        Resolution("replace", f"{corrected}{memory.text[len(memory.text.rstrip('.!。！')) :]}", [memory])
        for memory, old in near
        if (corrected := corrections.substitute_value(new.correction, old.correction))
    ]
    if len(substituted) == 1:
        return substituted[0]
    if new.correction.signals_change and not new.correction.old_value:
        rivals = [memory for memory, old in near if competes(new, old)]
        if len(rivals) == 1:
            return Resolution("replace", text, rivals)
    return None


def _list_answered_peers(turns: Sequence[Turn]) -> list[str]:
    """Return, for each turn, the peer of the last user turn up to it."""
    peers, peer = [], ""
    for turn in turns:
        peer = turn.peer if turn.role == "user" else peer
        peers.append(peer)
    return peers
