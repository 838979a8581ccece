"""Who a request is from, and whether their account may make one more just now.

What it remembers of a caller is a hint, which spares a search a call to the catalog. See `catalog.access`.
"""

import asyncio
import hmac
import re
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial

from cachetools import FIFOCache
from starlette.types import Scope

from viking_ray import credentials, limits
from viking_ray.catalog import members
from viking_ray.catalog.member_requests import OfUser
from viking_ray.config import Config
from viking_ray.engine import Engine
from viking_ray.errors import PermissionDenied, ResourceExhausted, Unauthenticated, VikingError
from viking_ray.hosts import commit
from viking_ray.identity import Identity
from viking_ray.retrieval.coalesce import Coalescer

FRESH_SECONDS = 1
ROOT = Identity(user="", standing="root")
_DEV = {local: Identity(local=local) for local in (False, True)}
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?", re.IGNORECASE)


@dataclass
class _Hint:
    known: members.Known
    checked: float
    checking: asyncio.Task[None] | None = None


class Shares:
    """Something of which a gateway has only so much. No account gets the last of it, so there is room for another."""

    def __init__(self, most: int, refusal: str) -> None:
        self._most, self._refusal, self._held, self._total = most, refusal, dict[str | None, int](), 0

    def check(self, account: str | None) -> None:
        """None is for root, and for the callers of a server without keys."""
        free = self._most - self._total
        if free <= 0 or (account is not None and self._held.get(account, 0) >= 3 * free):
            raise ResourceExhausted(f"{self._refusal} Try again in a moment.")

    def add(self, account: str | None, amount: int) -> None:
        self._total += amount
        if held := self._held.pop(account, 0) + amount:
            self._held[account] = held


class Gate:
    def __init__(self, engine: Engine, config: Config) -> None:
        self._engine, self._config, self._mode = engine, config, config.mode
        self._root_key = credentials.root_key(config).encode()
        self._hints = FIFOCache[Identity, _Hint](100_000)
        self._buckets: dict[str, tuple[float, float]] = {}  # By account: the requests that are left, and as of when.
        self._asker = lru_cache(1000)(lambda account: Coalescer(partial(self._ask, account), 256, 1))
        self._claimed = lru_cache(10_000)(credentials.claimed)
        self.requests = Shares(limits.REQUESTS_IN_FLIGHT, "The server has too many requests in flight.")

    async def identify(self, scope: Scope, headers: dict[str, str]) -> Identity:
        """It counts as one of the account's requests."""
        who = self._claim(scope, headers)
        if who.standing == "member":
            if not (hint := self._hints.get(who)) or (self._mode == "trusted" and _is_stale(hint)):
                hint = await self._check(who)
            elif _is_stale(hint) and not hint.checking:  # Searches go on while the catalog restarts.
                hint.checking = asyncio.create_task(self._recheck(who, hint))
            who = hint.known.who
            if rate := hint.known.quota.requests_per_second:
                self._spend(who.account, rate)
        peer = headers.get("x-openviking-actor-peer")
        return who.with_peer(peer.encode("latin-1").decode(errors="replace")) if peer else who

    async def describe(self, scope: Scope, headers: dict[str, str]) -> dict[str, str]:
        """Nothing, unless the request carries a valid key."""
        if self._mode != "dev":
            with suppress(VikingError):
                who = self._claim(scope, headers)
                role = (await self._check(who)).known.role if who.standing == "member" else "root"
                return {"account_id": who.account, "user_id": who.user or "root", "role": role}
        return {}

    def check_page(self, scope: Scope, headers: dict[str, str]) -> None:
        """Without a root key, being a program on this machine is the only credential.

        A web page is not one. The browser names it in Origin or Sec-Fetch-Site, or after DNS rebinding, in Host.
        """
        if self._root_key:
            return
        host, origin = headers.get("host", ""), headers.get("origin")
        if self._config.exposed or not _LOOPBACK.fullmatch(host):
            raise PermissionDenied("With no root key the Host must be localhost or 127.0.0.1. Use one in the URL.")
        linked = scope["path"] in ("/", "/docs")  # These pages hold no data, so a link to them may be followed.
        from_a_page = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not linked
        if from_a_page or origin not in (None, f"http://{host}"):
            raise PermissionDenied("With no root key, other web pages may not call the server. Call it from a program.")

    def _claim(self, scope: Scope, headers: dict[str, str]) -> Identity:
        self.check_page(scope, headers)
        if self._mode == "dev":
            return _DEV["origin" not in headers and (scope.get("client") or [""])[0] in ("127.0.0.1", "::1")]
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        key = headers.get("x-api-key") or (bearer.strip() if scheme.lower() == "bearer" else "")
        is_root = not self._root_key or hmac.compare_digest(key.encode("latin-1"), self._root_key)
        if self._mode == "api_key":
            return ROOT if is_root else self._claimed(key)
        if not is_root:
            raise Unauthenticated("This server trusts only its gateway. Send the root key as X-API-Key.")
        account, user = headers.get("x-openviking-account"), headers.get("x-openviking-user")
        if account is None and user is None:
            return ROOT
        named = OfUser.parse({"account_id": account, "user_id": user})
        return Identity(named.account_id, named.user_id, standing="member")

    async def _check(self, claim: Identity) -> _Hint:
        started = time.monotonic()
        self.requests.check("")  # Those who are not known yet have one share among them.
        self.requests.add("", 1)
        try:
            known = await self._asker(claim.account)(claim)
        finally:
            self.requests.add("", -1)
        if known is None and self._mode == "trusted":
            if self._config.read_only:
                known = members.Known(claim, "user", self._config.quota)
            else:
                await self._engine.hosts.catalog.call(claim.account, commit, uuid.uuid4().hex, members.enrol, claim)
                known = await self._asker(claim.account)(claim)
        if known is None:
            self._hints.pop(claim, None)
            raise credentials.refusal()
        hint = self._hints[claim] = _Hint(known, started)
        return hint

    async def _recheck(self, claim: Identity, hint: _Hint) -> None:
        with suppress(VikingError):
            await self._check(claim)
        hint.checked, hint.checking = time.monotonic(), None

    async def _ask(self, account: str, claims: list[Identity]) -> list[members.Known | None]:
        if not await self._engine.has_account(account):
            return [None] * len(claims)
        return await self._engine.hosts.catalog.call(account, members.recognise, claims, self._config.quota)

    def _spend(self, account: str, rate: float) -> None:
        """A second's worth may come at once."""
        now, burst = time.monotonic(), max(rate, 1)
        left, then = self._buckets.get(account, (burst, now))
        if (left := min(left + (now - then) * rate, burst)) < 1:
            message = f"The account may make {rate:g} requests a second. Slow down, or ask for more."
            raise ResourceExhausted(message, limit="requests_per_second", retry_after=(1 - left) / rate)
        self._buckets[account] = left - 1, now


def _is_stale(hint: _Hint) -> bool:
    return time.monotonic() - hint.checked > FRESH_SECONDS
