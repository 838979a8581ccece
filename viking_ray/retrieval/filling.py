"""Filling a budget: each next excerpt is the one likeliest to be needed for what it costs, its tags included."""

import heapq
import html
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

from viking_ray import tokens, uris
from viking_ray.catalog.entries import iso
from viking_ray.memory.timeline import find_period
from viking_ray.parsing.terms import count_terms
from viking_ray.retrieval import filters
from viking_ray.retrieval.drill import SUPERSEDED_SCORE
from viking_ray.retrieval.excerpts import Excerpt
from viking_ray.retrieval.requests import Filling, Search
from viking_ray.sessions.transcript import SUPERSEDED
from viking_ray.uris import Path

Json = dict[str, Any]
PURPOSES = {
    "chat": {"events": 3, "entities": 3, "preferences": 1, "experiences": 1, "resources": 1, "skills": 1},
    "coding": {"events": 1, "entities": 2, "preferences": 1, "experiences": 1, "resources": 3, "skills": 2},
}
_OURS = {"memories": 3, "sessions": 3}  # What both purposes add for the categories that only we have.
_EXPERIENCES = dict.fromkeys(("experiences", "cases", "patterns", "tools", "skills"), "experiences")
_FOLDERS = _EXPERIENCES | {name: name for name in ("events", "entities", "preferences")}
FAINT, _RELEVANT, _SURE = 0.2, 0.3, 0.35  # Scores.
_OTHER_PERSON, _DATE_TERM, _TELLS_WHEN, _FAR_BEHIND, _PREFERRED = -2.7, 2.0, (0.6, 2.5), 12.0, 0.5  # Ranks.
_SUPERSEDED = -4.0  # A rank.
_MAX_DATED_MEMORIES = 200
_ASKS_WHEN = re.compile(r"\b(?:when (?:did|was|were|is|are|will|does|do)|how long)\b|什么时候|多久", re.IGNORECASE)
_TIME = re.compile(
    r"(?i)\b(?:yesterday|today|tonight|tomorrow|ago|last|next|recently|week|weekend|month|years?)\b|[今昨明去上下][天年周]"
)
_FRAME_TERMS = 3  # A turn with no more words of its own than "please remember that" says only what its memory does.
_MINOR = 0.7  # A document with less than this share of the best score is only described.
_MARKUP = re.compile(r"<(?!\s+[^\s/]|[\d=])|<(?=\s+memory)", re.IGNORECASE)


def assemble(
    request: Search,
    answers: list[Json],
    excluded: list[Path],
    given: set[Hashable],
    threshold: float | None,
    room: int,
    measure: Callable[[str], int],
) -> tuple[Json, list[Hashable]]:
    """The context from the planned queries' answers, without what was `given` before; and the keys of what it gives."""
    every = sorted((each for answer in answers for each in answer["excerpts"]), key=lambda each: each.rank)
    excerpts = sorted({(each.row.path, each.start): each for each in every}.values(), key=Excerpt.order)
    excerpts = _within_time_range(excerpts, request)
    _weigh(excerpts, request.query, request.prefer_tags)
    relevant = _relevant(_demote_superseded(_without_echoes(excerpts)), threshold, request)
    _date_rival_memories(relevant)
    wanted = [each for each in relevant if not any(uris.within(each.row.path, path) for path in excluded)]
    fresh = [each for each in wanted if _key_of(each) not in given]
    entries, taken = _fill(fresh, request, request.most, room, measure)
    stats = {
        "candidates": len(relevant),
        "returned": len(entries),
        "deduped": len(wanted) - len(fresh),
        "max_tokens": request.max_tokens,
        "used_tokens": tokens.count(rendered := "\n".join(map(_element, entries))),
        "tier_counts": dict(Counter(entry["detail"] for entry in entries)),
        "rewrite": "off",
    }
    return {"entries": entries, "rendered": rendered, "digest": "", "stats": stats}, list(map(_key_of, taken))


def _within_time_range(excerpts: list[Excerpt], request: Search) -> list[Excerpt]:
    """A transcript passes a time filter if any of its turns does. This drops its other turns."""
    if not (request.since or request.until):
        return excerpts
    since = filters.moment(request.since) if request.since else -math.inf
    until = filters.moment(request.until, end_of_day=True) if request.until else math.inf

    def is_within(excerpt: Excerpt) -> bool:
        if not (excerpt.turn and excerpt.row.periods):
            return True
        period = find_period(excerpt.row.periods, excerpt.turn.number)
        return period.end >= since and period.start <= until

    return list(filter(is_within, excerpts))


def _demote_superseded(excerpts: list[Excerpt]) -> list[Excerpt]:
    for each in excerpts:
        if each.turn and SUPERSEDED in each.text:
            each.rank, each.score = each.rank + _SUPERSEDED, each.score * SUPERSEDED_SCORE
    return excerpts


def _date_rival_memories(excerpts: list[Excerpt]) -> None:
    """Put its date in front of each memory that resembles one from another day, so that a reader can tell the newer."""
    memories = [
        (each, iso(each.row.periods[-1].end)[:10], count_terms(each.whole).keys())
        for each in excerpts
        if each.row.kind == "memory" and each.row.periods and each.whole and uris.category(each.row.path) != "events"
    ][:_MAX_DATED_MEMORIES]
    for each, day, terms in memories:
        if any(other_day != day and 3 * len(terms & other) >= len(terms | other) for _, other_day, other in memories):
            each.whole = f"{day}: {each.whole}"


def _weigh(excerpts: list[Excerpt], question: str, preferred: list[str]) -> None:
    """By their tags, and by what only their texts tell: who spoke, and when."""
    asked, asks_when = count_terms(question).keys(), _ASKS_WHEN.search(question)
    shared = cache(lambda label: len(asked & count_terms(label).keys()))
    someone = any(shared(each.person) for each in excerpts)
    for each in excerpts:
        each.rank += _PREFERRED * sum(tag in each.row.tags for tag in preferred)
        each.rank += _OTHER_PERSON * bool(someone and (each.turn or each.person) and not shared(each.person))
        if each.turn:
            each.rank += _DATE_TERM * min(shared(each.turn.day), 2)
            each.rank += _TELLS_WHEN[bool(asks_when)] * bool(_TIME.search(each.text))


def _without_echoes(excerpts: list[Excerpt]) -> list[Excerpt]:
    """Of a memory and a turn that say the same, one stays. A memory that has since changed goes before its turns."""
    turns, echoes = defaultdict(list), set()
    for each in excerpts:
        turns[each.row.path[:-1], each.turn and each.turn.number].append(each)
    for memory in (each for each in excerpts if each.sources):
        rank, terms = memory.rank, count_terms(memory.whole or memory.text).keys()
        for source in memory.sources:
            behind = turns[source.archive, source.index + 1] * (source != memory.sources[-1])  # The old answer.
            for each in turns[source.archive, source.index]:
                own = count_terms(each.text.partition(": ")[2]).keys()
                says_more = len(own - terms) > _FRAME_TERMS
                if says_more and len(memory.sources) == 1 and own >= terms:  # Either will do.
                    each.holds += (memory.whole or memory.text,)
                    continue
                if each.rank <= rank or not says_more:
                    echoes.add(id(each))
                behind.append(each)
            for each in behind:
                memory.rank, memory.score = max(memory.rank, each.rank + 1e-3), max(memory.score, each.score)
    return [each for each in excerpts if each.text and id(each) not in echoes]


def _relevant(excerpts: list[Excerpt], threshold: float | None, request: Filling) -> list[Excerpt]:
    """Talk touches on anything, so by default one turn must match well. Then weaker ones may add to it."""
    if higher := dict[Any, float](request.least_scores):
        excerpts = [each for each in excerpts if each.score >= higher.get(_category(each.row.path), 0)]
    if threshold is not None:
        return [each for each in excerpts if each.score >= threshold]
    bar = max((each.rank - _FAR_BEHIND for each in excerpts if each.turn and each.score >= _SURE), default=math.inf)
    least = {"memory": _RELEVANT, "skill": _RELEVANT, "resource": _SURE}
    return [each for each in excerpts if (each.rank >= bar if each.turn else each.score >= least[each.row.kind])]


def _fill(
    excerpts: list[Excerpt], request: Filling, limit: int, room: int, measure: Callable[[str], int]
) -> tuple[list[Json], list[Excerpt]]:
    """The entries, and the excerpts in them. No text may `measure` more than its pieces do."""
    quotas: Any = (
        request.quotas if request.quotas is not None else request.purpose and PURPOSES[request.purpose] | _OURS
    )
    left = Counter(quotas if quotas is not None else {"sessions": len(excerpts), "": limit})
    best = max((each.score for each in excerpts), default=0)
    by_file, said = defaultdict[Path, list[int]](list), set[str]()
    details, taken = dict[Path, str](), defaultdict[Path, dict[int, str]](dict)

    def offer(number: int) -> tuple[float, int, int, str, str] | None:
        """The fullest form of it that fits."""
        path = (each := excerpts[number]).row.path
        days = {turn.day for other in taken[path] if (turn := excerpts[other].turn)}
        for detail, text in _forms(each, request, best):
            if path not in details or details[path] == detail == "passages":
                cost = measure(_escaped(_joined([(each, text)], detail, days)) + "\n…\n"[: 1 if each.turn else 3])
                cost += 0 if path in details else measure(_element(_entry(path, 0, detail, "")) + "\n")
                if cost <= room:
                    return math.log(cost) - each.rank, number, cost, detail, text
        return None

    for number, each in enumerate(excerpts):
        by_file[each.row.path].append(number)
    heapq.heapify(queue := list(filter(None, map(offer, range(len(excerpts))))))
    while queue:
        _, number, *_ = old = heapq.heappop(queue)
        path = (each := excerpts[number]).row.path
        bucket = _category(path) if quotas is not None or each.turn else ""
        if not (new := offer(number)) or (path not in details and left[bucket] <= 0):
            continue
        _, _, cost, detail, text = new
        if new > old:
            heapq.heappush(queue, new)
        elif said.isdisjoint(texts := [" ".join(t.casefold().split()) for t in (text, each.text, *each.holds)]):
            said.update(texts)
            room, taken[path][number] = room - cost, text
            if path not in details:  # The rest of the file now costs less.
                details[path], left[bucket] = detail, left[bucket] - 1
                for other in filter(None, map(offer, by_file[path])):
                    heapq.heappush(queue, other)
    entries, score = [], 1.0
    for path in sorted(details, key=lambda path: min((-excerpts[number].rank, number) for number in taken[path])):
        pieces = sorted(((excerpts[number], text) for number, text in taken[path].items()), key=_place)
        score = min(score, max(each.score for each, _ in pieces))
        entries.append(_entry(path, score, details[path], _joined(pieces, details[path], set())))
    return entries, [excerpts[number] for numbers in taken.values() for number in numbers]


def _key_of(excerpt: Excerpt) -> Hashable:
    """What is left out once it has been given: a turn, or else the file."""
    return excerpt.row.path, excerpt.turn.number if excerpt.turn else excerpt.row.key


def _forms(each: Excerpt, request: Filling, best: float) -> list[tuple[str, str]]:
    """The fullest first."""
    details: Any = request.detail
    detail, kind = (
        details.get(_category(each.row.path), "auto") if isinstance(details, dict) else details,
        each.row.kind,
    )
    forms = {"full": each.whole, "passages": each.text, "overview": each.overview, "abstract": each.row.abstract}
    if kind == "memory" and each.whole:  # It is its own abstract.
        detail = "full"
    elif detail == "auto":
        minor = kind == "resource" and each.score < _MINOR * best and len(each.overview) < len(each.text)
        detail = "abstract" if kind == "skill" else "overview" if minor else "passages"
    names = list(forms)[list(forms).index(detail) :]
    # A digest is no stand-in for a turn.
    return [(name, forms[name]) for name in names if forms[name] and (not each.turn or name in (detail, "passages"))]


def _place(piece: tuple[Excerpt, str]) -> tuple[str, int]:
    return piece[0].turn.day if piece[0].turn else "", piece[0].start


def _joined(pieces: list[tuple[Excerpt, str]], detail: str, days: set[str]) -> str:
    lines, days = [], set(days)
    for each, text in pieces:
        if each.turn and detail == "passages" and each.turn.day not in days:
            lines.append(f"# {each.turn.day}")
            days.add(each.turn.day)
        lines += ["…"] * bool(lines and not each.turn) + [text]
    return "\n".join(lines)


def _category(path: Path) -> str:
    if (kind := uris.context_type(path)) == "memory":
        return _FOLDERS.get(uris.category(path), "memories")
    return kind + "s" if uris.below_sessions(path) is None else "sessions"


def _entry(path: Path, score: float, detail: str, text: str) -> Json:
    origin = "shared" if path[0] != "user" else "peer" if path[2] == "peers" else "self"
    fields = {"uri": uris.show(path), "category": _category(path), "score": round(score, 4), "detail": detail}
    return fields | {"text": text, "origin": origin}


def _element(entry: Json) -> str:
    tag = f'uri="{html.escape(entry["uri"])}" type="{entry["category"]}" score="{entry["score"]:.2f}"'
    return f'<memory {tag} detail="{entry["detail"]}">\n{_escaped(entry["text"])}\n</memory>'


def _escaped(text: str) -> str:
    """No tag can open or close in it. All else stays as it is, since a model reads it."""
    return _MARKUP.sub("&lt;", text)
