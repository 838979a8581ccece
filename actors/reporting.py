"""Each process leaves a report in Ray's key-value store, once a second. The supervisor takes them and adds them up.

Only it writes the page that gateways serve, so no scrape sees less than an earlier one did. A process that is killed
takes with it the counts of its last second or two.
"""

import logging
import pickle
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import psutil
import ray
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_list, _internal_kv_put
from viking_ray.actors.cluster import NAMESPACE

from viking_ray import metrics
from viking_ray.metrics import Figure, Series

REPORT_SECONDS = 1
SILENT_SECONDS = 15  # After which a process's readings no longer count.
AILING_SECONDS = 30  # For which an error makes its part unhealthy. A stage in trouble tries again more often.
_REPORTS, _PAGE = "reports/", "metrics"
log = logging.getLogger(__name__)


class Report(NamedTuple):
    process: str
    counts: Counter[Series]
    readings: list[Figure]


class Reporter:
    def __init__(self, role: str, enabled: bool, read: Callable[[], Iterable[Figure]] = tuple) -> None:
        """The catalog and the worker go by their roles, so that after a restart they are not there twice."""
        self._role, self._read, self._unsent = role, read, Counter[Series]()
        self._process = role if role in ("catalog", "worker") else uuid.uuid4().hex
        self._closed, self._thread = threading.Event(), threading.Thread(target=self._keep_reporting, daemon=True)
        metrics.recording = enabled
        if enabled:
            self._thread.start()

    def close(self) -> None:
        """Before an orderly end, which then loses no count."""
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()
            self._send(f"{self._process}/last", [])

    def _keep_reporting(self) -> None:
        process = psutil.Process()
        while not self._closed.wait(REPORT_SECONDS):
            try:
                own = [metrics.PROCESSES.at(1, self._role), metrics.MEMORY.at(process.memory_info().rss, self._role)]
                self._send(self._process, [*own, *self._read()])
            except Exception:
                log.exception("A report of metrics was not made")

    def _send(self, key: str, readings: list[Figure]) -> None:
        self._unsent.update(metrics.take())
        report = pickle.dumps(Report(self._process, self._unsent, readings))
        # While the last one has not been taken, the counts wait here.
        if not _internal_kv_put(_REPORTS + key, report, overwrite=False, namespace=NAMESPACE):
            self._unsent = Counter()


class Gatherer:
    def __init__(self) -> None:
        self._totals, self._due = Counter[Series](), 0.0
        self._readings: dict[str, tuple[float, list[Figure]]] = {}  # By process, with when they came.
        self._ailing: dict[str, float] = {}  # Until when each part is.

    def step(self, replicas: list[int]) -> None:
        """`replicas` are the warm ones of each group."""
        from viking_ray.exposition import Page  # No other process needs Prometheus's library.

        now = time.monotonic()
        for key in sorted(_internal_kv_list(_REPORTS, namespace=NAMESPACE)):
            report: Report = pickle.loads(_internal_kv_get(key, namespace=NAMESPACE))
            _internal_kv_del(key, namespace=NAMESPACE)
            self._totals.update(report.counts)
            self._readings[report.process] = now, report.readings
            for name, labels, _ in report.counts:
                if name == metrics.STORAGE_ERRORS.name or labels == ("error",):
                    self._ailing["models" if labels == ("error",) else "filesystem"] = now + AILING_SECONDS
        if now >= self._due:
            self._due = now + REPORT_SECONDS
            self._readings = {name: last for name, last in self._readings.items() if now < last[0] + SILENT_SECONDS}
            readings = (figure for _, figures in self._readings.values() for figure in figures)
            page = Page([*self._totals.items(), *readings, *self._overview(replicas, now)])
            _internal_kv_put(_PAGE, page.text(), namespace=NAMESPACE)

    def _overview(self, replicas: list[int], now: float) -> Iterator[Figure]:
        """Health is told from what has happened. A probe each second would cost a hosted model's fee."""
        health = {"catalog": "catalog" in self._readings, "queue": "worker" in self._readings}
        health |= {"vikingdb": all(replicas)}
        health |= {part: now >= self._ailing.get(part, 0) for part in ("filesystem", "models")}
        yield from (metrics.HEALTH.at(healthy, part) for part, healthy in health.items())
        yield metrics.READINESS.at(health["catalog"] and health["vikingdb"] and health["filesystem"])
        yield from (metrics.REPLICAS.at(count, str(group)) for group, count in enumerate(replicas))
        gpus = ray.cluster_resources().get("GPU", 0)
        free = gpus and ray.available_resources().get("GPU", 0)
        yield from (metrics.GPUS.at(gpus - free, "held"), metrics.GPUS.at(free, "free"))
        yield metrics.GATHERED.at(time.time())


def page() -> bytes:
    return _internal_kv_get(_PAGE, namespace=NAMESPACE) or b""
