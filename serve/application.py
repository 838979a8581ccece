"""The Serve application: the gateways, and any model that they share. A Serve config imports `build`."""

from typing import Any

import ray
from ray import serve
from viking_ray.actors.shared import ModelServer
from viking_ray.actors.supervisor import Supervisor
from viking_ray.serve.gateway import Gateway, check_exposure, check_ray

from viking_ray import logs
from viking_ray.assembly import Settings, for_cluster
from viking_ray.config import Config, parse_config

DRAIN_SECONDS = 30
QUIET = {"enable_access_log": False, "log_level": "ERROR"}


class Keeper:
    """Owns the actors where no `viking-ray serve` does. The application is not running until they are warm."""

    def __init__(self, settings: Settings) -> None:
        logs.write_json()
        self._supervisor = Supervisor(settings)
        self._supervisor.await_warm()


def build(args: dict[str, Any]) -> serve.Application:
    """`args` are the keys of the configuration. Serve listens where its own config says, so a key is required."""
    config = parse_config(args, "The Serve config's args").model_copy(update={"host": "0.0.0.0"})
    check_ray(config := check_exposure(config))
    settings = for_cluster(config)
    on_head = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
    keeper = serve.deployment(Keeper, ray_actor_options=on_head, logging_config=QUIET)
    return application(settings, {}, keeper.bind(settings))


def application(
    settings: Settings, place: dict[str, Any], *beside: serve.Application, own_port: bool = False
) -> serve.Application:
    """The gateways run at `place`."""
    cluster = settings.config.cluster
    count: dict[str, Any] = {"num_replicas": cluster.replicas}
    if cluster.most_replicas > cluster.replicas:
        autoscaling = {
            "min_replicas": cluster.replicas,
            "max_replicas": cluster.most_replicas,
            "target_ongoing_requests": 32,  # A full batch for the shards.
            "look_back_period_s": 6,
            "metrics_interval_s": 2,
            "upscale_delay_s": 4,
            "downscale_delay_s": cluster.downscale_seconds,
        }
        count = {"autoscaling_config": autoscaling}
    gateway = serve.deployment(
        Gateway,
        **count,
        max_ongoing_requests=10_000,  # The gateway refuses long before, with an answer that clients can read.
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config=QUIET,
        ray_actor_options={"num_cpus": 0, **place},
    )
    return gateway.bind(settings, own_port, *_models(settings.config), *beside)


def _models(config: Config) -> list[serve.Application]:
    gpus = min(ray.cluster_resources().get("GPU", 0), 1)
    return [
        serve.deployment(
            ModelServer,
            name=role,
            num_replicas=spec.replicas,
            max_ongoing_requests=256,
            graceful_shutdown_wait_loop_s=0.1,
            logging_config=QUIET,
            ray_actor_options={"num_cpus": 0, "num_gpus": gpus if spec.gpus is None else spec.gpus},
        ).bind(role, spec, config.metrics)
        for role, spec in (("embedding", config.embedding), ("rerank", config.rerank))
        if spec and spec.replicas
    ]
