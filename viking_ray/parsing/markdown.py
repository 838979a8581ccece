"""The headings, turns and lead sentence of Markdown, reStructuredText and plain text.

Only the block structure matters here, and one pass over the lines finds it some fifty times faster than a full parser.
"""

import re
from collections import Counter

from viking_ray.formats.pages import MARK
from viking_ray.parsing.outline import Outline, first_sentence, shorten

_FRONT_MATTER = re.compile(r"---\r?\n(?=\w[\w-]*:)(?:.*\n){1,100}?---\r?(?:\n|$)")
_DESCRIPTION = re.compile(r"^description: *[\"']?(\w.*?)[\"']?\r?$", re.MULTILINE)
_FENCE = re.compile(r" {0,3}(`{3,}(?!.*`)|~{3,})")
_HEADING = re.compile(r" {0,3}(#{1,6})[ \t]+(\S.*)")
_UNDERLINE = re.compile(r"={3,}|-{3,}")
_MARKUP = re.compile(r"!\[[^\]]*\]\([^)]*\)|<[a-zA-Z/!][^<>]*>|\]\([^)]*\)|\[(?!secret\])|[`\\]|\*\*")
_TURN = re.compile(r"\*{0,2}(\w[\w .]{0,29})\*{0,2}:\*{0,2} .{40}")  # A speaker, and more than a field's value.
TURN_CHARS = 300


def outline(text: str) -> Outline:
    front = _FRONT_MATTER.match(text[:10_000])
    header = front[0] if front else ""
    headings: list[tuple[int, int, str]] = []  # Line, level and name.
    lead: list[tuple[int, str]] = []  # The lines of the first paragraph.
    fence, previous = "", ""
    for number, line in enumerate(text[len(header) :].split("\n"), header.count("\n")):
        line, above, previous = line[:1000].rstrip(), previous, ""
        if fence:
            fence = "" if line.lstrip().startswith(fence) and not line.strip(" " + fence[0]) else fence
        elif opening := _FENCE.match(line):
            fence = opening[1]
        elif heading := _HEADING.match(line):
            headings.append((number, len(heading[1]), _plain(heading[2].rstrip("# "))))
        elif _UNDERLINE.fullmatch(line):
            if above:
                headings.append((number - 1, 1 if line[0] == "=" else 2, _plain(above)))
                lead = [entry for entry in lead if entry[0] != number - 1]
        else:
            previous = line
            joins_lead = not lead or (lead[-1][0] == number - 1 and len(lead) < 10)
            if joins_lead and re.search(r"\w", plain := _plain(line)):
                lead.append((number, plain))

    described = _DESCRIPTION.search(header)
    sentence = first_sentence(described[1] if described else " ".join(line for _, line in lead))
    title = shorten(headings[0][2], 80) if headings and (not lead or headings[0][0] < lead[0][0]) else ""
    if title and not sentence.casefold().startswith(title.casefold()):
        sentence = shorten(f"{title}: {sentence}") if sentence else title
    # A heading straight below another belongs with it, as does one at the top of a page.
    lines = text.split("\n")
    starts = {number for number, line in enumerate(lines) if MARK.match(line)} | {
        line
        for (line, _, _), (before, _, _) in zip(headings, [(-1, 0, ""), *headings], strict=False)
        if not MARK.match(lines[line - 1])
        and any(between.strip("=- \r") and not between.startswith("<!--") for between in lines[before + 1 : line])
    }
    starts |= _turns(lines)
    return Outline(sentence, [name for _, _, name in sorted(headings, key=lambda heading: heading[1])], starts)


def _turns(lines: list[str]) -> set[int]:
    """Where to cut a conversation. It changes subject faster than prose does, and one vector holds one subject."""
    if len({turn[1] for line in lines[:12] if (turn := _TURN.match(line))}) < 2:
        return set()
    speakers = [turn and turn[1] for turn in map(_TURN.match, lines)]
    regulars = {speaker for speaker, turns in Counter(filter(None, speakers)).items() if turns > 1}
    starts, since = set(), 0
    for number, line in enumerate(lines if len(regulars) > 1 else ()):
        if since >= TURN_CHARS and speakers[number] in regulars:
            starts.add(number)
            since = 0
        since += len(line)
    return starts


def _plain(line: str) -> str:
    return _MARKUP.sub("", line).strip()
