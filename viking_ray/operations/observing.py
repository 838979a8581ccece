"""The health and figures of each part, under OpenViking's names. A caller is told only of what they can see."""

import asyncio
from itertools import starmap
from typing import Any, Literal

from viking_ray.errors import VikingError
from viking_ray.identity import Identity
from viking_ray.operations.base import Json
from viking_ray.operations.system import Status, System
from viking_ray.requests import Request

_COLUMNS = {"Pending": "pending", "Processed": "processed", "Requeued": "requeue_count", "Errors": "error_count"}


class Observe(Request):
    format: Literal["table", "json"] = "table"


class ObserveOne(Observe):
    component: Literal["queue", "vikingdb", "models", "lock", "retrieval", "filesystem"]


class Observing(System):
    async def observe(self, who: Identity, request: ObserveOne) -> Json:
        """One part of the system."""
        return (await self.observe_system(who, request))["components"][request.component]

    async def observe_system(self, who: Identity, request: Observe) -> Json:
        """Try storage, the shards and the model, and say how much work waits."""
        probes, (status, trouble) = await asyncio.gather(
            self.probe(Identity() if who.standing == "root" else who), self._figures(who)
        )
        storage, shards, model = (
            "" if probes[p] == "ok" else probes[p] for p in ("filesystem", "vectordb", "embedding")
        )
        queues = status.get("queues", {})

        def known(*names: str) -> Json:
            return {name: status[name] for name in names if name in status}

        parts = {
            "queue": (trouble, known("pending_passages", "queues")),
            "vikingdb": (shards, known("shard_hosts", "shards", "passages")),
            "models": (model, known("embedder")),
            "lock": (storage, {}),  # There are none: the log in storage orders the writes.
            "retrieval": (shards or model, known("shards", "passages")),
            "filesystem": (storage, status.get("usage", {})),
        }
        components = {}
        for name, (error, figures) in parts.items():
            shown = {"state": error or "ok", **figures}
            components[name] = {
                "name": name,
                "is_healthy": not error,
                "has_errors": bool(error) or (name == "queue" and any(q["error_count"] for q in queues.values())),
                "status": shown if request.format == "json" else "\n".join(starmap(_text, shown.items())),
            }
        errors = [f"{name}: {error}" for name, (error, _) in parts.items() if error]
        # LangChain's health tool reads `healthy`.
        return {"is_healthy": not errors, "healthy": not errors, "errors": errors, "components": components}

    async def _figures(self, who: Identity) -> tuple[Json, str]:
        """Or why there are none."""
        try:
            return await self.get_status(who, Status()), ""
        except VikingError as error:
            if error.status < 500:
                raise
            return {}, str(error)


def _text(name: str, figure: Any) -> str:
    """`ov status` reads its figures from tables of these shapes."""
    if name == "embedder" and figure:
        return f"Embedding Models:\n| Model |\n| {figure} |"
    if name != "queues":
        return f"{name}: {figure}"
    rows = {queue: [counts[key] for key in _COLUMNS.values()] for queue, counts in figure.items()}
    rows = {"Queue": list(_COLUMNS), **rows, "TOTAL": [sum(column) for column in zip(*rows.values(), strict=True)]}
    return "\n".join("|" + "".join(f" {cell:>9} |" for cell in (queue, *row)) for queue, row in rows.items())
