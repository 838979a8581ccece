"""What converting a file can come to. The message of either error continues a sentence that begins with its name."""

from typing import NamedTuple


class Converted(NamedTuple):
    text: str  # What `read` returns, and what is indexed.
    markdown: bool  # We made it, so it is cut at its headings.
    media: str = ""  # "image", or "scan" if some pages are only pictures. The text is then that of the others, if any.


class Limits(NamedTuple):
    seconds: float = 120
    memory_mib: int = 4096


class Unsupported(Exception):
    """Not a format that we read."""

    def __init__(self, reason: str = "is not text, or a format that can be read") -> None:
        super().__init__(reason)


class Unreadable(Exception):
    """A format that we read, but not this file."""


LOCKED = "is protected by a password. Save a copy without one"
CUT_SHORT = "is cut short or damaged. Copy or download it again"
