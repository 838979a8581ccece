"""Keyword terms: stems, the parts of identifiers, dates, and single characters and pairs where words have no spaces.

A term is a 64-bit hash, so that no shard needs a vocabulary. Stored documents hold these hashes: a change here needs
a new `document.RECIPE`.
"""

import hashlib
import re
import threading
import unicodedata
from collections import Counter
from functools import lru_cache
from itertools import compress, count, pairwise

import Stemmer

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
_RUNS = re.compile(f"[{_UNSPACED}]+")
_LETTERS = r"\w\u0900-\u0963\u0966-\u0dff"  # Indic vowel signs are not \w.
_WORDS = re.compile(f"[{_LETTERS}][-{_LETTERS}]*")
_PLURAL = re.compile(r"s(?<=[A-Z]{2}s)(?![a-z])")  # Of an acronym, as in VPCs, which no stemmer knows.
_PARTS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_ACCENTS = re.compile("[\u0300-\u036f\u00ad\u200b-\u200d\ufeff]")
_LONGEST, _LONGEST_HYPHENATED = 80, 240
STOP_WORDS = frozenset(
    re.split(
        " ",
        "a about after all also am an and any are as at be been before being both but by can could did do does doing "
        "during each for from had has have having he her here hers him his how i if in into is it its just me more "
        "most my no nor not of on or other our s she should so some such t than that the their them then there these "
        "they this those to too until very was we were what when where which while who whom why will with would you "
        "your",
    )
)
# No stemmer knows these. Forms that are words of their own (left, saw, rose, won't) are left out.
_IRREGULAR = dict(
    re.findall(
        r"(\w+):(\w+)",
        "ate:eat became:become began:begin begun:begin bought:buy broke:break broken:break brought:bring built:build "
        "came:come caught:catch children:child chose:choose chosen:choose drawn:draw drew:draw driven:drive "
        "drove:drive eaten:eat fell:fall felt:feel flew:fly flown:fly forgot:forget found:find gave:give given:give "
        "gone:go got:get gotten:get grew:grow grown:grow heard:hear held:hold kept:keep knew:know known:know lost:lose "
        "made:make meant:mean men:man met:meet mice:mouse paid:pay ran:run said:say sang:sing seen:see sent:send "
        "sold:sell spent:spend spoke:speak taken:take taught:teach thought:think threw:throw thrown:throw told:tell "
        "took:take went:go women:woman wore:wear written:write wrote:write",
    )
)
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_OF = {form[:cut]: n for n, name in enumerate(_MONTHS, 1) for form in (name, name.title()) for cut in (3, 9)}
_DAY_OR_YEAR = re.compile(r"([0-9]{1,2}|[0-9]{4})(?:st|nd|rd|th)?")
_ISO_DATE = re.compile(r"(\d{4})-([01]\d)-([0-3]\d)(?!\d)")
_stemmer, _stemming = Stemmer.Stemmer("english", 0), threading.Lock()


def count_terms(text: str) -> Counter[int]:
    counts: Counter[int] = Counter()
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text)))
        for run in _RUNS.findall(text):
            points = list(map(ord, run))
            counts.update(points)
            counts.update([first << 21 | second for first, second in pairwise(points)])
        text = _RUNS.sub(" ", text)
    words = _WORDS.findall(text)
    counts.update([term for word in words for term in _word_terms(word[:_LONGEST_HYPHENATED])])
    for at in compress(count(), map(_MONTH_OF.get, words)):
        for number in filter(None, map(_DAY_OR_YEAR.fullmatch, words[max(at - 2, 0) : at + 3])):
            counts[_date(_MONTH_OF[words[at]], int(number[1]))] += 1
    return counts


@lru_cache(200_000)
def _word_terms(word: str) -> tuple[int, ...]:
    """Its parts, and those joined, so that max_length, maxLength, max-length and maxlength meet."""
    if "-" in word:
        pieces = word.split("-")
        joined = [(first + second).lower() for first, second in pairwise(pieces) if first and second]
        terms = [term for piece in pieces for term in _word_terms(piece)]
        terms += [term for pair in joined for term in _word_terms(pair)[-1:]]
        return (*terms, *(_date(int(date[2]), int(date[at])) for date in _ISO_DATE.finditer(word) for at in (1, 3)))
    word = word[:_LONGEST] if word.islower() else _PLURAL.sub("", word[:_LONGEST])
    parts = _PARTS.findall(word) if word.isascii() else [part for part in word.split("_") if part]
    if len(parts) > 1:
        parts.append("".join(parts))
    kept = [_IRREGULAR.get(part, part) for part in map(str.casefold, parts) if part not in STOP_WORDS]
    with _stemming:
        stems = _stemmer.stemWords(kept)
    return tuple(map(_hash, stems))


def _date(month: int, day_or_year: int) -> int:
    """However it is written, a date is two terms: its month with its day, and with its year."""
    return _hash(f"{month}/{day_or_year}")


def _hash(term: str) -> int:
    return int.from_bytes(hashlib.blake2b(term.encode(), digest_size=8).digest())
