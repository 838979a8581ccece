"""`viking-ray serve`: Ray, the actors and the gateway, from start to stop."""

import gc
import logging
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import ray
from ray import serve
from viking_ray.actors import cluster, is_private, loopback
from viking_ray.actors.supervisor import Supervisor
from viking_ray.serve.application import QUIET, application
from viking_ray.serve.gateway import check_exposure, check_ray, environment

from viking_ray import logs, requests, uris
from viking_ray.allocator import give_back_memory
from viking_ray.assembly import Settings, for_cluster
from viking_ray.config import Config
from viking_ray.errors import FailedPrecondition
from viking_ray.identity import Identity
from viking_ray.ingest.addresses import name_of
from viking_ray.ingest.destinations import place
from viking_ray.ports import claim
from viking_ray.store.tree import Directory


class Server(NamedTuple):
    url: str
    settings: Settings

    def ingest(self, source: str) -> Any:
        from viking_ray.jobs.ingest import ingest  # Ray Data takes a second, and 100 MB, to import.

        who, to = Identity(local=True), f"viking://resources/{uris.usable_name(name_of(source))}"
        return ingest(self.settings, who, place(Directory(), who, [requests.Add(path=source, to=to)], ""))


@contextmanager
def running(config: Config) -> Iterator[Server]:
    config = check_exposure(config)
    if is_private():
        claim(config.host, config.port)  # Before the seconds that Ray takes to start.
    else:
        check_ray(config)
    settings = for_cluster(config)
    gc.collect()  # The actors hold the tree; this process need not.
    give_back_memory()
    logs.write_json()
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with (
        # HAProxy keeps sockets here, under a node's id of 56 characters, and their paths may not be long.
        tempfile.TemporaryDirectory(prefix="viking-", dir="/tmp", ignore_cleanup_errors=True) as folder,
        cluster.connect(environment(config, folder) | {loopback.FRONT: config.host}),
        closing(Supervisor(settings)) as supervisor,
        _deployed(settings, supervisor),
    ):
        supervisor.await_warm()
        yield Server(f"http://{config.host.replace('0.0.0.0', '127.0.0.1')}:{config.port}", settings)


@contextmanager
def _deployed(settings: Settings, supervisor: Supervisor) -> Iterator[None]:
    """That the supervisor has started shows that no other viking-ray runs on this cluster."""
    config, alone = settings.config, settings.config.cluster.most_replicas == 1
    if others := set(serve.status().applications) - {cluster.NAMESPACE}:
        raise FailedPrecondition(
            f"Ray Serve already runs {', '.join(sorted(others))} on this cluster, and its ports cannot be changed. "
            "Unset RAY_ADDRESS for a private cluster."
        )
    serve.shutdown()  # Serve outlives a driver that was killed.
    claim(config.host, config.port)
    place = cluster.on_this_node() if alone else {} if config.exposed else _on_this_machine()
    try:
        serve.start(
            proxy_location="Disabled" if alone else "EveryNode" if config.exposed else "HeadOnly",
            http_options={"host": "127.0.0.1" if is_private() else config.host, "port": config.port},
            logging_config=QUIET,
        )
        serve.run(application(settings, place, own_port=alone), name=cluster.NAMESPACE)
        yield
    finally:
        supervisor.drain()
        serve.delete(cluster.NAMESPACE)  # It waits for the requests in flight.
        if not is_private():
            serve.shutdown()


def _on_this_machine() -> dict[str, Any]:
    """HAProxy runs on the head, and reaches by loopback only the gateways of that machine."""
    here = f"node:{ray.util.get_node_ip_address()}"
    if not any({here, "node:__internal_head__"} <= node["Resources"].keys() for node in cluster.living_nodes()):
        raise FailedPrecondition("Several gateways on loopback must be on the head. Run this there, or give --host.")
    return {"resources": {here: 0.001}}
