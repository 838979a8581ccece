"""The log folded up: everything that is true of an account after some record."""

from __future__ import annotations

import heapq
from functools import reduce

from msgspec import Struct
from msgspec.structs import replace
from rpds import HashTrieMap, HashTrieSet

from viking_ray import uris
from viking_ray.store import records as op
from viking_ray.store import tree
from viking_ray.store.packed import Locations, Runs
from viking_ray.store.tree import Directory, File, Written
from viking_ray.uris import Path

KEPT_TASKS = 1000
HOUR = 3600
OWNED = ("tasks", "watches", "privacy", "extractions", "forgotten")  # Each value names its user.
SHARED = ("root", "usage", "hourly_tokens", "holds", "users", "sessions", "messages", "relations", "linked")
DERIVED = ("vectors", "summaries", "descriptions", "failures")


class ShardMap(Struct, frozen=True):
    cuts: op.Cuts = (((), 0),)
    epoch: int = 0  # Rises whenever an entry may pass from one shard to another.
    size: int = 0


class State(Struct, frozen=True, eq=False):
    """A checkpoint holds every field, by its name and type. A new one needs only a default."""

    number: int = 0
    weight: int = 0  # What the log so far costs to replay, in ops.
    root: Directory = Directory()
    blobs: Locations = Locations()
    model: op.UseModel | None = None
    vectors: Runs = Runs()
    vector_drops: int = 0  # Between two states with the same count, no entry of the tree lost vectors.
    widths: HashTrieMap[bytes, int] = HashTrieMap()  # Of each model's vectors.
    embedded_at: HashTrieMap[bytes, float] = HashTrieMap()  # When each model last gave some.
    summaries: HashTrieMap[bytes, Written] = HashTrieMap()
    descriptions: HashTrieMap[bytes, File] = HashTrieMap()
    usage: HashTrieMap[str, tuple[int, int, int]] = HashTrieMap()  # By stage: calls, tokens in and tokens out.
    hourly_tokens: HashTrieMap[int, int] = HashTrieMap()
    holds: HashTrieMap[str, op.PutHold] = HashTrieMap()
    watches: HashTrieMap[str, op.PutWatch] = HashTrieMap()
    failures: HashTrieMap[bytes, str] = HashTrieMap()
    tasks: HashTrieMap[str, op.PutTask] = HashTrieMap()
    shard_map: ShardMap = ShardMap()
    swept: float = 0  # The time of the last sweep, or else of the first record.
    sweeps: int = 0
    dying: HashTrieSet[bytes] = HashTrieSet()
    closed: HashTrieSet[str] = HashTrieSet()  # The closed packs that are not behind the fence.
    fence: int = 0
    account: op.PutAccount = op.PutAccount()
    users: HashTrieMap[str, op.PutUser] = HashTrieMap()
    privacy: HashTrieMap[str, op.PutSecrets] = HashTrieMap()
    audit: HashTrieMap[int, op.Act] = HashTrieMap()  # Numbered from 0.
    erasures: int = 0  # How often a user or the account has been deleted.
    sessions: HashTrieMap[str, op.PutSession] = HashTrieMap()  # By URI.
    messages: HashTrieMap[str, op.PutMessage] = HashTrieMap()
    extractions: HashTrieMap[str, op.PutExtraction] = HashTrieMap()
    forgotten: HashTrieMap[bytes, op.PutForgotten] = HashTrieMap()
    relations: HashTrieMap[str, op.PutRelations] = HashTrieMap()  # By the URI that they lead from.
    # Every URI at or above an end of one, so that other removals cost nothing.
    linked: HashTrieSet[str] = HashTrieSet()

    def embedded(self, key: bytes) -> int:
        """How many of a document's passages have a vector."""
        runs = self.vectors.get(key)
        return runs[-1].end if runs else 0

    def width(self, model: op.UseModel) -> int | None:
        return self.widths.get(model.slot(b""))

    def tokens_in_day_before(self, time: float) -> int:
        return sum(self.hourly_tokens.get(int(time // HOUR) - back, 0) for back in range(24))

    def apply(self, fact: op.AnyOp, time: float) -> State:
        state = self._apply(fact, time)
        if state.dying:
            for key in (*blobs_of(fact), *([fact.key] if isinstance(fact, op.PutVectors | op.PutVectorRuns) else [])):
                state = replace(state, dying=state.dying.discard(key))
        return state

    def _apply(self, fact: op.AnyOp, time: float) -> State:
        match fact:
            case op.ClosePack():
                return replace(self, closed=self.closed.insert(fact.name))
            case op.Sweep():
                return self._sweep(fact, time)
            case op.PutBlob():
                return replace(self, blobs=self.blobs.insert(fact.key, fact.location))
            case op.PutComposite():
                return replace(self, blobs=self.blobs.insert(fact.key, fact.composite))
            case op.PutFile():
                return replace(self, root=tree.put(self.root, fact.path, fact.file, time))
            case op.PutDirectory():
                old = tree.get(self.root, fact.path) or Directory(created=time)
                new = replace(old, description=fact.description, tags=fact.tags, imported=fact.imported, updated=time)
                return replace(self, root=tree.put(self.root, fact.path, new, time))
            case op.Remove():
                return self._removed(fact.path, time)
            case op.Move():
                node = tree.get(self.root, fact.source)
                root = tree.put(tree.remove(self.root, fact.source, time), fact.target, node, time)
                shard_map = replace(self.shard_map, epoch=self.shard_map.epoch + 1)
                return replace(self._relinked(fact.target, fact.source), root=root, shard_map=shard_map)
            case op.UseModel():
                return replace(self, model=fact, vector_drops=self.vector_drops + 1)
            case op.PutVectors():
                vectors = self.vectors.insert(fact.key, (*self.vectors.get(fact.key, ()), fact))
                widths = self.widths.insert(tag := fact.key[: op.TAG_BYTES], fact.width)
                return replace(self, vectors=vectors, widths=widths, embedded_at=self.embedded_at.insert(tag, time))
            case op.PutVectorRuns():
                runs = tuple(op.PutVectors(fact.key, *run, fact.width) for run in fact.runs)
                return replace(self, vectors=self.vectors.insert(fact.key, runs))
            case op.PutSummary():
                root, written = self.root, fact.written
                if fact.path:  # At time 0, since nothing that a user wrote has changed.
                    root = tree.put(root, fact.path, replace(tree.require(root, fact.path), written=written), 0)
                summaries = self.summaries if written.due else self.summaries.insert(written.key, written)
                return replace(self, root=root, summaries=summaries)
            case op.PutDescription():
                return replace(self, descriptions=self.descriptions.insert(fact.file.content, fact.file))
            case op.Forget():
                return replace(self._without([fact.key]), vector_drops=self.vector_drops + (fact.key in self.vectors))
            case op.AddUsage():
                calls, read, wrote = self.usage.get(fact.stage, (0, 0, 0))
                usage = (calls + fact.calls, read + fact.input_tokens, wrote + fact.output_tokens)
                hour = int(time // HOUR)
                tokens = self.hourly_tokens.get(hour, 0) + fact.input_tokens + fact.output_tokens
                hourly = self.hourly_tokens.insert(hour, tokens)
                return replace(self, usage=self.usage.insert(fact.stage, usage), hourly_tokens=hourly)
            case op.PutHold():
                holds = self.holds.insert(fact.id, fact).items()
                return replace(self, holds=HashTrieMap({key: hold for key, hold in holds if hold.until > time}))
            case op.PutWatch():
                return replace(self, watches=self.watches.insert(fact.id, fact))
            case op.DropWatch():
                return replace(self, watches=self.watches.discard(fact.id))
            case op.PutFailure():
                return replace(self, failures=self.failures.insert(fact.key, fact.reason))
            case op.PutTask():
                return replace(self, tasks=_newest(self.tasks.insert(fact.id, fact)))
            case op.PutCuts():
                return replace(self, shard_map=ShardMap(fact.cuts, self.shard_map.epoch + 1, fact.size))
            case op.PutAccount():
                return replace(self, account=fact)
            case op.PutUser():
                return replace(self, users=self.users.insert(fact.id, fact))
            case op.DropUser():
                return self._without_user(fact.id, time)
            case op.DropAccount():  # What it stored is now unused, and is left to the vacuum.
                return replace(
                    self,
                    **{name: getattr(State(), name) for name in (*OWNED, *SHARED)},
                    account=op.PutAccount(self.account.created, deleted=True),
                    shard_map=ShardMap(epoch=self.shard_map.epoch + 1),
                    erasures=self.erasures + 1,
                )
            case op.PutSecrets():
                return replace(self, privacy=self.privacy.insert(fact.name, fact))
            case op.DropSecrets():
                return replace(self, privacy=self.privacy.discard(fact.name))
            case op.Act():
                return replace(self, audit=self.audit.insert(len(self.audit), fact))
            case op.PutSession():
                messages = self._without_messages(self.sessions.get(fact.uri, fact), fact.first)
                return replace(self, sessions=self.sessions.insert(fact.uri, fact), messages=messages)
            case op.PutMessage():
                return replace(self, messages=self.messages.insert(fact.key, fact))
            case op.PutExtraction():
                return replace(self, extractions=self.extractions.insert(fact.id, fact))
            case op.DropExtraction():
                return replace(self, extractions=self.extractions.discard(fact.id))
            case op.PutForgotten():
                return replace(self, forgotten=self.forgotten.insert(fact.key, fact))
            case op.PutRelations():
                return self._linking(fact)

    def sessions_within(self, path: Path) -> list[op.PutSession]:
        if not isinstance(tree.get(self.root, path), Directory) or path[0] != "user":
            return []
        own = self.sessions.get(uris.show(path))
        return [own] if own else [each for each in self.sessions.values() if uris.within(each.path, path)]

    def _removed(self, path: Path, time: float) -> State:
        state = replace(self._relinked(path), root=tree.remove(self.root, path, time))
        for each in self.sessions_within(path):
            state = replace(
                state, sessions=state.sessions.discard(each.uri), messages=state._without_messages(each, each.end)
            )
        return state

    def _relinked(self, gone: Path, moved: Path | None = None) -> State:
        """With its relations as they are once `gone` has been removed, and what has `moved` has taken its place."""

        def now(path: Path) -> Path:
            return gone + path[len(moved) :] if moved and uris.within(path, moved) else path

        if not any(path and uris.show(path) in self.linked for path in (gone, moved)):
            return self
        kept = (
            op.PutRelations(now(old.path), tuple((now(to), why) for to, why in old.links if not uris.within(to, gone)))
            for old in self.relations.values()
            if not uris.within(old.path, gone)
        )
        return reduce(State._linking, kept, replace(self, relations=HashTrieMap(), linked=HashTrieSet()))

    def _linking(self, fact: op.PutRelations) -> State:
        if not fact.links:
            return replace(self, relations=self.relations.discard(uris.show(fact.path)))
        ends = (fact.path, *(to for to, _ in fact.links))
        linked = self.linked.update(uris.show(end[: depth + 1]) for end in ends for depth in range(len(end)))
        return replace(self, relations=self.relations.insert(uris.show(fact.path), fact), linked=linked)

    def _without_messages(self, session: op.PutSession, end: int) -> HashTrieMap[str, op.PutMessage]:
        return reduce(HashTrieMap.discard, map(session.key_of, range(session.first, end)), self.messages)

    def _without_user(self, user: str, time: float) -> State:
        owned = {name: getattr(self, name).items() for name in OWNED}
        return replace(
            self._removed(("user", user), time),
            **{name: HashTrieMap({k: v for k, v in items if v.user != user}) for name, items in owned.items()},
            users=self.users.discard(user),
            erasures=self.erasures + 1,
        )

    def _without(self, keys: list[bytes], maps: tuple[str, ...] = DERIVED) -> State:
        olds = {name: getattr(self, name) for name in maps}
        return replace(self, **{name: reduce(type(old).discard, keys, old) for name, old in olds.items()})

    def _sweep(self, fact: op.Sweep, time: float) -> State:
        root, fence = self.root, max(self.fence, fact.fence)
        for path in fact.outdated:
            root = tree.put(root, path, replace(tree.require(root, path), written=None), 0)
        return replace(
            self._without(fact.dropped, ("blobs", *DERIVED)),
            root=root,
            tasks=reduce(HashTrieMap.discard, fact.tasks, self.tasks),
            swept=time,
            sweeps=self.sweeps + 1,
            dying=HashTrieSet(fact.dying),
            closed=HashTrieSet(name for name in self.closed if birth(name) >= fence),
            fence=fence,
        )


def blobs_of(fact: op.AnyOp) -> tuple[bytes, ...]:
    """The blobs that an op makes the state refer to."""
    if isinstance(fact, op.PutFile | op.PutDescription):
        return fact.file.blobs
    if isinstance(fact, op.PutComposite):
        return tuple(part.key for part in fact.composite.parts)
    if isinstance(fact, op.PutVectorRuns):
        return tuple(blob for _, _, blob in fact.runs)
    return (fact.blob,) if isinstance(fact, op.PutVectors) else ()


def birth(pack: str) -> int:
    """The time in a pack's name. The oldest have none."""
    time, dash, _ = pack.rpartition("/")[2].partition("-")
    return int(time) if dash and time.isdecimal() else 0


def _newest(tasks: HashTrieMap[str, op.PutTask]) -> HashTrieMap[str, op.PutTask]:
    if len(tasks) > 2 * KEPT_TASKS:
        ended = ((task.updated, task.id) for task in tasks.values() if task.status != "running")
        for _, task_id in heapq.nsmallest(len(tasks) - KEPT_TASKS, ended):
            tasks = tasks.discard(task_id)
    return tasks
