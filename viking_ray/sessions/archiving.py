"""Committing a session. One change takes messages out of it, stores them in an archive and asks for their memories.

So each message is live or in exactly one archive, and is extracted once.
"""

import math
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from viking_ray import summaries, uris
from viking_ray.catalog import privacy, tasks
from viking_ray.catalog.placing import check_room
from viking_ray.errors import NotFound
from viking_ray.identity import Identity
from viking_ray.memory import forgetting, keeping, timeline
from viking_ray.parsing.document import unindexed
from viking_ray.parsing.language import language_of
from viking_ray.sessions import transcript
from viking_ray.sessions.turns import turn_of
from viking_ray.store import tree
from viking_ray.store.account import Account, Draft
from viking_ray.store.failures import starting_again
from viking_ray.store.imported import Imported
from viking_ray.store.records import PutDirectory, PutExtraction, PutFile, PutSession, PutTask
from viking_ray.store.state import State
from viking_ray.store.tree import Directory, File
from viking_ray.uris import MESSAGES, Path


def archive(draft: Draft, who: Identity, session: PutSession, keep: int) -> PutTask:
    taken = [draft.state.messages[session.key_of(number)] for number in range(session.first, session.end - keep)]
    bodies = forgetting.erase_late_mentions(draft.state, session, [each.body for each in taken])
    messages, path = list(map(msgspec.json.decode, bodies)), path_of(session, session.commits + 1)
    peer, secrets = peer_of(session.path), privacy.values_of(draft.state, who)
    turns = [turn_of(index, message, peer, secrets) for index, message in enumerate(messages)]
    turns = forgetting.remaining(draft.state, who.user, turns)
    language = language_of(turn.text for turn in turns if turn.role == "user")
    check_room(draft.state.root, (*path, MESSAGES))
    draft.do(PutDirectory(path, imported=Imported(draft.key, guidance=f"Write in {language}." * bool(language))))
    stager, record = draft.stager(), b"".join(body + b"\n" for body in bodies)
    periods = timeline.build_periods(turn.time for turn in turns)
    files = {
        MESSAGES: unindexed(record, stager),
        transcript.NAME: transcript.file_of(transcript.render(turns), stager, periods),
    }
    draft.attach(stager.finish())
    for name, file in files.items():
        file = replace(file, created=draft.time, updated=draft.time, tags=keeping.project_tags(session.project))
        draft.do(PutFile((*path, name), file))
    parts = (part for message in messages for part in message["parts"])
    keeping.count_uses(draft, who, [part.get("uri", "") for part in parts if part["type"] == "context"])
    draft.do(
        replace(
            session,
            first=session.first + len(taken),
            size=session.size - sum(len(each.body) + 1 for each in taken),
            tokens=session.tokens - sum(each.tokens for each in taken),
            commits=session.commits + 1,
            committed=draft.time,
        )
    )
    job = PutExtraction(draft.key, who.user, path, session.id, draft.time, tuple(turns), session.unwanted, language)
    draft.do(replace(job, project=session.project, personal=session.personal))
    tasks.start(draft, who, "session_commit", path, {"session_id": session.path[-1], "archive_uri": uris.show(path)})
    return draft.state.tasks[draft.key]


def due(session: PutSession) -> float:
    """When its policy commits it, if nothing more is added."""
    policy, count = session.policy, session.end - session.first
    if count <= policy.get("keep_recent_count", 0):
        return math.inf
    thresholds = (("message_count_threshold", count), ("pending_token_threshold", session.tokens))
    full = (
        any(0 < policy.get(name, 0) <= reached for name, reached in thresholds) and session.updated > session.committed
    )
    wanted = 0 if full else session.updated + (policy.get("idle_timeout_seconds") or math.inf)
    return max(wanted, session.committed + policy.get("min_commit_interval_seconds", 0))


def commit_if_due(draft: Draft, account: str, uri: str) -> None:
    if (session := draft.state.sessions.get(uri)) and due(session) <= draft.time:
        draft.user = session.user
        archive(draft, Identity(account, session.user), session, session.policy.get("keep_recent_count", 0))


def newest_summaries(state: State, session: PutSession) -> Iterator[tuple[str, summaries.Summary]]:
    for path in (path_of(session, number) for number in range(session.commits, session.reset_at, -1)):
        if isinstance(directory := tree.get(state.root, path), Directory) and (summary := _summary(directory)).abstract:
            yield path[-1], summary


@starting_again
def read(account: Account, session: PutSession, name: str) -> dict[str, Any]:
    directory = tree.get((state := account.look()).root, (*session.path, "history", name))
    if not isinstance(directory, Directory) or not isinstance(record := directory.children.get(MESSAGES), File):
        raise NotFound(f"The session has no {name}. They are named from archive_001.", type="archive", resource=name)
    messages, summary = account.read(state, record.content).splitlines(), _summary(directory)
    found = {"archive_id": name, "abstract": summary.abstract, "overview": summary.overview}
    return found | {"messages": list(map(msgspec.json.decode, messages))}


def _summary(directory: Directory) -> summaries.Summary:
    """What an LLM wrote of its transcript, or else the digest."""
    if not isinstance(file := directory.children.get(transcript.NAME), File):
        return summaries.Summary("", "", "")
    lines = (summaries.abstract_of(file), summaries.get_file_overview(file))
    return summaries.Summary(lines[0], "\n\n".join(filter(None, lines)), "")


def peer_of(session: Path) -> str:
    return session[3] if session[2] == "peers" else ""


def path_of(session: PutSession, number: int) -> Path:
    return (*session.path, "history", f"archive_{number:03}")
