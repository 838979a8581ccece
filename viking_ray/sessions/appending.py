"""Adds messages to a session: each once, in the order of their `sequence`, and with no time in the future."""

import hashlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from msgspec.structs import replace

from viking_ray import limits, uris
from viking_ray.errors import InvalidArgument, PermissionDenied
from viking_ray.identity import Identity
from viking_ray.memory.erasing import FORGOTTEN
from viking_ray.sessions import archiving, requests
from viking_ray.sessions.turns import count_message_tokens
from viking_ray.store import tree
from viking_ray.store.account import Draft
from viking_ray.store.records import PutMessage, PutSession
from viking_ray.store.tree import File

Json = dict[str, Any]
CLOCK_SKEW = timedelta(minutes=5)  # A created_at that is less far ahead is corrected without a warning.


class Appender:
    def __init__(self, draft: Draft, who: Identity, session: PutSession) -> None:
        self._draft, self._who, self._session = draft, who, session
        self._added: list[tuple[Json, bytes]] = []
        self._size, self._highest_sequence = session.size, session.sequence
        self._has_late_message = False
        # Stored messages are read, newest first, only when a sequence is not above all earlier ones.
        self._unread = self._read_stored_messages()
        self._by_sequence: dict[int, Json] = {}
        self._unnumbered: set[bytes] = set()
        self.warnings: list[str] = []

    @property
    def added_count(self) -> int:
        return len(self._added)

    def append(self, message: requests.Message) -> None:
        if self._who.peer and message.peer_id not in ("", self._who.peer):
            raise PermissionDenied(f"This request acts for the peer {self._who.peer}, so it cannot speak for another.")
        parts = _get_parts(message)
        is_late = 0 < message.sequence <= self._highest_sequence
        if is_late and self._is_repeat(message, parts):  # Its sender missed our answer.
            return
        key = self._session.key_of(self._session.end + len(self._added))
        fields = {
            "id": f"msg_{hashlib.sha256(key.encode()).hexdigest()[:32]}",
            "role": message.role,
            "parts": parts,
            "created_at": self._get_time(message, is_late).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            **message.model_dump(include={"peer_id", "turn_id", "sequence"}, exclude_defaults=True),
        }
        body = msgspec.json.encode(fields)
        self._size += len(body) + 1
        if self._size > limits.SESSION_BYTES:
            limit = limits.SESSION_BYTES // limits.MIB
            raise InvalidArgument(
                f"A session's live messages are over the limit of {limit} MiB. Commit it, or send less."
            )
        self._added.append((fields, body))
        self._has_late_message |= is_late
        if message.sequence:
            self._by_sequence[message.sequence] = fields
            self._highest_sequence = max(self._highest_sequence, message.sequence)

    def store(self) -> PutSession:
        """Store the appended messages, and return the session with them."""
        session, state = self._session, self._draft.state
        messages = [PutMessage("", body, count_message_tokens(fields["parts"])) for fields, body in self._added]
        start, token_count = session.end, session.tokens + sum(message.tokens for message in messages)
        if self._has_late_message:
            start = session.first
            messages = _sort_by_sequence(
                [*(state.messages[session.key_of(n)] for n in range(start, session.end)), *messages]
            )
        for number, message in enumerate(messages, start):
            if (message := replace(message, key=session.key_of(number))) != state.messages.get(message.key):
                self._draft.do(message)
        session = replace(
            session,
            end=session.end + len(self._added),
            size=self._size,
            tokens=token_count,
            sequence=self._highest_sequence,
            updated=self._draft.time,
        )
        self._draft.do(session)
        return session

    def _is_repeat(self, message: requests.Message, parts: list[Json]) -> bool:
        while message.sequence not in self._by_sequence and (stored := next(self._unread, None)):
            if "sequence" in stored:
                self._by_sequence.setdefault(stored["sequence"], stored)
            else:  # Older versions stored no sequence with a message.
                self._unnumbered.add(_hash_content(stored["role"], stored["parts"]))
        content_hash = _hash_content(message.role, parts)
        if (stored := self._by_sequence.get(message.sequence)) is None:
            return content_hash in self._unnumbered
        if content_hash != _hash_content(stored["role"], stored["parts"]) and FORGOTTEN not in str(stored["parts"]):
            raise InvalidArgument(
                f"The session has a different message with sequence {message.sequence}. "
                f"Give this one a sequence above {self._highest_sequence}, or none."
            )
        return True

    def _get_time(self, message: requests.Message, is_late: bool) -> datetime:
        now = datetime.fromtimestamp(self._draft.time, UTC)
        if message.created_at is None:
            if not is_late:
                return now
            # It must not count as newer than the message that follows it.
            following = min((each for each in self._by_sequence if each > message.sequence), default=0)
            if not following:
                return now
            return datetime.fromisoformat(self._by_sequence[following]["created_at"]) - timedelta(milliseconds=1)
        created_at = message.created_at.replace(tzinfo=message.created_at.tzinfo or UTC)
        if created_at > now + CLOCK_SKEW and not self.warnings:
            self.warnings.append(
                f"created_at {created_at.isoformat()} is in the future, so the current time was stored."
            )
        return min(created_at, now.astimezone(created_at.tzinfo))

    def _read_stored_messages(self) -> Iterator[Json]:
        session, state = self._session, self._draft.state
        for number in reversed(range(session.first, session.end)):
            yield msgspec.json.decode(state.messages[session.key_of(number)].body)
        for number in range(session.commits, 0, -1):
            if isinstance(record := tree.get(state.root, (*archiving.path_of(session, number), uris.MESSAGES)), File):
                yield from map(msgspec.json.decode, reversed(self._draft.read(record.content).splitlines()))


def _get_parts(message: requests.Message) -> list[Json]:
    """Return the message's parts. Its `content` comes first, unless its text parts have that already."""
    parts = [{"type": part.type} | part.model_dump(exclude_unset=True) for part in message.parts or ()]
    texts = "".join(part.get("text", "") for part in parts if part["type"] == "text")
    if message.parts is None or (message.content and "".join(message.content.split()) not in "".join(texts.split())):
        parts.insert(0, {"type": "text", "text": message.content or ""})
    return parts


def _hash_content(role: str, parts: list[Json]) -> bytes:
    return hashlib.sha256(msgspec.json.encode([role, parts], order="sorted")).digest()


def _sort_by_sequence(messages: list[PutMessage]) -> list[PutMessage]:
    """A message without a sequence stays behind all that were in front of it."""
    keys, highest = [], 0
    for index, message in enumerate(messages):
        sequence = msgspec.json.decode(message.body).get("sequence", highest)
        highest = max(highest, sequence)
        keys.append((sequence, index))
    return [messages[index] for _, index in sorted(keys)]
