"""Finds the clauses of conversations that repeat a memory, so that they can be marked as superseded or erased."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from viking_ray import uris
from viking_ray.memory.words import (
    ADDED_DATES,
    FRAME_GROUPS,
    PRONOUNS,
    Terms,
    get_key_words,
    get_stems,
    parse_stems,
    stem_word,
    words_of,
)
from viking_ray.sessions import transcript
from viking_ray.store import tree
from viking_ray.store.records import PutSession
from viking_ray.store.state import State
from viking_ray.store.tree import Directory, File, Source
from viking_ray.uris import Path

DISTINCTIVE_WORD_COUNT = 3  # So many key words identify a fact by themselves.
MIN_COVERAGE = 0.75  # The share of a long fact's key words that a repetition has.
_SENTENCE = re.compile(r"\S[^\n]{0,500}?(?:[.!?](?=\s|$)|[。！？]|(?=\n)|$)|\S[^\n]{0,500}")
_NEGATION = re.compile(r"\b(?:not|never|no longer)\b|n['’]t\b|不", re.IGNORECASE)
_CLAUSE_SEPARATOR = re.compile(
    r"([,;:] +|[，；：]| [-–—|] | (?:and|but|so|because|since|while|whereas|that|which|who|about) | (?=(?:I|you|we)\b))"
)
_CORRECTED_VALUE = re.compile(r", not [^,]+$")
_PREPOSITIONS = parse_stems("in on at for with near when over to from as")


class Fact(NamedTuple):
    """One sentence of a memory, and the conversations that it applies to."""

    text: str
    key_words: Terms
    peer: str  # Empty for the user's own.
    project: str  # Empty if it holds in every project.
    until: tuple[float, int] = (math.inf, 0)  # The time and the turn index of the message that superseded it.

    @property
    def is_distinctive(self) -> bool:
        return len(self.key_words) >= DISTINCTIVE_WORD_COUNT

    @property
    def required_count(self) -> int:
        count = len(self.key_words)
        return count if count <= DISTINCTIVE_WORD_COUNT + 1 else math.ceil(MIN_COVERAGE * count)


def build_facts(path: Path, text: str, until: tuple[float, int] = (math.inf, 0)) -> list[Fact]:
    """Return the facts in `text`, which is or was the text of the memory at `path`."""
    peer = path[3] if len(path) > 3 and path[2] == "peers" else ""
    project = path[-3] if path[-5:-3] == ("memories", "projects") else ""
    sentences = [ADDED_DATES.sub("", sentence) for sentence in find_sentences(text)]
    if len(sentences) > 1:  # A line of a longer memory, such as "See the docs.", may be in any conversation.
        sentences = [
            sentence
            for sentence in sentences
            if len(get_key_words(sentence)) >= DISTINCTIVE_WORD_COUNT or PRONOUNS.intersection(get_stems(sentence))
        ]
    # "Staging is on 9443, not 8443" is repeated without its old value.
    sentences += [_CORRECTED_VALUE.sub("", sentence) for sentence in sentences if _CORRECTED_VALUE.search(sentence)]
    facts = (Fact(each, frozenset(get_key_words(each) or get_stems(each)), peer, project, until) for each in sentences)
    return [fact for fact in facts if fact.key_words]


class FactIndex:
    """Facts by their rarest key words, so that a text is compared only with those that it may contain."""

    def __init__(self, facts: Iterable[Fact]) -> None:
        self.facts = list(dict.fromkeys(facts))
        frequencies = Counter(word for fact in self.facts for word in fact.key_words)
        self._by_word = defaultdict[str, list[Fact]](list)
        for fact in self.facts:
            rarest_first = sorted(fact.key_words, key=lambda word: (frequencies[word], word))
            for word in rarest_first[: len(rarest_first) - fact.required_count + 1]:
                self._by_word[word].append(fact)

    def find_contained(self, text: str) -> Iterator[Fact]:
        """Return the facts of which `text` has enough key words."""
        words = _get_word_set(text)
        facts = dict.fromkeys(fact for word in words & self._by_word.keys() for fact in self._by_word[word])
        return (fact for fact in facts if _has_key_words(words, fact))

    def may_occur_in(self, text: str) -> bool:
        return any(self.find_contained(text))

    def find_repeated(
        self, sentence: str, peer: str, project: str, is_near_source: bool
    ) -> Iterator[tuple[Fact, range]]:
        """Yield each fact that `sentence` repeats, with the indexes of the clauses that do."""
        for fact in self.find_contained(sentence):
            if not is_near_source and (fact.peer != peer or fact.project not in ("", project)):
                continue
            if sentence.endswith(("?", "？")) and not fact.is_distinctive:
                continue
            for indexes in _find_repeating_clauses(split_clauses(sentence), fact, is_near_source):
                yield fact, indexes


def split_clauses(sentence: str) -> list[str]:
    return _CLAUSE_SEPARATOR.split(sentence)[::2]


def replace_clauses(sentence: str, indexes: Collection[int], replacement: str) -> str:
    """Replace the clauses at `indexes`, or the whole sentence if its other clauses have no key words."""
    if not indexes:
        return sentence
    parts = _CLAUSE_SEPARATOR.split(sentence)
    if not any(get_key_words(clause) for index, clause in enumerate(parts[::2]) if index not in indexes):
        return replacement
    for index in indexes:
        terminator = re.search(r"[.!?。！？]*$", parts[2 * index])
        parts[2 * index] = replacement + (terminator[0] if terminator else "")
    return "".join(parts)


def rewrite_sentences(text: str, rewrite: Callable[[str], str]) -> str:
    return _SENTENCE.sub(lambda match: rewrite(match[0]), text)


def find_sentences(text: str) -> list[str]:
    return _SENTENCE.findall(text)


def list_archives(state: State, user: str) -> Iterator[tuple[PutSession, Path, Directory]]:
    for session in state.sessions.values():
        history = tree.get(state.root, (*session.path, "history")) if session.user == user else None
        for name, archive in history.children.items() if isinstance(history, Directory) else ():
            if isinstance(archive, Directory):
                yield session, (*session.path, "history", name), archive


def get_file(archive: Directory, name: str) -> File | None:
    file = archive.children.get(name)
    return file if isinstance(file, File) else None


def group_source_indexes(state: State, sources: Iterable[Source]) -> dict[Path, set[int]]:
    """Return the turn indexes of `sources` by archive. A later session may have an archive of the same name."""
    indexes = defaultdict[Path, set[int]](set)
    for source in sources:
        archive = tree.get(state.root, source.archive)
        if isinstance(archive, Directory) and archive.imported and archive.imported.id == source.commit:
            indexes[source.archive].add(source.index)
    return dict(indexes)


def rewrite_turns(
    text: str, session: PutSession, source_indexes: set[int], rewrite: Callable[[str, int, str, bool], str]
) -> str:
    """Apply `rewrite(words, turn_index, peer, is_near_source)` to each turn of a transcript.

    `peer` is who spoke or is being answered. A turn is near a source if it is one, or a reply to one.
    """
    turns: Sequence[transcript.Block] = list(transcript.blocks(text))
    peer, is_near_source, changed = get_session_peer(session), False, {}
    for index, turn in enumerate(turns):
        speaker, _, words = turn.text.partition(": ")
        if speaker not in ("", "assistant", "tool"):
            peer, is_near_source = "" if speaker == "user" else speaker, False
        is_near_source = is_near_source or index in source_indexes
        if words and (new_words := rewrite(words, index, peer, is_near_source)) != words:
            changed[index] = f"{speaker}: {new_words}"
    return transcript.replace_turns(text, changed)


def get_session_peer(session: PutSession) -> str:
    inside = uris.below_sessions(session.path)
    return session.path[3] if inside and session.path[2] == "peers" else ""


def _has_digit(word: str) -> bool:
    return any(character.isdigit() for character in word)


def _get_word_set(text: str) -> set[str]:
    return set[str]().union(*map(_get_token_words, set(text.split())))


@lru_cache(50_000)
def _get_token_words(token: str) -> Terms:
    """Return the key words and the stems of `token`. A fact without key words is known by its stems."""
    return frozenset({*get_key_words(token), *get_stems(token)})


def _has_key_words(words: set[str], fact: Fact) -> bool:
    """True if `words` include enough of the key words of `fact`, and all of its numbers."""
    missing = fact.key_words - words
    return len(fact.key_words) - len(missing) >= fact.required_count and not any(map(_has_digit, missing))


def _find_repeating_clauses(clauses: list[str], fact: Fact, is_near_source: bool) -> Iterator[range]:
    """Yield the shortest runs of consecutive `clauses` that repeat `fact`."""
    fact_clause_count = len(split_clauses(fact.text))
    clause_words = [_get_word_set(clause) & fact.key_words for clause in clauses]
    for start in range(len(clauses)):
        words = set[str]()
        for end in range(start + 1, min(start + fact_clause_count + 1, len(clauses)) + 1):
            words |= clause_words[end - 1]
            if not clause_words[start] or not _has_key_words(words, fact):
                continue
            text = " ".join(clauses[start:end])
            # In "Production is on port 8443 and staging is on 9000", the key words belong to different statements.
            is_one_statement = end - start <= fact_clause_count or set(get_key_words(text)) <= fact.key_words
            if is_one_statement and _states_fact(text, fact, is_near_source):
                yield range(start, end)
            break


def _states_fact(text: str, fact: Fact, is_near_source: bool) -> bool:
    """True if `text`, which has the key words of `fact`, says the same, and not something else with those words."""
    if not is_near_source and bool(_NEGATION.search(text)) != bool(_NEGATION.search(fact.text)):
        return False
    words = words_of(text)
    key_words = ["".join(get_key_words(word)) for word in words]
    matches = [index for index, word in enumerate(key_words) if word in fact.key_words] or [0]
    if fact.is_distinctive:
        other_words = set(key_words[matches[0] : matches[-1]]) - fact.key_words - {""}
        is_specific = is_near_source or any(map(_has_digit, fact.key_words))
        return len(other_words) <= len(fact.key_words) // (1 if is_specific else 2)
    # "You like Python for scripts" repeats "I like Python", and "You like Python decorators" does not.
    trailing = (index for index in range(matches[-1], len(words)) if stem_word(words[index]) in _PREPOSITIONS)
    other_words = set(key_words[: next(trailing, len(words))]) - fact.key_words - {""}
    if is_near_source:
        return len(other_words) <= 2 * (len(fact.key_words) - 1)
    return not other_words and _is_framed_alike(text, fact)


def _is_framed_alike(text: str, fact: Fact) -> bool:
    """Tell "you like dark mode" from "use dark mode": a short fact needs its verbs and its person too."""
    fact_stems, stems = set(get_stems(fact.text)), set(get_stems(text))
    groups = [group for group in FRAME_GROUPS if group & fact_stems]
    if not all(group & stems for group in groups):
        return False
    if fact_stems & PRONOUNS:
        return bool(stems & PRONOUNS)
    return bool(groups) or len(fact.key_words) > 1
