"""The gauges of an actor that hosts a model."""

from collections.abc import Iterator
from contextlib import suppress

import ray

from viking_ray import metrics
from viking_ray.metrics import Figure


def read_gpus() -> Iterator[Figure]:
    """Those of this machine, if the actor holds one, and they are NVIDIA's."""
    if not ray.get_runtime_context().get_accelerator_ids().get("GPU"):
        return
    from ray._private.thirdparty import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()  # It only counts its callers, after the first.
        for device in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
            name, memory = pynvml.nvmlDeviceGetUUID(device), pynvml.nvmlDeviceGetMemoryInfo(device)
            yield metrics.GPU_MEMORY.at(memory.used / memory.total, name)
            yield metrics.GPU_BUSY.at(pynvml.nvmlDeviceGetUtilizationRates(device).gpu / 100, name)
