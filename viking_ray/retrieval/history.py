"""Each user's last searches, so that they can see what their agent asked. They hold no stored text, and touch no disk.

A gateway sends them to the catalog a few times a second, so any gateway can show them. To record a trajectory costs as
much as the search, so under load only some have one.
"""

import asyncio
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from cachetools import TTLCache

from viking_ray import limits, masking, requests
from viking_ray.catalog import access
from viking_ray.catalog.entries import iso
from viking_ray.errors import NotFound, VikingError
from viking_ray.hosts import Host
from viking_ray.identity import Identity
from viking_ray.retrieval.answer import hits_of
from viking_ray.store.account import Account

Json = dict[str, Any]
SEND_SECONDS = 0.5
SENT_AT_ONCE = 20  # Of one user's, the newest.
TRACED_AT_ONCE, TRACED_A_SECOND = 10, 2  # By one gateway.
KEPT_SECONDS, SEARCH_BYTES, QUERY_CHARS = 3600, 128 * 1024, 2000


class Search(NamedTuple):
    time: float
    seconds: float
    request: requests.Find
    found: Json  # Under load most searches are pushed out unsent, so their hits are not looked at yet.
    provenance: Json | None


class Kept(NamedTuple):
    peer: str
    time: float
    summary: Json
    body: bytes


class History:
    """The gateway's side. It keeps nothing until it is given room."""

    def __init__(self, catalog: Callable[[], Host[Account]]) -> None:
        self.room, self._catalog = 0, catalog
        self._unsent = defaultdict[Identity, deque[Search]](lambda: deque(maxlen=SENT_AT_ONCE))
        self._sending: dict[asyncio.Task[None], str] = {}  # With the account.
        self._traced_until = 0.0

    def wants_trajectory(self) -> bool:
        now = time.monotonic()
        if not self.room or self._traced_until > now + TRACED_AT_ONCE / TRACED_A_SECOND:
            return False
        self._traced_until = max(self._traced_until, now) + 1 / TRACED_A_SECOND
        return True

    def note(self, who: Identity, request: requests.Find, found: Json, trace: Json | None, began: float) -> None:
        if self.room and not (request.why or request.image_url):
            if not self._unsent:
                asyncio.get_running_loop().call_later(SEND_SECONDS, self._send)
            found = found.copy()
            if request.read_content:  # Whole files must not wait here.
                found = {"entries": [hit | {"content": ""} for hit in _hits(found)]}
            self._unsent[who].append(Search(time.time(), time.perf_counter() - began, request, found, trace))

    async def flush(self, account: str) -> None:
        """Answers when the catalog has this account's searches, also those that were on their way."""
        self._send()
        if tasks := [task for task, whose in self._sending.items() if whose == account]:
            await asyncio.wait(tasks)

    def _send(self) -> None:
        by_account = defaultdict[str, dict[Identity, deque[Search]]](dict)
        while self._unsent:
            who, searches = self._unsent.popitem()
            by_account[who.account][who] = searches
        for account, unsent in by_account.items():
            self._sending[task := asyncio.create_task(self._deliver(account, unsent))] = account
            task.add_done_callback(self._sending.pop)

    async def _deliver(self, account: str, unsent: dict[Identity, deque[Search]]) -> None:
        with suppress(Exception):  # They were answered, and are not worth a retry.
            searches = [(who, [_kept(who, search) for search in each]) for who, each in unsent.items()]
            await self._catalog().call(account, _keep, searches, self.room)


def _hits(found: Json) -> list[Json]:
    """Of context, or of a list."""
    return found["entries"] if "entries" in found else hits_of(found)


def _kept(who: Identity, search: Search) -> Kept:
    query = masking.masked(search.request.query[: 2 * QUERY_CHARS])[:QUERY_CHARS]  # Half a secret would not be known.
    request = search.request.model_dump(exclude_defaults=True) | {"query": query}
    hits = [
        {
            "uri": hit["uri"],
            "score": hit["score"],
            "lines": (p := hit.get("passage")) and (p["start_line"], p["end_line"]),
        }
        for hit in _hits(search.found)
    ]
    summary = {
        "id": uuid.uuid4().hex,
        "time": iso(search.time),
        "milliseconds": round(search.seconds * 1e3, 2),
        "query": request["query"],
        "mode": request.get("mode", "list"),
        "total": len(hits),
    }
    trajectory = search.provenance and search.provenance["thinking_trace"]
    body = msgspec.json.encode({"request": request, "hits": hits, "trajectory": trajectory})
    if len(body) > SEARCH_BYTES:
        body = msgspec.json.encode({"request": {"query": request["query"]}, "hits": hits[:10], "trajectory": None})
    return Kept(who.peer, search.time, summary, body)


def _size(searches: list[Kept]) -> int:
    return sum(len(each.body) + len(each.summary["query"]) + 500 for each in searches)


_kept_by_user: TTLCache[Hashable, list[Kept], float] = TTLCache(64 * limits.MIB, KEPT_SECONDS, getsizeof=_size)
_lock = threading.Lock()


def _key(account: Account, who: Identity) -> Hashable:
    """A later user of the same name has another."""
    user = account.state.users.get(who.user)
    return account.objects.url, who.account, who.user, user and user.incarnation


def _keep(account: Account, searches: list[tuple[Identity, list[Kept]]], room: int) -> None:
    for who, new in searches:
        with suppress(VikingError), _lock:
            access.admit(account.state, who)
            every = _fresh([*_kept_by_user.get(key := _key(account, who), ()), *new])
            _kept_by_user[key] = sorted(every, key=lambda each: -each.time)[:room]


def expire(account: Account) -> None:
    """The cache itself would drop old searches only when another is kept."""
    with _lock:
        _kept_by_user.expire()


def listed(account: Account, who: Identity) -> list[Json]:
    return [each.summary for each in _own(account, who)]


def get(account: Account, who: Identity, search_id: str) -> Json:
    for each in _own(account, who):
        if each.summary["id"] == search_id:
            return each.summary | msgspec.json.decode(each.body)
    message = f"The search {search_id} is not kept. Only your last ones are, for an hour."
    raise NotFound(message, type="search", resource=search_id)


def _own(account: Account, who: Identity) -> list[Kept]:
    """Without the searches from before a memory was last forgotten: their queries and hits may have its words."""
    forgotten_at = max((each.time for each in account.look().forgotten.values() if each.user == who.user), default=0)
    with _lock:
        kept = _kept_by_user.get(_key(account, who), [])
    return [each for each in _fresh(kept) if who.peer in ("", each.peer) and each.time > forgotten_at]


def _fresh(searches: list[Kept]) -> list[Kept]:
    return [each for each in searches if each.time > time.time() - KEPT_SECONDS]
