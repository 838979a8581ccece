"""What each system finds, scored by file. A query's sample is its position in the set."""

import asyncio
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote

from viking_ray.benchmarks import peers, servers, sets, stores
from viking_ray.benchmarks.run import OURS, RERANKED, SUMMARISED, Run, processes
from viking_ray.benchmarks.sets import Query, Set

from viking_ray import requests
from viking_ray.assembly import embedded
from viking_ray.config import Config, Ranking
from viking_ray.errors import Unavailable
from viking_ray.models.loading import load_embedder

Rank = Callable[[Query], tuple[peers.Hits, Any]]  # With the trajectory, if there is one.
Scores = dict[int, dict[str, float]]


def best_files(hits: peers.Hits) -> dict[str, str]:
    """The first ten, each with the text of its best hit."""
    files: dict[str, str] = {}
    for path, text in hits:
        if len(files) < 10:
            files.setdefault(path, text)
    return files


def metrics(hits: peers.Hits, gold: Sequence[str]) -> dict[str, float]:
    files, wanted = best_files(hits), set(gold)
    ranks = [rank for rank, path in enumerate(files, 1) if path in wanted]
    ideal = sum(1 / math.log2(rank + 1) for rank in range(1, min(len(wanted), 10) + 1))
    return {f"recall@{k}": sum(rank <= k for rank in ranks) / len(wanted) for k in (1, 5, 10)} | {
        "nDCG@10": sum(1 / math.log2(rank + 1) for rank in ranks) / ideal,
        "MRR@10": 1 / ranks[0] if ranks else 0,
        "tokens": sum(len(text.encode()) for text in files.values()) / 4,
    }


def configurations(run: Run) -> dict[str, Config]:
    """By system. Ours is the drill-down over extractive summaries; the others each differ from it in one way."""
    given = run.config({})
    plain, weights = given.model_copy(update={"llm": None, "vision": None, "rerank": None}), asdict(given.ranking)
    changes: dict[str, dict[str, Any]] = {
        OURS: {},
        f"{OURS}, flat hybrid": {"ranking": Ranking(**weights | {"context": 0})},
        f"{OURS}, keywords alone": {"ranking": Ranking(**weights | {"context": 0, "meaning": 0})},
        f"{OURS}, vectors alone": {"ranking": stores.BY_VECTORS},
    }
    changes |= {RERANKED: {"rerank": given.rerank}} if given.rerank else {}
    changes |= {SUMMARISED: {"llm": given.llm}} if given.llm else {}
    swept = {name: run.config(overrides) for name, overrides in run.variants().items()}
    return {name: plain.model_copy(update=change) for name, change in changes.items()} | swept


def measure(run: Run) -> None:
    shutil.rmtree(run.out / "misses", ignore_errors=True)
    every, failures = [run.load(name) for name in sets.folders(run.folder)], []
    given = run.config({})
    on_gpu = any(
        model and model.provider in ("transformers", "vllm") for model in (given.embedding, given.llm, given.rerank)
    )
    with processes(1 if on_gpu else min(os.cpu_count() or 1, 8)) as pool:
        largest_first = sorted(every, key=lambda labelled: -sum(map(len, labelled.files.values())))
        imports = {pool.submit(_systems, run, labelled): labelled for labelled in largest_first}
        jobs: dict[str, dict[str, Future[Any]]] = {}
        for done in as_completed(imports):
            labelled = imports[done]
            jobs[labelled.name] = (
                {"the import": done}
                if done.exception()
                else {
                    system: pool.submit(_score_here, run, labelled, system, config)
                    for system, config in done.result().items()
                }
            )
        for labelled in every:
            for system, job in jobs[labelled.name].items():
                if error := job.exception():
                    failures.append(f"{system} on {labelled.name}: {error!r}")
                else:
                    run.record("quality", labelled.name, system, job.result())
    if "openviking" in run.peers:
        with servers.openviking(run, run.embedder) as server:
            server.add(labelled := run.load(), labelled.zipped())
            rank = _by_find(labelled, lambda fields: server.call("find", **fields))
            run.record("quality", labelled.name, server.name, _score(run, labelled, server.name, rank))
    if failures:
        raise Unavailable("; ".join(failures))


def _systems(run: Run, labelled: Set) -> dict[str, Config]:
    """Each with its store. The libraries take their vectors from ours."""
    configs = {name: stores.imported(run, labelled, config) for name, config in configurations(run).items()}
    return configs | {peers.NAMES[name]: configs[OURS] for name in run.peers if name in peers.NAMES}


def _score_here(run: Run, labelled: Set, system: str, config: Config) -> Scores:
    with (_library if system in peers.NAMES.values() else _engine)(run, labelled, system, config) as rank:
        return _score(run, labelled, system, rank)


def _score(run: Run, labelled: Set, system: str, rank: Rank) -> Scores:
    """One query at a time, since a model's vector for a text depends a little on the rest of its batch."""
    (folder := run.out / "misses" / labelled.name).mkdir(parents=True, exist_ok=True)
    scores = {}
    with (folder / f"{quote(system, safe=' ,=')}.jsonl").open("w", encoding="utf-8") as misses:
        for position, query in enumerate(labelled.queries[: run.queries]):
            hits, trajectory = rank(query)
            scores[position], found = metrics(hits, query.gold), list(best_files(hits))
            if missed := [path for path in query.gold if path not in found[:5]]:
                miss = {"position": position, "id": query.id, "query": query.query, "missed": missed, "found": found}
                print(json.dumps(miss | {"trajectory": trajectory}, ensure_ascii=False), file=misses)
    return scores


@contextmanager
def _engine(run: Run, labelled: Set, system: str, config: Config) -> Iterator[Rank]:
    with embedded(config.model_copy(update={"read_only": True})) as engine, asyncio.Runner() as loop:
        yield _by_find(labelled, lambda fields: loop.run(engine.find(stores.WHO, requests.Find.parse(fields))))


@contextmanager
def _library(run: Run, labelled: Set, system: str, config: Config) -> Iterator[Rank]:
    assert config.embedding
    with run.scratch(f"{labelled.name}-{system}") as scratch:
        peer: peers.Bm25 | peers.Lance | peers.Floor
        if system == peers.Bm25.name:
            peer = peers.Bm25(labelled)
        else:
            model = load_embedder(config.embedding), stores.passages(config.data)
            peer = peers.Lance(*model, labelled, scratch) if system == peers.Lance.name else peers.Floor(*model)
        yield lambda query: (peer.rank(query.query, query.scope), None)


def _by_find(labelled: Set, find: Callable[[dict[str, Any]], Any]) -> Rank:
    stems = {str(PurePosixPath(path).with_suffix("")): path for path in labelled.files}

    def file_of(uri: str) -> str:
        """OpenViking turns a/b.md into a folder a/b of parts."""
        if (path := uri.removeprefix(labelled.root + "/")) in labelled.files:
            return path
        return next((stems[str(parent)] for parent in PurePosixPath(path).parents if str(parent) in stems), path)

    def rank(query: Query) -> tuple[peers.Hits, Any]:
        target = f"{labelled.root}/{query.scope}".rstrip("/")
        found = find({"query": query.query, "target_uri": target, "limit": 30, "level": 2, "include_provenance": True})
        if found.get("warnings"):  # The figure would not be that of the configuration.
            raise Unavailable(found["warnings"][0])
        texts = ((hit["abstract"] or "") + hit.get("passage", {}).get("text", "") for hit in found["resources"])
        return list(zip((file_of(hit["uri"]) for hit in found["resources"]), texts, strict=True)), found.get(
            "provenance"
        )

    return rank
