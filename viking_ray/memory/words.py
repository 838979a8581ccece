"""Splits statements into words. Search terms do not serve here: they drop "not", and take C++ for C."""

import re
from functools import lru_cache

from viking_ray.parsing.terms import STOP_WORDS

Terms = frozenset[str]
ADDED_DATES = re.compile(r"^[\d-]{10}: | \(\d{4}[\d/-]*\)")  # As extraction adds them to a memory's text.
_WORD = re.compile(r"[\u3400-\u9fff]|[^\s\u3400-\u9fff.,;:!?。，；：！？\"*]+(?:[.:][0-9a-z]+)*")
_CONTRACTION = re.compile(r"['’](?:s|m|re|ve|ll|d)$")
_SUFFIX = re.compile(r"(?<=[a-z]{2})(?:ing|ed|es|e|(?<!s)s)$")
_PUNCTUATION = "()[]{}<>`'‘’“”「」（）、_|…—"


def words_of(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(text.casefold()))


def get_terms(text: str) -> Terms:
    """Return the words of a phrase, without articles and plural endings."""
    words = words_of(re.sub(r"\b(?:an?|[Tt]he|now|using|to) ", "", text))
    return frozenset(word.removesuffix("s") if len(word) > 3 else word for word in words)


@lru_cache(50_000)
def stem_word(word: str) -> str:
    """Return a lower-case word without its inflection and the punctuation around it."""
    return _SUFFIX.sub("", _CONTRACTION.sub("", word.strip(_PUNCTUATION)))


def get_stems(text: str) -> list[str]:
    return [stem for word in words_of(text) if (stem := stem_word(word))]


def parse_stems(words: str) -> Terms:
    """For word lists in source code."""
    return frozenset(get_stems(words))


PRONOUNS = parse_stems("I me my we our you your user 我你您们")
# How a fact is framed differs between the statement and its repetitions: "I prefer tea", "since you like tea".
FRAME_GROUPS = [
    parse_stems(group)
    for group in (
        "prefer preferred preference like love enjoy favourite favorite 喜欢爱偏好",
        "live based 住",
        "work job employer",
        "name call 叫名字",
        "use run 使用",
        "decide agree",
        "always usually",
    )
]
_FUNCTION_WORDS = parse_stems(f"{' '.join(STOP_WORDS)} now please remember really 的了是在也都很请记对把")
_NON_KEY_WORDS = _FUNCTION_WORDS.union(PRONOUNS, *FRAME_GROUPS)


def get_key_words(text: str) -> list[str]:
    """Return the stems that carry a statement's content, in order. "allergy" and "allergic" give the same one."""
    return [stem[:6] if stem.isalpha() else stem for stem in get_stems(text) if stem not in _NON_KEY_WORDS]
