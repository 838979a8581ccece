"""The routes that load balancers and Prometheus ask. They need no key."""

import asyncio
import time
from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from viking_ray.serve import wire
from viking_ray.serve.gate import Gate

import viking_ray
from viking_ray import limits
from viking_ray.config import Config
from viking_ray.engine import Engine
from viking_ray.errors import NotFound, Unavailable
from viking_ray.identity import Identity
from viking_ray.retrieval.coalesce import Coalescer


def routes(engine: Engine, config: Config, gate: Gate, figures: Callable[[], bytes] | None) -> list[Route]:
    keyed = config.mode != "dev"

    async def health(request: Request) -> Response:
        caller = await gate.describe(request.scope, request.scope["by_name"])
        return wire.json(
            {"status": "ok", "healthy": True, "version": viking_ray.__version__, "auth_mode": config.mode, **caller}
        )

    probing: tuple[float, asyncio.Task[dict[str, str]]] | None = None

    async def ready(request: Request) -> Response:
        """Its callers share one probe a second, and strangers are not told what went wrong."""
        nonlocal probing
        if not probing or (probing[1].done() and time.monotonic() > probing[0] + 1):
            probing = time.monotonic(), asyncio.create_task(engine.probe(Identity()))
        found = await asyncio.shield(probing[1])
        probes = {part: "error" if keyed and said != "ok" else said for part, said in found.items()}
        passed, storage = set(probes.values()) == {"ok"}, probes.pop("filesystem")
        checks = {
            "agfs": {"status": "ok" if storage == "ok" else "error", "checks": {"filesystem": storage}},
            **probes,
            "api_key_manager": storage if keyed else "not_configured",  # The keys are in the store.
            "ollama": "not_configured",
        }
        return wire.json({"status": "ready" if passed else "not_ready", "checks": checks}, 200 if passed else 503)

    async def fetch(scrapes: list[Callable[[], bytes]]) -> list[bytes]:
        return [await asyncio.to_thread(scrapes[0])] * len(scrapes)

    # Waiting scrapes share one fetch. None is kept, since another gateway may have served a later page by now.
    shared = Coalescer(fetch, limits.REQUESTS_IN_FLIGHT, 1)

    async def scrape(request: Request) -> Response:
        if not (figures and config.metrics):
            raise NotFound("Metrics are off. Set metrics = true, and restart.", type="route", resource="/metrics")
        try:
            return Response(await asyncio.wait_for(shared(figures), 5), media_type="text/plain; version=0.0.4")
        except TimeoutError:
            raise Unavailable("Ray's head, which holds the metrics, does not answer. Check that it is up.") from None

    return [Route("/health", health), Route("/ready", ready), Route("/metrics", scrape)]
