"""The drill-down: from what the shards offered to one ranked list, with a record of each step."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from viking_ray import uris
from viking_ray.retrieval import fusion
from viking_ray.retrieval.position import Hit, Position
from viking_ray.retrieval.query import Query
from viking_ray.uris import Path

Trace = list[dict[str, Any]] | None
SUPERSEDED_RANK, SUPERSEDED_SCORE = 0.5, 0.7  # The shares that a superseded passage keeps.


def retrieve(query: Query, positions: Sequence[Position], trace: Trace) -> list[Hit]:
    """Best first. There may be more than the limit."""
    if positions[0].settled:
        files, summaries = positions[0].files, _ranked(positions[0].summaries)
    else:
        directories = _merge([position.context for position in positions], query)[: fusion.DIRECTORIES]
        files = _merge([position.files for position in positions], query)
        summaries = _merge([position.summaries for position in positions], query)
        if trace is not None:
            step = {"directories": _listed(directories), "files": _listed(files[: query.limit])}
            hosts, passages = [p.host for p in positions], sum(p.searched for p in positions)
            trace.append({"step": "position", "hosts": hosts, "passages": passages, "candidates": len(files), **step})
        _drill(directories, files, query, trace)
    for hit in files:
        if hit.row.superseded_lines:
            _demote_if_superseded(hit)
    return _ranked(files + summaries) if query.levels else _ranked(files) + summaries


def _demote_if_superseded(hit: Hit) -> None:
    """Lower the rank and the score of a transcript whose best passage has a superseded sentence."""
    _, _, first_line, last_line = hit.span
    if any(first_line <= line <= last_line for line in hit.row.superseded_lines):
        hit.rank *= SUPERSEDED_RANK
        hit.signals = [signal * SUPERSEDED_SCORE for signal in hit.signals]


def _merge(offers: list[list[Hit]], query: Query) -> list[Hit]:
    if hits := [hit for offer in offers for hit in offer]:
        signals = np.array([hit.signals for hit in hits], np.float32).T[:, None]
        asides = np.array([hit.row.aside for hit in hits])
        ranks = fusion.fuse(signals, fusion.weights_of([query.ranking]), asides)
        for hit, rank in zip(hits, ranks[0].tolist(), strict=True):
            hit.rank = rank
    return _ranked(hits)


def _drill(directories: list[Hit], files: list[Hit], query: Query, trace: Trace) -> None:
    """Open the most promising directory, add its score to its files, and pass less of it on to its subdirectories."""
    queue = [(-hit.rank / directories[0].rank, hit.row.path) for hit in directories]
    unreached, limit = list(files), query.limit
    while queue and unreached and limit:
        negative, path = heapq.heappop(queue)
        score, depth = -negative, len(path)
        bar = sorted([hit.rank for hit in files])[-limit:][0]
        if unreached[0].rank + query.ranking.context * score < bar:
            if trace is not None:
                left = {uris.show(path): round(-value, 3) for value, path in sorted([(negative, path), *queue])[::-1]}
                trace.append({"step": "settle", "passed_over": sorted(left), "scores": left})
            return
        below: dict[Path, list[Hit]] = defaultdict(list)
        for hit in unreached:
            if hit.row.path[:depth] == path:
                below[hit.row.path[: min(depth + 1, len(hit.row.path) - 1)]].append(hit)
        if not below:
            continue
        if own := below.pop(path, []):
            for hit in own:
                hit.rank, hit.lent = hit.rank + query.ranking.context * score, True
            unreached = [hit for hit in unreached if not hit.lent]
        for child in below:
            heapq.heappush(queue, (-score * fusion.DECAY, child))
        if trace is not None:
            step = {"files": _listed(own), "subdirectories": list(map(uris.show, below))}
            trace.append({"step": "open", "uri": uris.show(path), "score": round(score, 3), **step})


def _ranked(hits: list[Hit]) -> list[Hit]:
    return sorted(hits, key=lambda hit: (-hit.rank, hit.row.among_equals if hit.rank else hit.row.path))


def _listed(hits: list[Hit]) -> list[dict[str, Any]]:
    return [{"uri": uris.show(hit.row.path), "score": round(hit.rank, 3)} for hit in hits]
