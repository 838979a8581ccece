"""Removing a memory forgets it: no recall returns it, and nothing said before then brings it back.

Its source turns leave their transcripts. The clauses that state or repeat it are erased from the user's transcripts,
archived messages and live messages. What stays is a hash of its words and of each source turn's, with the time.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import partial
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from viking_ray import uris
from viking_ray.memory import erasing, mentions
from viking_ray.memory.mentions import Fact, FactIndex
from viking_ray.memory.timeline import MAX_MEMORY_BYTES
from viking_ray.memory.words import ADDED_DATES, get_key_words, words_of
from viking_ray.parsing.terms import count_terms
from viking_ray.sessions import transcript
from viking_ray.sessions.turns import said, speaker_of
from viking_ray.store import tree
from viking_ray.store.account import Draft
from viking_ray.store.records import PutExtraction, PutFile, PutForgotten, PutSession, Remove, Turn
from viking_ray.store.state import State
from viking_ray.store.tree import Directory, File, Node, Source
from viking_ray.uris import Path

STEPS = 20  # Of an answer, which may call tools before it speaks.
REPLY_SECONDS = 3600  # For so long after a memory is forgotten, the replies in open sessions are checked for it.
_ABOUT_FORGETTING = re.compile(r"\b(?:forg[eo]t|delet|remov|eras)|忘|删", re.IGNORECASE)


def forget(draft: Draft, user: str, path: Path, removed: Node) -> None:
    """After its removal."""
    files = [(at, file) for at, file in tree.walk(removed, path) if isinstance(file, File)]
    files = [(at, file) for at, file in files if file.sources or (file.timeline and uris.context_type(at) == "memory")]
    if not files:
        return
    facts, case_facts = list[Fact](), list[Fact]()
    for at, file in files:
        if at[:2] != ("user", user) and not any(source.archive[1] == user for source in file.sources):
            continue  # It is another user's memory, which they moved to a shared directory.
        peer = at[3] if at[:3] == ("user", user, "peers") else ""
        history = file.timeline.history if file.timeline else ()
        for text in (draft.read(file.text).decode(), *(revision.text for revision in history)):
            draft.do(PutForgotten(_key(user, peer, text), user, draft.time))
            # A case quotes commands and errors, which other conversations have for reasons of their own.
            (case_facts if at[-2] == "cases" else facts).extend(mentions.build_facts(at, text[:MAX_MEMORY_BYTES]))
    for fact in facts:
        if words := get_key_words(fact.text):
            draft.do(PutForgotten(_hash_key_words(user, words), user, draft.time, len(words)))
    # One that was moved to a shared directory may be removed by anyone.
    sources = [source for _, file in files for source in file.sources if source.archive[1] == user]
    _erase(draft, user, sources, case_facts + facts, facts, [at[-1] for at, _ in files])
    for source in sources:  # Its archive may be gone.
        if source.words:
            draft.do(PutForgotten(source.words, user, draft.time))
    for task in filter(None, map(draft.state.tasks.get, {source.commit for source in sources})):
        if named := task.result.get("memories"):  # A memory's name has its words.
            left = [uri for uri in named if tree.get(draft.state.root, uris.parse(uri))]
            draft.do(replace(task, result=task.result | {"memories": left, "memory_diff_uri": None}))


def erase_sources(draft: Draft, user: str, sources: list[Source], texts: list[str]) -> None:
    """Erase the messages of a new archive that state the forgotten `texts`."""
    _erase(draft, user, sources, [fact for text in texts for fact in mentions.build_facts((), text)], [], [])


def erase_late_mentions(state: State, session: PutSession, bodies: list[bytes]) -> list[bytes]:
    """Return the messages `bodies` without what they still repeat of a memory forgotten during their session.

    The memory's text is gone by then, so its key words are recognised by their hash.
    """
    forgotten = {
        each.key: each
        for each in state.forgotten.values()
        if each.word_count and each.user == session.user and each.time >= session.created
    }
    if not forgotten:
        return bodies
    word_counts, latest = (
        {each.word_count for each in forgotten.values()},
        max(each.time for each in forgotten.values()),
    )

    def erase_sentence(role: str, sent: float, sentence: str) -> str:
        is_about_forgetting = bool(_ABOUT_FORGETTING.search(sentence))
        if role == "user" and not is_about_forgetting:  # A user who states it again wants it kept.
            return sentence
        clauses = [get_key_words(clause) for clause in mentions.split_clauses(sentence)]
        indexes = set[int]()
        for words, clause_indexes in _list_word_runs(clauses, word_counts):
            match = forgotten.get(_hash_key_words(session.user, words))
            # A few words alone may be about something else.
            is_identified = is_about_forgetting or len(words) >= mentions.DISTINCTIVE_WORD_COUNT
            if match and is_identified and sent <= match.time + REPLY_SECONDS:
                indexes.update(clause_indexes)
        return mentions.replace_clauses(sentence, indexes, erasing.FORGOTTEN)

    def erase_message(body: bytes) -> bytes:
        message = msgspec.json.decode(body)
        if (sent := datetime.fromisoformat(message["created_at"]).timestamp()) > latest + REPLY_SECONDS:
            return body
        erase = partial(erase_sentence, message["role"], sent)
        parts = erasing.map_texts(message["parts"], lambda text: mentions.rewrite_sentences(text, erase))
        return body if parts == message["parts"] else msgspec.json.encode(message | {"parts": parts})

    return list(map(erase_message, bodies))


def _list_word_runs(clauses: list[list[str]], word_counts: set[int]) -> Iterator[tuple[list[str], range]]:
    """Yield the runs of key words whose length is in `word_counts`, with the indexes of their clauses.

    A run is all of consecutive clauses, or a distinctive part of one.
    """
    for start, clause in enumerate(clauses):
        for count in word_counts:
            if count >= mentions.DISTINCTIVE_WORD_COUNT:
                for offset in range(len(clause) - count + 1):
                    yield clause[offset : offset + count], range(start, start + 1)
        words: list[str] = []
        for end in range(start, len(clauses) if clause else start):
            words = words + clauses[end]
            if clauses[end] and len(words) in word_counts:
                yield words, range(start, end + 1)


def _erase(
    draft: Draft, user: str, sources: list[Source], source_facts: list[Fact], facts: list[Fact], file_names: list[str]
) -> None:
    """Erase `source_facts` from the archives of `sources`, and `facts` from all of the user's conversations."""
    source_indexes = mentions.group_source_indexes(draft.state, sources)
    removed = {archive: _remove_turns(draft, user, archive, indexes) for archive, indexes in source_indexes.items()}
    archives = list(mentions.list_archives(draft.state, user))
    eraser = erasing.Eraser(draft, FactIndex(source_facts), file_names)
    eraser.erase_from_archives([each for each in archives if each[1] in removed], removed)
    if facts:
        eraser = erasing.Eraser(draft, FactIndex(facts), file_names)
        eraser.erase_from_archives([each for each in archives if each[1] not in removed], {})
        for session in list(draft.state.sessions.values()):
            if session.user == user:
                eraser.erase_from_live_messages(session)


def _remove_turns(draft: Draft, user: str, archive: Path, indexes: set[int]) -> set[int]:
    """Remove turns from a transcript, and return the indexes of all that were removed.

    With each turn goes the answer to it, if that repeats any of it, and a later step that repeats half.
    """
    path, removed = (*archive, transcript.NAME), set(indexes)
    if tree.get(draft.state.root, difference := (*archive, uris.DIFFERENCE)):
        draft.do(Remove(difference))
    if not isinstance(old := tree.get(draft.state.root, path), File):
        return removed
    text = draft.read(old.text).decode()
    turns = [block.text.replace(f"{transcript.SUPERSEDED} ", "") for block in transcript.blocks(text)]
    for index in indexes:
        speaker, _, words = turns[index].partition(": ")
        if words_of(words):
            draft.do(PutForgotten(_key(user, speaker, words), user, draft.time))
        terms, replies = count_terms(words).keys(), turns[index + 1 : index + 1 + STEPS]
        steps = takewhile(lambda turn: not turn or turn.startswith(("assistant: ", "tool: ")), replies)
        for step, reply in enumerate(steps, 1):
            if (shared := len(terms & count_terms(reply).keys())) and (step == 1 or 2 * shared >= len(terms)):
                removed.add(index + step)
    stager = draft.stager()
    new = transcript.rebuild_file(old, transcript.without(text, removed), stager)
    draft.attach(stager.finish())
    draft.do(PutFile(path, new))
    return removed


def _hash_key_words(user: str, words: list[str]) -> bytes:
    return hashlib.sha256(f"{user}/{' '.join(sorted(words))}".encode()).digest()[:16]


def is_forgotten(state: State, user: str, speaker: str, text: str, stated: float) -> bool:
    """Whoever says it again afterwards means it to be kept."""
    found = state.forgotten and state.forgotten.get(_key(user, speaker, text))
    return bool(found and stated <= found.time)


def remaining(state: State, user: str, turns: Iterable[Turn]) -> list[Turn]:
    return [
        replace(t, text="", calls=()) if is_forgotten(state, user, speaker_of(t), said(t), t.time) else t for t in turns
    ]


def source_of(job: PutExtraction, turn: Turn) -> Source:
    return Source(job.archive, job.id, turn.index, turn.id, turn.time, _key(job.user, speaker_of(turn), said(turn)))


def holds(state: State, job: PutExtraction) -> bool:
    """Whether its archive is still there."""
    directory = tree.get(state.root, job.archive)
    return isinstance(directory, Directory) and directory.imported is not None and directory.imported.id == job.id


def _key(user: str, speaker: str, text: str) -> bytes:
    """One peer's forgetting takes nothing from another."""
    words = words_of(ADDED_DATES.sub("", text))
    return hashlib.sha256(f"{user} {speaker.strip('# ') or 'user'} {words}".encode()).digest()[:16]
