"""The part of `viking-ray doctor` that needs Ray."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial

import ray
from viking_ray.actors import cluster
from viking_ray.actors.sizing import pool_for, size

from viking_ray import doctor
from viking_ray.config import Config
from viking_ray.errors import FailedPrecondition
from viking_ray.models.spec import Model
from viking_ray.store import keys
from viking_ray.store.objects import Objects
from viking_ray.store.reach import Reach
from viking_ray.work.pool import Load, Pool


def findings(config: Config) -> Iterator[doctor.Finding]:
    yield from doctor.locally(config)
    with ExitStack() as stack:
        yield (found := doctor.examine("Ray", partial(_cluster, stack, config)))
        yield from doctor.models(config, partial(_one_worker, config) if found.ok else lambda load, spec: None)


def _cluster(stack: ExitStack, config: Config) -> str:
    stack.enter_context(cluster.connect())
    nodes = [node["NodeID"] for node in cluster.living_nodes()]
    task = ray.remote(num_cpus=0)(_look_around)
    store = None
    if config.data:
        with suppress(FailedPrecondition):  # The finding on storage has said why.
            store = Reach.mark(keys.unlock(Objects(config.data, config.read_only), config.encryption, create=True))
    try:
        ray.get([task.options(**cluster.on_node(node)).remote(store) for node in nodes], timeout=120)
    except ray.exceptions.RayTaskError as error:
        raise FailedPrecondition(f"{error.cause} Every machine needs viking-ray, and the store.") from None
    have = ray.cluster_resources()
    return f"Machines: {len(nodes)}. CPUs: {have.get('CPU', 0):g}. GPUs: {have.get('GPU', 0):g}."


def _look_around(store: Reach | None) -> None:
    if store:
        store.blobs()


def _one_worker(config: Config, load: Load, spec: Model) -> Pool | None:
    gpus = ray.cluster_resources().get("GPU", 0)
    if not spec.hosted and (each := size(config, spec, gpus, 1)[1]) > gpus:
        raise FailedPrecondition(
            f"{spec.name} needs {each:g} GPUs, and the cluster has {gpus:g}. Add some, or lower gpus."
        )
    return pool_for(config, load, spec, bulk=True, most=1)
