"""Where the three roles run: the catalog, the shards and the worker.

A role is a plain object, one for each account. A host keeps those objects and runs functions on them: in this
process's threads for the embedded client, or in a Ray actor for a cluster. Nothing else knows which.

Accounts share no thread and no lock here, so none waits for another. A role is only a cache of storage, so an idle one
is dropped, and a call that still has it comes to no harm.
"""

import asyncio
import gc
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from viking_ray.allocator import give_back_memory
from viking_ray.errors import VikingError
from viking_ray.identity import Identity
from viking_ray.store.account import Account

Role = TypeVar("Role")
R = TypeVar("R")
P = ParamSpec("P")
Alarm = Callable[[], bool]  # Whether an account that was dropped has background work again.
AT_ONCE = {False: 64, True: 4}  # An account's calls to one host, by whether they are lengthy.
TICK_SECONDS, SLOWEST_TICK_SECONDS = 0.5, 30
IDLE_SECONDS, ALARM_SECONDS = 300, 60
LENGTHY: set[Callable[..., Any]] = set()
log = logging.getLogger(__name__)


def lengthy(function: Callable[P, R]) -> Callable[P, R]:
    """Few such calls run at once, and the others queue apart from the account's short ones."""
    LENGTHY.add(function)
    return function


class Host(Generic[Role]):
    def submit(self, account: str, function: Callable[..., R], *args: Any) -> Future[R]:
        raise NotImplementedError

    def run(self, account: str, function: Callable[..., R], *args: Any) -> R:
        return self.submit(account, function, *args).result()

    def lanes(self) -> int:
        """How many processes answer for it."""
        return 1

    async def call(self, account: str, function: Callable[Concatenate[Role, P], R], *args: P.args, **_: P.kwargs) -> R:
        return await asyncio.wrap_future(self.submit(account, function, *args))


class _Tenant(Generic[Role]):
    def __init__(self) -> None:
        self.role: Role | None = None
        self.opening, self.woken, self.ticker = threading.Lock(), threading.Event(), threading.Thread()
        self.pools = {long: ThreadPoolExecutor(count) for long, count in AT_ONCE.items()}
        self.calls: list[object] = []  # Those that are running.
        self.used, self.pause = -math.inf, 0.0

    @property
    def idle_seconds(self) -> float:
        return 0 if self.calls else time.monotonic() - self.used


class LocalHost(Host[Role]):
    def __init__(
        self,
        make: Callable[[str], Role],
        tick: Callable[[Role], object] = lambda role: None,
        end: Callable[[Role], object] = lambda role: None,
        stored: Callable[[], Iterable[str]] = tuple,
        rest: Callable[[Role], Alarm | None] = lambda role: None,
    ) -> None:
        """`tick` is a role's background work. It runs after `wake`, and twice a second, or less often once idle.

        An idle role is dropped if `rest` gives an alarm. A `stored` account is opened unasked, unless it has an alarm
        that is silent. Nothing is read here: Ray gives up on an actor that fails to start.
        """
        self._make, self._tick, self._end, self._stored, self._rest = make, tick, end, stored, rest
        self._tenants: dict[str, _Tenant[Role]] = {}
        self._alarms: dict[str, Alarm] = {}
        self._admitting, self._closed = threading.Lock(), threading.Event()
        self._failures, self._dropped = deque[str](maxlen=100), False
        self._watcher = threading.Thread(target=self._keep_watching, daemon=True)
        self._watcher.start()

    @property
    def roles(self) -> dict[str, Role]:
        return {account: tenant.role for account, tenant in self._tenants.copy().items() if tenant.role}

    def role(self, account: str) -> Role:
        with (tenant := self._tenant(account)).opening:
            tenant.role = tenant.role or self._make(account)
            return tenant.role

    def submit(self, account: str, function: Callable[..., R], *args: Any) -> Future[R]:
        return self._tenant(account).pools[function in LENGTHY].submit(self.run, account, function, *args)

    def run(self, account: str, function: Callable[..., R], *args: Any) -> R:
        """In the caller's thread, so that it works while the interpreter exits, when a pool takes nothing."""
        slowed = (tenant := self._tenant(account)).pause > TICK_SECONDS
        tenant.calls.append(function)
        if slowed:
            tenant.woken.set()
        try:
            return function(tenant.role or self.role(account), *args)
        finally:
            tenant.used = time.monotonic()
            tenant.calls.pop()

    def wake(self, account: str) -> None:
        (tenant := self._tenant(account)).used = time.monotonic()
        tenant.woken.set()

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        for tenant in self._tenants.copy().values():
            tenant.woken.set()
            if tenant.ticker.is_alive():
                tenant.ticker.join()
            for pool in tenant.pools.values():
                pool.shutdown()
            with suppress(VikingError):  # What it could not store is still pending.
                if tenant.role:
                    self._end(tenant.role)

    def _tenant(self, account: str) -> _Tenant[Role]:
        with self._admitting:
            if not (tenant := self._tenants.get(account)):
                tenant = self._tenants[account] = _Tenant()
                tenant.ticker = threading.Thread(target=self._keep_ticking, args=(account, tenant), daemon=True)
                with suppress(RuntimeError):  # The interpreter is exiting.
                    tenant.ticker.start()
            return tenant

    def _keep_ticking(self, account: str, tenant: _Tenant[Role]) -> None:
        stays, opened = account == Identity().account, time.monotonic()
        while not self._closed.is_set():
            tenant.woken.wait(max(TICK_SECONDS, tenant.pause))
            tenant.woken.clear()
            if self._closed.is_set():
                return
            with self._surviving():
                role = self.role(account)  # It is asked before its tick, which may start a routine check.
                alarm = not stays and tenant.idle_seconds > IDLE_SECONDS and self._rest(role)
                if alarm and tenant.idle_seconds > IDLE_SECONDS:
                    self._alarms[account], self._dropped = alarm, True
                    del self._tenants[account]
                    return
                self._tick(role)
            quiet = 0 if stays else min(tenant.idle_seconds, time.monotonic() - opened)
            tenant.pause = min(quiet / 4, SLOWEST_TICK_SECONDS)

    def _keep_watching(self) -> None:
        """Opens accounts one at a time, so that a start with many is no stampede."""
        pause, accounts = TICK_SECONDS, list[str]()
        while not self._closed.wait(pause):
            with self._surviving():
                accounts, pause = list(self._stored()), ALARM_SECONDS
            for account in accounts:
                with self._surviving():
                    known = self._closed.is_set() or account in self._tenants
                    if not known and self._alarms.get(account, lambda: True)():
                        self.role(account)
            if self._dropped:
                self._dropped = False
                gc.collect()
                give_back_memory()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Storage or the catalog is away. The work is still pending, so it waits.
            exiting = isinstance(error, RuntimeError) and "shutdown" in str(error)  # Before the client is closed.
            if repr(error) not in self._failures and not exiting:
                log.warning("Background work is waiting: %s", error, exc_info=not isinstance(error, VikingError))
                self._failures.append(repr(error))


def commit(account: Account, key: str, plan: Callable[..., R], *args: Any) -> R:
    """Run `plan(draft, *args)` as one change. For the catalog's host."""
    return account.commit(key, lambda draft: plan(draft, *args))
