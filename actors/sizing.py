"""Where each model runs, and how the cluster's GPUs are shared, unless the configuration says."""

import math

import ray
from viking_ray.actors.pool import ActorPool

from viking_ray.config import Config
from viking_ray.models.spec import BUILT_IN, Model
from viking_ray.work.pool import Load, LocalPool, Pool


def pool_for(config: Config, load: Load, spec: Model, bulk: bool, most: int | None = None) -> Pool | None:
    """None for what is best run in the calling process. A server keeps its embedder there, warm for small writes."""
    embeds = spec not in (config.llm, config.vision)
    if embeds and spec.replicas and not bulk:
        from viking_ray.actors.shared import SharedEmbedder  # Only then does a worker need Serve.

        return LocalPool(SharedEmbedder, spec)
    if spec.hosted or (embeds and not (spec.workers or spec.gpus) and (spec.provider == "static" or not bulk)):
        return None
    resources = ray.cluster_resources()
    workers, gpus = size(config, spec, resources.get("GPU", 0), resources.get("CPU", 1))
    return ActorPool(load, spec.model_copy(update={"gpus": gpus}), most or workers)


def size(config: Config, spec: Model, gpus: float, cpus: float) -> tuple[int, float]:
    """How many workers, and the GPUs of each. The last of embedder, vision model and LLM takes those that are left."""
    if spec.provider in BUILT_IN:
        return spec.workers or int(cpus), 0
    if spec.gpus == 0 or (not gpus and spec.gpus is None):
        return spec.workers or 1, 0
    chats = [config.vision, *[config.llm] * (config.llm != config.vision)]
    sharing = [m for m in [*[config.embedding] * (spec in chats), *chats] if m and _wants_gpus(m) and m != spec]

    def each(model: Model) -> float:
        if model.gpus is not None or "tensor_parallel_size" in model.options:
            return model.gpus or model.options["tensor_parallel_size"]
        if gpus > len(sharing):
            return 1
        # With too few to go round they share, since a model that waited for another's GPU would hold up the job.
        return 0.9 / sum(bool(chat and _wants_gpus(chat)) for chat in chats) if model in chats else 0.1

    last = not any(model in chats[chats.index(spec) if spec in chats else 0 :] for model in sharing)
    left = gpus - math.ceil(sum((model.workers or 1) * each(model) for model in sharing))
    return spec.workers or (max(int(left / math.ceil(each(spec))), 1) if last else 1), each(spec)


def _wants_gpus(model: Model) -> bool:
    return not model.hosted and model.provider not in BUILT_IN and model.gpus != 0
