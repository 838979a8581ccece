"""The models around a search: the query's vector before it, and the reranker after it.

While a model does not answer, a search goes on without it, and its answer says so.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from viking_ray import metrics
from viking_ray.config import Config
from viking_ray.errors import InvalidArgument, Unavailable, VikingError
from viking_ray.formats.convert import Unreadable, pictures
from viking_ray.models.choosing import matching
from viking_ray.models.kinds import Embedder, Refused, Reranker
from viking_ray.models.loading import load_embedder, load_reranker, quantise
from viking_ray.models.spec import BUILT_IN, Model, model_named
from viking_ray.retrieval import rerank
from viking_ray.retrieval.coalesce import Coalescer
from viking_ray.retrieval.query import Query
from viking_ray.retrieval.scatter import Searcher, StaleModel
from viking_ray.secret_scanner import mask_secrets
from viking_ray.store.records import UseModel

BATCH = 16
DOWN_SECONDS = 5  # After an outage, queries do not each wait to find it out.
Vector = tuple[bytes, float]  # With its fluency.


class QueryEmbedder(Coalescer[str, Vector]):
    def __init__(self, config: Config, load: Callable[[Model], Embedder], model: UseModel) -> None:
        self.load = cache(lambda: load(matching(config, model)))
        self._name, self._down, self._instant = model.name, (0.0, ""), False
        self._masks_queries = model_named(model.name).provider not in BUILT_IN  # Those run in this process.
        at_once = config.embedding.concurrency if config.embedding and config.embedding.hosted else 2
        super().__init__(self._embed_somewhere, BATCH, at_once)

    def of_image(self, image: bytes) -> Vector:
        if not self.load().sees_images:
            raise InvalidArgument(f"{self._name} cannot embed images. Give a text query, or a multimodal embedder.")
        try:
            return bytes(quantise(self.load().embed_images([pictures(image, "image")[0][1]], True))[0]), 1.0
        except (Unreadable, Refused) as error:
            raise InvalidArgument(f"The query's image cannot be used: {error}") from None

    async def _embed_somewhere(self, texts: list[str]) -> list[Vector | Exception]:
        return self._embed(texts) if self._instant else await asyncio.to_thread(self._embed, texts)

    def _embed(self, texts: list[str]) -> list[Vector | Exception]:
        if time.monotonic() < self._down[0]:
            raise Unavailable(self._down[1])
        if self._masks_queries:
            texts = [mask_secrets(text) for text in texts]
        try:
            vectors = quantise(self.load().embed(texts, queries=True))
            self._instant = self.load().instant
        except VikingError as outage:
            self._down = (time.monotonic() + DOWN_SECONDS, str(outage))
            raise
        except Refused as refusal:
            if len(texts) > 1:
                return [self._embed([text])[0] for text in texts]
            return self._embed([texts[0][: len(texts[0]) // 2]]) if len(texts[0]) > 200 else [refusal]
        return list(zip(map(bytes, vectors), map(self.load().fluency, texts), strict=True))


class Finder:
    def __init__(
        self,
        config: Config,
        model: UseModel,
        embedder_for: Callable[[Model], Embedder] = load_embedder,
        reranker_for: Callable[[Model], Reranker] = load_reranker,
    ) -> None:
        self.ranking, self.has_llm = config.ranking, bool(config.llm)
        self._embedder = cache(partial(QueryEmbedder, config, embedder_for))
        self._reranker = rerank.CalibratedReranker(reranker_for(config.rerank)) if config.rerank else None
        self._embedder(model).load()

    async def probe(self, model: UseModel) -> None:
        await self._embedder(model)("ready")

    async def find(self, searcher: Searcher, query: Query, image: bytes) -> dict[str, Any]:
        limit, threshold = query.limit, query.threshold
        reranker = self._reranker if query.text and not (image or query.budget) else None
        if reranker:
            query.limit, query.threshold, query.encoded = max(limit, rerank.CANDIDATES), 0, False
        metrics.RETRIEVALS.add(1)
        seconds = defaultdict[str, float](float)  # By stage.
        found = await self._search(searcher, query, image, seconds)
        if reranker:
            began = time.perf_counter()
            try:
                await asyncio.to_thread(rerank.rerank, reranker, query.text, found)
            except (VikingError, Refused) as error:
                found.setdefault("warnings", []).append(f"Not reranked: {error}")
            rerank.keep_best(found, limit, threshold)
            seconds["rerank"] = time.perf_counter() - began
        if not (found.get("total") or found.get("excerpts")):
            metrics.EMPTY.add(1)
        for stage, each in seconds.items():
            metrics.STAGE_SECONDS.observe(each, stage)
        for provenance in found.get("provenance", ()):
            times = provenance["thinking_trace"]["statistics"]["milliseconds"]
            times |= {stage: round(each * 1e3, 2) for stage, each in seconds.items()}
            times["position"] = round(times.pop("shards") - times["drill"], 2)
        return found

    async def _search(
        self, searcher: Searcher, query: Query, image: bytes, seconds: dict[str, float]
    ) -> dict[str, Any]:
        model, warnings, began = searcher.model, {}, time.perf_counter()
        query.model, query.vector = model.fingerprint, b""
        if image:
            query.vector, query.fluency = await asyncio.to_thread(self._embedder(model).of_image, image)
        elif query.text and query.ranking.meaning:
            try:
                query.vector, query.fluency = await self._embedder(model)(query.text)
            except (VikingError, Refused) as error:
                warnings = {"warnings": [f"Searched by keyword alone: {error}"]}
        seconds["embed"] += (embedded := time.perf_counter()) - began
        try:
            found = await searcher.find(query)
        except StaleModel as stale:
            searcher.model = stale.current
            return await self._search(searcher, query, image, seconds)
        seconds["shards"] = time.perf_counter() - embedded
        return found | warnings
