"""A self-hosted embedder or reranker in a Serve deployment of its own, so that no gateway loads the weights."""

import asyncio
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from viking_ray.actors.cluster import NAMESPACE
from viking_ray.actors.gpus import read_gpus
from viking_ray.actors.pool import portable
from viking_ray.actors.reporting import Reporter

from viking_ray.errors import Unavailable
from viking_ray.models.kinds import Embedder, Reranker
from viking_ray.models.loading import load_embedder, load_reranker
from viking_ray.models.spec import Model

TIMEOUT_SECONDS = 30
Call = tuple[str, Sequence[Any]]  # One of a server's methods, and its inputs.


class ModelServer:
    """Calls that wait together, from any gateway, are one run of the model."""

    def __init__(self, role: str, spec: Model, metrics: bool) -> None:
        Reporter("model", metrics, read_gpus)
        self._methods: dict[str, Callable[[list[Any]], Any]]
        if role == "rerank":
            self._methods = {"pairs": load_reranker(spec).score_pairs}  # type: ignore[attr-defined]
            self._methods["pairs"]([("ready", "ready")])
        else:
            embedder = load_embedder(spec)
            self._methods = {
                "queries": lambda texts: embedder.embed(texts, True),
                "passages": embedder.embed,
            }
            embedder.embed(["ready"], True)

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0)
    async def run(self, calls: list[Call]) -> list[Any]:
        return await asyncio.to_thread(self._run_all, calls)

    def _run_all(self, calls: list[Call]) -> list[Any]:
        inputs = {method: [own for other, own in calls if other == method] for method, _ in calls}
        made = {method: iter(self._run(method, own)) for method, own in inputs.items()}
        return [next(made[method]) for method, _ in calls]

    def _run(self, method: str, inputs: list[Sequence[Any]]) -> list[Any]:
        try:
            made = self._methods[method]([item for own in inputs for item in own])
        except Exception as error:  # One caller's input fails no other's.
            return [self._run(method, [own])[0] for own in inputs] if len(inputs) > 1 else [portable(error)]
        return [made[start:end] for start, end in pairwise(accumulate(map(len, inputs), initial=0))]


class _Client:
    role: str

    @cached_property
    def _handle(self) -> Any:
        return serve.get_deployment_handle(self.role, NAMESPACE, _check_exists=False)

    def _call(self, method: str, inputs: Sequence[Any]) -> Any:
        try:
            made = (reply := self._handle.run.remote((method, list(inputs)))).result(timeout_s=TIMEOUT_SECONDS)
        except (RayError, RayServeException, TimeoutError) as error:
            if isinstance(error, TimeoutError):
                reply.cancel()
            raise Unavailable(f"The {self.role} deployment did not answer ({type(error).__name__}).") from None
        if isinstance(made, Exception):
            raise made
        return made


class SharedEmbedder(_Client, Embedder):
    role = "embedding"

    def __init__(self, spec: Model) -> None:
        self._own = own = load_embedder(spec)  # Its weights are loaded only by a call.
        self.fingerprint, self.batch_size = own.fingerprint, own.batch_size

    def embed(self, texts: Sequence[str], queries: bool = False) -> NDArray[np.float32]:
        return self._call("queries" if queries else "passages", texts)

    def fluency(self, text: str) -> float:
        return self._own.fluency(text)


class SharedReranker(_Client):
    role = "rerank"

    def score(self, query: str, texts: Sequence[str]) -> list[float]:
        return self._call("pairs", [(query, text) for text in texts])


def embedder_for(spec: Model) -> Embedder:
    return SharedEmbedder(spec) if spec.replicas else load_embedder(spec)


def reranker_for(spec: Model) -> Reranker:
    return SharedReranker() if spec.replicas else load_reranker(spec)
