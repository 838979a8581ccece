"""Which embedder a store gets, and how a process finds the one that the store names."""

import os
from collections.abc import Iterator

from viking_ray.config import Config, load_config
from viking_ray.errors import FailedPrecondition
from viking_ray.models.loading import DEFAULT_EMBEDDER, load_embedder
from viking_ray.models.spec import Model, model_named
from viking_ray.store.records import UseModel


def choose(config: Config, stored: UseModel | None) -> tuple[Model, UseModel]:
    """The configured embedder, else the store's, else the default."""
    spec = config.embedding or (matching(config, stored) if stored else model_named(DEFAULT_EMBEDDER))
    if not spec.hosted and os.path.isdir(folder := os.path.expanduser(spec.model)):
        spec = spec.model_copy(update={"model": os.path.abspath(folder)})
    return spec, UseModel(spec.name, load_embedder(spec).fingerprint)


def matching(config: Config, model: UseModel) -> Model:
    for spec in _candidates(config, model):
        if spec and load_embedder(spec).fingerprint == model.fingerprint:
            return spec
    raise FailedPrecondition(
        f"This store is embedded with {model.name} ({model.fingerprint}), which is not configured. Put it in the "
        "[embedding] section of the file that --config names, or run `viking-ray reindex` with another."
    )


def _candidates(config: Config, model: UseModel) -> Iterator[Model | None]:
    yield config.embedding
    if config.file:  # A reindex may have changed the model while this process ran.
        later = load_config(config.file).embedding
        yield later and later.model_copy(update={"replicas": 0})  # A shared deployment still holds the earlier one.
    if not (named := model_named(model.name)).hosted:  # A store does not say where its endpoint is.
        yield named


def check_width(model: UseModel, stored: int | None, width: int) -> None:
    if stored and width and width != stored:
        raise FailedPrecondition(
            f"{model.name} now gives vectors of {width} values, and the store's have {stored}. Put the earlier model "
            "back, or set its dimensions and run `viking-ray reindex`."
        )
