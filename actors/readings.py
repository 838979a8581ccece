"""The gauges of the shards and the worker. They look only at accounts that are in memory, and take no lock."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator

from viking_ray import metrics
from viking_ray.hosts import LocalHost
from viking_ray.index.shards import Shards
from viking_ray.metrics import Figure
from viking_ray.work.stage import Stage
from viking_ray.work.worker import Worker


def of_shards(host: LocalHost[Shards], group: int) -> Iterator[Figure]:
    accounts, now = host.roles.values(), time.monotonic()
    passages = sum(int(each.sizes.sum(where=each.live)) for shards in accounts for each in shards.files.segments)
    yield metrics.PASSAGES.at(passages, str(group))
    yield metrics.LAG.at(now - min([now, *(shards.behind_since for shards in accounts)]), str(group))


def of_worker(host: LocalHost[Worker]) -> Iterator[Figure]:
    workers = host.roles.values()
    yield from of_stages(stage for worker in workers for stage in worker.stages)
    yield metrics.PENDING.at(sum(len(worker.state.extractions) for worker in workers), "extracting")
    yield metrics.FAILED_TASKS.at(
        sum(task.status == "failed" for each in workers for task in each.state.tasks.values())
    )


def of_stages(stages: Iterable[Stage]) -> Iterator[Figure]:
    pending, failed = Counter[str](), Counter[str]()
    for stage in stages:
        pending[stage.activity] += stage.waiting
        failed[stage.activity] += len(stage.failed)
    yield from (metrics.PENDING.at(count, queue) for queue, count in pending.items())
    yield from (metrics.GIVEN_UP.at(count, queue) for queue, count in failed.items())
