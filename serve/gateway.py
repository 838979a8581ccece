"""The gateway, and the way to it. A lone one has the port itself, and several stand behind Serve's HAProxy."""

import os
from typing import Any

from pydantic import SecretStr
from ray import serve
from ray._private.authentication.authentication_utils import is_token_auth_enabled
from starlette.types import ASGIApp
from viking_ray.actors import reporting
from viking_ray.actors.cluster import collect_seldom
from viking_ray.actors.roster import ClusterHosts
from viking_ray.actors.shared import embedder_for, reranker_for
from viking_ray.serve.app import create_app
from viking_ray.serve.port import Port

from viking_ray import credentials, logs, metrics
from viking_ray.assembly import Settings
from viking_ray.config import Config
from viking_ray.errors import FailedPrecondition
from viking_ray.ports import free_port

SHORTEST_ROOT_KEY = 16


@serve.ingress()
class Gateway:
    _port: Port | None = None
    _reporter: reporting.Reporter | None = None

    async def __init__(self, settings: Settings, own_port: bool, *beside: Any) -> None:  # type: ignore[misc]
        logs.write_json()
        engine = settings.engine(ClusterHosts(), embedder_for, reranker_for)
        self._app = app = create_app(engine, settings.config, reporting.page)
        app.echoed = not own_port
        self._reporter = reporting.Reporter(
            "gateway", settings.config.metrics, lambda: [metrics.IN_FLIGHT.at(app.in_flight)]
        )
        if own_port:
            self._port = Port(self._app, settings.config.host, settings.config.port)
        collect_seldom()

    async def __del__(self) -> None:
        """Serve awaits this before it ends the replica."""
        if self._port:
            await self._port.close()
        if self._reporter:
            self._reporter.close()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app


def environment(config: Config, folder: str) -> dict[str, str]:
    """What Serve's controller, proxies and replicas must find when they start. `folder` is the owner's alone."""
    shared = {
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # Serve kills a proxy that a busy machine starts slowly.
        "PYTHONWARNINGS": "ignore::DeprecationWarning",
        "OMP_NUM_THREADS": "1",
    }
    if config.cluster.most_replicas == 1:
        return shared | {"RAY_SERVE_ENABLE_HA_PROXY": "0"}
    files = {"CONFIG_FILE_LOC": "haproxy.cfg", "SOCKET_PATH": "admin", "EXPORTER_SOCKET_PATH": "exporter"}
    files |= {"SERVER_STATE_BASE": "", "SERVER_STATE_FILE": "state", "LOG_TARGET": "log"}  # Nothing takes the log.
    ports: dict[str, int] = {}
    for name in ("HAPROXY_METRICS", "HAPROXY_STATS", "FALLBACK_PROXY_HTTP"):
        ports[name] = free_port(config.port, *ports.values())
    return shared | {
        "RAY_SERVE_ENABLE_HA_PROXY": "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "3",
        "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
        **{f"RAY_SERVE_{name}_PORT": str(port) for name, port in ports.items()},
        **{f"RAY_SERVE_HAPROXY_{key}": os.path.join(folder, name) for key, name in files.items()},
    }


def check_exposure(config: Config) -> Config:
    """It comes back with the root key read, since a gateway's machine may not have the file."""
    key = credentials.root_key(config)
    if config.exposed and len(key) < SHORTEST_ROOT_KEY:
        raise FailedPrecondition(
            f"Anyone who reaches {config.host} could {'guess the root key' if key else 'use the store'}. Set "
            f"VIKING_RAY_ROOT_KEY to {SHORTEST_ROOT_KEY} or more random characters: `openssl rand -hex 32`."
        )
    return config.model_copy(update={"root_key": SecretStr(key)})


def check_ray(config: Config) -> None:
    """For a Ray that is not ours. This process can join it only if the two agree on whether there is a token."""
    if config.mode != "dev" and not is_token_auth_enabled():
        raise FailedPrecondition(
            "This Ray cluster runs code for anyone who reaches its ports, so keys would guard nothing. Start every "
            "node, and this program, with RAY_AUTH_MODE=token and one RAY_AUTH_TOKEN. See docs/security.md."
        )
