"""A pack's sessions. Their archives become searchable, but give no memories: those are in the pack already."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from viking_ray import uris
from viking_ray.errors import InvalidArgument
from viking_ray.identity import Identity
from viking_ray.memory import forgetting, timeline
from viking_ray.packs.manifest import Entry
from viking_ray.packs.unpacking import Opened
from viking_ray.parsing.document import unindexed
from viking_ray.sessions import archiving, live, transcript
from viking_ray.sessions.requests import Message
from viking_ray.sessions.turns import turn_of
from viking_ray.store.account import Draft
from viking_ray.store.blobs import Stager
from viking_ray.store.records import PutSession
from viking_ray.store.state import State
from viking_ray.store.tree import File
from viking_ray.uris import Path

_ARCHIVED = re.compile(rf"history/archive_[0-9]{{3,6}}/({re.escape(uris.MESSAGES)}|{re.escape(transcript.NAME)})")
Made = dict[Path, File] | tuple[str, str]  # The files that an entry gives, or its status and why it gives none.


@dataclass
class Session:
    path: Path
    messages: list[Message] = field(default_factory=list)
    archives: dict[Path, int] = field(default_factory=dict)  # How many turns each has.

    @property
    def peer(self) -> str:
        return archiving.peer_of(self.path)

    def take(
        self, state: State, stager: Stager, secrets: Collection[str], path: Path, all_: dict[Path, Entry], pack: Opened
    ) -> Made:
        inside, beside = "/".join(path[len(self.path) :]), (*path[:-1], transcript.NAME)
        if inside != uris.MESSAGES and not _ARCHIVED.fullmatch(inside):
            return "skipped", "is of a session, but not its messages"
        if path == beside and (*path[:-1], uris.MESSAGES) in all_:  # It was taken with its record.
            return {}
        record = b"" if path == beside else pack.read(all_[path].member)
        try:
            messages = [Message.parse(msgspec.json.decode(line, type=dict)) for line in record.splitlines()]
        except (InvalidArgument, msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            return "failed", f"has a line that is not a message: {error}"
        if inside == uris.MESSAGES:
            self.messages = messages
            return {}
        if not all(message.parts is not None and message.created_at for message in messages):
            return "failed", "has a message without parts or created_at"
        said = (each.model_dump(mode="json", exclude_none=True) | {"id": ""} for each in messages)
        turns = [
            turn_of(n, each | {"peer_id": each["peer_id"] or self.peer}, "", secrets) for n, each in enumerate(said)
        ]
        text = transcript.render(forgetting.remaining(state, path[1], turns)) if messages else ""
        if packed := all_.get(beside):  # It lacks what was forgotten or masked where it was made.
            forgotten_here = {n for n, block in enumerate(transcript.blocks(text)) if messages and not block.text}
            text = transcript.without(pack.read(packed.member).decode(errors="replace"), forgotten_here)
        self.archives[path[:-1]] = len(list(transcript.blocks(text)))
        periods = timeline.build_periods(turn.time for turn in turns)
        return {path: unindexed(record, stager)} | {beside: transcript.file_of(text, stager, periods)}

    def put(self, draft: Draft, who: Identity, entry: Entry) -> None:
        archived, now = sum(self.archives.values()), draft.time
        commits = max((int(archive[-1].removeprefix("archive_")) for archive in self.archives), default=0)
        new = PutSession(f"{draft.key}-{len(draft.ops)}", who.user, self.path, now, now, archived, archived)
        new = replace(new, **entry.model_dump(include={"project", "personal", "sequence"}))
        draft.do(replace(new, commits=commits, committed=now, unwanted=tuple(entry.unwanted)))
        live.add(draft, who.with_peer(self.peer) if self.peer else who, self.path[-1], self.messages)
        if entry.policy:  # Only now, or adding could commit.
            draft.do(replace(draft.state.sessions[new.uri], policy=entry.policy.model_dump(exclude_unset=True)))
