"""What an import costs. Each runs in a new process, so that the memory is its own."""

import asyncio
import gc
import os
import random
import shutil
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import accumulate, cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
from pydantic import SecretStr
from viking_ray.benchmarks import stores
from viking_ray.benchmarks.corpus import Corpus
from viking_ray.benchmarks.load import in_batches
from viking_ray.benchmarks.run import Run, processes
from viking_ray.benchmarks.sets import Set
from viking_ray.benchmarks.traffic import Traffic

from viking_ray import requests
from viking_ray.assembly import Settings, embedded, open_store
from viking_ray.config import Config, Encryption
from viking_ray.engine import Engine
from viking_ray.errors import ProcessingError
from viking_ray.ingest.destinations import place
from viking_ray.models.loading import load_embedder
from viking_ray.models.spec import model_named
from viking_ray.parsing.document import derive
from viking_ray.store.objects import Objects

ROLES = {"ray::Coordinator": "coordinator", "ray::FlatMap": "lister", "ray::Map": "parser", "ray::Model": "model"}
STORAGE = {"create": "puts", "get": "gets", "_list": "lists", "delete": "deletes"}
KEYS = {"plain": None, "encrypted": Encryption(key=SecretStr(os.urandom(32).hex()))}
AT_ONCE = 64
SAMPLE_CHARACTERS = 500_000  # For a model that is a hundred times slower than `static`.
Figures = dict[str, float]


def measure(run: Run) -> None:
    labelled = run.load()
    files = random.Random(run.seed).sample(list(labelled.files.items()), len(labelled.files))
    before = accumulate((len(text) for _, text in files), initial=0)
    sample = Set(
        "sample", dict(file for file, size in zip(files, before, strict=False) if size < SAMPLE_CHARACTERS), []
    )
    imports = [("static", labelled, turn) for turn in range(run.rounds)]
    for embedder, own, turn in imports + [(run.embedder, sample, 0)] * (run.embedder != "static"):
        with run.scratch("ingestion") as scratch, processes(1) as apart:
            config = run.config({}, embedder).model_copy(update={"data": str(scratch / "store"), "llm": None})
            name, stages = apart.submit(_by_stage, own, config, scratch, run.seconds / 3).result()
        for stage, figures in stages.items():
            run.record("ingestion", f"{len(own.files)} files with {name}", stage, {turn: figures})
    with run.scratch("ingestion") as scratch:
        calls = _storage_requests(labelled, scratch)
    run.record("ingestion", "requests to a bucket", f"{len(labelled.files)} files, until searchable", {0: calls})
    for turn in range(run.rounds):
        with run.scratch("ingestion") as scratch, processes(1) as apart:
            systems = sorted(KEYS, reverse=turn % 2 == 0)
            costs = apart.submit(_import_and_find, labelled, systems, scratch, run.seconds).result()
        for system, figures in costs.items():
            run.record("ingestion", "encryption", system, {turn: figures})
    if run.files or run.llm_workers:
        with processes(1) as apart:
            apart.submit(_in_bulk, run).result()


def _stages(engine: Engine, labelled: Set, scratch: Path) -> Iterator[tuple[str, float]]:
    """They overlap, so each has the seconds since the start."""
    (archive := scratch / "set.zip").write_bytes(labelled.zipped())
    add, find = requests.Add(path=str(archive), to=labelled.root), requests.Find(query="a first question")
    started = time.perf_counter()
    asyncio.run(engine.add_resource(stores.WHO, add))
    yield "until stored", time.perf_counter() - started
    asyncio.run(engine.find(stores.WHO, find))
    yield "until found by keyword", time.perf_counter() - started
    asyncio.run(engine.wait_processed(stores.WHO, requests.Wait()))
    asyncio.run(engine.find(stores.WHO, find))
    yield "until found by meaning", time.perf_counter() - started


def _by_stage(labelled: Set, config: Config, scratch: Path, seconds: float) -> tuple[str, dict[str, Figures]]:
    times, stages = {}, {}
    with embedded(config) as engine, _peaks() as peaks:
        for stage, elapsed in _stages(engine, labelled, scratch):
            times[stage], stages[stage] = elapsed, {"memory_mib": peaks()["driver_mib"]}
    account, config, _ = open_store(config)
    assert config.embedding
    stager, started = account.stager(), time.perf_counter()
    for path, text in labelled.files.items():
        derive(path, text.encode(), text, stager)
    times["parsing alone, one core"] = time.perf_counter() - started
    texts, embedder = stores.passages(config.data).texts, load_embedder(config.embedding, threads=1)
    shuffled = cycle(random.Random(0).sample(texts, len(texts)))
    rate = in_batches(embedder.embed, shuffled, 64, seconds)["per_second"]
    times["embedding alone, one core"] = len(texts) / rate
    return config.embedding.name, {
        stage: _rates(own, len(labelled.files), len(texts)) | stages.get(stage, {}) for stage, own in times.items()
    }


def _import_and_find(labelled: Set, systems: list[str], scratch: Path, seconds: float) -> dict[str, Figures]:
    """In process and with `static`, where encryption has the least to hide behind. The stores take short turns."""
    traffic, spent = Traffic(labelled, 0), dict[str, Figures]()

    def opened(name: str) -> AbstractContextManager[Engine]:
        return embedded(Config(data=str(scratch / name), embedding=model_named("static"), encryption=KEYS.get(name)))

    async def ask(engine: Engine) -> None:
        asked = (requests.Find(**traffic.fields("find")) for _ in range(AT_ONCE))
        await asyncio.gather(*(engine.find(stores.WHO, each) for each in asked))

    gc.disable()  # One pass costs more than all the encryption, and falls on either store by chance.
    os.environ["VIKING_RAY_CACHE_DIR"] = str(scratch / "cache")
    for name in ("warming", *systems):  # Or the first would fill the process's caches for the second.
        with opened(name) as engine:
            cpu = time.process_time()
            *_, (_, elapsed) = _stages(engine, labelled, scratch)
            spent[name] = {"import_seconds": elapsed, "import_cpu_seconds": time.process_time() - cpu}
    shutil.rmtree(scratch / "cache", ignore_errors=True)  # An import's timing decides its segments. These are alike.
    with ExitStack() as stack, asyncio.Runner() as runner:
        engines = {name: stack.enter_context(opened(name)) for name in systems}
        for engine in engines.values():
            runner.run(ask(engine))
        walls, cpus = dict.fromkeys(systems, 0.0), dict.fromkeys(systems, 0.0)
        answered, end = 0, time.perf_counter() + 2 * seconds
        while not answered or time.perf_counter() < end:
            for name in systems:
                wall, cpu = time.perf_counter(), time.process_time()
                runner.run(ask(engines[name]))
                walls[name] += time.perf_counter() - wall
                cpus[name] += time.process_time() - cpu
            answered += AT_ONCE
    return {
        name: spent[name] | {"per_second": answered / walls[name], "cpu_ms": 1000 * cpus[name] / answered}
        for name in systems
    }


def _in_bulk(run: Run) -> None:
    """Ray Data jobs on one private cluster, whose start is not counted. Its GPUs are only numbers."""
    os.environ.pop("RAY_ADDRESS", None)
    os.environ["RAY_OVERRIDE_RESOURCES"] = f'{{"GPU": {max(run.llm_workers, default=0)}}}'
    from viking_ray.actors import cluster
    from viking_ray.jobs.ingest import ingest

    corpus = Corpus()

    def job(files: int, **sections: Any) -> Figures:
        with run.scratch("ingestion") as scratch:
            for number in range(files):
                (folder := scratch / f"files/{number // 100}").mkdir(parents=True, exist_ok=True)
                (folder / f"{number}.md").write_text("\n\n".join(corpus.passages(number)[:3]))
            config = Config(data=str(scratch / "store"), embedding=model_named("static"), **sections)
            account, config, model = open_store(config)
            source = [requests.Add(path=str(scratch / "files"))]
            entries, started = place(account.state.root, stores.WHO, source, "viking://resources"), time.perf_counter()
            with _peaks() as peaks:
                tally = ingest(Settings(config, model), stores.WHO, entries, str(scratch / "report.parquet"))
            if tally.failures:
                raise ProcessingError(f"The import failed: {tally.failures[0]}")
            return _rates(time.perf_counter() - started, tally.stored, 3 * tally.stored) | peaks()

    with cluster.connect():
        job(2)  # Ray Data starts its own actors once.
        for files in run.files:
            run.record("ingestion", "bulk jobs", f"{files} files", {0: job(files)})
        engine = {"provider": "python", "model": "viking_ray.benchmarks.scripted_engine:ScriptedEngine"}
        for workers in run.llm_workers:
            llm = engine | {"batch_size": 32, "workers": workers, "options": {"seconds": 2}}
            run.record("ingestion", "4000 files with a scripted LLM", f"{workers} workers", {0: job(4000, llm=llm)})


def _rates(seconds: float, files: int, passages: int) -> Figures:
    return {"seconds": seconds, "files_per_second": files / seconds, "passages_per_second": passages / seconds}


@contextmanager
def _peaks() -> Iterator[Callable[[], Figures]]:
    """The largest resident size so far of one process of each kind."""
    peaks, over, me = Counter[str](), threading.Event(), psutil.Process()

    def sample() -> Figures:
        for process in (me, *me.children(recursive=True)):
            with suppress(psutil.Error):
                title = " ".join(process.cmdline())
                if role := "driver" if process == me else next((r for t, r in ROLES.items() if t in title), None):
                    peaks[f"{role}_mib"] = max(peaks[f"{role}_mib"], process.memory_info().rss // 2**20)
        return dict(peaks)

    def watch() -> None:
        while not over.wait(0.25):
            sample()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield sample
    finally:
        over.set()


def _storage_requests(labelled: Set, scratch: Path) -> Figures:
    """On a store in memory, which is read as a bucket is: in blocks, through the disk cache."""
    config = Config(data=f"memory://{uuid.uuid4().hex}", embedding=model_named("static"))
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, VIKING_RAY_CACHE_DIR=str(scratch / "cache")))
        engine, spies = stack.enter_context(embedded(config)), {}
        for method, name in STORAGE.items():
            spy = patch.object(Objects, method, autospec=True, side_effect=getattr(Objects, method))
            spies[name] = stack.enter_context(spy)
        list(_stages(engine, labelled, scratch))
        return {name: spy.call_count for name, spy in spies.items()}
