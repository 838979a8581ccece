"""The libraries that we are compared with. Each ranks one query's hits, best first, as paths with their text."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import bm25s
import lancedb
import numpy as np
import pyarrow as pa
import Stemmer
from bm25s.stopwords import STOPWORDS_EN
from usearch.index import search
from viking_ray.benchmarks.sets import Set
from viking_ray.benchmarks.stores import Passages

from viking_ray.index.postings import Array
from viking_ray.models.kinds import Embedder
from viking_ray.models.loading import quantise

Hits = list[tuple[str, str]]
DEPTH = 200  # How many passages are fetched to find ten files.
_HAN = "\u3400-\u9fff"
_STEMMER, _STOP_WORDS = Stemmer.Stemmer("english"), frozenset(STOPWORDS_EN)


def within(paths: Sequence[str], scope: str) -> list[int]:
    return [number for number, path in enumerate(paths) if not scope or path.startswith(scope + "/")]


def is_chinese(labelled: Set) -> bool:
    text = "".join(query.query for query in labelled.queries)
    return len(re.findall(f"[{_HAN}]", text)) > len(text) / 4


class Bm25:
    """Untuned, over whole files, with one index for each scope."""

    name = "BM25"

    def __init__(self, labelled: Set) -> None:
        self._files, self._index = list(labelled.files.items()), cache(self._build)
        self._chinese = is_chinese(labelled)

    def rank(self, text: str, scope: str) -> Hits:
        files, index = self._index(scope)
        scores = index.get_scores(self._terms(text) or [""])
        return [files[number] for number in np.argsort(-scores, kind="stable")[:10]]

    def _build(self, scope: str) -> tuple[Hits, bm25s.BM25]:
        files, index = [self._files[n] for n in within([path for path, _ in self._files], scope)], bm25s.BM25()
        index.index([self._terms(text) for _, text in files], show_progress=False)
        return files, index

    def _terms(self, text: str) -> list[str]:
        if self._chinese:
            return re.findall(f"(?=([{_HAN}]{{2}}))", text) + re.findall("[a-z0-9]+", text.lower())
        return _STEMMER.stemWords([word for word in re.findall(r"\w\w+", text.lower()) if word not in _STOP_WORDS])


class Lance:
    """LanceDB's hybrid search with its defaults, over our passages and vectors. Chinese is cut into bigrams."""

    name = "LanceDB hybrid"

    def __init__(self, embedder: Embedder, passages: Passages, labelled: Set, folder: Path) -> None:
        vectors = pa.FixedSizeListArray.from_arrays(_unit(passages.vectors).ravel(), passages.vectors.shape[1])
        table = pa.table({"path": passages.paths, "text": passages.texts, "vector": vectors})
        self._embedder, self._table = embedder, lancedb.connect(folder).create_table("passages", table)
        bigrams: dict[str, Any] = {"base_tokenizer": "ngram", "ngram_min_length": 2, "ngram_max_length": 2}
        chinese = is_chinese(labelled)
        self._table.create_fts_index("text", **(bigrams if chinese else {}))

    def rank(self, text: str, scope: str) -> Hits:
        vector = _unit(self._embedder.embed([text], queries=True))[0]
        query = self._table.search(query_type="hybrid").vector(vector).text(text).limit(DEPTH)
        if scope:
            query = query.where(f"""starts_with(path, '{scope.replace("'", "''")}/')""", prefilter=True)
        found = query.to_arrow()
        return list(zip(found["path"].to_pylist(), found["text"].to_pylist(), strict=True))


class Floor:
    """The least that a vector search does: the model, then an exact scan by usearch, on one core."""

    name = "bare embedder and usearch"

    def __init__(self, embedder: Embedder, passages: Passages) -> None:
        self._embedder, self._passages = embedder, passages
        self._within = cache(lambda scope: (rows := np.array(within(passages.paths, scope)), passages.vectors[rows]))

    def nearest(self, texts: list[str]) -> Array:
        return self._scan(self._passages.vectors, texts, 10)

    def rank(self, text: str, scope: str) -> Hits:
        rows, vectors = self._within(scope)
        nearest = rows[self._scan(vectors, [text], DEPTH).ravel()]
        return [(self._passages.paths[row], self._passages.texts[row]) for row in nearest]

    def _scan(self, vectors: Array, texts: list[str], count: int) -> Array:
        queries = quantise(self._embedder.embed(texts, queries=True))
        return search(vectors, queries, min(count, len(vectors)), "cos", exact=True, threads=1).keys


NAMES = {"bm25": Bm25.name, "lancedb": Lance.name, "floor": Floor.name}


def _unit(vectors: Array) -> Array:
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-9)).astype(np.float32)
