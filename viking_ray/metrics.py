"""Every metric, and what this process has counted since it last reported. docs/monitoring.md describes them.

Counts leave a process as increments, so the cluster's totals outlive it. A gauge is read when a report is made.
No label may hold a caller's text.
"""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)  # In seconds.
VALUE = -1  # In place of a bucket's number: a counter's or a gauge's value, or a histogram's sum.
Series = tuple[str, tuple[str, ...], int]  # A metric's name, the values of its labels, and the bucket.
Figure = tuple[Series, float]
METRICS: list["Metric"] = []
recording = False  # Until someone will take the counts.
_counts, _counting = defaultdict[Series, float](float), threading.Lock()


class Metric:
    def __init__(
        self, kind: Literal["counter", "gauge", "histogram"], name: str, help: str, /, **labels: Sequence[str]
    ) -> None:
        """Each label comes with the values that it is known to take, whose series start at zero."""
        self.kind, self.name, self.help, self.labels = kind, name, help, labels
        self.merge: Callable[[Iterable[float]], float] = sum  # A gauge's readings, from several processes.
        METRICS.append(self)

    def largest(self) -> "Metric":
        """For a gauge of something that several processes see."""
        self.merge = max
        return self

    def add(self, amount: float, *labels: str) -> None:
        if recording:
            with _counting:
                _counts[self.name, labels, VALUE] += amount

    def observe(self, seconds: float, *labels: str) -> None:
        if recording:
            with _counting:
                _counts[self.name, labels, VALUE] += seconds
                _counts[self.name, labels, bisect_left(BUCKETS, seconds)] += 1

    def at(self, value: float, *labels: str) -> Figure:
        return (self.name, labels, VALUE), value


def take() -> dict[Series, float]:
    with _counting:
        taken = dict(_counts)
        _counts.clear()
    return taken


_MODELS, _OUTCOMES = ("embedding", "vlm", "rerank"), ("ok", "refused", "error")
_QUEUES, _KINDS = ("embedding", "summarising", "describing", "extracting"), ("get", "put", "list", "delete")

REQUESTS = Metric("counter", "openviking_http_requests_total", "Requests that ended.", route=(), method=(), status=())
REQUEST_SECONDS = Metric("histogram", "openviking_http_request_duration_seconds", "Their time.", route=(), method=())
IN_FLIGHT = Metric("gauge", "openviking_http_inflight_requests", "Requests that are being answered.")

RETRIEVALS = Metric("counter", "openviking_retrieval_requests_total", "Queries of the index.")
EMPTY = Metric("counter", "viking_ray_retrieval_empty_total", "Queries that found nothing.")
STAGE_SECONDS = Metric("histogram", "viking_ray_retrieval_stage_duration_seconds", "A query's stages.", stage=())

PENDING = Metric("gauge", "openviking_queue_pending", "Entries and commits that await a model.", queue=_QUEUES)
GIVEN_UP = Metric("gauge", "viking_ray_queue_failed", "Entries that a model failed on.", queue=_QUEUES[:3])
FAILED_TASKS = Metric("gauge", "openviking_task_failed", "Failed tasks that are still remembered.")

CALLS = {
    "embedding": Metric("counter", "openviking_embedding_calls_total", "Batches embedded.", status=_OUTCOMES),
    "vlm": Metric("counter", "openviking_vlm_calls_total", "Calls to the LLM or the vision model.", status=_OUTCOMES),
    "rerank": Metric("counter", "viking_ray_rerank_calls_total", "Calls to the reranker.", status=_OUTCOMES),
}
CALL_SECONDS = Metric("histogram", "viking_ray_model_call_duration_seconds", "The time of a model's calls.", model=())
TOKENS = Metric("counter", "viking_ray_model_tokens_total", "Tokens.", model=_MODELS, direction=("input", "output"))

GPUS = Metric("gauge", "viking_ray_gpus", "The Ray cluster's GPUs.", state=("held", "free"))
GPU_BUSY = Metric("gauge", "viking_ray_gpu_utilization_ratio", "The share of time that a GPU worked.", gpu=()).largest()
GPU_MEMORY = Metric("gauge", "viking_ray_gpu_memory_ratio", "The share of a GPU's memory in use.", gpu=()).largest()

STORAGE_SECONDS = Metric("histogram", "viking_ray_storage_request_duration_seconds", "Each attempt.", kind=_KINDS)
STORAGE_ERRORS = Metric("counter", "viking_ray_storage_errors_total", "Failures that outlasted retries.", kind=_KINDS)

PASSAGES = Metric("gauge", "viking_ray_shard_passages", "Passages that a group of shards holds.", group=()).largest()
LAG = Metric("gauge", "viking_ray_shard_lag_seconds", "How long a replica has been behind the log.", group=()).largest()
REPLICAS = Metric("gauge", "viking_ray_shard_replicas", "A group's warm replicas.", group=())

PROCESSES = Metric("gauge", "viking_ray_processes", "Processes that report.", role=("gateway", "catalog", "worker"))
MEMORY = Metric("gauge", "viking_ray_memory_bytes", "Their resident memory.", role=())
HEALTH = Metric("gauge", "openviking_component_health", "1 while a part is healthy.", component=())
READINESS = Metric("gauge", "openviking_service_readiness", "1 while reads, writes and searches can be served.")
GATHERED = Metric("gauge", "viking_ray_gathered_timestamp_seconds", "When these figures were put together.")
