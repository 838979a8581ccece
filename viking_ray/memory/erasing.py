"""Erases the clauses that state a forgotten memory from transcripts, archived messages and live messages."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from viking_ray import uris
from viking_ray.memory import mentions
from viking_ray.memory.mentions import FactIndex
from viking_ray.memory.words import get_key_words
from viking_ray.parsing.document import unindexed
from viking_ray.sessions import transcript
from viking_ray.sessions.turns import count_message_tokens
from viking_ray.store.account import Draft
from viking_ray.store.records import PutFile, PutMessage, PutSession
from viking_ray.store.tree import Directory, File
from viking_ray.uris import Path

FORGOTTEN = "[forgotten]"
READ_THREADS = 16  # The transaction holds the account's write lock, so its reads from an object store overlap.
_IDENTIFIERS = ("type", "tool_id", "tool_name", "tool_status", "context_type")


class Eraser:
    def __init__(self, draft: Draft, fact_index: FactIndex, file_names: Iterable[str] = ()) -> None:
        """`file_names` are those of the memories. They are made of their words, and recalled text has them."""
        self._draft, self._fact_index, self._file_names = draft, fact_index, set(file_names)
        self._key_words = {word for fact in fact_index.facts for word in fact.key_words}

    def erase_from_archives(
        self, archives: list[tuple[PutSession, Path, Directory]], removed_turns: dict[Path, set[int]]
    ) -> None:
        """`removed_turns` are the source messages and their replies, which have left the transcripts already."""
        with ThreadPoolExecutor(READ_THREADS) as pool:
            for start in range(0, len(archives), READ_THREADS):
                batch = archives[start : start + READ_THREADS]
                contents = list(pool.map(self._read_archive, [archive for _, _, archive in batch]))
                for (session, path, _), files in zip(batch, contents, strict=True):
                    for name, file, text in files:
                        self._erase_from_file(session, (*path, name), file, text, removed_turns.get(path, set()))

    def erase_from_live_messages(self, session: PutSession) -> None:
        messages = [self._draft.state.messages[session.key_of(n)] for n in range(session.first, session.end)]
        size, token_count = session.size, session.tokens
        for old, body in zip(messages, self._erase_messages([each.body for each in messages], session), strict=True):
            if body != old.body:
                new = PutMessage(old.key, body, count_message_tokens(msgspec.json.decode(body)["parts"]))
                self._draft.do(new)
                size, token_count = size + len(body) - len(old.body), token_count + new.tokens - old.tokens
        if (size, token_count) != (session.size, session.tokens):
            self._draft.do(replace(session, size=size, tokens=token_count))

    def _read_archive(self, archive: Directory) -> list[tuple[str, File, str]]:
        files = ((name, mentions.get_file(archive, name)) for name in (transcript.NAME, uris.MESSAGES))
        return [(name, file, self._draft.read(file.content).decode()) for name, file in files if file]

    def _erase_from_file(self, session: PutSession, path: Path, file: File, text: str, removed: set[int]) -> None:
        if not removed and not self._may_occur_in(text):
            return
        stager = self._draft.stager()
        if path[-1] == transcript.NAME:
            erased = mentions.rewrite_turns(
                text, session, set(), lambda words, _, peer, __: self._erase_text(session, peer, False, words)
            )
            if erased == text:
                return
            new = transcript.rebuild_file(file, erased, stager)
        else:
            bodies = text.encode().splitlines()
            if (erased_bodies := list(self._erase_messages(bodies, session, removed))) == bodies:
                return
            record = unindexed(b"".join(body + b"\n" for body in erased_bodies), stager)
            new = replace(record, created=file.created, updated=file.updated, tags=file.tags)
        self._draft.attach(stager.finish())
        self._draft.do(PutFile(path, new))

    def _erase_messages(self, bodies: list[bytes], session: PutSession, removed: Iterable[int] = ()) -> Iterator[bytes]:
        peer = mentions.get_session_peer(session)
        for index, body in enumerate(bodies):
            message = msgspec.json.decode(body)
            if message["role"] == "user":
                peer = message.get("peer_id") or mentions.get_session_peer(session)
            is_source, parts = index in removed, message["parts"]
            if is_source or self._may_occur_in(body.decode()):
                parts = map_texts(parts, partial(self._erase_text, session, peer, is_source))
            # An LLM words a memory differently from its source. A reply that repeats nothing stays.
            if is_source and message["role"] == "user" and parts == message["parts"]:
                parts = map_texts(parts, self._erase_closest_sentence)
            yield body if parts == message["parts"] else msgspec.json.encode(message | {"parts": parts})

    def _erase_text(self, session: PutSession, peer: str, is_source: bool, text: str) -> str:
        def erase_sentence(sentence: str) -> str:
            repeated = self._fact_index.find_repeated(sentence, peer, session.project, is_source)
            indexes = {index for _, clause_indexes in repeated for index in clause_indexes}
            return mentions.replace_clauses(sentence, indexes, FORGOTTEN)

        if uris.SCHEME in text:
            for name in self._file_names:
                text = text.replace(f"/{name}", f"/{FORGOTTEN}")
        return mentions.rewrite_sentences(text, erase_sentence)

    def _erase_closest_sentence(self, text: str) -> str:
        overlaps = {
            each: len(self._key_words.intersection(get_key_words(each))) for each in mentions.find_sentences(text)
        }
        highest = max(overlaps.values(), default=0)
        return mentions.rewrite_sentences(text, lambda each: FORGOTTEN if 0 < overlaps[each] == highest else each)

    def _may_occur_in(self, text: str) -> bool:
        return self._fact_index.may_occur_in(text.replace("\\n", " ").replace("\\", " "))


def map_texts(value: Any, rewrite: Callable[[str], str]) -> Any:
    """Return a message's parts with `rewrite` applied to every string but their identifiers."""
    if isinstance(value, str):
        return rewrite(value)
    if isinstance(value, list):
        return [map_texts(item, rewrite) for item in value]
    if isinstance(value, dict):
        return {key: item if key in _IDENTIFIERS else map_texts(item, rewrite) for key, item in value.items()}
    return value
