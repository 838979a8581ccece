"""Checks an LLM's decision about a memory. One that would lose a fact needs the user's own words to support it."""

import re
from collections.abc import Sequence

from viking_ray import masking
from viking_ray.memory import corrections, rules
from viking_ray.memory.asking import Decision
from viking_ray.memory.keeping import OF_A_PERSON, Memory
from viking_ray.memory.rules import Candidate
from viking_ray.memory.statements import ends, statement_of
from viking_ray.memory.words import ADDED_DATES, get_key_words

# Words of change that no rule parses. They only permit a replacement that the LLM has chosen.
_CHANGE_WORDS = re.compile(
    r"\b(?:no longer|any ?more|stopped|quit|gone off|g[ia]ven? up|used to|switched|changed|replaced|moved|relocated"
    r"|sold|divorced|broke up|cancell?ed|new job)\b|不再|搬|离职|辞职|戒了|取消|卖了|[换改]了",
    re.IGNORECASE,
)


def is_one_sentence(text: str) -> bool:
    return not re.search(r"(?<!\b[DM]r)(?<!\b[A-Z])[.!?]\s+\S|[。！\n]\S", text.strip())


def check_decision(
    decision: Decision, offered: Sequence[Memory], candidate: Candidate, text: str, stated: float, day: str
) -> tuple[str, str, list[Memory]]:
    """Return the action to take, its text and the memory that it affects. Without support, both facts stay."""
    if decision.action == "create":
        return "create", text, []
    old = offered[decision.memory]
    old_words, new_words = _get_word_set(old.text), _get_word_set(text)
    if decision.action == "skip":
        has_new_number = any(re.search(r"\d", word) for word in new_words - old_words)
        return ("create", text, []) if has_new_number or not new_words & old_words else ("skip", text, [old])
    if decision.action == "merge" and old_words <= _get_word_set(merged := masking.masked(decision.text)):
        return "merge", merged, [old]
    if not _supports_replacement(candidate, text, old):
        return "create", text, []
    if old.stated > stated:
        return "outdated", text, [old]
    if decision.action == "merge":
        return "merge", masking.masked(decision.text), [old]
    if is_one_sentence(old.text):
        return "replace", text, [old]
    return "merge", f"{old.text}\n{day}: {text}", [old]  # Its other facts may still hold.


def restates_revision(text: str, revision_text: str, current_text: str) -> bool:
    """True if `text` says, perhaps in other words, what a memory lost when `revision_text` was replaced."""
    words, revision_words = _get_word_set(text), _get_word_set(revision_text)
    lost_words = revision_words - _get_word_set(current_text)
    return bool(lost_words) and lost_words <= words and 3 * len(words & revision_words) >= 2 * len(words)


def _supports_replacement(candidate: Candidate, text: str, old: Memory) -> bool:
    """True if the candidate's messages correct or retract `old`, or give its single-valued property a new value."""
    old_statements = [statement_of(sentence) for sentence in rules.split_sentences(old.text)]
    if any(ends(statement_of(text), each) for each in old_statements):
        return True
    topic = _get_word_set(old.text) | _get_word_set(text)
    for turn in candidate.turns:
        if turn.role != "user" and candidate.kind in OF_A_PERSON:
            continue
        carried_marker: corrections.Marker = ""
        for original in rules.split_sentences(rules.get_authorship(turn).own):
            sentence, marker = rules.strip_opening(original)
            statement = statement_of(sentence, marker or carried_marker)
            carried_marker = "" if sentence else marker
            if not topic & _get_word_set(sentence) or sentence.endswith(("?", "？")):
                continue
            if any(ends(statement, each) for each in old_statements):
                return True
            is_change = corrections.is_explicit(statement.correction) or _CHANGE_WORDS.search(sentence)
            if is_change and not statement.correction.is_additive and not rules.is_temporary(sentence):
                return True
    return False


def _get_word_set(text: str) -> set[str]:
    return set(get_key_words(ADDED_DATES.sub("", text)))
