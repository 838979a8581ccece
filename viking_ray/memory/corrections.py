"""Recognises explicit corrections and retractions, in English and Chinese, and what they refer to."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from viking_ray.memory.words import Terms, get_stems, parse_stems

MAX_SHORT_FORMS = 8
DISTINCTIVE_VALUE_CHARS = 4  # A shorter value, such as "6", does not identify a memory by itself.
ANY_WORD = "<word>"  # In a template, a value of no particular type.
# How the words in front of a statement mark it as a correction. "Actually" is weak: it often only adds something.
Marker = Literal["", "weak", "strong"]
_MARKER = re.compile(
    r"(?:(?P<weak>actually|update(?=[:,.!]| [-–—])|(?:no|sorry|wait)(?=,)|change of plans?)"
    r"|(?:(?:a |one )?(?:small|quick) )?(?:correction|typo)(?=[:,.!]| [-–—])|scratch that|my (?:mistake|bad)|oops"
    r"|I (?:was wrong|misspoke|made a mistake|meant)|that(?:['’]s| is| was) (?:wrong|outdated|incorrect))\b[\s:,.!–—-]*"
    r"|(?:更正|纠正|更新)(?:一下)?[：:，,。]\s*|(?:我?(?:刚才|之前)?[说记]错了|不对)[：:，,。！]\s*|(?P<weak_han>其实)",
    re.IGNORECASE,
)
# A guess, a plan, a command or someone else's view corrects nothing.
_UNCERTAIN = re.compile(
    r"\b(?:maybe|perhaps|probably|might|(?-i:may)|could|should|would|will|if|whether|thinks?|says|said|claims?|wants?"
    r"|plan(?:ning)? to|going to|almost|nearly|kidding|joking)\b|^(?:set|use|change|make|try|put|run|let['’]s)\b"
    r"|可能|也许|应该|打算|计划|想从|开玩笑|^把",
    re.IGNORECASE,
)
_CHANGE = re.compile(
    r"\b(?:now(?! and then)|instead|actually|(?:changed|moved|switched|renamed|rescheduled|updated)(?= (?:to|from)\b)"
    r"|(?<=^my )new|(?<=^our )new|(?<=^the )new)\b|现在|[改换变][成为到用]",
    re.IGNORECASE,
)
_ADDITIVE = re.compile(
    r"\b(?:also|as well|another|other|second|additional(?:ly)?|in addition|on the side|part[- ]time)\b|\btoo$"
    r"|也|还(?!是)|另一|同时|兼职",
    re.IGNORECASE,
)
RECENTLY = r"(?: (?:last \w+|this \w+|yesterday|today|recently|\w+ (?:days?|weeks?|months?) ago|in (?-i:[A-Z])\w+))?"
_REASON = re.compile(r"(?:,? (?:because|since I)\b|, (?:so|it|thanks)\b| [-–—] ).*", re.IGNORECASE)
_LONG_AGO = re.compile(r"\b(?:in (?:19|20)\d\d|years ago|when I was|as a (?:child|kid))\b|年前|小时候", re.IGNORECASE)
_NEGATION = r"(?: (?:do|does) ?n[o'’]?t| not|(?<=is)n['’]?t|(?<=are)n['’]?t)"
# Each turns a retraction into the statement that it retracts.
_RETRACTIONS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"(?:you )?no longer (?:need|have) to (.+)", r"always \1"),
        (r"(?:(?:you )?do ?n[o'’]?t(?: (?:need|have) to)?|no need to|stop) (?:always )?(.+) any ?more", r"always \1"),
        (r"stop always (.+)", r"always \1"),
        (r"(?:forget (?:that|what I said about|the rule)|no longer true:|it['’]s no longer true that) (.+)", r"\1"),
        (r"you (?:can|may) (.+) again", r"never \1"),
        (r"I(?:['’]m| am) no longer (?:at|with|employed (?:at|by)) (.+)", r"I work at \1"),
        (r"(.+?) is no longer (my .+)", r"\2 is \1"),
        (r"(I|we) used to (.+?),? but (?:not any ?more|no longer)", r"\1 \2"),
        (r"(I|we) used to ((?:work (?:at|for)|live in) [^,]+)", r"\1 \2"),
        (r"我(?:已经)?离开了?(.+?)了?", r"我在\1工作"),
        (r"(.+?) no longer (.+)", r"\1 \2"),
        (rf"(.+?){_NEGATION} (.+) any ?(?:more|longer)", r"\1 \2"),
        (
            r"I(?:['’]ve| have)? (?:just |recently )?"
            r"(?:left|quit|resigned from|(?:was|got) (?:fired|laid off) (?:from|by))"
            rf" (?:my job at )?((?-i:[A-Z]).*?){RECENTLY}(?: and (?:joined|now|started) .+)?",
            r"I work at \1",
        ),
        (rf"(I|we)(?:['’]ve| have)? (?:stopped|quit) (\w+ing .+?){RECENTLY}", r"\1 \2"),
        (rf"(?:I|we)(?:['’]ve| have)? moved (?:out of|away from) (.+?){RECENTLY}", r"I live in \1"),
        (r"我(?:已经)?从(.+?)(?:离职|辞职)了?", r"我在\1工作"),
        (r"(.{1,40}?)(?:已经|现在)*不再(.+?)了?", r"\1\2"),
        (r"(.{1,40}?)(?:已经|现在)*不(.+)了", r"\1\2"),
    )
]
_DENIAL = re.compile(rf"(.+?)(?:{_NEGATION} |不)(.+)", re.IGNORECASE)
_PERSONAL_FACT = re.compile(rf"I(?:['’]m| am)?{_NEGATION} (?:live|work|allergic|(?:a )?veg)|我不(?:住|在.+工作)", re.I)
# Each names the value that was wrong, and the new one.
_REPLACEMENTS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?P<subject>.*?\b(?:changed|moved|relocated|switched|renamed|rescheduled|updated|migrated)\b.*?)"
        r" from (?P<old>.{1,40}?) to (?P<new>.+)",
        r"(?P<subject>.*?\b(?:changed|moved|relocated|switched|migrated)) to (?P<new>.{1,40}?) from (?P<old>.+)",
        r"(?P<subject>.{0,120}?)(?P<new>\S+)(?: now)? \((?:it )?was (?P<old>[^,)]+)\)",
        rf"(?P<subject>.{{1,120}}?){_NEGATION} (?P<old>.{{1,40}}?)"
        r"(?:,? but|[,;] (?:it['’]s|it is|it uses)) (?P<new>.+)",
        r"(?P<subject>.{0,120}?)(?P<new>\S+)(?: now)?"
        r"(?:, not| and not| \(not| [-–—] not|,? instead of) (?P<old>[^,)]+)\)?",
        r"(?P<subject>.{0,120}?)从(?P<old>.{1,40}?)(?:[改换变][成为到]|搬家?到)了?(?P<new>.+)",
        r"(?P<subject>.{0,120}?)不是(?P<old>.{1,40}?)[，,]?而?是(?P<new>.+)",
        r"(?P<subject>.{0,120}?)(?P<new>[!-~]+|[^是]{1,10})[，,] ?而?不是(?P<old>.+)",
    )
]
_PERSON_MOVED = re.compile(
    r"(?:last \w+,? |\w+ly,? )?(?:I|we)(?:['’]ve| have)? (?:\w+ly |just )?(?:moved|relocated) (?:from|to) "
    r"|我们?(?:已经|最近|刚|上周|上个月)*从.+搬",
    re.I,
)
_RESIDENCE_WORDS = parse_stems("I we live based 我住")
_DAY = r"(?:mon|tues|wednes|thurs|fri|satur|sun)days?|(?:周|星期)[一二三四五六日天]"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_VALUE = re.compile(
    r"(?P<subject>(?>.{1,120}?(?: (?:is|are|uses?|runs?|listens?|starts?|costs?|ends?|has|changed|moved)\b"
    r"|[是用在]|[改换变][成为到])).{0,60}?)"
    rf"(?:(?<![!-~])(?:(?P<day>{_DAY}|{_MONTH} \d+\w*|\d+\w* {_MONTH})|(?P<time>\d+(?::\d\d(?: ?[ap]m)?| ?[ap]m|点))"
    r"|(?P<address>\S+@\S+|\w+://\S+)|(?P<number>[$€£v]?\d[\d.,:-]*))(?P<unit> ?[^\W\d]{1,12})?"
    r"|(?:(?<= is )|(?<= to ))(?P<name>(?-i:[A-Z])\w+(?: (?-i:[A-Z])\w+)?)|(?<= is )(?P<word>[\w./-]+))",
    re.IGNORECASE,
)
_CHANGE_FILLER = re.compile(
    r" (?:now|instead|actually)\b|^now |(?<=^my )new |(?<=^the )new |现在|已经|了", re.IGNORECASE
)
_GRAMMAR = parse_stems(
    "a an the am is are be been do does have has at for in on to now currently really still also there 在的是对"
)
_LIGHT_WORDS = _GRAMMAR | parse_stems("my our it that use run listen was should change move 用使改换变成为到了")
_STANDING_RULE = re.compile(r"^(?:from now on|going forward),? (?!never |do ?n[o'’]?t )(?:always )?", re.IGNORECASE)
_PHRASE_BOUNDARY = re.compile(r" (?=(?:as|since|on|in|with|for|at)\b)|(?<=[a-z]) (?=[A-Z])")
_LIST = re.compile(r", | and |[、和，]")


@dataclass(frozen=True)
class Correction:
    """What a statement says about earlier ones, and the forms by which later ones refer to it."""

    text: str
    marker: Marker
    signals_change: bool
    is_additive: bool  # It says "also" or the like, or is uncertain.
    retracted_text: str = ""  # The statement that it retracts.
    substitution: tuple[str, str] | None = None  # The old and the new value, as written.
    affirmed_text: str = ""  # With a substitution, what it says without the old value.

    @cached_property
    def subject(self) -> Terms:
        """Its content words, without the old value."""
        words = _get_subject(self.affirmed_text or self.text)
        return words | _RESIDENCE_WORDS if self.substitution and _PERSON_MOVED.match(self.text) else words

    @cached_property
    def old_value(self) -> Terms:
        return _get_subject(self.substitution[0]) - self.subject if self.substitution else frozenset()

    @cached_property
    def retracted(self) -> tuple[str, ...]:
        return _get_core(self.retracted_text) if self.retracted_text else ()

    @cached_property
    def cores(self) -> frozenset[tuple[str, ...]]:
        """Its word sequence, whole and without trailing detail."""
        return _get_cores(self.text)

    @cached_property
    def template(self) -> Terms:
        """Its content words, with the type of its value in place of the value."""
        return _get_template(_REASON.sub("", self.text))


def strip_marker(sentence: str) -> tuple[str, Marker]:
    """Return `sentence` without the words in front that mark it as a correction, and how strongly they do."""
    if not (match := _MARKER.match(sentence)):
        return sentence, ""
    return sentence[match.end() :], "weak" if match["weak"] or match["weak_han"] else "strong"


def parse_correction(text: str, marker: Marker) -> Correction:
    main_clause = _REASON.sub("", text)
    is_uncertain = bool(_UNCERTAIN.search(main_clause))
    correction = Correction(
        text=text,
        marker=marker,
        signals_change=bool(marker or _CHANGE.search(text)) and not is_uncertain,
        is_additive=is_uncertain or bool(_ADDITIVE.search(text)),
    )
    match = next(filter(None, (pattern.fullmatch(main_clause) for pattern in _REPLACEMENTS)), None)
    if match is None:
        return replace(correction, retracted_text=_get_retracted_text(main_clause, bool(marker)))
    if is_uncertain or _LONG_AGO.search(text):
        return correction
    substitution = (match["old"].strip(), match["new"].strip())
    return replace(correction, substitution=substitution, affirmed_text=f"{match['subject']} {match['new']}")


def retracts(new: Correction, old: Correction) -> bool:
    """True if `new` says that `old` no longer holds, or states again what `old` retracted."""
    return new.retracted in old.cores or (bool(old.retracted) and old.retracted == _get_core(new.text))


def corrects(new: Correction, old: Correction) -> bool:
    """True if `new` names the value in `old` as wrong, and is about everything else that `old` says."""
    if not new.old_value or not new.old_value < old.subject:
        return False
    return old.subject - new.old_value <= new.subject


def substitute_value(new: Correction, old: Correction) -> str | None:
    """Apply a correction that omits its subject ("it's 9443, not 8443") to `old`. None if it is not about `old`."""
    if not (new.marker and new.substitution and new.old_value and new.old_value < old.subject):
        return None
    old_value, new_value = new.substitution
    subject = new.subject - _get_subject(new_value)
    if not subject <= old.subject or len(old_value.split()) != len(new_value.split()):
        return None
    if _get_subject(new_value) <= old.subject:  # It has been applied already.
        return None
    if not subject and len(old_value) < DISTINCTIVE_VALUE_CHARS:
        return None
    text, count = re.subn(rf"(?<![A-Za-z0-9]){re.escape(old_value)}(?![A-Za-z0-9])", lambda _: new_value, old.text)
    return text if count == 1 else None


def is_explicit(correction: Correction) -> bool:
    """True if the statement says that something has changed or was wrong."""
    return bool(correction.signals_change or correction.retracted or correction.old_value)


def _get_retracted_text(text: str, is_marked: bool) -> str:
    for pattern, replacement in _RETRACTIONS:
        if match := pattern.fullmatch(text):
            return match.expand(replacement)
    if (is_marked or _PERSONAL_FACT.match(text)) and (denial := _DENIAL.fullmatch(text)):
        return denial.expand(r"\1 \2" if text.isascii() else r"\1\2")
    return ""


def _get_subject(text: str) -> Terms:
    return frozenset(get_stems(_CHANGE_FILLER.sub("", _STANDING_RULE.sub("always ", text)))) - _LIGHT_WORDS


def _get_core(text: str) -> tuple[str, ...]:
    text = _CHANGE_FILLER.sub("", _STANDING_RULE.sub("always ", text))
    return tuple(stem for stem in get_stems(re.sub(r" again$", "", text)) if stem not in _GRAMMAR)


def _get_cores(text: str) -> frozenset[tuple[str, ...]]:
    """A list has no short forms, because retracting one item leaves the others."""
    boundaries = [] if _LIST.search(text) else list(_PHRASE_BOUNDARY.finditer(text))[:MAX_SHORT_FORMS]
    short_forms = (_get_core(text[: boundary.start()]) for boundary in boundaries)
    return frozenset(core for core in (*(form for form in short_forms if len(form) > 2), _get_core(text)) if core)


def _get_template(text: str) -> Terms:
    if not (match := _VALUE.fullmatch(_CHANGE_FILLER.sub("", text))):
        return frozenset()
    subject = _get_subject(f"{match['subject']} {match['unit'] or ''}")
    value_type = next(name for name in ("day", "time", "address", "number", "name", "word") if match[name])
    return subject | {f"<{value_type}>"} if subject else frozenset()
