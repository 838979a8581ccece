"""The pools of one process, which its accounts share."""

import os
from collections.abc import Callable
from functools import partial

from viking_ray.config import Config
from viking_ray.models.choosing import matching
from viking_ray.models.loading import load_chat, load_embedder
from viking_ray.models.spec import Model
from viking_ray.store.records import UseModel
from viking_ray.work.pool import Load, LocalPool, Pool

MakePool = Callable[[Load, Model], Pool | None]  # None for a model that runs in this process.


class Models:
    def __init__(self, config: Config, remote: MakePool = lambda load, spec: None, bulk: bool = False) -> None:
        """A `bulk` job has its pools to itself, and keeps no place free for small writes."""
        self._config, self._remote, self._bulk = config, remote, bulk
        self._embedders: dict[str, tuple[Pool, int]] = {}
        self.llm = self._chat(config.llm)
        self.vision = self.llm if config.vision == config.llm else self._chat(config.vision)

    def embedder(self, model: UseModel) -> tuple[Pool, int]:
        """With its batch size."""
        if model.fingerprint not in self._embedders:
            spec = matching(self._config, model)
            here = partial(load_embedder, threads=min(os.cpu_count() or 1, 4))
            remote = self._remote(load_embedder, spec)
            # A batch in this process is short, since a small write may be waiting. One that travels must be worth it.
            batch_size = spec.batch_size or load_embedder(spec).batch_size * (8 if remote else 1)
            self._embedders[model.fingerprint] = self._shared(remote or LocalPool(here, spec)), batch_size
        return self._embedders[model.fingerprint]

    def close(self) -> None:
        for pool in filter(None, {self.llm, self.vision, *(pool for pool, _ in self._embedders.values())}):
            pool.close()

    def _chat(self, spec: Model | None) -> Pool | None:
        return self._shared(self._remote(load_chat, spec) or LocalPool(load_chat, spec)) if spec else None

    def _shared(self, pool: Pool) -> Pool:
        pool.spare = int(pool.depth > 2 and not self._bulk)
        return pool
