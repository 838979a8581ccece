"""Throughput and latency over HTTP. A machine's speed drifts, so whatever is compared is measured in turns."""

import itertools
import math
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from viking_ray.benchmarks import peers, servers, stores
from viking_ray.benchmarks.load import drive, in_batches
from viking_ray.benchmarks.run import FULL, ONE, OURS, PACED, Run
from viking_ray.benchmarks.servers import Server
from viking_ray.benchmarks.sets import Set
from viking_ray.benchmarks.traffic import Traffic

from viking_ray.errors import FailedPrecondition
from viking_ray.models.loading import load_embedder

OPERATIONS = ("find", "search", "read", "ls", "grep")
CONNECTIONS = {ONE: 1, FULL: 64, PACED: 256}  # At a fixed rate, it is the most that may be open.
BATCH, TURNS = 16, 24
Importers = dict[str, Callable[[Set, bytes], object]]


def timed(run: Run, server: Server, traffic: Traffic, operation: str, load: str, **options: Any) -> dict[str, float]:
    """`find` has the whole window, and every other operation a third."""
    options = {"seconds": run.seconds / (1 if operation == "find" else 3)} | options
    spent = server.cpu_seconds()
    figures = drive(server.port, traffic.requests(server, operation), connections=CONNECTIONS[load], **options)
    return figures | {"cpu_ms": 1000 * (server.cpu_seconds() - spent) / figures["requests"]}


def measure(run: Run) -> None:
    traffic = Traffic(labelled := run.load(), run.seed)
    with run.scratch("serving") as scratch, servers.ours(run, scratch / "store", "static", {}) as server:
        with ExitStack() as stack:
            rivals = [stack.enter_context(servers.openviking(run, "static"))] if "openviking" in run.peers else []
            seconds = alone(run, labelled, traffic, [server, *rivals])
        importers: Importers = {"upload": server.add, "ingest": partial(_ingest, run, server, scratch)}
        beside_imports(run, labelled, traffic, server, importers, math.ceil(run.seconds / seconds))
    _against_the_model(run, labelled, traffic)
    _against_no_recording(run, labelled, traffic)


def alone(run: Run, labelled: Set, traffic: Traffic, contenders: list[Server]) -> float:
    """Returns the seconds that the first server takes to import the set."""

    def add(files: Set, turn: int) -> float:
        archive, seconds = files.zipped(), []
        for server in contenders:
            seconds.append(server.add(files, archive))
            server.settle()
            figures = {"seconds": seconds[-1], "memory_mib": server.memory_mib()}
            run.record("serving", "import until searchable", server.name, {turn: figures})
        return seconds[0]

    seconds = add(labelled, 0)
    for operation in OPERATIONS:
        able = traffic.check(contenders, operation)
        for load, turn, server in itertools.product((ONE, FULL), range(run.rounds), able):
            figures = timed(run, server, traffic, operation, load)
            run.record("serving", f"{operation}, {load}", server.name, {turn: figures})
    for turn in range(1, run.rounds):
        seconds = add(copy := labelled.copies(f"copy-{turn}"), turn)
        for server in contenders:
            server.call("rm", uri=copy.root, recursive=True)
    return seconds


def beside_imports(
    run: Run, labelled: Set, traffic: Traffic, server: Server, importers: Importers, copies: int
) -> None:
    """A load ends with its import, if not before. `find` at a fixed rate lasts for all of it, to meet each stage."""
    numbers = itertools.count()

    def record(traffic: Traffic, operation: str, load: str, system: str, turn: int, figures: dict[str, float]) -> None:
        run.record("serving", f"{operation}, {load}{'' if traffic.target else ', unscoped'}", system, {turn: figures})

    def during(
        importer: str, traffic: Traffic, operation: str, load: str, turn: int, size: int, **options: Any
    ) -> None:
        files = labelled.copies(f"bulk-{next(numbers)}", size)
        with ThreadPoolExecutor(1) as thread:
            job = thread.submit(importers[importer], files, files.zipped())
            figures = timed(run, server, traffic, operation, load, over=job.done, **options)
        if error := job.exception():  # It fails this row, and the others are still measured.
            print(f"The {importer} failed: {error}", file=sys.stderr)
            figures["errors"] += 1
        record(traffic, operation, load, f"{OURS} during {importer}", turn, figures)
        if not error:
            server.call("rm", uri=files.root, recursive=True)
        server.settle()

    def paced(traffic: Traffic, operation: str, turn: int) -> float:
        rate = timed(run, server, traffic, operation, FULL)["per_second"] / 3
        record(traffic, operation, PACED, OURS, turn, timed(run, server, traffic, operation, PACED, rate=rate))
        return rate

    server.settle()
    unscoped = Traffic(
        labelled, run.seed + 1, scoped=False
    )  # It must wait for an import's records; the other need not.
    for turn in range(run.rounds):
        for own, names in ((traffic, importers), (unscoped, ["upload"])):
            rate = paced(own, "find", turn)
            for importer in names:
                during(importer, own, "find", PACED, turn, copies, rate=rate, seconds=600)
    for operation in OPERATIONS:
        if operation != "find":
            during("upload", traffic, operation, PACED, 0, 1, rate=paced(traffic, operation, 0))
        during("upload", traffic, operation, FULL, 0, 1)


def _ingest(run: Run, server: Server, scratch: Path, files: Set, archive: bytes) -> None:
    (source := scratch / "bulk.zip").write_bytes(archive)
    options = [*servers.store_options(run, scratch / "store", "static"), f"--report={scratch}/report.parquet"]
    command = [servers.COMMAND, "ingest", str(source), f"--to={files.root}", *options]
    if (done := subprocess.run(command, capture_output=True, text=True, start_new_session=True)).returncode:
        raise FailedPrecondition(done.stderr[-500:])
    server.call("wait_processed")


def _against_the_model(run: Run, labelled: Set, traffic: Traffic) -> None:
    case = f"find, {FULL}, configured embedder"
    for name, overrides in [(OURS, dict[str, str]()), *run.variants().items()]:
        config = stores.imported(run, labelled, run.config(overrides).model_copy(update={"llm": None}))
        assert config.embedding
        bare: dict[str, Callable[[list[str]], object]] = {}
        if name == OURS:
            floor = peers.Floor(embedder := load_embedder(config.embedding, threads=1), stores.passages(config.data))
            bare = {"bare embedder": partial(embedder.embed, queries=True), floor.name: floor.nearest}
        with (
            run.scratch("serving") as scratch,  # A copy, since a server records some of its settings in its store.
            servers.ours(run, shutil.copytree(config.data, scratch / "store"), run.embedder, overrides, name) as server,
        ):
            traffic.check([server], "find")
            server.settle()
            for turn in range(run.rounds):
                run.record("serving", case, name, {turn: timed(run, server, traffic, "find", FULL)})
                for system, answer in bare.items():
                    run.record("serving", case, system, {turn: in_batches(answer, traffic.queries, BATCH, run.seconds)})


def _against_no_recording(run: Run, labelled: Set, traffic: Traffic) -> None:
    """A few in a hundred show only over many short turns, and two starts of one server can differ by as much."""
    systems = [(OURS, dict[str, str]()), ("without them", {"metrics": "false", "kept_searches": "0"})]
    for start in range(run.rounds):
        with run.scratch("serving") as scratch, ExitStack() as stack:
            pair = [
                stack.enter_context(servers.ours(run, scratch / name, "static", overrides, name))
                for name, overrides in (reversed(systems) if start % 2 else systems)
            ]
            for server in pair:
                server.add(labelled, labelled.zipped())
                server.settle()
            for turn in range(start * TURNS, (start + 1) * TURNS):
                for server in reversed(pair) if turn % 2 else pair:
                    figures = timed(run, server, traffic, "find", FULL, seconds=run.seconds / 3)
                    run.record("serving", f"find, {FULL}, metrics and kept searches", server.name, {turn: figures})
