"""Positioning, in the shards: the best directories, the best files, and the best files under those directories.

Queries with the same targets are scored together, since an array operation costs little more for sixteen than for one.
"""

from collections.abc import Mapping, Sequence
from heapq import nsmallest
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from viking_ray import limits, uris
from viking_ray.index.postings import Array
from viking_ray.index.segment import Row, keys_of
from viking_ray.index.selection import COSINE, Batch, Scores, Selection, Statistics, best
from viking_ray.index.shards import Shards
from viking_ray.index.vectors import inverse_norms
from viking_ray.retrieval import fusion
from viking_ray.retrieval.query import Query
from viking_ray.store.records import BlobAddress

_SPARE = 3  # Candidates beyond the limit, so that a near-duplicate just outside it is not lost.
_HEDGE = 40  # A host with only part of the scope cannot know the final order, and offers this many by each signal.
_LEADERS = 200  # Beyond twice the limit, the rows of a large selection that are scored exactly.
_DECAYED = np.float32(fusion.DECAY) ** np.arange(limits.DEPTH + 2, dtype=np.float32)  # By depth.


class Hit(Struct, array_like=True, gc=False):
    row: Row
    rank: float  # Decides the order, and means nothing across queries.
    signals: list[float]
    ideal: float
    span: list[int]  # Its best passage.
    lent: bool = False  # Its rank includes a directory's score.


class Standing(NamedTuple):
    """Of the file that a query asks about."""

    hit: Hit | None
    filter: str  # What left it out, if there is no hit.
    embedded: int
    passages: int


class Position(NamedTuple):
    """One host's offer. Its first three fields answer to those of `Targets`."""

    context: list[Hit]
    files: list[Hit]
    summaries: list[Hit]
    host: int
    searched: int  # Passages in the scope.
    settled: bool  # The ranks are those that the drill-down would arrive at.
    texts: Mapping[bytes, BlobAddress]  # Where the files' texts are now. A vacuum moves them, so no row holds that.
    linked: bool = False  # Some of its hits have relations.
    standing: Standing | None = None


def selections(shards: Shards, query: Query) -> list[Selection]:
    context, files, summaries = query.targets
    return [shards.directories.select(context), shards.files.select(files), shards.directories.select(summaries)]


def count(shards: Shards, queries: Sequence[Query]) -> list[Array]:
    """This host's share of each query's statistics, by target."""
    batch = batch_of(queries)
    statistics = np.array([np.broadcast_arrays(*each.match(batch)[1]) for each in selections(shards, queries[0])])
    return [statistics[..., batch.query_of == number] for number in range(len(queries))]


def position(shards: Shards, queries: Sequence[Query], statistics: Sequence[Array] | None = None) -> list[Position]:
    """`statistics` are the sums over all hosts. Without them, this host has the whole scope."""
    chosen = context, files, summaries = selections(shards, queries[0])
    limit, ranking, hedge = queries[0].limit, queries[0].ranking, _HEDGE if statistics else 1
    settled = not (statistics or queries[0].traced)

    def offer(directories: list[Hit], found: list[Hit], described: list[Hit]) -> Position:
        texts: Mapping[bytes, BlobAddress] = shards.state.blobs
        if statistics:  # The offer leaves this process, and takes no more than it needs.
            texts = {key: texts[key] for hit in found if isinstance(key := hit.row.text, bytes)}
            for hit in directories:
                hit.row = structs.replace(hit.row, text="", abstract="")
        relations = shards.state.relations
        linked = bool(relations) and any(uris.show(hit.row.path) in relations for hit in (*found, *described))
        return Position(directories, found, described, shards.host, files.selected, settled, texts, linked)

    if not (queries[0].text or queries[0].vector):
        return [offer([], _first(files, limit), _first(summaries, limit)) for _ in queries]
    batch, weights = batch_of(queries), fusion.weights_of([query.ranking for query in queries])

    def score(target: int, lent: Array | float = 0) -> tuple[Scores, Array]:
        def leaders(signals: Array) -> Array:
            flat = fusion.fuse(signals, weights, chosen[target].asides)
            return np.hstack([best((flat + lent) * (flat > 0), 2 * limit + _LEADERS), *_by_signal(signals, hedge)])

        matches, own = chosen[target].match(batch)
        summed = Statistics(*np.concatenate([each[target] for each in statistics], axis=-1)) if statistics else own
        scores = chosen[target].score(batch, matches, summed, leaders)
        return scores, fusion.fuse(scores.signals, weights, chosen[target].asides.take(scores.rows))

    offers: list[list[list[Hit]]] = [[[]] * len(queries)] * len(chosen)
    lent: Array = np.zeros((len(queries), files.size), np.float32)
    if context.size and (files.size or statistics):
        scores, relevance = score(0)
        leading = best(relevance, fusion.DIRECTORIES)
        if not settled:
            offers[0] = _offer(context, batch, scores, relevance, [leading], hedge)
        if files.size:
            _lend(context, scores.rows, relevance, leading, ranking.context, files, lent)
    if files.size:
        scores, flat = score(1, lent)
        drilled = (flat + (lent if len(scores.rows) == files.size else lent[:, scores.rows])) * (flat > 0)
        picks = [_best_files(files, scores.rows, ranks, limit) for ranks in [drilled, flat][: 2 - settled]]
        offers[1] = _offer(files, batch, scores, flat, picks, hedge, drilled if settled else None)
    if summaries.size and (queries[0].levels or any(len(offer) < limit for offer in offers[1])):
        scores, flat = score(2)
        offers[2] = _offer(summaries, batch, scores, flat, [best(flat, limit)], hedge)
    return list(map(offer, *offers))


def batch_of(queries: Sequence[Query]) -> Batch:
    keywords = [query.keywords() for query in queries]
    vectors = np.frombuffer(b"".join([query.vector for query in queries]), np.int8).reshape(len(queries), -1)
    fluency = np.array([query.fluency for query in queries], np.float32)
    return Batch(
        keys=keys_of(np.array([term for found in keywords for term in found], np.uint64)),
        weights=np.array([weight for found in keywords for weight in found.values()]),
        query_of=np.arange(len(queries)).repeat(list(map(len, keywords))),
        vectors=vectors,
        fluency=fluency,
        scales=(fluency * inverse_norms(vectors))[:, None],
    )


def _lend(
    context: Selection, rows: Array, relevance: Array, leading: Array, most: float, files: Selection, lent: Array
) -> None:
    """Fills `lent`: by query and file, what the drill-down would pass to it from the leading directories."""
    scores, directories = relevance[np.arange(len(leading))[:, None], leading], rows[leading]
    scores *= most / np.maximum(scores.max(axis=1, keepdims=True), 1e-9)
    scores /= _DECAYED[context.depths[directories] + 1]
    for row, numbers, values in zip(lent, directories.tolist(), scores.tolist(), strict=True):
        for value, number in sorted(zip(values, numbers, strict=True)):
            for run in files.under(context.rows[number].path):
                row[run] = value
    lent *= _DECAYED.take(files.depths)


def _best_files(files: Selection, rows: Array, ranks: Array, limit: int) -> Array:
    """By query. If equals reach from within the limit to beyond the spare places, those that go first are taken."""
    picked = best(ranks, limit + _SPARE)
    if picked.shape[1] < len(rows):
        for own, places in zip(ranks, picked, strict=True):
            if (values := sorted(own[places].tolist()))[0] == values[min(_SPARE, len(values) - 1)] > 0:
                able = np.flatnonzero(own >= values[0]).tolist()
                places[:] = nsmallest(len(places), able, lambda at: (-own[at], files.rows[rows[at]].among_equals))  # noqa: B023
    return picked


def _by_signal(signals: Array, hedge: int) -> Array:
    return best(signals, hedge) if hedge > 1 else signals.argmax(axis=-1, keepdims=True)


def _offer(
    selection: Selection,
    batch: Batch,
    scores: Scores,
    flat: Array,
    picks: list[Array],
    hedge: int,
    drilled: Array | None = None,
) -> list[list[Hit]]:
    """By query. The best by each signal go along, since the others are measured against them."""
    picked = np.concatenate([*picks, *_by_signal(scores.signals, hedge)], axis=1)
    pairs = sorted(set((picked * len(flat) + np.arange(len(flat))[:, None]).ravel().tolist()))
    places, queries = np.divmod(pairs, len(flat))
    rows, own = scores.rows[places], flat[queries, places]
    ranks = own if drilled is None else drilled[queries, places]
    hits = map(
        Hit,
        map(selection.rows.__getitem__, rows.tolist()),
        ranks.tolist(),
        scores.signals[:, queries, places].T.tolist(),
        scores.ideal[queries].tolist(),
        selection.best_spans(batch, scores, queries, places).tolist(),
        (ranks > own).tolist(),
    )
    offers: list[list[Hit]] = [[] for _ in flat]
    for query, hit in zip(queries.tolist(), hits, strict=True):
        if hit.rank > 0:
            offers[query].append(hit)
    return offers


def _first(selection: Selection, limit: int) -> list[Hit]:
    """A filter without a query lists what it matches, in path order."""
    return [
        Hit(part.segment.rows[index], 0, [0] * (COSINE + 1), 1, part.segment.spans[part.segment.first[index]].tolist())
        for part in selection.parts
        for index in np.flatnonzero(part.mask)[:limit] + part.rows.start
    ]
