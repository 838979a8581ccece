"""One run: what was asked for, and the folder of its results.

Every figure is a row: a case, a system, a measure, and the query or round that is its sample. Each section has a
Parquet file of them, which is written again whenever it grows.
"""

import itertools
import json
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import psutil
from viking_ray.benchmarks import sets

from viking_ray.config import Config, load_config
from viking_ray.errors import InvalidArgument
from viking_ray.models.spec import Model

OURS = "viking-ray"
RERANKED, SUMMARISED = f"{OURS}, reranked", f"{OURS}, LLM summaries"
ONE, FULL, PACED = "one connection", "64 connections", "a third of full load"
SECTIONS = ("quality", "memory", "serving", "ingestion", "scale")
KEY = ["section", "case", "system", "measure"]
Overrides = Mapping[str, str]


@dataclass(frozen=True)
class Run:
    """The options of `viking-ray bench`."""

    folder: Path
    work: Path
    out: Path
    config_file: str | None
    embedder: str | None
    sweeps: Sequence[str]
    timed: str | None
    peers: Sequence[str]
    openviking: Path | None
    queries: int | None
    rounds: int
    seconds: float
    files: Sequence[int]
    llm_workers: Sequence[int]
    passages: Sequence[int]
    layouts: Sequence[tuple[int, int]]
    seed: int
    answerer: str | None = None
    judge: str | None = None

    def load(self, name: str | None = None) -> sets.Set:
        """By default, the set that timings are taken on."""
        found = sets.folders(self.folder)
        name = name or self.timed or ("swebench-django" if "swebench-django" in found else next(iter(found)))
        if name not in found:
            raise InvalidArgument(f"{self.folder} has no set {name}. Name one of {', '.join(found)}.")
        return sets.load(found[name], self.work / "downloads")

    def variants(self) -> dict[str, Overrides]:
        """By system: every combination of the swept values."""
        choices = []
        for key, _, values in (sweep.partition("=") for sweep in self.sweeps):
            if key.partition(".")[0] not in Config.model_fields or not values:
                raise InvalidArgument(f"--set {key} needs a key of the configuration, then =VALUE,VALUE.")
            choices.append([(key, value) for value in values.split(",")])
        return {" ".join(map("=".join, each)): dict(each) for each in itertools.product(*choices) if each}

    def config(self, overrides: Overrides, embedder: str | None = None) -> Config:
        with patch.dict(os.environ, environment(overrides)):
            return load_config(self.config_file, embedder or self.embedder)

    def examiners(self) -> list[Model]:
        """The model that answers from context and the one that judges it, or neither."""
        models = [load_config(file, None).llm for file in (self.answerer, self.judge) if file]
        if len(models) == 1 or None in models:
            raise InvalidArgument("--answerer and --judge go together, and each names a configuration with [llm].")
        return list(filter(None, models))

    @contextmanager
    def scratch(self, name: str) -> Iterator[Path]:
        shutil.rmtree(folder := self.work / "scratch" / name, ignore_errors=True)
        folder.mkdir(parents=True)
        yield folder
        shutil.rmtree(folder)  # After a failure, its logs stay.

    def record(self, section: str, case: str, system: str, samples: Mapping[Any, Mapping[str, float]]) -> None:
        rows = [
            (section, case, system, measure, str(sample), float(value))
            for sample, figures in samples.items()
            for measure, value in figures.items()
        ]
        table, file = pd.DataFrame(rows, columns=[*KEY, "sample", "value"]), self.out / f"{section}.parquet"
        table = pd.concat([pd.read_parquet(file), table]) if file.exists() else table
        table.to_parquet(draft := file.with_suffix(".draft"), index=False)
        draft.replace(file)
        means = pd.DataFrame(samples.values()).mean().items()
        print(f"{case}, {system}:", *(f"{name}={value:.4g}" for name, value in means), file=sys.stderr)

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        """It replaces the same section of an earlier run."""
        for folder in (self.out, self.work):
            folder.mkdir(parents=True, exist_ok=True)
        (self.out / f"{name}.parquet").unlink(missing_ok=True)
        about = {
            "commit": _commit(),
            "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "machine": _machine(),
            "seed": self.seed,
            "options": asdict(self),
            "configuration": self.config({}).model_dump(mode="json"),
            "variables": sorted(name for name in os.environ if name.startswith("VIKING_RAY_")),
            "versions": {each: version(each) for each in ("viking-ray", "ray", "usearch", "bm25s", "lancedb")},
            "finished": False,
        }
        started = time.perf_counter()
        try:
            yield
            about["finished"] = True
        finally:
            about["seconds"] = round(time.perf_counter() - started)
            if (file := self.out / f"{name}.parquet").exists():
                summary = (
                    pd.read_parquet(file).groupby(KEY[1:], sort=False).value.agg(["count", "mean", "sem", "median"])
                )
                about["figures"] = json.loads(summary.reset_index().to_json(orient="records"))
            (self.out / f"{name}.json").write_text(json.dumps(about, indent=1, default=str))


def environment(overrides: Overrides) -> dict[str, str]:
    return {"VIKING_RAY_" + key.upper().replace(".", "__"): value for key, value in overrides.items()}


@contextmanager
def processes(count: int) -> Iterator[ProcessPoolExecutor]:
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C does not wait for the queue.


def read(out: Path) -> pd.DataFrame:
    if not (files := [file for name in SECTIONS if (file := out / f"{name}.parquet").exists()]):
        raise InvalidArgument(f"{out} holds no results. Name the --out folder of a run.")
    return pd.concat(map(pd.read_parquet, files), ignore_index=True)


def _commit() -> str:
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty", "--exclude=*"]
    return (shutil.which("git") and subprocess.run(command, capture_output=True, text=True).stdout.strip()) or "unknown"


def _machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if psutil.LINUX else []
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    memory = round(psutil.virtual_memory().total / 2**30)
    return {
        "cpu": cpu,
        "cores": os.cpu_count(),
        "memory_gib": memory,
        "system": platform.platform(),
        "load": os.getloadavg()[0],
    }
