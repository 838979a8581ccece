"""Why one file is in an answer, or is not. It is scored as the others were, without changing what they score."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from viking_ray import uris
from viking_ray.index.conditions import All, Between, Labelled
from viking_ray.index.postings import Array
from viking_ray.index.selection import COSINE, Statistics
from viking_ray.index.shards import Shards
from viking_ray.retrieval import fusion
from viking_ray.retrieval.position import Hit, Position, Standing, batch_of
from viking_ray.retrieval.query import Query

Json = dict[str, Any]
PARTS = ("keywords", "name", "passage", "meaning")  # As the signals are ordered.
_EXPLANATIONS = {
    "returned": "It is hit number {place}.",
    "missing": "There is no such file. Check the URI; an import's task lists what it left out.",
    "not_indexed": "It is no indexed file, but a directory, a summary, a file without text or a raw record.",
    "out_of_scope": "It lies outside the search's scope. Widen target_uri.",
    "filtered": "It was left out before ranking, by {filter}.",
    "not_embedded": "Only {embedded} of its {passages} passages have vectors so far. Wait, and search again.",
    "no_match": "It shares neither a word nor any meaning with the query.",
    "below_threshold": "It ranks high enough, but its score is under score_threshold.",
    "passed_over": "By itself it would be a hit, but the search passed over {directory} for better directories.",
    "outranked": "Other files match better.",
    "reranked": "It was among the candidates, but the reranker or another planned query put others first.",
}


def measure(shards: Shards, query: Query, statistics: Array | None) -> Standing | None:
    """On a host. None if it has no row for the file."""
    if not (at := shards.files.locate(query.why)):
        return None
    (segment, index), wanted = at, query.targets.files
    counts = int(segment.embedded[index]), int(segment.sizes[index])
    for condition in wanted.parts if isinstance(wanted, All) else [wanted]:
        if not condition.mask(segment)[index]:
            kinds = {Labelled: "tags", Between: "since or until"}
            return Standing(None, kinds.get(type(condition), "context_type, level or filter"), *counts)
    files = shards.files.select(wanted)
    (row,) = (
        number
        for run in files.under(query.why)
        for number in range(run.start, run.stop)
        if files.rows[number] is segment.rows[index]
    )
    matches, own = files.match(batch := batch_of([query]))
    scores = files.score(
        batch, matches, own if statistics is None else Statistics(*statistics[1]), lambda _: np.array([row])
    )
    signals = scores.signals[:, 0, scores.rows.searchsorted(row)].tolist()
    return Standing(Hit(segment.rows[index], 0, signals, float(scores.ideal[0]), []), "", *counts)


def explain(query: Query, positions: Sequence[Position], hits: list[Hit], shown: int, trace: list[Json]) -> Json:
    """`hits` are in their final order, and the first `shown` are the answer."""
    why: Json = {"uri": uris.show(query.why)}
    if not any(uris.within(query.why, scope) for scope in query.scopes):
        return decided(why, "out_of_scope")
    if not (standing := next((each.standing for each in positions if each.standing), None)):
        summaries = [(*hit.row.path, uris.SIDECARS[query.summary_level]) for hit in hits[:shown]]
        if query.why in summaries:
            return decided(why | {"place": summaries.index(query.why) + 1}, "returned")
        return decided(why, "not_indexed")
    if not (own := standing.hit):
        return decided(why | {"filter": standing.filter}, "filtered")
    leading = hits[: query.limit]
    files = [own, *(hit for hit in hits if isinstance(hit.row.text, bytes) and hit.row.path != query.why)]
    parts = dict(zip((hit.row.path for hit in files), _parts(query, files, trace[0]["directories"]), strict=True))
    why |= {"scores": parts[query.why], "embedded": standing.embedded, "passages": standing.passages}
    if rivals := [hit.row.path for hit in hits[:shown] if hit.row.path in parts and hit.row.path != query.why]:
        why["rival"] = {"uri": uris.show(rivals[-1]), "scores": parts[rivals[-1]]}
    if place := next((number for number, hit in enumerate(leading, 1) if hit.row.path == query.why), 0):
        return decided(why | {"place": place}, "returned" if place <= shown else "below_threshold")
    if standing.embedded < standing.passages and query.vector:
        return decided(why, "not_embedded")
    if query.text and max(own.signals) < 1e-5:
        return decided(why, "no_match")
    alone = {path: each["total"] - each["directory"] for path, each in parts.items()}
    if query.text and sum(rank >= alone[query.why] for rank in alone.values()) <= query.limit:
        opened = [uris.parse(step["uri"]) for step in trace if step["step"] == "open" and step["files"]]
        ways = (query.why[:depth] for depth in range(1, len(query.why)))
        fork = next((way for way in ways if not any(uris.within(path, way) for path in opened)), query.why[:-1])
        return decided(why | {"directory": uris.show(fork)}, "passed_over")
    return decided(why, "outranked")


def revised(why: Json, hits: list[Json], shown: int, limit: int) -> Json:
    """After the hits were put in another order. The first `shown` are now the answer."""
    order = [hit["uri"] for hit in hits]
    if why["uri"] not in order:
        return why
    if "rival" in why and why["rival"]["uri"] not in order[:shown]:
        del why["rival"]  # It was only the last candidate.
    if (place := order.index(why["uri"]) + 1) > limit:
        return decided(why | {"place": None}, "reranked")
    return decided(why | {"place": place}, "returned" if place <= shown else "below_threshold")


def decided(why: Json, verdict: str) -> Json:
    return why | {"verdict": verdict, "explanation": _EXPLANATIONS[verdict].format_map(why)}


def _parts(query: Query, files: list[Hit], directories: list[Json]) -> list[dict[str, float]]:
    """What each signal adds to each file's rank."""
    signals, asides = (
        np.array([hit.signals for hit in files], np.float32).T[:, None],
        np.array([h.row.aside for h in files]),
    )
    weights = fusion.weights_of([query.ranking])
    sums = []
    for last in range(COSINE + 1):  # Of the first signal, the first two, and so on.
        (some := weights.copy())[last + 1 : COSINE + 1] = 0
        sums.append(fusion.fuse(signals, some, asides)[0])
    lenders = [(uris.parse(each["uri"]), each["score"] / max(directories[0]["score"], 1e-9)) for each in directories]
    found = []
    for hit, own in zip(files, np.diff(sums, axis=0, prepend=0).T.tolist(), strict=True):
        path = hit.row.path
        passed = [score * fusion.DECAY ** (len(path) - 1 - len(at)) for at, score in lenders if uris.within(path, at)]
        parts = dict(zip(PARTS, own, strict=True)) | {
            "directory": query.ranking.context * max(passed, default=0) * any(own)
        }
        found.append({name: round(value, 4) for name, value in (parts | {"total": sum(parts.values())}).items()})
    return found
