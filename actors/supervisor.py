"""The supervisor starts the actors, and keeps each group of shards at its count of warm replicas.

It is a thread of the process that owns them, so they end when it does. It holds nothing that a restart needs.
"""

import logging
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import ray
from ray.exceptions import ActorAlreadyExistsError
from viking_ray.actors.cluster import living_nodes, on_node, on_this_node
from viking_ray.actors.placement import Group, Replica, arrange
from viking_ray.actors.reporting import Gatherer
from viking_ray.actors.roles import WHOLE, ActorHost, CatalogActor, Lost, ShardActor, WorkerActor, launch
from viking_ray.actors.roster import POLL_SECONDS, Roster, check_room, publish, wanted_layout

from viking_ray.assembly import Settings
from viking_ray.errors import FailedPrecondition, Unavailable, VikingError
from viking_ray.hosts import LocalHost
from viking_ray.identity import Identity
from viking_ray.index import shard_map
from viking_ray.index.shards import Shards
from viking_ray.store.account import Account
from viking_ray.uris import Path
from viking_ray.work.worker import Worker

SILENT_SECONDS = 30  # After which a warm replica counts as dead.
MARKING_TIMEOUT_SECONDS = 10  # For the catalog to write its head markers when the server stops.
LINGER_SECONDS = 10  # For a retired replica to finish its calls, and for every gateway to have heard.
log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._who, layout = settings, Identity(), settings.config.cluster.layout()
        check_room(layout, settings.config.cluster.most_replicas)
        self._launch = partial(launch, gateways=settings.config.cluster.most_replicas)
        try:
            catalog = self._launch(CatalogActor, "catalog", settings)
        except ActorAlreadyExistsError:
            message = "This Ray cluster already runs viking-ray. Stop that, or unset RAY_ADDRESS."
            raise FailedPrecondition(message) from None
        # On loopback, a caller may name a path of this machine.
        worker = self._launch(WorkerActor, "worker", settings, **({} if settings.config.exposed else on_this_node()))
        self._singles: list[ActorHost[Any]] = [catalog, worker]
        self._loading: list[Future[Any]] = [
            catalog.submit(self._who.account, _is_open),
            worker.submit(self._who.account, Worker.progress, self._who, ()),
        ]
        self._roster = Roster(uuid.uuid4().hex, layout.shards, [])
        self._replicas: dict[str, Replica] = {}
        self._hosts: dict[str, ActorHost[Shards]] = {}
        self._probes: dict[str, tuple[Future[Any], float, set[str]]] = {}  # With when each was sent, and what to load.
        self._open: dict[str, list[str]] = {}  # The accounts that each replica last had in memory.
        self._hot: dict[Group, int] = {}
        self._retired: dict[str, float] = {}  # When each is to be killed.
        self._failures: list[BaseException] = []  # Of replicas that were warming, since one last got warm.
        self._fatal: BaseException | None = None  # Why it could not start.
        self._stopping, self._gatherer = threading.Event(), Gatherer()
        publish("layout", layout.model_dump_json().encode())
        self._step()
        self._thread = threading.Thread(target=self._keep_stepping, daemon=True)
        self._thread.start()

    def await_warm(self) -> None:
        while not self._roster.started:
            time.sleep(0.05)
        if self._fatal:
            raise self._fatal

    def drain(self) -> None:
        """Have the gateways refuse new requests."""
        self._stopping.set()
        self._thread.join()
        publish("roster", msgspec.msgpack.encode(self._roster._replace(started=True, draining=True)))

    def close(self) -> None:
        self.drain()
        publish("roster", b"")
        catalog, worker = self._singles
        ray.kill(worker.actor)  # First, so that no record follows the head markers.
        with suppress(VikingError, TimeoutError):
            catalog.submit(WHOLE, _mark_heads, aside=True).result(MARKING_TIMEOUT_SECONDS)
        for host in (catalog, *self._hosts.values()):
            ray.kill(host.actor)

    def _keep_stepping(self) -> None:
        while not self._stopping.wait(POLL_SECONDS if self._roster.started else 0.1):
            try:
                self._step()
                if self._settings.config.metrics:
                    self._gatherer.step(self._warm_replicas())
            except Exception:
                log.exception("The supervisor missed a turn")

    def _step(self) -> None:
        layout, nodes = wanted_layout(), living_nodes()
        hot = {self._who.resolve(uri): count for uri, count in layout.hot.items()}
        for replica in list(self._replicas.values()):
            if any(node["NodeID"] == replica.node for node in nodes):
                self._probe(replica, hot)
            else:
                self._retire(replica, 0)

        def counts(groups: int) -> dict[Group, int]:
            every = (Group(number, groups) for number in range(groups))
            return {group: max(layout.shard_replicas, self._hot.get(group, 0)) for group in every}

        # Another number of groups is a whole new set of actors, which takes over at once, when all of it is warm.
        warm = [replica.group for replica in self._replicas.values() if replica.warm]
        whole = all(warm.count(group) >= count for group, count in counts(layout.shards).items())
        serving = layout.shards if whole else self._roster.serving
        roomy = [node for node in nodes if node["Resources"].get("CPU")] or nodes  # A head with none is to stay light.
        wanted = counts(serving) | counts(layout.shards)
        started, retired = arrange(list(self._replicas.values()), wanted, [node["NodeID"] for node in roomy])
        for group, node in started:
            name = f"shards-{uuid.uuid4().hex}"
            options = {"max_restarts": 0, "max_task_retries": 0, **on_node(node)}
            self._hosts[name] = self._launch(ShardActor, name, self._settings, group, **options)
            self._replicas[name] = Replica(name, group, node)
            self._probe(self._replicas[name], hot)
        for replica in retired:
            self._retire(replica, LINGER_SECONDS)
        roster = self._roster._replace(serving=serving, replicas=list(self._replicas.values()))
        if (roster := roster._replace(started=roster.started or self._has_started(whole))) != self._roster:
            publish("roster", msgspec.msgpack.encode(roster))
            self._roster = roster
        for name in [name for name, due in self._retired.items() if due <= time.monotonic()]:
            del self._retired[name]
            ray.kill(self._hosts.pop(name).actor)

    def _warm_replicas(self) -> list[int]:
        warm, groups = Counter(each.group for each in self._replicas.values() if each.warm), self._roster.serving
        return [warm[Group(number, groups)] for number in range(groups)]

    def _has_started(self, warm: bool) -> bool:
        loaded = [each.exception() for each in self._loading if each.done()]
        hopeless = [each for each in self._failures if len(self._failures) > 5 or not isinstance(each, Unavailable)]
        self._fatal = next(filter(None, [*loaded, *hopeless]), None)
        return bool(self._fatal) or (warm and len(loaded) == len(self._loading))

    def _probe(self, replica: Replica, hot: dict[Path, int]) -> None:
        probe, sent, loaded = self._probes.get(replica.name, (None, 0, set()))
        if probe and not probe.done():
            if replica.warm and time.monotonic() > sent + SILENT_SECONDS:
                self._retire(replica, 0)
            return
        failure = probe and probe.exception()
        if failure and not replica.warm:
            self._failures.append(failure)
            if repr(failure) not in map(repr, self._failures[:-1]):
                log.warning("A replica cannot load its shards: %s", failure)
            del self._failures[:-10]
        if isinstance(failure, Lost):
            return self._retire(replica, 0)
        others = set() if replica.warm else self._in_use(replica.group) - loaded
        if probe and not failure:
            self._hot[replica.group], self._open[replica.name] = probe.result()
            if not (replica.warm or others):
                self._replicas[replica.name] = replica = replica._replace(warm=True)
                self._failures = []
        probe = self._hosts[replica.name].submit(WHOLE, _needs, replica.warm, others, hot, aside=True)
        self._probes[replica.name] = probe, time.monotonic(), loaded | others

    def _in_use(self, group: Group) -> set[str]:
        """The accounts that a new replica loads before it takes queries, if another answers them meanwhile."""
        peers = (each for each in self._replicas.values() if each.group == group or group.of != self._roster.serving)
        return {account for peer in peers if peer.warm for account in self._open[peer.name]}

    def _retire(self, replica: Replica, seconds: float) -> None:
        del self._replicas[replica.name]
        self._probes.pop(replica.name, None)
        self._open.pop(replica.name, None)
        self._retired[replica.name] = time.monotonic() + seconds


def _is_open(account: Account) -> bool:
    return account.look() is not None


def _mark_heads(host: LocalHost[Account]) -> None:
    for account in host.roles.values():
        with suppress(VikingError):
            account.mark_head()


def _needs(host: LocalHost[Shards], warm: bool, others: set[str], hot: dict[Path, int]) -> tuple[int, list[str]]:
    """How many replicas the hot subtrees ask of this group, and its open accounts. One that is not warm loads first."""
    shards = host.role(Identity().account)
    if not warm:
        shards.tick()
        for account in others:
            with suppress(VikingError):  # Its own queries will report it.
                host.run(account, Shards.tick)
    cuts = shards.state.shard_map.cuts
    asked = (n for root, n in hot.items() if shards.host in shard_map.owners(cuts, [root], shards.hosts))
    return max(asked, default=0), list(host.roles)
