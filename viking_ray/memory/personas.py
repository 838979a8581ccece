"""Finds the messages in which a user speaks as someone else, where only an earlier message or a memory shows it."""

import re
from collections.abc import Sequence

from viking_ray.memory import corrections, rules
from viking_ray.memory.authorship import PLACEHOLDER
from viking_ray.memory.statements import Statement, statement_of
from viking_ray.store.records import Turn

_NAME_SLOT = frozenset({"name"})
_SCENARIO_START = re.compile(
    r"\b(?:let['’]s (?:do a |start a )?(?:role-?play|pretend)|(?:role-?play|pretend) (?:with me|that I|I['’]m|I am)"
    r"|I(?:['’]ll| will) (?:be|play) the \w+ and you|you (?:be|play) the"
    r"|(?:translate|proof-?read|rewrite|correct) (?:each|every(?:thing)?|whatever|what I|all my|my next))\b"
    r"|角色扮演|翻译我(?:接下来|说的)",
    re.IGNORECASE,
)
_SCENARIO_END = re.compile(
    r"\b(?:(?:stop|end|enough|done)(?: \w+){0,2} (?:role-?play|pretend|translat|game)\w*|out of character|for real"
    r"|in real life|seriously)\b|结束",
    re.IGNORECASE,
)
# The whole of the next message is the text that this one announces.
_ANNOUNCEMENT = re.compile(
    r"\b(?:I(?:['’]ll| will|['’]m going to| am going to|['’]m about to)|let me) (?:paste|forward)\b"
    r"|\b(?:in|is) (?:the|my) next message\b",
    re.IGNORECASE,
)
_NAME_CUE = re.compile(r"\bmy name\b|我叫|我的名字", re.IGNORECASE)


def find_scenario_turns(turns: Sequence[Turn]) -> set[int]:
    """Return the indexes of the user turns that follow the start of a role play or the announcement of a paste."""
    indexes, peers_in_scenario, announcing_peers = set[int](), set[str](), set[str]()
    for turn in turns:
        if turn.role != "user":
            continue
        if turn.peer in peers_in_scenario and _SCENARIO_END.search(turn.text):
            peers_in_scenario.remove(turn.peer)
            continue
        if turn.peer in peers_in_scenario or turn.peer in announcing_peers:
            indexes.add(turn.index)
        announcing_peers.discard(turn.peer)
        if _SCENARIO_START.search(turn.text) or _ANNOUNCEMENT.search(turn.text):
            own_text = rules.get_authorship(turn).own
            if _SCENARIO_START.search(own_text):
                peers_in_scenario.add(turn.peer)
            elif _ANNOUNCEMENT.search(own_text) and PLACEHOLDER not in own_text:
                announcing_peers.add(turn.peer)
    return indexes


def find_introduction(turn: Turn) -> Statement | None:
    """Return the statement by which `turn` gives a name among other things, unless it does so as a correction."""
    if turn.role != "user" or not _NAME_CUE.search(turn.text):
        return None
    found, sentences = rules.candidates([turn]), rules.split_sentences(turn.text)
    if max(len(found), len(sentences)) < 2 or rules.strip_opening(sentences[0])[1]:
        return None
    for candidate in found:
        statement = statement_of(candidate.text, candidate.marker)
        if statement.slot == _NAME_SLOT and not candidate.requested:
            return None if corrections.is_explicit(statement.correction) else statement
    return None
