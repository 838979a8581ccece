"""One vector per token, averaged: a little less recall than MiniLM, at a hundred times its speed."""

import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import NDArray

from viking_ray.models.kinds import Embedder, measured, report_tokens
from viking_ray.models.minilm import MiniLM

_FIRST_WORD = 1996  # The vocabulary has control tokens and single characters, then words by falling frequency.


class Static(Embedder):
    batch_size, instant = 512, True

    def __init__(self, teacher: MiniLM) -> None:
        self.fingerprint = "static1-" + teacher.fingerprint
        self._teacher = teacher
        path = platformdirs.user_cache_path("viking-ray") / f"{self.fingerprint}.npy"
        if not path.exists():
            _save(path, _distil(teacher))
        self._table = np.asarray(np.load(path, mmap_mode="r"))  # Mapped, so that processes share it.

    @measured("embedding")
    def embed(self, texts: Sequence[str], queries: bool = False) -> NDArray[np.float32]:
        sequences = list(map(self._teacher.pieces.of, texts))
        report_tokens(sum(map(len, sequences)))
        return np.array([np.add.reduce(self._table.take(sequence, 0)) for sequence in sequences])

    def fluency(self, text: str) -> float:
        return self._teacher.fluency(text)


def _distil(teacher: MiniLM) -> NDArray[np.float32]:
    """Each token alone through the model; normalised, centred, and weighed down by its frequency under Zipf's law."""
    first, last = teacher.ends
    tokens = np.arange(teacher.tokenizer.get_vocab_size())
    table = teacher.embed_tokens([(first, token, last) for token in tokens.tolist()])
    table /= np.linalg.norm(table, axis=1, keepdims=True)
    table -= table.mean(axis=0)
    rank = np.maximum(tokens - _FIRST_WORD, 0) + 1
    for token in range(_FIRST_WORD):  # Digits and letters carry meaning; marks and control tokens do not.
        rank[token] = 300 if (teacher.tokenizer.id_to_token(token) or "").isalnum() else 1
    return (table * (rank / (rank + 300))[:, None]).astype(np.float32)


def _save(path: Path, table: NDArray[np.float32]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{uuid.uuid4().hex}.npy")
    np.save(draft, table)
    draft.replace(path)
