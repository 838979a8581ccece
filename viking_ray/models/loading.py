"""From a model's description to the class that runs it. Each is imported only when it is used."""

import pkgutil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from viking_ray.errors import FailedPrecondition
from viking_ray.models.kinds import Chat, Embedder, Reranker, measured
from viking_ray.models.minilm import MiniLM
from viking_ray.models.spec import BUILT_IN, Model
from viking_ray.models.static import Static

DEFAULT_EMBEDDER = "minilm"
_CHAT_BATCHES = {"vllm": 128, "transformers": 8}


def load_embedder(spec: Model, threads: int = 1) -> Embedder:
    if spec.provider in BUILT_IN:
        model = MiniLM(spec.model, threads)
        return Static(model) if spec.provider == "static" else model
    return _load(spec, "hosted:HostedEmbedder" if spec.hosted else "torch_models:TransformersEmbedder")


def load_chat(spec: Model) -> Chat:
    if spec.provider == "python":
        try:
            chat = pkgutil.resolve_name(spec.model)(spec)
            chat.complete = measured("vlm")(chat.complete)
            return chat
        except (ImportError, AttributeError, ValueError) as error:
            raise FailedPrecondition(f"Cannot load {spec.model}: {error}. Name it as package.module:Class.") from None
    own = "vllm_engine:VllmChat" if spec.provider == "vllm" else "torch_models:TransformersChat"
    return _load(spec, "hosted:HostedChat" if spec.hosted else own)


def load_reranker(spec: Model) -> Reranker:
    return _load(spec, "hosted:HostedReranker" if spec.hosted else "torch_models:TransformersReranker")


def chat_batch_size(spec: Model) -> int:
    """An endpoint takes one prompt a request."""
    return 1 if spec.hosted else spec.batch_size or _CHAT_BATCHES.get(spec.provider, 16)


def quantise(vectors: NDArray[np.float32]) -> NDArray[np.int8]:
    """Each vector stretched to fill int8. Only its direction matters."""
    scale = 127 / np.abs(vectors).max(axis=1, keepdims=True, initial=1e-12)
    return np.rint(vectors * scale).astype(np.int8)


def _load(spec: Model, name: str) -> Any:
    return pkgutil.resolve_name(f"viking_ray.models.{name}")(spec)
