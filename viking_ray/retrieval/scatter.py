"""The gateway's side of a search: ask the hosts that own its scope, and merge what they say.

A scope on one host costs one round trip, and that host drills down itself, which spares sending its candidates. A
wider scope costs two: one sums the keyword statistics, and one gathers the candidates. A host that fails is an error.
"""

import asyncio
import heapq
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any, Literal, NamedTuple, TypeVar

from viking_ray import limits, requests, uris
from viking_ray.catalog import access
from viking_ray.errors import InvalidArgument, Unavailable, VikingError
from viking_ray.hosts import Host
from viking_ray.identity import Identity
from viking_ray.index import grep, shard_map
from viking_ray.index.postings import Array
from viking_ray.index.shards import Shards, StaleMap
from viking_ray.models.choosing import check_width
from viking_ray.retrieval import excerpts, position, why
from viking_ray.retrieval.answer import answer
from viking_ray.retrieval.coalesce import Coalescer
from viking_ray.retrieval.query import Query
from viking_ray.store.blobs import Blobs
from viking_ray.store.failures import Erased
from viking_ray.store.records import UseModel
from viking_ray.store.state import ShardMap
from viking_ray.uris import Path

R = TypeVar("R")
BATCH = 32
_CELLS = 400_000  # Queries times passages in one scoring pass.
_REPORTED = 100


class Ask(NamedTuple):
    want: Literal["answer", "statistics", "position"]
    epoch: int
    query: Query
    statistics: Array | None = None


class StaleModel(Exception):
    """The query was embedded by a model that the store has left. It should be embedded by this one."""

    def __init__(self, current: UseModel) -> None:
        super().__init__(current)
        self.current = current


def respond_at_once(shards: Shards, asks: list[Ask]) -> list[Any]:
    """Runs on the host. None for a query that would have to wait long for new records, and hold up its batch."""
    with shards.still() as covers:
        covered = {scopes: covers(scopes) for scopes in {ask.query.scopes for ask in asks}}
        if all(covered.values()) or shards.far_behind:
            replies = iter(_replies(shards, [ask for ask in asks if covered[ask.query.scopes]]))
            return [next(replies) if covered[ask.query.scopes] else None for ask in asks]
    return respond(shards, asks)


def respond(shards: Shards, asks: list[Ask]) -> list[Any]:
    """Runs on the host, and waits for the records that any of the queries needs."""
    with shards.current(list({scope for ask in asks for scope in ask.query.scopes})):
        return _replies(shards, asks)


def _replies(shards: Shards, asks: list[Ask]) -> list[Any]:
    """A query that fails does not take its batch with it."""
    state, groups, replies = shards.state, defaultdict[Any, list[int]](list), dict[int, Any]()
    for index, (want, epoch, query, _) in enumerate(asks):
        try:
            access.admit(state, query.who)
        except VikingError as error:
            replies[index] = error
            continue
        alike = (query.ranking.context, query.limit, bool(query.levels), bool(query.text), query.traced)
        groups[want, epoch, query.model, len(query.vector), query.targets, query.budget, *alike].append(index)
    for (_, epoch, model, width, *_), indexes in groups.items():
        try:
            if state.model and width:
                if state.model.fingerprint != model:
                    raise StaleModel(state.model)
                check_width(state.model, state.width(state.model), width)
            shards.check_map(state, epoch)
            chosen = position.selections(shards, asks[indexes[0]].query)
            passages = sum(each.passages for each in chosen)
            # Where the search is not exact, a query's batch could change its answer.
            step = max(_CELLS // max(passages, 1), 1) if all(each.exact for each in chosen) else 1
            for together in (indexes[start : start + step] for start in range(0, len(indexes), step)):
                reply = partial(_reply, shards, [asks[index] for index in together])
                found = shards.scorer.submit(reply).result() if passages > _CELLS else reply()
                replies |= zip(together, found, strict=True)
        except (StaleMap, StaleModel, VikingError) as error:
            replies |= dict.fromkeys(indexes, error)
    return [replies[index] for index in range(len(asks))]


def _reply(shards: Shards, asks: list[Ask]) -> Sequence[Any]:
    queries = [ask.query for ask in asks]
    if asks[0].want == "statistics":
        return position.count(shards, queries)
    if queries[0].budget:
        return [excerpts.gather(shards, ask.query, ask.statistics) for ask in asks]
    positions = position.position(shards, queries, [ask.statistics for ask in asks if ask.statistics is not None])
    for number, ask in enumerate(asks):
        if ask.query.why:
            positions[number] = positions[number]._replace(standing=why.measure(shards, ask.query, ask.statistics))
    if asks[0].want == "position":
        return positions
    replies: list[Any] = []
    for query, found in zip(queries, positions, strict=True):
        try:
            replies.append(answer(query, [found], shards.account.blobs))
        except InvalidArgument as error:
            replies.append(error)
    return replies


Groups = Sequence[Host[Shards]]


class Searcher:
    """For one account."""

    def __init__(self, account: str, groups: Callable[[], Groups], model: UseModel, blobs: Blobs) -> None:
        self._account, self._groups, self._blobs = account, groups, blobs
        self._asker = lru_cache(4 * limits.GROUPS)(
            lambda host, function: Coalescer[Ask, Any](partial(host.call, account, function), BATCH, 2, host.lanes)
        )
        self._map, self.model = ShardMap(), model  # Hints, which each host checks.
        self._behind: set[Hashable] = set()  # Where a query is waiting.

    async def find(self, query: Query) -> dict[str, Any]:
        async def attempt(hosts: Groups, epoch: int) -> dict[str, Any]:
            if len(hosts) == 1:
                found = await self._ask(hosts[0], Ask("answer", epoch, query))
                return {"excerpts": found} if query.budget else found
            shares = await asyncio.gather(*(self._ask(host, Ask("statistics", epoch, query)) for host in hosts))
            ask = Ask("position", epoch, query, sum(shares[1:], shares[0]))
            positions = await asyncio.gather(*(self._ask(host, ask) for host in hosts))
            if query.budget:
                return {"excerpts": excerpts.leading(chain(*positions), query)}
            return await asyncio.to_thread(answer, query, positions, self._blobs)

        return await self._routed(query.scopes, attempt)

    async def grep(self, who: Identity, request: requests.Grep) -> dict[str, Any]:
        shares = await self._on_owners(who.scopes(who.resolve(request.uri)), grep.grep, who, request)
        merged = heapq.merge(*(matches for matches, _ in shares), key=lambda match: match[:2])
        page = [match for _, _, match in islice(merged, request.offset, request.offset + request.node_limit + 1)]
        matches = page[: request.node_limit]
        return {
            "matches": matches,
            "count": len(matches),
            "match_count": len(matches),
            "files_scanned": sum(scanned for _, scanned in shares),
            "has_more": len(page) > len(matches),
        }

    async def consistency(self, who: Identity, scopes: list[Path]) -> dict[str, Any]:
        shares = await self._on_owners(scopes, Shards.missing, who, scopes)
        missing = sorted(entry for _, entries in shares for entry in entries)
        return {
            "ok": not missing,
            "expected_count": sum(expected for expected, _ in shares),
            "missing_record_count": len(missing),
            "missing_records": [
                {"uri": uris.show(path), "path": "/".join(path), "level": level, "key": uris.file_id(path)}
                for path, level in missing[:_REPORTED]
            ],
            "missing_records_truncated": len(missing) > _REPORTED,
        }

    async def _ask(self, host: Host[Shards], ask: Ask) -> Any:
        """Queries that wait for new records have batches of their own."""
        if (place := (host, ask.query.scopes)) in self._behind:  # To ask at once would only slow the host down.
            return await self._asker(host, respond)(ask)
        if (reply := await self._asker(host, respond_at_once)(ask)) is not None:
            return reply
        self._behind.add(place)
        try:
            return await self._asker(host, respond)(ask)
        finally:
            self._behind.discard(place)

    async def _on_owners(self, scopes: list[Path], function: Callable[..., R], *args: Any) -> list[R]:
        async def attempt(hosts: Groups, epoch: int) -> list[R]:
            return await asyncio.gather(*(host.call(self._account, function, epoch, *args) for host in hosts))

        return await self._routed(scopes, attempt)

    async def _routed(self, scopes: Sequence[Path], attempt: Callable[[Groups, int], Awaitable[R]]) -> R:
        for _ in range(50):
            groups = self._groups()
            owners = sorted(shard_map.owners(self._map.cuts, scopes, len(groups)))
            try:
                return await attempt([groups[number] for number in owners], self._map.epoch)
            except StaleMap as stale:
                self._map = stale.current
            except Erased:
                continue
        raise Unavailable("Entries kept moving while this was searched. Try again.")
