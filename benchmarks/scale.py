"""What a large store costs, on a real server: the time of `find`, its recall, memory, and a start."""

import asyncio
import os
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

from viking_ray.benchmarks import servers, stores
from viking_ray.benchmarks.corpus import ROOT, Corpus
from viking_ray.benchmarks.run import FULL, ONE, Overrides, Run
from viking_ray.benchmarks.serving import timed
from viking_ray.benchmarks.sets import Query, Set
from viking_ray.benchmarks.traffic import Traffic

from viking_ray import requests
from viking_ray.assembly import embedded
from viking_ray.config import Config, Ranking
from viking_ray.index import selection

QUERIES = 300


def measure(run: Run) -> None:
    corpus = Corpus()
    for passages in sorted(run.passages):
        recipe = [corpus.embedder.fingerprint, corpus.passages(0)]
        store = stores.kept(run, f"generated-{passages}", recipe, partial(corpus.fill, passages=passages))
        queries = corpus.queries(passages, QUERIES, run.seed)
        traffic = Traffic(Set(ROOT, {}, [Query("", text, []) for text in queries]), run.seed)
        with run.scratch("cache") as cache, patch.dict(os.environ, VIKING_RAY_CACHE_DIR=str(cache)):
            _serve(run, store, traffic, "passages", str(passages), {})
            for shards, replicas in run.layouts if passages == max(run.passages) else ():
                layout = {"cluster.shards": str(shards), "cluster.shard_replicas": str(replicas)}
                _serve(run, store, traffic, f"shards x replicas, {passages} passages", f"{shards}x{replicas}", layout)
            if passages > selection.EXACT_PASSAGES:
                figures = {
                    "recall@10": recall(store, queries, Ranking()),
                    "vector_recall@10": recall(store, queries, stores.BY_VECTORS),
                }
                run.record("scale", "passages", str(passages), {0: figures})


def recall(store: Path, queries: list[str], ranking: Ranking) -> float:
    """Of the two-pass search of a large store, against the same ranking by a full scan."""
    with embedded(Config(data=str(store), read_only=True, ranking=ranking)) as engine:

        def search() -> set[tuple[int, str]]:
            answers = (asyncio.run(engine.find(stores.WHO, requests.Find(query=text))) for text in queries)
            return {(number, hit["uri"]) for number, answer in enumerate(answers) for hit in answer["resources"]}

        found = search()
        with patch.object(selection, "EXACT_PASSAGES", sys.maxsize):
            return len(found & (exact := search())) / len(exact)


def _serve(run: Run, store: Path, traffic: Traffic, case: str, system: str, overrides: Overrides) -> None:
    """One life of a server. Its start ends with its first answer."""
    started = time.perf_counter()
    with servers.ours(run, store, "static", overrides) as server:
        server.call("find", **traffic.fields("find"))
        start = time.perf_counter() - started
        server.settle()
        traffic.check([server], "find")
        for turn in range(run.rounds):
            one, full = (timed(run, server, traffic, "find", load, seconds=run.seconds / 2) for load in (ONE, FULL))
            figures = one | {"per_second": full["per_second"], "errors": one["errors"] + full["errors"]}
            run.record("scale", case, system, {turn: figures})
        run.record("scale", case, system, {0: {"start_seconds": start, "memory_mib": server.memory_mib()}})
