"""What the engine needs of each kind of model.

A model says why a call failed by the error's type: `Refused` is that input's fault, `Unavailable` an outage that will
pass, and `FailedPrecondition` a set-up that must be put right.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from viking_ray import metrics

P = ParamSpec("P")
R = TypeVar("R")


class Refused(Exception):
    """The model will not take this input, now or later."""


class Truncated(Refused):
    """The answer reached `Prompt.max_tokens` and is discarded. A retry with a higher limit may succeed."""

    @classmethod
    def at_limit(cls, model_name: str, max_tokens: int) -> "Truncated":
        return cls(
            f"{model_name} was cut off at the limit of {max_tokens} output tokens. "
            "Raise context_tokens, or reduce the model's reasoning in options."
        )


class Embedder:
    fingerprint: str  # Equal for two embedders exactly when their vectors can be compared.
    batch_size: int
    sees_images = False
    instant = False  # A query takes less time than handing it to a thread would.

    def embed(self, texts: Sequence[str], queries: bool = False) -> NDArray[np.float32]:
        """Someone is waiting for `queries`, so they are not retried for long."""
        raise NotImplementedError

    def embed_images(self, images: Sequence[bytes], queries: bool = False) -> NDArray[np.float32]:
        """JPEG or PNG."""
        raise NotImplementedError

    def fluency(self, text: str) -> float:
        """How far this text's vector can be trusted, from 0 to 1."""
        return 1.0


class Prompt(NamedTuple):
    system: str  # The same for many prompts, so that an engine computes it once.
    user: str
    max_tokens: int
    schema: dict[str, Any] | None = None  # Of the JSON answer. A model that cannot enforce it is only asked.
    image: bytes = b""  # JPEG or PNG.


class Chat(Protocol):
    def complete(self, prompts: Sequence[Prompt]) -> list[str | Refused]:
        """The model's complete raw text for each prompt. An answer that was cut off is `Truncated`, never a string."""


class Reranker(Protocol):
    def score(self, query: str, texts: Sequence[str]) -> list[float]:
        """Higher is better, on the model's own scale."""


@dataclass
class Usage:
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


_usage: ContextVar[Usage | None] = ContextVar("usage", default=None)
_model = ContextVar("model", default="vlm")  # The kind that is being called.


@contextmanager
def metered() -> Iterator[Usage]:
    """Adds up what the models that are called inside it report."""
    token = _usage.set(usage := Usage())
    try:
        yield usage
    finally:
        _usage.reset(token)


def measured(model: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """For a method that is one call to a model of this kind, as the metrics count them."""

    def decorate(call: Callable[P, R]) -> Callable[P, R]:
        @wraps(call)
        def run(*args: P.args, **options: P.kwargs) -> R:
            began, status, token = time.perf_counter(), "error", _model.set(model)
            try:
                made = call(*args, **options)
                refused = isinstance(made, list) and any(isinstance(each, Refused) for each in made)
                status = "refused" if refused else "ok"
                return made
            except Refused:
                status = "refused"
                raise
            finally:
                _model.reset(token)
                metrics.CALLS[model].add(1, status)
                metrics.CALL_SECONDS.observe(time.perf_counter() - began, model)

        return run

    return decorate


def report_tokens(count: int, direction: str = "input") -> None:
    """For the metrics alone. A self-hosted embedder or reranker spends none of an account's budget."""
    metrics.TOKENS.add(count, _model.get(), direction)


def report_call(input_tokens: int, output_tokens: int = 0) -> None:
    report_tokens(input_tokens)
    report_tokens(output_tokens, "output")
    if usage := _usage.get():
        usage.calls += 1
        usage.input_tokens += input_tokens
        usage.output_tokens += output_tokens
