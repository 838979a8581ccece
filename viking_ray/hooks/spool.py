"""Captures wait on disk until the server has them. Each has a rising number, by which the server knows a repeat."""

import hashlib
import os
import time
from typing import NamedTuple

from viking_ray import masking
from viking_ray.hooks import pastes
from viking_ray.hooks.events import Event
from viking_ray.hooks.home import Home
from viking_ray.hooks.projects import Project

MESSAGE_CHARS = 100_000
SECRET_CHARS = 10_000  # More than a private key has.
_KEPT_SECONDS = 90 * 86400


class Capture(NamedTuple):
    sequence: int
    session: str
    kind: str
    text: str
    time: float
    folder: str
    root: str
    slug: str
    checkout: str
    refusal: str


def cleaned(text: str) -> str:
    """Mask the secrets in `text`, and shorten it to MESSAGE_CHARS. Pastes are cut first, and keep their markers."""
    segments = pastes.split_segments(text.encode(errors="replace").decode())
    remaining_chars = MESSAGE_CHARS
    for is_pasted in (False, True):
        indexes = [index for index, segment in enumerate(segments) if segment.is_pasted == is_pasted]
        indexes.sort(key=lambda index: len(segments[index].text))
        for done_count, index in enumerate(indexes):  # What a short one leaves of its share goes to the longer ones.
            segment = segments[index]
            max_chars = remaining_chars // (len(indexes) - done_count)
            segments[index] = segment._replace(text=_mask_and_shorten(segment.text, max_chars))
            remaining_chars -= min(len(segment.text), max_chars)
    return pastes.join_segments(segments)


def _mask_text(text: str) -> str:
    """Without Kingfisher's rules, which are too slow to load in a hook. The server applies them on commit."""
    return masking.masked(text, use_kingfisher=False)


def _mask_and_shorten(text: str, max_chars: int) -> str:
    """Of a `text` over `max_chars`, keep the start and the end."""
    if len(text) <= max_chars:
        return _mask_text(text)
    kept_chars = max_chars // 2
    masked_chars = kept_chars + SECRET_CHARS
    if len(text) <= 2 * masked_chars:
        masked = _mask_text(text)
        if len(masked) <= max_chars:
            return masked
        return f"{masked[:kept_chars]}\n…\n{masked[len(masked) - kept_chars :]}"
    # Masking it all would take too long, and part of a secret is not known as one. So each cut's margin is dropped.
    start, end = _mask_text(text[:masked_chars]), _mask_text(text[-masked_chars:])
    return f"{start[:-SECRET_CHARS]}\n…\n{end[SECRET_CHARS:]}"


def add(home: Home, client: str, event: Event, project: Project) -> str:
    """Returns the conversation's session. It gets a new one after a compaction, so that the old one can be recalled."""
    conversation, digest = f"{client} {event.session}", hashlib.sha256(event.text.encode()).digest()
    with home.database() as database:
        known = database.execute("SELECT session, answer FROM conversations WHERE id = ?", (conversation,)).fetchone()
        session, answered = known or (f"{client}-{os.urandom(8).hex()}", None)
        if event.kind in ("compact", "end") or (event.text.strip() and (event.kind, digest) != ("answer", answered)):
            row = (session, event.kind, event.text, time.time(), event.folder, *project)
            database.execute("INSERT INTO captures VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, '')", row)
        latest = (conversation, session, digest if event.kind == "answer" else None, time.time())
        database.execute("INSERT OR REPLACE INTO conversations VALUES (?, ?, ?, ?)", latest)
        over = (conversation if event.kind == "compact" else None, time.time() - _KEPT_SECONDS)
        database.execute("DELETE FROM conversations WHERE id = ? OR seen < ?", over)
    return session


def create_unspooled_capture(client: str, event: Event, project: Project) -> Capture:
    """For when `add` fails. It has a session of its own, since its sequence comes from the clock."""
    session = f"{client}-{hashlib.sha256(event.session.encode(errors='replace')).hexdigest()[:16]}"
    return Capture(time.time_ns() // 1000, session, event.kind, event.text, time.time(), event.folder, *project, "")


def oldest(home: Home) -> Capture | None:
    with home.database() as database:
        row = database.execute("SELECT * FROM captures WHERE refusal = '' ORDER BY sequence LIMIT 1").fetchone()
    return Capture(*row) if row else None


def settle(home: Home, capture: Capture, refusal: str = "") -> None:
    """One that the server refused stays, but holds up no other."""
    with home.database() as database:
        database.execute("UPDATE captures SET refusal = ? WHERE sequence = ?", (refusal, capture.sequence))
        database.execute("DELETE FROM captures WHERE sequence = ? AND refusal = ''", (capture.sequence,))
