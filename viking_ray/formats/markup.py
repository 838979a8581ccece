"""Writing Markdown."""

import re
from collections.abc import Iterable

_STRUCTURE = re.compile(r"^( {0,3})(?=#{1,6}[ \t]|```|~~~|(?:={3,}|-{3,}) *$)", re.MULTILINE)


def joined(blocks: Iterable[str]) -> str:
    text = "\n\n".join(block.strip("\n") for block in blocks if block.strip())
    return text and text + "\n"


def plain(text: str) -> str:
    """Text of which no line is taken for a heading or a fence."""
    return _STRUCTURE.sub(r"\1\\", text)


def heading(level: int, text: str) -> str:
    return f"{'#' * min(level, 6)} {' '.join(text.split())}"


def fenced(code: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}" if code.strip() else ""


def table(rows: list[list[str]]) -> str:
    width = max(map(len, rows))
    lines = [[cell.replace("|", "\\|") for cell in row] + [""] * (width - len(row)) for row in rows if row]
    return "\n".join(f"| {' | '.join(line)} |" for line in [lines[0], ["---"] * width, *lines[1:]])
