"""The shards' part of context mode: the best passages, however many of them one file has.

A rank here is absolute, and a file lies on one host, so the best of the hosts' best are those that one host would give.
Its unit is the log of the odds that the passage is needed. docs/benchmarks.md says how the weights were fitted.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from viking_ray import summaries
from viking_ray.index.postings import Array, ranges
from viking_ray.index.segment import NAMES, PASSAGE, WHOLE, Row
from viking_ray.index.selection import COSINE, Statistics, best
from viking_ray.index.shards import Shards
from viking_ray.retrieval.answer import KEYWORDS, MEMORY_BYTES, RELATED
from viking_ray.retrieval.position import batch_of
from viking_ray.retrieval.query import Query
from viking_ray.secret_scanner import blank_secrets, decode_blanked
from viking_ray.sessions import transcript
from viking_ray.store import tree
from viking_ray.store.tree import Directory, File, Source

# By how many places a turn lies before the one that it lends to: the weights of its keywords and of its cosine.
_LENDERS = {0: (3.8, 5.0), 1: (2.0, 2.0), -1: (0, 1.7), 2: (1.0, 1.0), -2: (0, 0.7)}
_OF_THE_FILE = {WHOLE: 8.7, NAMES: 3.0, COSINE: 4.0}
_LENGTH, _LONG_BYTES = 1.5, 200  # A turn that is shorter than this says less.
_ADJACENT = 0.9  # A turn's score is at least this share of its neighbours'.


class Excerpt(Struct, array_like=True):
    row: Row
    start: int
    end: int
    rank: float
    score: float
    text: str = ""
    whole: str = ""  # The file's text, if that may be given instead.
    overview: str = ""
    holds: tuple[str, ...] = ()  # The memories that it has word for word.
    turn: transcript.Place | None = None
    sources: tuple[Source, ...] = ()  # The newest last.

    @property
    def person(self) -> str:
        """The peer who said it, or whose memory it is."""
        name = (
            self.turn.speaker
            if self.turn
            else self.row.path[3]
            if self.row.kind == "memory" and self.row.path[2] == "peers"
            else ""
        )
        return "" if name in ("user", "assistant", "tool") else name

    def order(self) -> tuple[object, ...]:
        return -self.rank, self.row.among_equals, self.start


def gather(shards: Shards, query: Query, statistics: Array | None) -> list[Excerpt]:
    if not (files := shards.files.select(query.targets.files)).size:
        return []
    matches, own = files.match(batch := batch_of([query]))
    summed = own if statistics is None else Statistics(*statistics[1])
    scores = files.score(batch, matches, summed, lambda signals: best(signals, 500))
    signals = scores.signals[:, 0] / np.array([*[scores.ideal[0]] * COSINE, 1])[:, None]
    kinds = files.kinds[scores.rows]
    # A memory that falls short may still stand for a turn that does not.
    able = (np.maximum(signals[COSINE], KEYWORDS * signals[PASSAGE]) >= query.threshold) | (kinds == "memory")
    if not len(places := np.flatnonzero(able & signals.any(axis=0))):
        return []
    sizes, spans, keywords, cosines = [], [], [], []
    for part, passages in zip(files.parts, scores.passages, strict=True):
        rows = scores.rows[places] - part.own.start
        rows = rows[(rows >= 0) & (rows < len(part.mask))]
        sizes.append(np.diff(part.first)[rows])
        spans.append(part.segment.spans[(at := ranges(part.first[rows], sizes[-1])) + part.passages.start])
        keywords.append(passages.keywords[0, at] / scores.ideal[0])
        cosines.append(np.maximum(passages.cosines[0, at] * batch.scales[0], 0))
    owners, span = places.repeat(np.concatenate(sizes)), np.concatenate(spans)
    pair, turns = np.array([np.concatenate(keywords), np.concatenate(cosines)]), kinds[owners] == "turns"

    def beside(values: Array, shift: int) -> Array:
        """A passage that has no such neighbour stands in for it."""
        at = (np.arange(len(owners)) - shift).clip(0, len(owners) - 1)
        return np.where(turns & (owners[at] == owners) & (at + shift == np.arange(len(at))), values[at], values)

    ranks = _LENGTH * turns * np.log(np.clip((span[:, 1] - span[:, 0]) / _LONG_BYTES, 0.01, 1))
    for shift, weights in _LENDERS.items():
        ranks += sum(weight * beside(values, shift) for weight, values in zip(weights, pair, strict=True))
    ranks += sum(weight * signals[signal] for signal, weight in _OF_THE_FILE.items())[owners]  # type: ignore[index]
    ranks *= 1 - query.ranking.asides * files.asides[scores.rows[owners]]
    evidence = np.maximum(KEYWORDS * pair[0], pair[1])
    evidence = np.maximum(evidence, _ADJACENT * np.maximum(beside(evidence, 1), beside(evidence, -1))).clip(max=RELATED)
    found = []
    for kind in set(kinds[places].tolist()):
        chosen = np.flatnonzero((kinds[owners] == kind) & ((evidence >= query.threshold) | (kind == "memory")))
        least = np.sort(ranks[chosen])[-_most(kind, query) :][:1]
        for at in chosen[ranks[chosen] >= least].tolist():
            row, (start, end, _, _) = files.rows[scores.rows[owners[at]]], span[at].tolist()
            found.append(Excerpt(row, start, end, ranks.item(at), evidence.item(at)))
    return [_read(shards, query, each) for each in leading(found, query)]


def leading(excerpts: Iterable[Excerpt], query: Query) -> list[Excerpt]:
    """The best of each kind, so that none crowds another out."""
    counts, kept = Counter[str](), []
    for each in sorted(excerpts, key=Excerpt.order):
        counts[kind := each.row.kind] += 1
        kept += [each] * (counts[kind] <= _most(kind, query))
    return kept


def _most(kind: str, query: Query) -> int:
    return min(30 + query.budget // (6 if kind == "turns" else 80), 1500)


def _read(shards: Shards, query: Query, excerpt: Excerpt) -> Excerpt:
    file = tree.get(root := shards.state.root, (row := excerpt.row).path)
    assert isinstance(file, File)
    text = shards.account.blobs.cached(file.text, shards.state.blobs)
    if not file.secret_free:
        text = blank_secrets(text, file.text)
    excerpt.text = text[excerpt.start : excerpt.end].decode()
    excerpt.overview = f"{row.abstract}\n{summaries.get_file_overview(file)}".strip()
    if len(text) <= (8 * query.budget if query.with_content else MEMORY_BYTES * (row.kind == "memory")):
        excerpt.whole = text.decode().strip()
    if row.kind == "turns":
        excerpt.turn, excerpt.text = transcript.turn_at(text, excerpt.start, excerpt.end)
    if not file.secret_free:
        excerpt.text, excerpt.whole = decode_blanked(excerpt.text.encode()), decode_blanked(excerpt.whole.encode())
    for source in sorted(file.sources, key=lambda source: (source.time, source.index)):
        # A later session may have an archive of the same name.
        archive = tree.get(root, source.archive)
        if isinstance(archive, Directory) and archive.imported and archive.imported.id == source.commit:
            excerpt.sources += (source,)
    return excerpt
