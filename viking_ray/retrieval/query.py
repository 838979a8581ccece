"""A request, resolved into what the shards need."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from viking_ray import requests
from viking_ray.config import Ranking
from viking_ray.errors import InvalidArgument
from viking_ray.identity import Identity
from viking_ray.index.asides import asks_for_asides
from viking_ray.index.conditions import NEVER, All, Condition, Either, Labelled, Under
from viking_ray.parsing.terms import count_terms
from viking_ray.retrieval import filters
from viking_ray.uris import Path

SUBJECT_CHARS = 40  # A shorter first line may be a greeting, or "Traceback (most recent call last):".
MINOR = 0.25  # What a keyword weighs if it is not in the subject, or only frames the question.
_FRAMING = count_terms("kind type sort way thing many much often likely recently currently mention please").keys()


class Targets(NamedTuple):
    """The rows of each search that a query needs."""

    context: Condition  # Directories that lend score to the files below them.
    files: Condition
    summaries: Condition  # Directories that may be hits themselves.


class Query(Struct, array_like=True):
    who: Identity
    text: str
    scopes: tuple[Path, ...]
    targets: Targets
    levels: list[int]  # Empty: files, then summaries if there is room.
    limit: int
    threshold: float
    with_content: bool
    traced: bool
    ranking: Ranking
    model: str = ""  # The fingerprint of the embedder.
    vector: bytes = b""
    fluency: float = 1.0
    budget: int = 0  # In tokens. With one, the answer is excerpts to fill it from.
    why: Path = ()  # The file to account for.
    encoded: bool = False  # The hits go out as they are, so the host may give them as JSON,
    counted: bool = False  # and then says how many tokens they hold.

    @property
    def summary_level(self) -> int:
        """As which of its two summaries a directory is a hit."""
        return int(1 in self.levels and 0 not in self.levels)

    def keywords(self) -> dict[int, float]:
        """With their weights. Repeats count for nothing, since pasted code and logs are full of them."""
        subject, body = _split(self.text)
        minor = dict.fromkeys(count_terms(body) if body else (), MINOR)
        return minor | {term: MINOR if term in _FRAMING else 1 for term in count_terms(subject)}


def _split(text: str) -> tuple[str, str]:
    """Into its subject, the opening line that says what it is about, and its body."""
    end = text.find("\n", SUBJECT_CHARS)
    return (text, "") if end < 0 else (text[:end], text[end:])


def plan(who: Identity, request: requests.Find, ranking: Ranking) -> Query:
    ranked = bool(request.query.strip() or request.image_url)
    if not (ranked or request.filter or request.tags):
        raise InvalidArgument("The query is empty. Give a query, a filter or tags.")
    if request.image_url and not ranking.meaning:
        raise InvalidArgument("An image is found by meaning alone, and ranking.meaning is 0. Give a text query.")
    roots = tuple([who.resolve(uri) for uri in request.target_uri if uri])
    scopes, targets = _reach(who, roots, tuple(request.context_type), bool(ranking.context))
    if request.level or request.tags or request.since or request.until or request.filter:
        targets = _narrowed(targets, who, request)
    subject, body = _split(request.query.strip())
    if body:  # Any large file has many of a long query's words, so its names say more.
        ranking = replace(ranking, names=2 * ranking.names)
    if asks_for_asides(subject):
        ranking = replace(ranking, asides=0)
    return Query(
        who=who,
        text=request.query.strip(),
        scopes=scopes,
        targets=targets,
        levels=request.level,
        limit=request.most,
        threshold=request.score_threshold if ranked else 0,
        with_content=request.read_content,
        traced=request.include_provenance,
        ranking=ranking,
    )


@lru_cache(32)  # Queries that share the result also send it to a shard only once.
def _reach(
    who: Identity, roots: tuple[Path, ...], types: tuple[str, ...], lending: bool
) -> tuple[tuple[Path, ...], Targets]:
    """The scopes, and all that the caller can find in them."""
    scopes = tuple(sorted({scope for root in roots or [()] for scope in who.scopes(root)}))
    shared: list[Condition] = [Either(tuple(map(Under, scopes)))]
    if who.peer:  # The summaries above the peers quote them all.
        shared.append(
            Either((Under((*who.peers, who.peer)), filters.none_of([*map(Under, who.hidden), Under(who.home, 0)])))
        )
    if types:
        shared.append(Either(tuple(Labelled("context_type", kind) for kind in types)))
    context = All((*shared, filters.none_of(Under(scope, 0) for scope in scopes))) if lending else NEVER
    return scopes, Targets(context, entries := All(tuple(shared)), entries)


def _narrowed(targets: Targets, who: Identity, request: requests.Find) -> Targets:
    tags = [Labelled("tags", tag) for tag in request.tags]
    since = filters.moment(request.since) if request.since else -math.inf
    until = filters.moment(request.until, end_of_day=True) if request.until else math.inf

    def narrow(target: Condition, levels: set[int]) -> Condition:
        conditions: list[Condition] = [target, *tags]
        if request.since or request.until:
            conditions.append(filters.build_time_range(who, request.time_field, since, until, 2 not in levels))
        if request.level:
            levels &= set(request.level)
        return All((*conditions, filters.parse(request.filter, who, levels))) if levels else NEVER

    return Targets(targets.context, narrow(targets.files, {2}), narrow(targets.summaries, {0, 1}))
