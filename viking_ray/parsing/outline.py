"""What a parser finds in a text, and the prose helpers that parsers share."""

import re
from dataclasses import dataclass, field

ABSTRACT_CHARS = 200
_SENTENCE_END = re.compile(r"(?<!\be\.g)(?<!\bi\.e)[.!?](?=\s)|[。！？]")
_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?])(?<!\be\.g\.)(?<!\bi\.e\.)(?<!\b[DM]r\.)(?<!\b[A-Z]\.) |(?<=[。！？])|\n")
_PASTED = re.compile(
    r"```(?s:.*?)(?:```|\Z)|^(?:>|\t| {4}| +(?:File \"|at )|Traceback \(|[\w.]+(?:Error|Exception)\b).*", re.MULTILINE
)


@dataclass
class Outline:
    abstract: str = ""
    names: list[str] = field(default_factory=list)  # Of headings or definitions, the outermost first.
    starts: set[int] = field(default_factory=set)  # The lines, from 0, on which they begin.
    smallest_passage: int = 0  # In bytes: a passage runs on past a start until it is this long.


def first_sentence(text: str) -> str:
    text = " ".join(text.lstrip()[: 4 * ABSTRACT_CHARS].split())
    end = _SENTENCE_END.search(text, 20)
    return shorten(text[: end.end()] if end else text)


def sentences(text: str) -> list[str]:
    return list(filter(None, map(str.strip, _BETWEEN_SENTENCES.split(text))))


def prose_of(text: str) -> str:
    """Without code, quoted lines and stack traces."""
    return _PASTED.sub("", text)


def shorten(text: str, chars: int = ABSTRACT_CHARS) -> str:
    if len(text) <= chars:
        return text
    cut = text.rfind(" ", chars // 2, chars)
    return text[: cut if cut > 0 else chars - 1].rstrip(",;: ") + "…"
