"""all-MiniLM-L6-v2 in int8, on ONNX Runtime."""

import hashlib
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from viking_ray.errors import FailedPrecondition
from viking_ray.models.kinds import Embedder, measured, report_tokens
from viking_ray.models.wordpiece import WordPieces

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
WEIGHTS, VOCABULARY = "onnx/model_quantized.onnx", "tokenizer.json"
DIMENSIONS, MOST_TOKENS = 384, 256
_RUN_TOKENS = 320  # A larger run is no faster on a CPU.
_LETTERS, _LATIN = re.compile(r"[^\W\d_]"), re.compile("[a-zA-Z\u00c0-\u024f]")


class MiniLM(Embedder):
    batch_size = 8

    def __init__(self, folder: str, threads: int) -> None:
        self._weights, self._threads = _locate(WEIGHTS, folder), threads
        changed = self._weights.stat().st_ctime_ns
        self.fingerprint, self.tokenizer = _identify(self._weights, _locate(VOCABULARY, folder), changed)
        self.pieces, self.ends = WordPieces(self.tokenizer), self.tokenizer.encode("").ids

    @measured("embedding")
    def embed(self, texts: Sequence[str], queries: bool = False) -> NDArray[np.float32]:
        first, last = self.ends
        sequences = [[first, *self.pieces.of(text)[: MOST_TOKENS - 2], last] for text in texts]
        report_tokens(sum(map(len, sequences)))
        return self.embed_tokens(sequences)

    def embed_tokens(self, sequences: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """Padding costs as much as text, so only sequences of about one length share a run."""
        vectors = np.empty((len(sequences), DIMENSIONS), np.float32)
        rest = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
        while rest:
            run = [rest.pop()]
            width = len(sequences[run[0]])
            while rest and len(sequences[rest[-1]]) >= 0.8 * width and (len(run) + 1) * width <= _RUN_TOKENS:
                run.append(rest.pop())
            ids, mask = np.zeros((2, len(run), width), np.int64)
            for row, index in enumerate(run):
                ids[row, : len(sequences[index])] = sequences[index]
                mask[row, : len(sequences[index])] = 1
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            vectors[run] = (mask[:, None].astype(np.float32) @ self._session.run(None, inputs)[0])[:, 0]
        return vectors

    def fluency(self, text: str) -> float:
        """The model knows English. To it, any two texts in another script look much alike."""
        if text.isascii():
            return 1.0
        return max(len(_LATIN.findall(text)) / max(len(_LETTERS.findall(text)), 1), 0.2)

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(self._weights, options, providers=["CPUExecutionProvider"])


@lru_cache(2)
def _identify(weights: Path, vocabulary: Path, changed: int) -> tuple[str, Tokenizer]:
    """It takes a tenth of a second, and a process loads its model several times."""
    tokenizer = Tokenizer.from_file(str(vocabulary))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    with weights.open("rb") as file:
        return "minilm-" + hashlib.file_digest(file, "sha256").hexdigest()[:12], tokenizer


def _locate(name: str, folder: str) -> Path:
    cure = f"Put {WEIGHTS} and {VOCABULARY} from huggingface.co/{REPOSITORY} in a folder"
    if folder:
        if not (path := Path(folder).expanduser() / name).is_file():
            raise FailedPrecondition(f"The embedding model lacks {path}. {cure}, and name that folder.")
        return path
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(REPOSITORY, name), str):
        return Path(cached)
    try:
        get_hf_file_metadata(hf_hub_url(REPOSITORY, name), timeout=8)  # A download would retry for half a minute.
        return Path(hf_hub_download(REPOSITORY, name))
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        raise FailedPrecondition(
            f"The embedding model is not on this machine, and the download failed ({type(error).__name__}). "
            f"{cure}, and use the embedder minilm:FOLDER or static:FOLDER."
        ) from error
