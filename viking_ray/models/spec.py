"""A model as the configuration describes it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, SecretStr

BUILT_IN = ("minilm", "static")
SELF_HOSTED = (*BUILT_IN, "transformers", "vllm", "python")


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    provider: str = ""  # One of SELF_HOSTED, or a preset. Empty: inferred from the model's name.
    model: str = ""  # Its name at the provider or on the Hugging Face hub, or a folder.
    options: dict[str, Any] = {}  # Passed through: to vLLM's LLM(), to from_pretrained(), or in each request's body.
    batch_size: int | None = Field(default=None, ge=1)
    context_tokens: int = Field(default=8192, ge=1024)  # What a prompt and its answer may take together.

    # For an embedder.
    dimensions: int | None = Field(default=None, ge=1)
    query_prefix: str | None = None
    passage_prefix: str | None = None
    multimodal: bool = False

    # For an endpoint.
    api_base: str = ""
    api_key: SecretStr = SecretStr("")
    api_version: str = ""
    headers: dict[str, SecretStr] = {}
    omit: tuple[str, ...] = ()  # Fields that are removed from each request's body.
    concurrency: int = Field(default=8, ge=1, le=1024)
    timeout: float = Field(default=120, gt=0)
    retries: int = Field(default=3, ge=0)

    # For a self-hosted model on Ray. By default, from what the cluster has.
    workers: int | None = Field(default=None, ge=1)
    gpus: float | None = Field(default=None, ge=0)  # For each worker or replica.
    replicas: int = Field(default=0, ge=0)  # Of an embedder's or reranker's own deployment. 0: in each gateway.

    @property
    def name(self) -> str:
        return ":".join(filter(None, (self.provider, self.model)))

    @property
    def hosted(self) -> bool:
        return self.provider not in SELF_HOSTED


def model_named(name: str) -> Model:
    """From `provider:model`, a built-in embedder, or a model's name alone."""
    provider, colon, model = name.partition(":")
    return Model(provider=provider, model=model) if colon or name in BUILT_IN else Model(model=name)
