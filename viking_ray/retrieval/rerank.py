"""Reranking an answer. The model and the first order decide together; scores stay absolute, and fall with rank."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from viking_ray.models.kinds import Refused, Reranker
from viking_ray.parsing.outline import shorten
from viking_ray.retrieval import why
from viking_ray.retrieval.answer import GROUPS, RELATED, hits_of, matched_contexts
from viking_ray.secret_scanner import mask_secrets

CANDIDATES = 20  # At least. Beyond five times as many, the order stays as it is.
_BOUND = 1.01  # Probabilities and cosines lie within -1..1, apart from rounding.
_PROBE_QUERY = "What causes the tides?"
_PROBE_TEXTS = ("The gravity of the moon causes the tides.", "Knead the dough, and let it rise overnight.")


class CalibratedReranker:
    """A reranker and the scale of its scores: logits, or bounded (probabilities or cosines).

    The scale is a property of the model. One score outside -1..1 proves logits. If the first reply has none, a
    relevant and an irrelevant text are scored once, for which a model that returns logits gives such a score.
    """

    def __init__(self, model: Reranker) -> None:
        self._model = model
        self._returns_logits = False
        self._probed = False

    def score_texts(self, query: str, texts: Sequence[str]) -> tuple[list[float], list[float]]:
        """Return the model's scores, and the same scores mapped to 0..1."""
        scores = self._score_and_detect_scale(query, texts)
        if not self._returns_logits and not self._probed:
            with suppress(Refused):
                self._score_and_detect_scale(_PROBE_QUERY, _PROBE_TEXTS)
            self._probed = True
        if self._returns_logits:
            # A fair match has a logit near 0 and no match one near -10, so the logistic function is too steep.
            return scores, [0.5 + math.tanh(score / 8) / 2 for score in scores]
        return scores, [min(max(score, 0), 1) for score in scores]

    def _score_and_detect_scale(self, query: str, texts: Sequence[str]) -> list[float]:
        scores = self._model.score(query, texts)
        if any(abs(score) > _BOUND for score in scores):
            self._returns_logits = True
        return scores


def rerank(reranker: CalibratedReranker, query: str, found: dict[str, Any]) -> None:
    hits = hits_of(found)
    chosen = [hit for hit in hits if hit["score"] <= RELATED][: 5 * CANDIDATES]  # Near-duplicates stay first.
    if not chosen:
        return
    raw, chances = reranker.score_texts(mask_secrets(query), list(map(_text, chosen)))
    ceiling, evidence = RELATED + 1e-5, [hit["score"] for hit in chosen]
    # The model sees one passage of a file, and alone does worse than the first order. Each model has its own scale.
    spread = float(np.std(raw)) or 1
    order = sorted(range(len(chosen)), key=lambda number: math.log1p(number) - raw[number] / spread)
    for number, floor in zip(order, evidence, strict=True):
        ceiling = chosen[number]["score"] = round(min(max(chances[number], floor), max(ceiling - 1e-5, 0)), 5)
    for provenance in found.get("provenance", ()):
        files = [{"uri": chosen[number]["uri"], "score": round(raw[number], 3)} for number in order]
        provenance["thinking_trace"]["events"].append({"step": "rerank", "files": files})


def keep_best(found: dict[str, Any], limit: int, threshold: float) -> None:
    kept = [hit for hit in hits_of(found) if hit["score"] >= threshold][:limit]
    if "why" in found:
        found["why"] = why.revised(found["why"], hits_of(found), len(kept), limit)
    found |= {group: [hit for hit in kept if hit["context_type"] == kind] for kind, group in GROUPS.items()}
    found["total"] = len(kept)
    for provenance in found.get("provenance", ()):
        provenance["matched_contexts"] = matched_contexts(kept)


def _text(hit: dict[str, Any]) -> str:
    """A passage seldom says what it belongs to."""
    name = "/".join(hit["uri"].split("/")[-2:])
    return "\n".join([name, shorten(hit["abstract"]), hit.get("passage", {}).get("text", "")])
