"""Memories without a model: what someone asks to have remembered or states of themselves, and what fixed a tool."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from viking_ray.memory.authorship import PLACEHOLDER, QUOTATION, Authorship, is_courtesy, split_authorship
from viking_ray.memory.corrections import Marker, is_explicit, strip_marker
from viking_ray.memory.statements import statement_of
from viking_ray.memory.words import words_of
from viking_ray.parsing.outline import sentences, shorten
from viking_ray.parsing.terms import count_terms
from viking_ray.sessions.turns import shown
from viking_ray.store.records import Call, Turn

SENTENCE_CHARS = 600
FIX_WITHIN = 8  # Calls after the one that failed.
_OPENING = re.compile(
    r"(?:(?:please|also|and|but|so|oh|ok(?:ay)?|well|hey|hi|btw|by the way|fyi|personally|these days|now"
    r"|(?:it )?turns out(?: that)?|just so you know|for the record)\b"
    r"[,:!]? +|[-*•] +|(?:(?:a |quick |side |one more |some |big |good )*"
    r"(?:note|thing|reminder|rule|context|news)|important|p\.?s\.?): +"
    r"|自我介绍(?:一下)?[：，]|请你?|另外，?|对了，?|但是?)*",
    re.IGNORECASE,
)
_REQUEST = re.compile(
    r"(?:(?:can|could|will|would) you (?:please )?remember that|I (?:want|need) you to remember(?: that)?"
    r"|(?:remember|memori[sz]e|(?:keep|bear) in mind|(?:do not|don['’]?t) forget)"
    r"(?! (?:when|how|what|me|the time)\b)(?: that\b| this(?= ?[:,.!]|$))?(?P<to> to\b)?"
    r"|(?:帮我)?(?:记住|记一下|别忘了))(?![a-z])[\s:,.!：，。-]*",
    re.IGNORECASE,
)
_CLAUSE = re.compile(r"[;；]\s*|(?:,| and| but|, (?:and|but|so)) (?=(?:now )?I\b|my \w+ is)|，(?=(?:但是?|现在)?我)")
# It limits a rule or a preference to the task at hand. In "code that isn't reviewed yet", "yet" does not.
_TEMPORARY = re.compile(
    r"^(?!.*(?:\b(?:that|which|who|if|unless|is|are|has|have)\b|n['’]t\b).*\byet\b).*\byet\b"
    r"|\b(?:for (?:now|the moment|the time being)|(?:right|just) now|this (?:time|once|one)|today(?!['’]s)|tonight"
    r"|(?:for|in|during) this (?:task|chat|conversation|session|reply|answer|message|question|case|PR|run|step|test)"
    r"|until (?:I (?:say|tell)|lunch|tomorrow|noon)|while (?:I|we)(?:['’]m|['’]re| am| are)"
    r"|just (?:show|tell|give|print|explain))\b"
    r"|暂时|这次|这一次|本次|先别|先不要|今天",
    re.IGNORECASE,
)
_CHOICE_OF_OPTION = re.compile(r"\b(?:the (?:first|second|third|last|former|latter)|option \w)\b", re.IGNORECASE)
_HYPOTHETICAL = re.compile(r"if\b|when\b|suppose|imagine|unless|s?he said|they said|如果|假如", re.IGNORECASE)
_SEPARATORS = " ,;，；。！？"
# Inside a quotation, separators become private-use characters, so that it is not split into sentences or clauses.
_HIDE_SEPARATORS = {ord(separator): 0xF8F0 + index for index, separator in enumerate(_SEPARATORS)}
_SHOW_SEPARATORS = {hidden: separator for separator, hidden in _HIDE_SEPARATORS.items()}
# Some hooks send a whole conversation as one message.
_ANOTHER_SPEAKS = re.compile(r"^\[(?:assistant|tool|system)\]:.*?(?=^\[user\]:|\Z)|^\[user\]: *", re.M | re.S)


class Candidate(NamedTuple):
    kind: str
    text: str
    turns: tuple[Turn, ...]
    title: str = ""
    requested: bool = False
    marker: Marker = ""  # Of the words in front of it, such as "Correction:".
    may_be_pasted: bool = False  # It follows a sentence that may introduce a text, so it replaces nothing by itself.
    replaces_only: bool = False  # It is stored only if it supersedes a memory.


def candidates(turns: Sequence[Turn]) -> list[Candidate]:
    return [*(found for turn in turns if turn.role == "user" for found in _stated(turn)), *_cases(turns)]


def get_authorship(turn: Turn) -> Authorship:
    """Split a user's turn into their own words and everything else."""
    return split_authorship(_ANOTHER_SPEAKS.sub("", turn.text))


def split_sentences(own_text: str) -> list[str]:
    """Split into sentences, but not inside a quotation."""
    return [sentence.translate(_SHOW_SEPARATORS) for sentence in sentences(_protect_quotations(own_text))]


def strip_opening(sentence: str) -> tuple[str, Marker]:
    """Return `sentence` without its opening filler words, and how they mark it as a correction."""
    strongest: Marker = ""
    while True:
        sentence, marker = strip_marker(_OPENING.sub("", sentence, 1))
        if not marker:
            return sentence, strongest
        if strongest != "strong":
            strongest = marker


def is_temporary(sentence: str) -> bool:
    return bool(_TEMPORARY.search(sentence[:SENTENCE_CHARS]))


def _protect_quotations(text: str) -> str:
    return QUOTATION.sub(lambda match: match[0].translate(_HIDE_SEPARATORS), text)


def _stated(turn: Turn) -> Iterator[Candidate]:
    said = split_sentences(get_authorship(turn).own)
    is_introduced: bool | None = None  # Whether a sentence in front of the first statement may introduce a text.
    requested_index = -1
    carried_marker: Marker = ""
    for index, original in enumerate(said):
        sentence, marker = strip_opening(original[: 8 * SENTENCE_CHARS])
        marker = marker or carried_marker
        carried_marker = "" if sentence else marker  # "I was wrong." marks the next sentence.
        requested = index == requested_index
        if request := _REQUEST.match(sentence):
            if sentence.endswith(("?", "？")) and " you " not in request[0]:
                continue
            sentence, requested = sentence[request.end() :].rstrip("?？"), True
            if not count_terms(sentence):  # "Remember this:" points ahead, and "Remember that." back.
                if request[0].rstrip().endswith((":", "：")) or not index:
                    requested_index = index + 1
                    continue
                sentence, marker = strip_opening(said[index - 1])
            else:
                sentence, inner_marker = strip_marker(sentence)
                marker = inner_marker or marker
        if len(words_of(sentence)) < 2 or sentence.endswith(("?", "？", "吗", ":", "：")):
            continue
        if not requested and (len(sentence) > SENTENCE_CHARS or _HYPOTHETICAL.match(sentence)):
            continue
        default_kind = "instructions" if request and request["to"] else "entities"
        template = Candidate(default_kind, "", (turn,), "", requested, marker)
        for candidate in _parse_clauses(sentence, template):
            if is_introduced is None:
                is_introduced = any(strip_opening(each)[0] and not is_courtesy(each) for each in said[:index])
            yield candidate._replace(may_be_pasted=is_introduced and not requested and not marker)


def _parse_clauses(sentence: str, template: Candidate) -> Iterator[Candidate]:
    """Yield a candidate for each clause that is worth keeping. `template` has the fields that they share."""
    parts = (part.translate(_SHOW_SEPARATORS) for part in _CLAUSE.split(_protect_quotations(sentence)))
    clauses = [_OPENING.sub("", part, 1) for part in parts]
    statements = [statement_of(clause, template.marker) for clause in clauses]
    if template.requested and not all(statement.kind for statement in statements):
        clauses, statements = [sentence], statements[:1]
    for clause, statement in zip(clauses, statements, strict=True):
        if PLACEHOLDER in clause or not clause.strip():
            continue
        candidate = template._replace(kind=statement.kind or template.kind, text=_as_sentence(clause))
        if template.requested:
            yield candidate
        elif _is_about_current_task(statement.kind, clause, sentence):
            continue
        elif statement.kind:
            yield candidate
        elif is_explicit(statement.correction):
            yield candidate._replace(replaces_only=True)


def _is_about_current_task(kind: str, clause: str, sentence: str) -> bool:
    if kind == "preferences" and _CHOICE_OF_OPTION.search(clause):
        return True
    return kind != "events" and is_temporary(sentence if kind == "instructions" else clause)


def _as_sentence(clause: str) -> str:
    clause = shorten(clause.strip(), 4 * SENTENCE_CHARS)
    return clause if clause.endswith((".", "!", "。", "！", "…")) else clause + ("。" if clause[-1] > "\u3000" else ".")


def _cases(turns: Sequence[Turn]) -> Iterator[Candidate]:
    """A call that failed, and what led up to the next call of that tool that was like it and did not."""
    calls = [(number, call) for number, turn in enumerate(turns) for call in turn.calls]
    solved = -1
    prompts = [number for number, turn in enumerate(turns) if turn.role == "user" and turn.text]
    for at, (first, failure) in enumerate(calls):
        if failure.failed and at > solved:
            later = range(at + 1, min(at + 1 + FIX_WITHIN, len(calls)))
            solved = next((each for each in later if _is_retry(failure, calls[each][1])), solved)
            if solved > at:
                last, steps = calls[solved][0], [call for _, call in calls[at + 1 : solved + 1] if not call.failed]
                task = turns[prompts[before - 1]] if (before := bisect_right(prompts, first)) else None
                notes = [turn for turn in turns[first + (last > first) : last + 2] if turn.role == "assistant"]
                lines = [f"Task: {shorten(' '.join(task.text.split()), 300)}"] if task else []
                lines += [f"Problem: {shown(failure)}", "Fix:", *(f"- {step.name} {step.input}" for step in steps)]
                lines += [shorten(" ".join(note.text.split()), 400) for note in notes[-3:] if note.text]
                sources = dict.fromkeys([*filter(None, [task]), *turns[first : last + 1], *notes])
                yield Candidate("cases", "\n".join(lines), tuple(sources), task.text if task else failure.output)


def _is_retry(failure: Call, call: Call) -> bool:
    before, after = (count_terms(re.sub(r'"\w+":', "", each.input)).keys() for each in (failure, call))
    return call.name == failure.name and not call.failed and 2 * len(before & after) >= min(len(before), len(after))
