"""Claude Code's markers around pasted text. The server takes nothing between them for the user's own statement."""

import os
import re
from typing import NamedTuple

_OPENING_MARKER = re.compile(r'<pasted_content id="([^"\n]{0,200})"[^<>]{0,200}>')


class Segment(NamedTuple):
    """A part of a prompt. Typed text has no markers, and a paste that is never closed has no `closing_marker`."""

    text: str
    opening_marker: str = ""
    closing_marker: str = ""

    @property
    def is_pasted(self) -> bool:
        return bool(self.opening_marker)


def split_segments(prompt: str) -> list[Segment]:
    """Split `prompt` without loss. Only the closing marker with a paste's own id ends it."""
    segments, position = [], 0
    while opening := _OPENING_MARKER.search(prompt, position):
        segments.append(Segment(prompt[position : opening.start()]))
        closing_marker = f'</pasted_content id="{opening[1]}">'
        end = prompt.find(closing_marker, opening.end())
        if end < 0:
            return [*segments, Segment(prompt[opening.end() :], opening[0])]
        segments.append(Segment(prompt[opening.end() : end], opening[0], closing_marker))
        position = end + len(closing_marker)
    return [*segments, Segment(prompt[position:])]


def join_segments(segments: list[Segment]) -> str:
    return "".join(segment.opening_marker + segment.text + segment.closing_marker for segment in segments)


def mark_as_pasted(text: str) -> str:
    paste_id = os.urandom(4).hex()
    return f'<pasted_content id="{paste_id}">\n{text}\n</pasted_content id="{paste_id}">'
