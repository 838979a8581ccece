"""Models behind an OpenAI-compatible endpoint: what each kind sends, and how it reads the answer."""

import base64
import math
import re
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import httpx
import numpy as np
from numpy.typing import NDArray

from viking_ray.errors import FailedPrecondition, InvalidArgument
from viking_ray.models.endpoint import Endpoint, Request, get_token_count
from viking_ray.models.fingerprints import fingerprint
from viking_ray.models.kinds import Embedder, Prompt, Refused, Truncated, measured
from viking_ray.models.messages import image_part, messages
from viking_ray.models.spec import Model

_PATIENCE = 5.0  # Seconds, retries included, when someone is waiting.
_BLANK = "."  # Most endpoints refuse an empty input, and its batch with it.
_LIMIT_REASONS = re.compile(r"length|max_?(output_)?tokens|context_window", re.IGNORECASE)
_FILTER_REASONS = re.compile(r"content_filter|sensitive|safety|recitation|refusal|prohibited", re.IGNORECASE)
_FAILURE_REASONS = re.compile(r"error|abort|insufficient|repetition", re.IGNORECASE)
_MIN_CONTEXT_TOKENS = 500  # No server truncates a prompt to fewer tokens.
_MAX_BYTES_PER_TOKEN = 6  # English prose has about 4.5.


class _Completion(NamedTuple):
    text: str
    finish_reason: str  # Empty if the endpoint reports none.
    prompt_tokens: int  # 0 if the endpoint reports none, as for completion_tokens.
    completion_tokens: int


class HostedEmbedder(Embedder):
    def __init__(self, model: Model) -> None:
        self._endpoint = Endpoint(model)
        self._model, preset = self._endpoint.model, self._endpoint.preset
        if not preset.embeddings:
            raise InvalidArgument(f"{self._model.provider} has no embedding models. Choose another provider for them.")
        self._shape, self._width = preset.embeddings, model.dimensions
        self._query_prefix, self._passage_prefix = model.query_prefix or "", model.passage_prefix or ""
        self.fingerprint = fingerprint(model.model, model.dimensions, self._query_prefix, self._passage_prefix)
        self.batch_size = model.batch_size or min(preset.largest_batch, 32)
        self.sees_images = bool(preset.multimodal and (model.multimodal or re.search(preset.multimodal, model.model)))
        self._fuses = self.sees_images and self._shape == "volcengine"  # All of a request's inputs become one vector.
        self._largest_batch = 1 if self._fuses else min(preset.largest_batch, model.batch_size or preset.largest_batch)
        self._url = self._endpoint.url("/embeddings/multimodal" if self._fuses else "/embeddings")

    def embed(self, texts: Sequence[str], queries: bool = False) -> NDArray[np.float32]:
        prefix = self._query_prefix if queries else self._passage_prefix
        return self._embed([prefix + (text if text.strip() else _BLANK) for text in texts], queries)

    def embed_images(self, images: Sequence[bytes], queries: bool = False) -> NDArray[np.float32]:
        if not self.sees_images:
            raise FailedPrecondition(f"{self._model.name} does not embed images. Choose a multimodal embedder.")
        return self._embed(images, queries)

    @measured("embedding")
    def _embed(self, inputs: Sequence[str | bytes], queries: bool) -> NDArray[np.float32]:
        if not inputs:
            return np.empty((0, self._width or 0), np.float32)
        deadline = time.monotonic() + _PATIENCE if queries else math.inf
        trivial, size = self._request(["hello"], queries), self._largest_batch
        requests = [self._request(inputs[start : start + size], queries) for start in range(0, len(inputs), size)]
        return np.concatenate(
            self._endpoint.map(lambda request: self._endpoint.call(self._url, request, trivial, deadline), requests)
        )

    def _request(self, inputs: Sequence[str | bytes], queries: bool) -> Request[NDArray[np.float32]]:
        body: dict[str, Any] = {"input": [self._input(one) for one in inputs]}
        if self._model.dimensions:
            body["dimensions"] = self._model.dimensions
        if self._shape == "minimax":
            body = {"texts": body["input"], "type": "query" if queries else "db"}
        elif self._shape != "jina":
            body["encoding_format"] = "float"
        elif re.search("embeddings-v[3-9]", self._model.model):
            body["task"] = "retrieval.query" if queries else "retrieval.passage"
        return Request(body, lambda answer: self._read(answer, len(inputs)))

    def _input(self, one: str | bytes) -> Any:
        if not self.sees_images:
            return one
        if self._fuses:
            return {"type": "text", "text": one} if isinstance(one, str) else image_part(one)
        return {"text": one} if isinstance(one, str) else {"image": base64.b64encode(one).decode()}

    def _read(self, answer: Any, count: int) -> NDArray[np.float32]:
        if self._shape == "minimax":
            rows = answer["vectors"]
        else:
            items = answer["data"] if isinstance(answer["data"], list) else [answer["data"]]
            rows = [item["embedding"] for item in (_in_order(items) if any(i.get("index") for i in items) else items)]
        vectors = np.array(rows, np.float32)
        if vectors.ndim != 2 or len(vectors) != count or not vectors.size:
            raise ValueError(f"vectors of shape {vectors.shape} for {count} inputs")
        if not np.isfinite(vectors).all():
            raise ValueError("a vector holds NaN or infinity")
        self._width = self._width or vectors.shape[1]
        if vectors.shape[1] != self._width:
            raise FailedPrecondition(
                f"{self._model.name} gave vectors of {vectors.shape[1]} dimensions, not {self._width}. "
                f"Set dimensions to {vectors.shape[1]}, or choose a model that gives {self._width}."
            )
        return vectors


class HostedChat:
    def __init__(self, model: Model) -> None:
        self._endpoint = Endpoint(model)

    @measured("vlm")
    def complete(self, prompts: Sequence[Prompt]) -> list[str | Refused]:
        return self._endpoint.map(self._complete, prompts)

    def _complete(self, prompt: Prompt) -> str | Refused:
        try:
            completion = self._send_prompt(prompt)
            self._check_prompt_complete(prompt, completion.prompt_tokens)
            self._check_answer_complete(prompt, completion)
        except Refused as refusal:
            return refusal
        return completion.text

    def _send_prompt(self, prompt: Prompt) -> _Completion:
        trivial = self._request(Prompt("", "Say OK.", prompt.max_tokens, prompt.schema))
        return self._endpoint.call(self._endpoint.url("/chat/completions"), self._request(prompt), trivial)

    def _check_answer_complete(self, prompt: Prompt, completion: _Completion) -> None:
        name, reason = self._endpoint.model.name, completion.finish_reason
        if _LIMIT_REASONS.search(reason) or (not reason and completion.completion_tokens >= prompt.max_tokens):
            raise Truncated.at_limit(name, prompt.max_tokens)
        if _FILTER_REASONS.search(reason):
            raise Refused(f"{name} withheld all or part of its answer (finish_reason={reason}).")
        if _FAILURE_REASONS.search(reason):
            raise Truncated(f"{name} did not finish its answer (finish_reason={reason}).")

    def _check_prompt_complete(self, prompt: Prompt, prompt_tokens: int) -> None:
        """Raise Refused if the server dropped part of the prompt, as Ollama does with status 200.

        It then reports its context size, or half of it, as prompt_tokens. A count near a power of two, or too low
        for the prompt's length, is verified with a longer prompt: the count is unchanged only if both are truncated.
        """
        if prompt_tokens < _MIN_CONTEXT_TOKENS or not self._endpoint.preset.truncates_prompts:
            return
        near_power_of_two = abs(prompt_tokens - 2 ** round(math.log2(prompt_tokens))) <= 4
        too_low = prompt_tokens * _MAX_BYTES_PER_TOKEN < len((prompt.system + prompt.user).encode(errors="replace"))
        if not (near_power_of_two or too_low):
            return
        longer = prompt._replace(user=prompt.user + "\n1 2 3 4 5 6 7 8", max_tokens=1)
        if self._send_prompt(longer).prompt_tokens == prompt_tokens:
            raise Refused(
                f"{self._endpoint.model.name} read only {prompt_tokens} tokens of the prompt. Set context_tokens to "
                "the server's context size, or raise that size (OLLAMA_CONTEXT_LENGTH for Ollama)."
            )

    def _request(self, prompt: Prompt) -> Request[_Completion]:
        preset = self._endpoint.preset
        # The schema is in the text too: some endpoints accept response_format and ignore it.
        body: dict[str, Any] = {"messages": messages(prompt), preset.limit: prompt.max_tokens}
        if preset.temperature is not None:
            body["temperature"] = preset.temperature
        if prompt.schema and preset.json:
            body["response_format"] = {"type": preset.json}
            if preset.json == "json_schema":
                strict = prompt.schema.get("additionalProperties") is False  # OpenAI is strict with no other kind.
                body["response_format"]["json_schema"] = {"name": "answer", "schema": prompt.schema, "strict": strict}
        return Request(body, _read_completion)


class HostedReranker:
    def __init__(self, model: Model) -> None:
        self._endpoint = endpoint = Endpoint(model)
        base = endpoint.model.api_base
        if not endpoint.preset.rerank:
            raise InvalidArgument(f"{endpoint.model.provider} has no rerank models. Choose another provider for them.")
        if base.endswith(("rerank", "reranks")):
            self._url = base
        elif endpoint.preset.rerank == "dashscope":
            native = "/api/v1/services/rerank/text-rerank/text-rerank"
            path = native if re.search("gte-|-vl-", model.model) else "/compatible-api/v1/reranks"
            self._url = str(httpx.URL(base).join(path))
        else:
            self._url = endpoint.url("/rerank")

    @measured("rerank")
    def score(self, query: str, texts: Sequence[str]) -> list[float]:
        if not texts:
            return []
        request, trivial = self._request(query, texts), self._request("hello", ["hello"])
        return self._endpoint.call(self._url, request, trivial, time.monotonic() + _PATIENCE)

    def _request(self, query: str, texts: Sequence[str]) -> Request[list[float]]:
        body: dict[str, Any] = {"query": query, "documents": [text if text.strip() else _BLANK for text in texts]}
        count = {"top_n": len(texts)}
        body = {"input": body, "parameters": count} if self._url.endswith("/text-rerank") else body | count
        return Request(body, lambda answer: _scores(answer, len(texts)))


def _read_completion(answer: Any) -> _Completion:
    choice = answer["choices"][0]
    content = (choice.get("message") or {}).get("content") or ""  # A content filter leaves no message.
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    return _Completion(
        content,
        str(choice.get("finish_reason") or ""),
        get_token_count(answer, "prompt"),
        get_token_count(answer, "completion"),
    )


def _scores(answer: Any, count: int) -> list[float]:
    items = answer.get("data") or answer.get("output", answer)["results"]
    scores = [float(item["relevance_score"]) for item in _in_order(items)]
    if len(scores) != count or not all(map(math.isfinite, scores)):
        raise ValueError(f"not a score for each of {count} texts")
    return scores


def _in_order(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    by_index = {item.get("index") or 0: item for item in items}  # Gemini leaves out an index of 0.
    return [by_index[index] for index in range(len(items))]
