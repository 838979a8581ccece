"""An archive's turns as one Markdown file, whose abstract and topics are a dated digest.

A heading gives each day. Every turn starts one line, and its further lines are indented, so no text can pass for
another turn. One that is empty, or has been forgotten, is a blank line: a turn's index always finds it.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from viking_ray.parsing.document import of_outline
from viking_ray.parsing.outline import Outline, prose_of, sentences, shorten
from viking_ray.parsing.terms import count_terms
from viking_ray.sessions.turns import said, speaker_of
from viking_ray.store.blobs import Stager, key_of
from viking_ray.store.records import Turn
from viking_ray.store.tree import File, Period, Timeline

NAME = "transcript.md"
SUPERSEDED = "[superseded]"  # In front of a sentence that states what a memory said before it was replaced.
DIGEST_SENTENCES = 6
PARSER = "transcript/1"  # Part of a document's key. It must change when the passages would.


class Block(NamedTuple):
    line: int  # From 0.
    day: str
    text: str  # With its speaker.


class Place(NamedTuple):
    number: int  # The turn's index.
    day: str
    speaker: str


def render(turns: Iterable[Turn]) -> str:
    lines, day = [], ""
    for turn in turns:
        if turn.day != day:
            lines.append(f"# {(day := turn.day)}")
        text = "\n  ".join(line.rstrip() for line in said(turn).splitlines() if line.strip())
        lines.append(f"{speaker_of(turn)}: {text}" if text else "")
    return "\n".join(lines) + "\n"


def blocks(text: str) -> Iterator[Block]:
    """One for each turn."""
    line, day = 0, ""
    for block in re.split("\n(?!  )", text.removesuffix("\n")):
        if block.startswith("# "):
            day = block[2:]
        else:
            yield Block(line, day, block)
        line += block.count("\n") + 1


def turn_at(text: bytes, start: int, end: int) -> tuple[Place, str]:
    """The turn that a passage is of, and its text with the speaker. A heading is no part of that."""
    first = text.rfind(b"\n", 0, start) + 1
    while first and text.startswith(b"  ", first):
        first = text.rfind(b"\n", 0, first - 1) + 1
    others = text.count(b"\n  ", 0, first) + text.count(b"\n# ", 0, first) + text.startswith(b"# ")
    heading = text.rfind(b"\n# ", 0, first) + 1
    day, speaker = (text[at : at + 300].decode(errors="ignore") for at in (heading + 2, first))
    place = Place(text.count(b"\n", 0, first) - others, day[:10], speaker.partition(": ")[0])
    words = (b"\n" + text[start:end]).partition(b"\n# ")[0].decode().strip()
    return place, f"{place.speaker}: …{words}" if words and start > first else words


def without(text: str, indexes: Collection[int]) -> str:
    return replace_turns(text, dict.fromkeys(indexes, ""))


def replace_turns(text: str, turns: Mapping[int, str]) -> str:
    """Return `text` with each of `turns`, which includes its speaker, in place of the turn at its index."""
    lines: list[str | None] = [*text.split("\n")]
    for index, block in enumerate(blocks(text)):
        if index in turns:
            further = block.text.count("\n")
            lines[block.line : block.line + further + 1] = [turns[index], *[None] * further]
    return "\n".join(line for line in lines if line is not None)


def file_of(text: str, stager: Stager, periods: tuple[Period, ...] = ()) -> File:
    spoken = [block for block in blocks(text) if block.text]
    digest = _digest(spoken)
    outline = Outline(digest[0] if digest else "", starts={block.line for block in spoken})
    stager.add(key := key_of(content := text.encode()), content)
    file = of_outline(PARSER, outline, key, len(content), content, stager)
    superseded_lines = tuple(number for number, line in enumerate(text.split("\n"), 1) if SUPERSEDED in line)
    return replace(file, topics=" ".join(digest[1:]), timeline=Timeline(periods, superseded_lines=superseded_lines))


def rebuild_file(old: File, text: str, stager: Stager) -> File:
    """Return the transcript `old` with another text of the same turns."""
    file = file_of(text, stager, old.timeline.periods if old.timeline else ())
    return replace(file, created=old.created, updated=old.updated, tags=old.tags)


def _digest(spoken: list[Block]) -> list[str]:
    """The sentences that cover most of what the conversation keeps coming back to, the best first, with their days."""
    found = [
        (block.day, block.text.partition(": ")[0], sentence, frozenset(count_terms(sentence)))
        for block in spoken[-2000:]
        for sentence in sentences(prose_of(block.text.partition(": ")[2][:4000].replace("\n  ", "\n")))[:4]
        if not sentence.startswith(SUPERSEDED)
    ]
    weights = Counter(term for *_, terms in found for term in terms)
    chosen: list[int] = []

    def worth(number: int) -> float:
        _, speaker, sentence, terms = found[number]
        return sum(weights[term] for term in terms) / (len(sentence) + 80) * (1 + (speaker != "assistant"))

    while found and len(chosen) < DIGEST_SENTENCES and worth(best := max(range(len(found)), key=worth)):
        chosen.append(best)
        for term in found[best][3]:
            weights[term] = 0
    lines, last = [], ""
    for day, speaker, sentence, _ in (found[number] for number in chosen[:1] + sorted(chosen[1:])):
        lines.append(shorten(f"{day} " * (day != last) + f"{speaker}: {sentence}"))
        last = day
    return lines or [block.day for block in spoken[:1]]
