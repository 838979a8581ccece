"""Cutting a text into passages: at headings, definitions and turns, then at paragraphs, lines and words."""

import re
from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from viking_ray.parsing.outline import Outline

# Counted in bytes, a passage is about as many of the embedder's tokens in any script.
PASSAGE_BYTES = 1000
_BREAKS = [b"\n\n", b"\n\r\n", b"\n", "。".encode(), b". ", b" "]
_CHARACTER_START = re.compile(b"[^\x80-\xbf]")


def cut(text: bytes, outline: Outline) -> NDArray[np.uint32]:
    """Rows of first byte, end byte, first line and last line (from 1). There is always at least one."""
    newlines = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
    starts = [int(newlines[line - 1]) + 1 for line in sorted(outline.starts) if 0 < line <= len(newlines)]
    starts.append(len(text))
    spans, start = [], 0
    while start < len(text):
        end = starts[min(bisect_left(starts, start + max(outline.smallest_passage, 1)), len(starts) - 1)]
        if end - start > PASSAGE_BYTES:
            end = _last_break(text, start)
        if (passage := text[start:end]).strip():
            blank = passage.rfind(b"\n", 0, len(passage) - len(passage.lstrip())) + 1
            spans.append((start + blank, start + len(passage.rstrip())))
        start = end
    offsets = np.array(spans or [(0, 0)])
    return np.hstack([offsets, np.searchsorted(newlines, offsets) + 1]).astype(np.uint32)


def _last_break(text: bytes, start: int) -> int:
    limit = start + PASSAGE_BYTES
    for mark in _BREAKS:
        if (at := text.rfind(mark, start + PASSAGE_BYTES // 2, limit)) >= 0:
            return at + len(mark)
    boundary = _CHARACTER_START.search(text, limit - 3)
    return boundary.start() if boundary else limit
