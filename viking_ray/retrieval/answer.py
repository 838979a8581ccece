"""From ranked hits to the answer on the wire: absolute scores, passages and the trajectory.

Clients drop hits under 0.35 and merge memories above 0.85. So fusion decides only the order. A score is the evidence
for that one hit, capped by the score before it, and only a text that says the same as the query may pass 0.85.
"""

import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

from msgspec import Raw, json

from viking_ray import limits, tokens, uris
from viking_ray.errors import InvalidArgument
from viking_ray.formats.pages import page_at
from viking_ray.index.segment import NAMES, WHOLE
from viking_ray.index.selection import COSINE
from viking_ray.retrieval import why
from viking_ray.retrieval.drill import Trace, retrieve
from viking_ray.retrieval.position import Hit, Position
from viking_ray.retrieval.query import Query
from viking_ray.secret_scanner import blank_secrets, decode_blanked
from viking_ray.store.blobs import Blobs

DUPLICATE, RELATED = 0.99, 0.84
KEYWORDS = 0.7  # The score of a text that has each of the query's words once.
MEMORY_BYTES = 4000
GROUPS = {"memory": "memories", "resource": "resources", "skill": "skills"}
# The punctuation of a sentence: behind a word, and before a space. ".5", "!=" and "./a" keep what sets them apart.
_PUNCTUATION = re.compile(r"(?<=\S)[.,;:!](?=\s|$)|[。，；：！、]")


def answer(query: Query, positions: Sequence[Position], blobs: Blobs) -> dict[str, Any]:
    trace: Trace = [] if query.traced else None
    began = time.perf_counter()
    hits = retrieve(query, positions, trace)
    drilled = time.perf_counter() - began
    texts = positions[0].texts
    if len(positions) > 1:
        texts = {key: location for position in positions for key, location in position.texts.items()}
    read = partial(blobs.cached, locations=texts)
    least, most = len(query.text) / 2, 5 * len(query.text)
    duplicates = [hit for hit in hits if 0 < least <= hit.row.size <= most and _says_the_same(hit, query.text, read)]
    if duplicates:
        hits = duplicates + [hit for hit in hits if hit not in duplicates]
    result: dict[str, Any] = {group: [] for group in GROUPS.values()}
    shown: list[dict[str, Any]] = []
    score, room = 1.0, limits.WORK_BYTES
    for number, hit in enumerate(hits[: query.limit]):
        score = round(min(DUPLICATE if number < len(duplicates) else _evidence(hit), max(score - 1e-5, 0)), 5)
        if score < query.threshold:
            break
        shown.append(fields := _present(hit, score, query, read))
        if query.with_content and (room := room - len(fields["content"])) < 0:
            limit = limits.WORK_BYTES // limits.MIB
            raise InvalidArgument(f"The hits' contents are over the limit of {limit} MiB. Ask for fewer, or read each.")
        result[GROUPS[fields["context_type"]]].append(fields)
    result["total"] = len(shown)
    if any(position.linked for position in positions):
        result["linked"] = True
    elif query.encoded:
        result |= {group: Raw(json.encode(result[group])) for group in GROUPS.values() if result[group]}
        result |= {"tokens": tokens_of(shown)} if query.counted else {}
    if trace is not None:
        if duplicates:
            trace.append({"step": "duplicates", "files": [{"uri": uris.show(hit.row.path)} for hit in duplicates]})
        if query.why:
            result["why"] = why.explain(query, positions, hits, len(shown), trace)
        result["provenance"] = [_provenance(query, trace, shown, drilled)]
    return result


def hits_of(found: dict[str, Any]) -> list[dict[str, Any]]:
    """Of an answer, best first. Those that are encoded come as copies."""
    groups = (json.decode(hits) if isinstance(hits, Raw) else hits for hits in map(found.__getitem__, GROUPS.values()))
    return sorted(chain.from_iterable(groups), key=itemgetter("score"), reverse=True)


def tokens_of(hits: list[dict[str, Any]]) -> int:
    texts = [text for hit in hits for text in (hit["abstract"], hit["overview"], hit.get("content")) if text]
    return sum(map(tokens.count, texts + [hit["passage"]["text"] for hit in hits if "passage" in hit]))


def _evidence(hit: Hit) -> float:
    """The larger of the cosine and the share of the query's weight that its keywords match."""
    return min(max(hit.signals[COSINE], KEYWORDS * max(hit.signals[:COSINE]) / hit.ideal), RELATED)


def _says_the_same(hit: Hit, text: str, read: Callable[[bytes], bytes]) -> bool:
    return isinstance(hit.row.text, bytes) and _words(text) == _words(read(hit.row.text).decode())


def _words(text: str) -> list[str]:
    return _PUNCTUATION.sub(" ", text.casefold()).split()


def _present(hit: Hit, score: float, query: Query, read: Callable[[bytes], bytes]) -> dict[str, Any]:
    row, kind = hit.row, uris.context_type(hit.row.path)
    fields: dict[str, Any] = {
        "context_type": kind,
        "uri": uris.show(row.path),
        "level": 2,
        "score": score,
        "abstract": row.abstract,
        "tags": list(row.tags),
        "is_leaf": isinstance(row.text, bytes),
        "category": "",
        "match_reason": _reason(hit),
        "overview": None,
        "relations": [],
    }
    if isinstance(row.text, str):
        level = query.summary_level
        fields |= {"uri": uris.show((*row.path, uris.SIDECARS[level])), "level": level}
        fields["overview"] = row.text if level else None
        return fields | {"content": row.text if level else row.abstract} if query.with_content else fields
    text = read(row.text)
    decode: Callable[[bytes], str] = bytes.decode
    if not row.secret_free:
        text, decode = blank_secrets(text, row.text), decode_blanked
    start, end, first_line, last_line = hit.span
    fields["passage"] = {"text": decode(text[start:end]), "start_line": first_line, "end_line": last_line}
    if page := page_at(text, start):
        fields["passage"]["page"] = page
    if kind == "memory":
        fields["abstract"] = decode(text) if len(text) <= MEMORY_BYTES else fields["passage"]["text"]
        fields["category"] = uris.category(row.path)
    return fields | {"content": decode(text)} if query.with_content else fields


def _reason(hit: Hit) -> str:
    signals = hit.signals
    keywords = "keywords, " * (signals[WHOLE] > 0) + "name, " * (signals[NAMES] > 0)
    meaning = f"cosine {signals[COSINE]:.2f}, " * (signals[COSINE] > 0)
    return (keywords + meaning + "directory, " * hit.lent)[:-2] or "filter"


def _provenance(
    query: Query, trace: list[dict[str, Any]], shown: list[dict[str, Any]], seconds: float
) -> dict[str, Any]:
    opened = [step["uri"] for step in trace if step["step"] == "open"]
    statistics = {"passages": trace[0]["passages"], "candidates": trace[0]["candidates"], "opened": len(opened)}
    statistics["milliseconds"] = {"drill": round(seconds * 1e3, 2)}
    return {
        "query": query.text,
        "searched_directories": list(dict.fromkeys([*map(uris.show, query.scopes), *opened])),
        "thinking_trace": {"events": trace, "statistics": statistics},
        "matched_contexts": matched_contexts(shown),
    }


def matched_contexts(shown: list[dict[str, Any]]) -> list[dict[str, Any]]:
    keys = ("uri", "context_type", "score", "match_reason")
    return [{"tier": f"L{hit['level']}", **{key: hit[key] for key in keys}} for hit in shown]
