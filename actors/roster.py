"""How a gateway finds the actors. The supervisor publishes them in Ray's own key-value store, and each gateway follows.

The roster is a hint. A replica that it names may be dead, and a call then goes to another.
"""

import asyncio
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec
import ray
from ray import serve
from ray.exceptions import RayError
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put
from viking_ray.actors.cluster import NAMESPACE, living_nodes
from viking_ray.actors.placement import Group, Replica
from viking_ray.actors.roles import ASIDE, ActorHost, Lost

from viking_ray import requests
from viking_ray.config import Layout
from viking_ray.errors import FailedPrecondition, Unavailable
from viking_ray.hosts import Host
from viking_ray.index.shards import Shards
from viking_ray.operations.base import Hosts

R = TypeVar("R")
ACTOR_BYTES = 200 * 2**20
POLL_SECONDS = 0.5
HEDGE_SECONDS = 2  # After which a second replica is asked too: the first may be on a machine that has gone silent.
PATIENCE_SECONDS = 30  # For a group with no living replica.


class Roster(NamedTuple):
    supervisor: str
    serving: int  # The number of groups that queries are routed by. Replicas of another number may be warming.
    replicas: list[Replica]
    started: bool = False  # The actors have been warm once, or have failed to start.
    draining: bool = False


def publish(key: str, value: bytes) -> None:
    _internal_kv_put(key, value, namespace=NAMESPACE)


def wanted_layout() -> Layout:
    return Layout.model_validate_json(_internal_kv_get("layout", namespace=NAMESPACE))


def check_room(layout: Layout, gateways: int) -> None:
    """An actor reserves nothing, so Ray would start any number."""
    actors = gateways + layout.shards * layout.shard_replicas + sum(layout.hot.values())
    if actors > (room := max(int(ray.cluster_resources().get("memory", 0) // ACTOR_BYTES), 4)):
        raise FailedPrecondition(f"The cluster has memory for {room} empty actors, not {actors}. Add nodes first.")


class Replicated(Host[Shards]):
    """A call goes to the least busy replica. Shards only read, so it may be made twice."""

    def __init__(self) -> None:
        self.replicas: list[ActorHost[Shards]] = []

    def lanes(self) -> int:
        return max(len(self.replicas), 1)

    async def call(self, account: str, function: Callable[..., R], *args: Any, **_: Any) -> R:
        calls: dict[asyncio.Future[R], ActorHost[Shards]] = {}
        lost: list[ActorHost[Shards]] = []
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            while len(lost) < 4:  # It may be this call that kills them.
                free = [each for each in self.replicas if each not in lost and each not in calls.values()]
                if free and len(calls) < 2:
                    replica = min(free, key=lambda each: (each.suspect, each.busy, random.random()))
                    calls[asyncio.ensure_future(replica.call(account, function, *args))] = replica
                if not calls:
                    if time.monotonic() > deadline:
                        break
                    await asyncio.sleep(0.1)
                    continue
                for call in (await asyncio.wait(calls, timeout=HEDGE_SECONDS, return_when="FIRST_COMPLETED"))[0]:
                    replica = calls.pop(call)
                    if not isinstance(call.exception(), Lost):
                        return call.result()
                    lost.append(replica)
                    deadline = time.monotonic() + PATIENCE_SECONDS
        finally:
            for call in calls:
                call.cancel() or call.exception()
        raise Unavailable("Part of the index has no replica that answers. One is being started; try again.")


class ClusterHosts(Hosts):
    def __init__(self) -> None:
        self._roster = Roster("", 0, [])
        self._actors: dict[str, ActorHost[Any]] = {}
        self._groups: dict[Group, Replicated] = {}
        while not self._roster.started:  # So that no load balancer takes this gateway for ready.
            self._follow()
        threading.Thread(target=self._keep_following, daemon=True).start()

    async def describe(self, account: str) -> dict[str, Any]:
        async def vitals(name: str, host: ActorHost[Any]) -> dict[str, Any]:
            replica = next((replica for replica in roster.replicas if replica.name == name), None)
            known = {"role": name.partition("-")[0], "group": replica and replica.group.number}
            known |= {"node": replica and replica.node, "state": "silent"}
            with suppress(RayError, TimeoutError):
                known |= await asyncio.wait_for(host.actor.vitals.options(concurrency_group=ASIDE).remote(account), 5)
                known |= {"state": "warm" if replica.warm else "warming"} if replica else {}
            return known

        roster, actors = self._roster, self._actors
        nodes, layout, gateways = await asyncio.to_thread(lambda: (living_nodes(), wanted_layout(), _gateways()))
        return {
            "layout": layout.model_dump(),
            "gateways": gateways,
            "nodes": [
                {"id": node["NodeID"], "address": node["NodeManagerAddress"]}
                | {key: node["Resources"].get(name, 0) for key, name in (("cpus", "CPU"), ("gpus", "GPU"))}
                for node in nodes
            ],
            "actors": await asyncio.gather(*(vitals(*each) for each in actors.items())),
        }

    def scale(self, request: requests.Scale) -> dict[str, Any]:
        layout = wanted_layout().changed(request)
        check_room(layout, _gateways())
        publish("layout", layout.model_dump_json().encode())
        return layout.model_dump()

    def _keep_following(self) -> None:
        while True:
            with suppress(RayError):  # Without the head, the actors that are known go on answering for a while.
                self._follow()

    def _follow(self) -> None:
        time.sleep(POLL_SECONDS * bool(self._actors) or 0.05)
        data = _internal_kv_get("roster", namespace=NAMESPACE)
        if not data or (roster := msgspec.msgpack.decode(data, type=Roster)) == self._roster:
            return
        known = self._actors if roster.supervisor == self._roster.supervisor else {}
        try:
            actors = {
                name: known.get(name) or ActorHost(ray.get_actor(name, NAMESPACE))
                for name in ("catalog", "worker", *(replica.name for replica in roster.replicas))
            }
        except ValueError:  # One has died since. The next roster will say so.
            return
        groups = [Group(number, roster.serving) for number in range(roster.serving)]
        self._groups = {group: self._groups.get(group) or Replicated() for group in groups}
        for group, host in self._groups.items():
            host.replicas = [actors[each.name] for each in roster.replicas if each.group == group and each.warm]
        self.catalog, self.worker, self.shards = actors["catalog"], actors["worker"], list(self._groups.values())
        self._roster, self._actors, self.draining = roster, actors, roster.draining


def _gateways() -> int:
    deployments = serve.status().applications[NAMESPACE].deployments
    return sum(count for state, count in deployments["Gateway"].replica_states.items() if state == "RUNNING")
