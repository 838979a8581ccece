"""Marks the sentences of transcripts that state what a memory said before it was superseded."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from viking_ray.memory import mentions, timeline
from viking_ray.memory.mentions import Fact, FactIndex
from viking_ray.sessions import transcript
from viking_ray.store.blobs import Stager
from viking_ray.store.records import PutExtraction, PutSession
from viking_ray.store.state import State
from viking_ray.store.tree import File, Source
from viking_ray.uris import Path


class MarkedTranscript(NamedTuple):
    path: Path
    old_text: bytes  # The key of the text that was marked.
    file: File


def mark_transcripts(
    state: State,
    read: Callable[[bytes], bytes],
    stager: Stager,
    job: PutExtraction,
    facts: Iterable[Fact],
    sources: Iterable[Source],
) -> Iterator[MarkedTranscript]:
    """Stage a marked copy of each transcript, from the first of `sources` on, that repeats one of `facts`."""
    fact_index, sources = FactIndex(facts), list(sources)
    if not fact_index.facts:
        return
    source_indexes = mentions.group_source_indexes(state, sources)
    earliest = min((source.time for source in sources), default=0)
    for session, path, archive in mentions.list_archives(state, job.user):
        file = mentions.get_file(archive, transcript.NAME)
        if file is None or (file.created < earliest and path not in source_indexes):
            continue
        if not fact_index.may_occur_in(text := read(file.text).decode()):
            continue
        own_job = job if archive.imported and archive.imported.id == job.id else None
        mark = partial(_mark_turn, fact_index, session, file, own_job)
        marked = mentions.rewrite_turns(text, session, source_indexes.get(path, set()), mark)
        if marked != text:
            yield MarkedTranscript((*path, transcript.NAME), file.text, transcript.rebuild_file(file, marked, stager))


def _mark_turn(
    fact_index: FactIndex,
    session: PutSession,
    file: File,
    job: PutExtraction | None,
    words: str,
    index: int,
    peer: str,
    is_near_source: bool,
) -> str:
    """`job` is given for its own archive, where the exact order of the turns is known."""
    if job:
        position = (job.turns[index].time, index)
    elif file.timeline and file.timeline.periods:
        position = (timeline.find_period(file.timeline.periods, index).start, -1)
    else:
        position = (0 if is_near_source else file.created, -1)

    def mark_sentence(sentence: str) -> str:
        repeated = fact_index.find_repeated(sentence, peer, session.project, is_near_source)
        if not sentence.startswith(transcript.SUPERSEDED) and any(position < fact.until for fact, _ in repeated):
            return f"{transcript.SUPERSEDED} {sentence}"
        return sentence

    return mentions.rewrite_sentences(words, mark_sentence)
