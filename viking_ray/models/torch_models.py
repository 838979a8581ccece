"""Models that transformers runs in this process, on a GPU if there is one. Weights are loaded at the first call."""

import io
import os
import re
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from viking_ray import tokens
from viking_ray.errors import FailedPrecondition
from viking_ray.models.fingerprints import fingerprint
from viking_ray.models.kinds import Embedder, Prompt, Refused, Truncated, measured, report_call, report_tokens
from viking_ray.models.messages import encodable, messages
from viking_ray.models.spec import Model
from viking_ray.models.starting import loading, require

_E5 = re.compile(r"\be5-(small|base|large)(?!.*instruct)", re.IGNORECASE)  # Its files do not name its prefixes.


class _Torch:
    def __init__(self, model: Model, batch_size: int) -> None:
        require("transformers", "torch", "transformers", "sentence_transformers")
        self.batch_size = model.batch_size or batch_size
        self._model, self._path = model, os.path.expanduser(model.model)
        self._lock = threading.Lock()  # A tokenizer is not thread-safe, and a device gains nothing from two callers.
        self._options = dict(model.options)
        self._hub = {  # These apply to each of the model's files, the other options to its weights.
            "token": model.api_key.get_secret_value() or None,
            "revision": self._options.pop("revision", None),
            "trust_remote_code": self._options.pop("trust_remote_code", False),
        }

    def _placement(self) -> tuple[str, dict[str, Any]]:
        """The device, and the options for the weights."""
        import torch

        if self._model.gpus == 0 or not torch.cuda.is_available():
            return "cpu", {"dtype": torch.float32} | self._options
        # Some models overflow float16.
        half = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        return "cuda", {"dtype": half} | self._options

    def _load_encoder(self, kind: str) -> Any:
        with loading(self._model):
            import sentence_transformers

            device, options = self._placement()
            return getattr(sentence_transformers, kind)(self._path, device=device, model_kwargs=options, **self._hub)


class TransformersEmbedder(_Torch, Embedder):
    """Pooling, the longest input and any prefixes that the configuration leaves open come from the model's files."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, batch_size=64)
        query, passage = ("query: ", "passage: ") if _E5.search(model.model) else (None, None)
        self._query_prefix = query if model.query_prefix is None else model.query_prefix
        self._passage_prefix = passage if model.passage_prefix is None else model.passage_prefix
        self.fingerprint = fingerprint(
            model.model, model.dimensions, self._query_prefix, self._passage_prefix, self._hub["revision"]
        )

    @measured("embedding")
    def embed(self, texts: Sequence[str], queries: bool = False) -> NDArray[np.float32]:
        wanted = self._model.dimensions
        if not texts:
            return np.empty((0, wanted or 0), np.float32)
        with self._lock:
            encode = self._encoder.encode_query if queries else self._encoder.encode_document
            prefix = self._query_prefix if queries else self._passage_prefix
            inputs = [encodable(text) for text in texts]
            report_tokens(sum(map(tokens.count, inputs)))
            vectors = encode(inputs, prompt=prefix, batch_size=self.batch_size, show_progress_bar=False)
        if wanted and vectors.shape[1] < wanted:
            raise FailedPrecondition(
                f"{self._model.name} gives vectors of {vectors.shape[1]} dimensions, not {wanted}. Remove dimensions."
            )
        if not np.isfinite(vectors).all():
            raise Refused(f"{self._model.name} gave a vector that holds NaN. Set dtype to float32 in options.")
        return vectors[:, :wanted].astype(np.float32)

    @cached_property
    def _encoder(self) -> Any:
        return self._load_encoder("SentenceTransformer")


class TransformersReranker(_Torch):
    def __init__(self, model: Model) -> None:
        super().__init__(model, batch_size=32)

    def score(self, query: str, texts: Sequence[str]) -> list[float]:
        return self.score_pairs([(query, text) for text in texts])

    @measured("rerank")
    def score_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        if not pairs:
            return []
        with self._lock:
            pairs = [(encodable(query), encodable(text)) for query, text in pairs]
            report_tokens(sum(tokens.count(query + text) for query, text in pairs))
            return self._encoder.predict(pairs, batch_size=self.batch_size, show_progress_bar=False).tolist()

    @cached_property
    def _encoder(self) -> Any:
        return self._load_encoder("CrossEncoder")


class TransformersChat(_Torch):
    """Greedy generation. A schema is asked for, not enforced."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, batch_size=8)

    @measured("vlm")
    def complete(self, prompts: Sequence[Prompt]) -> list[str | Refused]:
        answers: dict[int, str | Refused] = {}
        groups: dict[tuple[int, bool], list[int]] = {}  # A run has one limit, and images for all or for none.
        with self._lock:
            for index, prompt in enumerate(prompts):
                if refusal := self._check(prompt):
                    answers[index] = refusal
                else:
                    groups.setdefault((prompt.max_tokens, bool(prompt.image)), []).append(index)
            for group in groups.values():
                group.sort(key=lambda index: len(prompts[index].user))  # Less padding.
                for start in range(0, len(group), self.batch_size):
                    run = group[start : start + self.batch_size]
                    answers.update(zip(run, self._generate([prompts[index] for index in run]), strict=True))
        return [answers[index] for index in range(len(prompts))]

    def _check(self, prompt: Prompt) -> Refused | None:
        network, processor = self._parts
        if prompt.image and not hasattr(processor, "image_processor"):
            return Refused(f"{self._model.name} does not see images. Choose a vision model.")
        try:
            length = self._encode([prompt])["input_ids"].shape[1]
        except (OSError, TypeError, ValueError) as error:  # An unreadable image, or text that imitates one's marker.
            return Refused(f"{self._model.name} could not read the prompt: {str(error)[:400]}")
        own = getattr(network.config.get_text_config(), "max_position_embeddings", self._model.context_tokens)
        if length + prompt.max_tokens > (most := min(own, self._model.context_tokens)):
            return Refused(
                f"The prompt's {length} tokens and {prompt.max_tokens} for its answer exceed the {most} "
                f"of {self._model.name}."
            )
        return None

    def _generate(self, prompts: Sequence[Prompt]) -> list[str | Refused]:
        import torch

        network, processor = self._parts
        tokenizer = getattr(processor, "tokenizer", processor)
        try:
            inputs = self._encode(prompts).to(network.device)
            rows = network.generate(
                **inputs, max_new_tokens=prompts[0].max_tokens, do_sample=False, pad_token_id=tokenizer.pad_token_id
            )[:, inputs["input_ids"].shape[1] :]
        except torch.OutOfMemoryError:
            rows = None  # Not retried in here, where the traceback still holds the memory.
        if rows is None:
            if not (half := len(prompts) // 2):
                return [Refused(f"{self._model.name} ran out of memory on this prompt. Lower context_tokens.")]
            return self._generate(prompts[:half]) + self._generate(prompts[half:])
        for mask, row in zip(inputs["attention_mask"], rows, strict=True):
            report_call(int(mask.sum()), int((row != tokenizer.pad_token_id).sum()))
        stop_ids = network.generation_config.eos_token_id
        stop_ids = torch.tensor(tokenizer.eos_token_id if stop_ids is None else stop_ids, device=rows.device)
        finished = torch.isin(rows, stop_ids).any(dim=1).tolist()
        texts = tokenizer.batch_decode(rows, skip_special_tokens=True)
        return [
            text if is_finished else Truncated.at_limit(self._model.name, prompts[0].max_tokens)
            for text, is_finished in zip(texts, finished, strict=True)
        ]

    def _encode(self, prompts: Sequence[Prompt]) -> Any:
        from PIL import Image

        _, processor = self._parts
        chats = [messages(prompt._replace(image=b"")) for prompt in prompts]
        images = [[Image.open(io.BytesIO(prompt.image)).convert("RGB")] for prompt in prompts if prompt.image]
        if hasattr(processor, "image_processor"):  # Its template takes lists of parts.
            for chat in chats:
                for message in chat:
                    message["content"] = [{"type": "text", "text": message["content"]}]
                if images:
                    chat[-1]["content"].insert(0, {"type": "image"})
        # Reasoning would use up max_tokens.
        texts = processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=False, enable_thinking=False)
        seen = {"images": images} if images else {}
        return processor(text=texts, **seen, padding=True, add_special_tokens=False, return_tensors="pt")

    @cached_property
    def _parts(self) -> tuple[Any, Any]:
        """The network, and its tokenizer or, if it sees images, its processor."""
        with loading(self._model):
            import transformers as hf

            sees = hasattr(hf.AutoConfig.from_pretrained(self._path, **self._hub), "vision_config")
            processor = (hf.AutoProcessor if sees else hf.AutoTokenizer).from_pretrained(self._path, **self._hub)
            if not processor.chat_template:
                raise ValueError("it has no chat template; choose an instruction-tuned model")
            if not sees:  # Some templates forbid a system message.
                processor.apply_chat_template(messages(Prompt("Be brief.", "Hello", 1)))
            tokenizer = getattr(processor, "tokenizer", processor)
            tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
            device, options = self._placement()
            kind = hf.AutoModelForImageTextToText if sees else hf.AutoModelForCausalLM
            return kind.from_pretrained(self._path, **self._hub, **{"device_map": device} | options), processor
