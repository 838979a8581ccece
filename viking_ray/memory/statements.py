"""Parses what a sentence states, in English or Chinese, and decides whether a newer statement supersedes an older one.

A statement supersedes another only by retracting it, by correcting it explicitly, or by giving a new value to a
property that has a single value. In every other case both stay.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from viking_ray.memory import corrections, locations
from viking_ray.memory.corrections import ANY_WORD, Correction, Marker
from viking_ray.memory.words import ADDED_DATES, Terms, get_terms, words_of

_ADVERBS = r"(?:(?:much|also|just|do|still|now|\w+ly) )*"
_I = rf"(?:I|we)(?:['’](?:ve|m|re))? (?:(?:have|am|are) )?{_ADVERBS}"
_HABIT = r"(?<!['’]m )(?<!['’][vr]e )(?<! am )(?<!have )"  # Not "I'm always here", nor "I've never been".
_NOT = r"(?:do not|don['’]?t|no longer)"
_VAGUE = r"(?!(?:it|that|this|these|those|them|you|your|him|her|how|what|when|the (?:way|idea)|so|to (?:say|admit))\b)"
_ATTRIBUTE = (
    r"(?:\w+ )?name|birthday|age|pronouns|e-?mail(?: address)?|phone(?: number)?|address|time ?zone|job(?: title)?|role"
    r"|employer|manager|boss|wife|husband|partner|\w+['’]s (?:name|birthday)"
)
# The slots that have one value at a time. A person may have several jobs, addresses, managers, friends and pets.
_SINGLE_VALUED = re.compile(
    r"(?:(?:first|last|full|legal|family) )?name|nickname|home|birthday|age|pronouns|time ?zone|wife|husband"
    r"|(?:wife|husband|mother|father|mom|mum|dad)['’]s (?:name|birthday)|(?:favou?rite|preferred) .+|生日|时区",
    re.IGNORECASE,
)
_NAME = r"(?-i:[A-Z])[^\W\d]+"
# The kind, whether it is for (1) or against (-1) its `what`, the slot that it fills, and the pattern. First match wins.
_RULES = [
    (kind, stance, slot, re.compile(pattern, re.IGNORECASE))
    for kind, stance, slot, pattern in (
        ("preferences", -1, "", rf"{_I}(?:hate|dislike|can(?:not|['’]?t) stand|(?:gone|went) off|g[ia]ven? up"
         rf"|(?:stopped|quit) (?:drink|eat|us|lik)ing|{_NOT} {_ADVERBS}(?:like|enjoy|prefer|(?P<act>drink|eat|use))"
         rf"|(?P<habit>avoid|{_HABIT}never)) {_VAGUE}(?P<what>.+)"),
        ("preferences", 1, "", rf"{_I}switched from (?P<over>.+?) to (?P<what>.+)"),
        ("preferences", 1, "", rf"(?:{_I}(?:(?P<prefer>prefer)(?! to )|prefer|like|love|enjoy"
         rf"|{_HABIT}(?P<habit>always|usually))|I(?:['’]d| would) rather) "
         rf"{_VAGUE}(?P<what>.+?)(?: (?:over|instead of|rather than|than|(?(prefer)to|than)) (?P<over>.+))?$"),
        ("preferences", 0, "", r"my (?:new )?(?P<slot>(?:favou?rite|preferred) [\w ]{1,40}?) (?:is|(?P<plural>are)) "),
        ("profile", 0, "name", rf"(?:my (?:new )?name(?: is|['’]s)(?: now| actually)?|{_I}changed my name to) "
         r"(?=(?-i:[A-Z]))|我(?:现在)?叫(?![你他她了个车]|外卖)(?=[a-z]|\w{1,4}(?:$|[，,]))|我的名字(?:是|叫)|我改名[叫为]"),
        ("profile", 0, "nickname", r"(?:you can |just )?call me (?!ASAP|\w+day\b|tomorrow|tonight|back|later)"
         rf"(?={_NAME}(?: {_NAME})?(?:$|,| from now on| instead| please| now))"),
        ("profile", 0, "home", rf"{_I}(?:(?:live|living|based) in|(?:relocated|moved (?:house|home)) to) (?:the )?"
         r"(?=(?-i:[A-Z]))"
         r"|我(?:现在|目前)?住在|我(?:已经)?搬(?:家)?到了?"),
        ("profile", 0, "employer", rf"(?!.*\b(?:today|this \w+)$){_I}work(?:ing)? (?:at|for) (?=(?-i:[A-Z]))"
         r"|我(?:现在)?[也还]?在(?=.{1,20}(?:工作|上班)了?$)"),
        ("profile", 0, "job", rf"{_I}work(?:ing)? as (?!\w+ as )"),
        ("profile", 0, "", rf"{_I}(?:(?:live|living) in |(?:moved|relocated) (?:from {_NAME}.* )?to (?-i:[A-Z]))"
         r"|my (?:wife|husband|partner|boss|manager) is \d|我(?:已经)?从.{1,10}搬(?:家)?到|我[也还]住在"),
        ("profile", 0, "", rf"my (?:new )?(?P<slot>{_ATTRIBUTE}) (?:is|are) (?:now |actually )?"
         r"(?=(?-i:[A-Z0-9]|\S*[@/]))|我的(?P<han_slot>生日|时区)是"),
        ("profile", 0, "", rf"{_I}(?:allergic to |(?:a )?(?:vegan|vegetarian)\b|left-handed|colou?r-?blind)"
         r"|我对.{1,10}过敏"),
        ("instructions", 1, "", r"(?:you (?:should|must) )?always "
         r"(?!\w+(?:ing|ed)\b|an? |the |good|great|nice|here|happy|up |there)(?P<what>.+)"),
        ("instructions", -1, "", r"(?:you (?:should|must) )?never "
         r"(?!mind|been|seen|saw|had|say never|heard|thought|knew|\w+ed\b)(?P<what>.+)"),
        ("instructions", 0, "", r"(?:from now on|in (?:the )?future,|going forward),? "
         r"|以后请?(?:都|总是|不要|别)|从现在(?:起|开始)|永远不要"),
        ("events", 0, "", rf"{_I}(?:decided|agreed) (?:to|on|that) |我们?(?:已经)?决定"),
        ("preferences", -1, "", r"我(?:现在|已经)*(?:不再?|不太)(?:喜欢|爱|想再)[喝吃用]?(?P<what>.+?)了?$|我讨厌"),
        ("preferences", 1, "", r"我(?:现在|一直|比较|非常|更|最|很|也|还是?)*"
         r"(?:喜欢|偏好|习惯|爱)(?![你这那])(?:使用|[喝吃用])?(?P<what>.+)"),
    )
]  # fmt: skip
_OCCASION = re.compile(r" (?:in|on|at|for|with|when|during|before|after) ", re.IGNORECASE)
_FILLER = re.compile(
    r"\b(?:now|any ?more|these days|nowadays|lately|a lot|please|best|better)\b"
    r"|(?:, (?:it|they|thanks|though|too|actually|as|since|so|which)|,? because)\b.*",  # Not the rest of a list.
    re.IGNORECASE,
)
_PART_TIME = re.compile(
    r"\b(?:weekends?|weekdays?|\w+days|during|summers?|winters?|part|half|temporarily|when|while|until|this \w+|on the"
    r"|for (?:\w+ ){1,3}(?:days?|weeks?|months?))\b|周末|平时|夏天|冬天|出差|酒店|宾馆|[楼室]了?$",
    re.IGNORECASE,
)
_MOVE = re.compile(
    rf"{_I}moved to (?P<location>(?:the )?{_NAME}(?: {_NAME})*){corrections.RECENTLY}(?: for (?:work|good))?"
    r"(?:, (?!.*\b(?:back|then|but)\b).*)?",
    re.IGNORECASE,
)
_ENDED = re.compile(r"\b(?:no longer|any ?more|stopped|quit|g[ia]ven? up|now)\b", re.IGNORECASE)
_LIST = re.compile(r", (?!not\b)| and |[、和]")
_THIRD_PERSON = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"^(?:the )?user['’]s ", "my "),
        (r"^(?:the )?user is ", "I am "),
        (r"^(?:the )?user has ", "I have "),
        (r"^(?:the )?user does ?n[o'’]t ", "I don't "),
        (r"^(?:the )?user ((?:also |now |no longer |\w+ly )*)(\w+?)s?\b", r"I \1\2"),
        (r"^用户", "我"),
    )
]
OPPOSITES = [
    frozenset(pair.split())
    for pair in (
        "dark light",
        "tab space",
        "short long",
        "brief detailed",
        "formal casual",
        "metric imperial",
        "深 浅",
    )
]


class Statement(NamedTuple):
    kind: str  # Empty if it is worth keeping only when someone asks.
    words: tuple[str, ...]
    correction: Correction
    stance: int = 0
    slot: Terms = frozenset()  # The property to which it gives a value.
    what: Terms = frozenset()
    head: Terms = frozenset()  # The last word of `what`.
    occasion: Terms = frozenset()
    over: Terms = frozenset()  # What it is preferred to.
    value: Terms = frozenset()  # Of its slot.
    is_single_valued: bool = False
    level: locations.Level = ""  # Of the location that a home is in.
    is_habit: bool = False  # It says what someone does, not what they like.
    is_choice: bool = False  # It says which alternative someone prefers.


def statement_of(sentence: str, marker: Marker = "") -> Statement:
    """Parse `sentence`. `marker` is that of the words in front of it, such as "Correction:"."""
    text, words = ADDED_DATES.sub("", sentence.strip()[:600]).rstrip(".!。！;；,， "), words_of(sentence)
    for pattern, replacement in _THIRD_PERSON:  # As an LLM words a memory.
        text = pattern.sub(replacement, text)
    correction = corrections.parse_correction(text, marker)
    for kind, stance, default_slot, pattern in _RULES:
        if not (match := pattern.match(text)):
            continue
        found = {name: _FILLER.sub("", value or "").strip() for name, value in match.groupdict().items()}
        what, *occasion = _OCCASION.split(found.get("what", ""), 1)
        head = what.rpartition(" ")[2] if what.isascii() else what[-1:]
        slot, value = found.get("slot") or found.get("han_slot") or default_slot, text[match.end() :]
        level = locations.get_level(value) if slot == "home" else ""
        if (move := _MOVE.fullmatch(text)) and locations.get_level(move["location"]):
            # It gives a new value as "I live in" does, and is no explicit correction: it may be part of a paste.
            slot, value, level = "home", move["location"], ""
            correction = replace(correction, signals_change=bool(marker))
        if slot and (_PART_TIME if slot in ("home", "employer", "job") else _OCCASION).search(value):
            correction = replace(correction, is_additive=True)  # "on weekends", "on GitHub": one value of several.
        return Statement(
            kind=kind,
            words=words,
            correction=correction,
            stance=stance,
            slot=get_terms(slot.replace("our", "or")),  # The same in British and American spelling.
            what=get_terms(what),
            head=get_terms(head),
            occasion=get_terms("".join(occasion)),
            over=get_terms(found.get("over", "")),
            value=get_terms(value) if slot else frozenset(),
            is_single_valued=bool(_SINGLE_VALUED.fullmatch(slot)) and not found.get("plural"),
            level=level,
            is_habit=bool(found.get("habit") or found.get("act")) and not _ENDED.search(text),
            is_choice=bool(found.get("prefer")) or "更喜欢" in text or "偏好" in text,
        )
    if correction.retracted and re.match(r"(?i)I\b|我", text):
        is_profile = any(kind == "profile" and rule.match(correction.retracted_text) for kind, *_, rule in _RULES)
        return Statement("profile" if is_profile else "", words, correction)
    return Statement("", words, correction)


def repeats(new: Statement, old: Statement) -> bool:
    if new.words == old.words:
        return True
    if new.slot:
        return (
            new.slot == old.slot and new.value == old.value and new.correction.is_additive == old.correction.is_additive
        )
    same = ("kind", "stance", "what", "occasion", "over")
    return new.kind == "preferences" and bool(new.what) and all(getattr(new, f) == getattr(old, f) for f in same)


def ends(new: Statement, old: Statement) -> bool:
    """True if `new` supersedes `old`, whatever other memories there are."""
    if corrections.retracts(new.correction, old.correction) or corrections.corrects(new.correction, old.correction):
        return True
    if new.correction.is_additive:
        return False
    if new.slot:
        # One who lives in Portugal may live in Porto.
        if (new.level == "region") != (old.level == "region") and not new.correction.signals_change:
            return False
        # "My name is Ada" says less than "My name is Ada Lovelace", and nothing against it.
        is_new_value = new.slot == old.slot and not new.value < old.value
        return is_new_value and new.is_single_valued and old.is_single_valued and not old.correction.is_additive
    if not (new.what and old.what and new.kind == old.kind):
        return False
    if new.stance != old.stance:
        if new.is_habit and not old.is_habit:  # One may avoid what one likes.
            return False
        if new.stance > 0 or new.kind == "instructions":
            return new.what == old.what and new.occasion == old.occasion and new.is_habit == old.is_habit
        # To go off tea is to go off green tea, but to like tea is not to like every tea.
        return new.head == old.head and new.what <= old.what and new.occasion in (old.occasion, frozenset())
    if new.stance < 0 or new.occasion != old.occasion:
        return False
    if new.over == old.what:
        return old.is_choice or new.correction.signals_change
    return new.what ^ old.what in OPPOSITES and ((new.is_choice and old.is_choice) or new.correction.signals_change)


def competes(new: Statement, old: Statement) -> bool:
    """True if both give a value to the same property, which may have several."""
    if new.correction.is_additive:
        return False
    if new.slot:
        return new.slot == old.slot and not _LIST.search(old.correction.text) and not new.value < old.value
    if ANY_WORD in new.correction.template and new.correction.marker != "strong":
        return False
    has_same_template = bool(new.correction.template) and new.correction.template == old.correction.template
    return has_same_template and new.correction.subject != old.correction.subject


def get_index_keys(old: Statement) -> set[object]:
    """Return the keys under which a stored statement is indexed. Each relation above has one."""
    keys: set[object] = {old.words, old.slot, old.what, old.correction.template, old.correction.retracted}
    keys |= old.correction.cores
    if old.slot:
        keys.add((old.slot, old.value))
    if old.stance > 0:
        keys.add(("head", old.head))
    return {key for key in keys if key} | {("word", word) for word in old.correction.subject}


def get_lookup_keys(new: Statement) -> set[object]:
    """Return the keys of the stored statements that `new` may repeat or supersede."""
    correction = new.correction
    keys: set[object] = {new.words, new.what, new.over, correction.retracted, *correction.cores}
    keys |= {new.what ^ pair for pair in OPPOSITES}
    if new.is_single_valued or correction.signals_change:
        keys |= {new.slot, correction.template}
    elif new.slot:
        keys.add((new.slot, new.value))
    if new.stance < 0:
        keys.add(("head", new.head))
    if correction.old_value:
        keys.add(("word", max(correction.old_value, key=lambda word: (len(word), word))))
    return keys
