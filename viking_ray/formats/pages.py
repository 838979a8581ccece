"""The text of a document that has pages. Each begins with the line `<!-- page N -->`, by which a hit finds its page."""

import re

from viking_ray.formats.markup import joined
from viking_ray.formats.outcome import Unreadable

MARK = re.compile(r"^<!-- page (\d+) -->$", re.MULTILINE)
_OPENING = b"<!-- page "
SCANNED_PAGES = 300  # Each costs a call to a vision model.


def paged(pages: dict[int, str]) -> str:
    """Nothing, if no page has text. A mark that a page merely quotes is indented, so that it is not taken for one."""
    if not any(pages.values()):
        return ""
    return joined(f"<!-- page {n} -->\n" + MARK.sub(r" \g<0>", text) for n, text in sorted(({1: ""} | pages).items()))


def with_pages(text: str, read: dict[int, str]) -> str:
    """A scan's text, with what a vision model read put in at its pages."""
    parts = MARK.split(text)
    pages = dict(zip(map(int, parts[1::2]), parts[2::2], strict=True))
    return paged({n: f"{pages.get(n, '').strip()}\n\n{read.get(n, '').strip()}".strip() for n in pages | read})


def page_at(text: bytes, offset: int) -> int | None:
    """None for a text that has no pages."""
    if not text.startswith(_OPENING):
        return None
    at = text.rfind(b"\n" + _OPENING, 0, offset + len(_OPENING)) + 1
    mark = MARK.match(text[at : at + 40].decode(errors="ignore"))
    return int(mark[1]) if mark else None


def check_scanned(count: int) -> None:
    if count > SCANNED_PAGES:
        raise Unreadable(f"has {count} scanned pages, over the limit of {SCANNED_PAGES}. Split it, or run OCR on it")
