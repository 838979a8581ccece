"""Why a self-hosted model did not load, and what to do about it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from viking_ray.errors import FailedPrecondition
from viking_ray.models.spec import Model


def require(extra: str, *modules: str) -> None:
    """Imports nothing: that would take seconds."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise FailedPrecondition(
            f"The provider {extra} needs {missing[0]}, which is not installed. "
            f"Run `pip install '.[{extra}]'` in the viking-ray checkout, on every machine that runs the model."
        )


@contextmanager
def loading(model: Model) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The libraries raise every kind, and none of them will pass by itself.
        cause = " ".join(str(error).split())
        if key := model.api_key.get_secret_value():
            cause = cause.replace(key, "***")
        raise FailedPrecondition(
            f"{model.name} could not be loaded ({type(error).__name__}: {cause[:600]}). Check that model is a folder "
            "or a name on the Hugging Face hub, that HF_TOKEN or api_key is set if it is gated, that options are "
            "right, and that the model and context_tokens fit in memory."
        ) from None
