"""A session and its live messages.

Those are in the log but not in the tree, so an append costs the same at any length, and nothing is indexed before a
commit has cleaned it.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from viking_ray import tokens, uris
from viking_ray.catalog.entries import iso
from viking_ray.catalog.placing import check_room
from viking_ray.errors import AlreadyExists, InvalidArgument, NotFound
from viking_ray.identity import Identity
from viking_ray.memory import keeping
from viking_ray.sessions import appending, archiving, requests
from viking_ray.store import tree
from viking_ray.store.account import Account, Draft
from viking_ray.store.records import PutDirectory, PutSession, Remove
from viking_ray.store.state import State

Json = dict[str, Any]


def find(state: State, who: Identity, session_id: str) -> PutSession | None:
    return state.sessions.get(uris.show((*who.sessions, session_id)))


def named(state: State, who: Identity, request: requests.Session) -> PutSession:
    if session := find(state, who, name := request.session_id):
        return session
    raise NotFound(f"There is no session {name}. Create it, or add a message to it.", type="session", resource=name)


def create(draft: Draft, who: Identity, request: requests.NewSession) -> Json:
    if find(draft.state, who, name := request.session_id or draft.key):
        raise AlreadyExists(f"The session {name} already exists. Add messages to it.", type="session", resource=name)
    draft.do(replace(_opened(draft, who, name), project=request.project, personal=request.personal))
    return configure(draft, who, request.model_copy(update={"session_id": name}))


def ensure(draft: Draft, who: Identity, request: requests.Session) -> Json:
    return _describe(who, _opened(draft, who, request.session_id))


def configure(draft: Draft, who: Identity, request: requests.Configure) -> Json:
    """Change the fields of each policy that `request` gives, and keep the others."""
    session = named(draft.state, who, request)
    if request.auto_commit_policy:
        session = replace(session, policy=session.policy | request.auto_commit_policy.model_dump(exclude_unset=True))
    elif "auto_commit_policy" in request.model_fields_set:
        session = replace(session, policy={})
    if request.memory_policy:
        session = replace(session, unwanted=_apply_memory_policy(session.unwanted, request.memory_policy))
    draft.do(session)
    return _describe(who, session)


def add(draft: Draft, who: Identity, session_id: str, messages: list[requests.Message]) -> Json:
    session = _opened(draft, who, session_id)
    appender = appending.Appender(draft, who, session)
    for message in messages:
        appender.append(message)
    session = appender.store()
    result: Json = {"session_id": session_id, "added": appender.added_count}
    if appender.warnings:
        result["warnings"] = appender.warnings
    if archiving.due(session) <= draft.time:
        result["task_id"] = archiving.archive(draft, who, session, session.policy.get("keep_recent_count", 0)).id
        session = draft.state.sessions[session.uri]
    return result | {"message_count": session.end - session.first, "pending_tokens": session.tokens}


def commit(draft: Draft, who: Identity, request: requests.Commit) -> Json:
    session, result = named(draft.state, who, request), {"session_id": request.session_id}
    task, kept_count = None, _count_kept_messages(draft.state, session, request)
    if session.end - session.first > kept_count:
        task = archiving.archive(draft, who, session, kept_count)
    if request.reset_context:
        draft.do(replace(session := draft.state.sessions[session.uri], reset_at=session.commits))
    old_keys: Json = {"memories_extracted": 0, "active_count_updated": 0}
    if task is None:
        return (
            result
            | old_keys
            | {"status": "skipped", "task_id": None, "archive_uri": None, "archived": False, "reason": "no_messages"}
        )
    return (
        result
        | old_keys
        | {"status": "accepted", "task_id": task.id, "archive_uri": uris.show(task.path), "archived": True}
    )


def delete(draft: Draft, who: Identity, request: requests.Session) -> Json:
    """What it has committed still becomes memory."""
    draft.do(Remove(named(draft.state, who, request).path))
    return {"session_id": request.session_id}


def used(draft: Draft, who: Identity, request: requests.Used) -> Json:
    session, skills = named(draft.state, who, request), int(bool(request.skill))
    keeping.count_uses(draft, who, [*request.contexts, str(request.skill.get("uri", ""))])
    draft.do(replace(session, used=(session.used[0] + len(request.contexts), session.used[1] + skills)))
    return {"session_id": request.session_id, "contexts_used": len(request.contexts), "skills_used": skills}


def listed(account: Account, who: Identity) -> list[Json]:
    sessions = (each for each in account.look().sessions.values() if each.path[:-1] == who.sessions)
    return [
        {"session_id": each.path[-1], "uri": each.uri, "is_dir": True, "mod_time": iso(each.updated)}
        for each in sorted(sessions, key=lambda session: session.path)
    ]


def get(account: Account, who: Identity, request: requests.Session) -> Json:
    return _describe(who, named(account.look(), who, request))


def stats(account: Account, who: Identity, request: requests.Session) -> Json:
    session = named(account.look(), who, request)
    return {
        "session_id": request.session_id,
        "total_turns": session.end,
        "memories_extracted": sum(session.memories.values()),
        "contexts_used": session.used[0],
        "skills_used": session.used[1],
    }


def get_archive(account: Account, who: Identity, request: requests.Archive) -> Json:
    return archiving.read(account, named(account.look(), who, request), request.archive_id)


def context(account: Account, who: Identity, request: requests.Context) -> Json:
    """The newest messages that fit, then the last archive's overview, then the abstracts of those before it."""
    session = named(state := account.look(), who, request)
    room, bodies = request.token_budget, []
    for number in reversed(range(session.first, session.end)):
        if (message := state.messages[session.key_of(number)]).tokens > room:
            break
        room -= message.tokens
        bodies.append(message.body)
    active, overview, abstracts = request.token_budget - room, "", list[Json]()
    for name, summary in archiving.newest_summaries(state, session):
        if not (overview or abstracts) and (cost := tokens.count(summary.overview)) <= room:
            overview = summary.overview
        elif (cost := tokens.count(summary.abstract)) <= room:
            abstracts.append({"archive_id": name, "abstract": summary.abstract})
        else:
            break
        room -= cost
    included = len(abstracts) + bool(overview)
    return {
        "latest_archive_overview": overview,
        "pre_archive_abstracts": abstracts[::-1],
        "messages": list(map(msgspec.json.decode, reversed(bodies))),
        "estimatedTokens": request.token_budget - room,
        "stats": {
            "totalArchives": session.commits,
            "includedArchives": included,
            "droppedArchives": session.commits - included,
            "failedArchives": 0,  # One has a digest from the start.
            "droppedMessages": session.end - session.first - len(bodies),
            "activeTokens": active,
            "archiveTokens": request.token_budget - room - active,
        },
    }


def _opened(draft: Draft, who: Identity, name: str) -> PutSession:
    if not (session := find(draft.state, who, name)):
        check_room(draft.state.root, (*(path := (*who.sessions, name)), uris.MESSAGES))
        if not tree.get(draft.state.root, path):
            draft.do(PutDirectory(path))
        draft.do(session := PutSession(draft.key, who.user, path, draft.time, draft.time))
    return session


def _apply_memory_policy(disabled: tuple[str, ...], policy: requests.MemoryPolicy) -> tuple[str, ...]:
    enabled = {name: name not in disabled for name in ("self", "peer", *keeping.KINDS)}
    for name in policy.model_fields_set & {"self", "peer"}:
        enabled[name] = getattr(policy, name).enabled
    if policy.memory_types is not None:
        if unknown := [kind for kind in policy.memory_types if kind not in keeping.KINDS]:
            raise InvalidArgument(f"memory_types has the unknown kind {unknown[0]!r}. Use {', '.join(keeping.KINDS)}.")
        enabled |= {kind: kind in policy.memory_types for kind in keeping.KINDS}
    return tuple(name for name, is_enabled in enabled.items() if not is_enabled)


def _count_kept_messages(state: State, session: PutSession, request: requests.Commit) -> int:
    """Return how many messages stay live. A turn is the user's consecutive messages and all up to their next one."""
    start, turn_count, later_role = session.end, 0, ""
    while request.keep_recent_turn_count and start > session.first:
        role = msgspec.json.decode(state.messages[session.key_of(start - 1)].body)["role"]
        if later_role == "user" and role != "user":
            turn_count += 1
            if turn_count == request.keep_recent_turn_count:
                break
        start, later_role = start - 1, role
    return max(session.end - start, request.keep_recent_count)


def _describe(who: Identity, session: PutSession) -> Json:
    read, written = session.llm_tokens
    return {
        "session_id": session.path[-1],
        "uri": session.uri,
        "user": {"account_id": who.account, "user_id": who.user},
        "project": session.project or None,
        "auto_commit_policy": session.policy or None,
        "created_at": iso(session.created),
        "updated_at": iso(session.updated),
        "message_count": session.end - session.first,
        "total_message_count": session.end,
        "commit_count": session.commits,
        "pending_tokens": session.tokens,
        "last_commit_at": iso(session.committed) if session.commits else None,
        "memories_extracted": session.memories | {"total": sum(session.memories.values())},
        "llm_token_usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        "embedding_token_usage": {},  # It is counted for the account.
    }
