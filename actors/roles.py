"""The catalog, the shards and the worker, each in a Ray actor.

An actor holds only caches of storage, so Ray may restart one and repeat its calls: a commit carries its own key.
None reserves a CPU, which on a small machine would leave none for a bulk job.
"""

import asyncio
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import psutil
import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError, RayTaskError
from viking_ray.actors import readings, shortcut
from viking_ray.actors.cluster import NAMESPACE, collect_seldom, yield_to_queries
from viking_ray.actors.placement import Group
from viking_ray.actors.reporting import Reporter
from viking_ray.actors.sizing import pool_for

from viking_ray import logs
from viking_ray.assembly import Settings
from viking_ray.errors import Unavailable, VikingError
from viking_ray.hosts import AT_ONCE, LENGTHY, Host, LocalHost
from viking_ray.index.shards import StaleMap
from viking_ray.work.models import Models

Role = TypeVar("Role")
R = TypeVar("R")
SUSPECT_SECONDS = 5
# How long an import or a vacuum keeps the interpreter from a small write, at each of its steps. Python's own is 0.005.
SWITCH_SECONDS = 0.0005
ASIDE = "aside"  # Threads for the supervisor and for `status`, which a busy actor must still answer.
WHOLE = "*"  # In place of an account: the function is given the actor's host.


class Lost(Unavailable):
    """The actor did not answer, and may or may not have done the work."""


def _run(host: LocalHost[Any], call: bytes) -> bytes:
    """Plain pickle both ways: Ray's own serialiser and its tracebacks cost more than a query does."""
    try:
        account, function, args = pickle.loads(call)
        result = function(host, *args) if account == WHOLE else host.run(account, function, *args)
        return pickle.dumps((result, None))
    except (VikingError, StaleMap) as error:
        return pickle.dumps((None, error))
    except BaseException as error:  # If it closed the Unix socket, the caller would repeat the call through Ray.
        return _encode_unexpected_error(error)


def _encode_unexpected_error(error: BaseException) -> bytes:
    """A reply that raises `error` in the caller. Pickle drops the traceback, so that is added as a note."""
    note = "".join(["In the actor:\n", *traceback.format_exception(error)])
    # The caller would take a RayError for the loss of this actor, and a SystemExit for its own.
    if isinstance(error, Exception) and not isinstance(error, RayError):
        with suppress(Exception):  # Not every exception can be pickled and unpickled.
            copy = pickle.loads(pickle.dumps(error))
            copy.add_note(note)
            return pickle.dumps((None, copy))
    substitute = RuntimeError(f"An actor raised {type(error).__name__}.")
    substitute.add_note(note)
    return pickle.dumps((None, substitute))


class RoleActor:
    def __init__(self, host: LocalHost[Any]) -> None:
        self.host = host
        logs.write_json()
        shortcut.listen(_address(ray.get_runtime_context().get_actor_id() or ""), partial(_run, host))

    def run(self, call: bytes) -> bytes:
        return _run(self.host, call)

    def vitals(self, account: str) -> dict[str, Any]:
        """It waits for no lock and no storage. Until the role has opened the account, there is no record."""
        node, roles = ray.get_runtime_context().get_node_id(), self.host.roles
        found = {"node": node, "pid": os.getpid(), "memory": psutil.Process().memory_info().rss}
        found |= {"accounts": len(roles), "state": "warm" if roles else "warming"}
        return found | ({"record": roles[account].state.number} if account in roles else {})


class CatalogActor(RoleActor):
    def __init__(self, settings: Settings) -> None:
        sys.setswitchinterval(SWITCH_SECONDS)
        super().__init__(settings.catalog())
        Reporter("catalog", settings.config.metrics)


class ShardActor(RoleActor):
    def __init__(self, settings: Settings, group: Group) -> None:
        super().__init__(settings.shards(*group))
        Reporter("shards", settings.config.metrics, partial(readings.of_shards, self.host, group.number))
        collect_seldom()


class WorkerActor(RoleActor):
    def __init__(self, settings: Settings) -> None:
        yield_to_queries()
        sys.setswitchinterval(SWITCH_SECONDS)
        models = Models(settings.config, partial(pool_for, settings.config, bulk=False))
        super().__init__(settings.worker(ActorHost(ray.get_actor("catalog", NAMESPACE)), models))
        Reporter("worker", settings.config.metrics, partial(readings.of_worker, self.host))


class ActorHost(Host[Role]):
    def __init__(self, actor: ActorHandle[Any]) -> None:
        self.actor, self.busy, self._suspect_until = actor, 0, 0.0
        self._rooms = WeakValueDictionary[tuple[str, bool], asyncio.Semaphore]()
        self._shortcut = shortcut.Shortcut(_address(actor._actor_id.hex()))

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHost, (self.actor,)

    @property
    def suspect(self) -> bool:
        return time.monotonic() < self._suspect_until

    async def call(self, account: str, function: Callable[..., R], *args: Any, **_: Any) -> R:
        """Ray's queue has no bound and drops nothing. So a call waits here, where it ends if its caller leaves."""

        def release(ended: asyncio.Future[Any] | None = None) -> None:
            self.busy -= 1
            room.release()
            if ended and not ended.cancelled():
                ended.exception()  # Its caller has left.

        long = function in LENGTHY
        room = self._rooms.get(key := (account, long)) or self._rooms.setdefault(key, asyncio.Semaphore(AT_ONCE[long]))
        await room.acquire()
        self.busy += 1
        sent: asyncio.Future[Any] | None = None
        try:
            message = pickle.dumps((account, function, args))
            if line := await self._shortcut.line():
                sent = line.send(message)
                if reply := await asyncio.shield(sent):
                    return _outcome(reply)
            sent = asyncio.wrap_future(self._through_ray(message, self.actor.run))
            return await asyncio.shield(sent)
        finally:
            if sent and not sent.done():  # The place is taken until the actor has answered.
                sent.add_done_callback(release)
            else:
                release()

    def submit(self, account: str, function: Callable[..., R], *args: Any, aside: bool = False) -> Future[R]:
        method: Any = self.actor.run.options(concurrency_group=ASIDE) if aside else self.actor.run
        return self._through_ray(pickle.dumps((account, function, args)), method)

    def _through_ray(self, message: bytes, method: Any) -> Future[Any]:
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()

        def settle(reply: Future[bytes]) -> None:
            try:
                outcome.set_result(_outcome(reply.result()))
            except Exception as error:
                if isinstance(error, RayError) and not isinstance(error, RayTaskError):
                    self._suspect_until = time.monotonic() + SUSPECT_SECONDS
                    error = Lost(f"An actor did not answer ({type(error).__name__}). Try again.")
                outcome.set_exception(error)

        method.remote(message).future().add_done_callback(settle)
        return outcome


def _outcome(reply: bytes) -> Any:
    result, error = pickle.loads(reply)
    if error:
        raise error
    return result


def _address(actor: str) -> str:
    """Where the actor would listen if it were on this process's node."""
    return shortcut.address(ray.get_runtime_context().get_node_id(), actor)


def launch(kind: type[RoleActor], name: str | None, *args: Any, gateways: int = 0, **options: Any) -> ActorHost[Any]:
    """The actor lives as long as this process does. It has more threads than one account can fill by all `gateways`."""
    threads = sum(AT_ONCE.values()) * (gateways + 1)
    options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": 3, "max_concurrency": threads} | options
    options |= {"concurrency_groups": {ASIDE: 4}, "enable_task_events": False}
    remote: Any = ray.remote(**options)
    return ActorHost(remote(kind).options(name=name, namespace=NAMESPACE).remote(*args))
