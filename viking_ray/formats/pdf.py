"""PDF, by PDFium. A heading is a short line in larger type than most of the document."""

import ctypes
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from viking_ray.formats import images
from viking_ray.formats.markup import heading, plain
from viking_ray.formats.outcome import CUT_SHORT, LOCKED, Converted, Unreadable
from viking_ray.formats.pages import check_scanned, paged

_HEADING_SCALE, _HEADING_CHARS = 1.15, 200
_PARAGRAPH_GAP = 1.7  # Between baselines, in font sizes.
_STAMP_CHARS = 50  # Scanners add their name, a date or a page number as real text.
_LINE = re.compile(r"\S(?:[^\r\n]*\S)?")
_UNPRINTED = re.compile("[\0-\x08\x0b-\x1f\ufffe]")  # PDFium's marks, as for a word that a hyphen broke.


class _Block(NamedTuple):
    """A paragraph in one size of type."""

    size: float
    lines: list[str]


def read(content: bytes) -> Converted:
    pages, scanned = {}, 0
    for number, page in _pages(content):
        pages[number] = _blocks(page)
        scanned += _is_scanned(page, pages[number])
    check_scanned(scanned)

    blocks = [block for page in pages.values() for block in page]
    usage: Counter[float] = Counter()
    for block in blocks:
        usage[block.size] += _length(block)
    body = max(usage, key=usage.__getitem__, default=0)

    def is_heading(block: _Block) -> bool:
        worded = any(map(str.isalpha, block.lines[0]))
        return block.size >= body * _HEADING_SCALE and _length(block) <= _HEADING_CHARS and worded

    sizes = sorted({block.size for block in blocks if is_heading(block)}, reverse=True)

    def written(block: _Block) -> str:
        text = "\n".join(block.lines)
        return heading(sizes.index(block.size) + 1, text) if is_heading(block) else plain(text)

    text = paged({number: "\n\n".join(map(written, page)) for number, page in pages.items()})
    return Converted(text, True, "scan" if scanned else "")


def pictures(content: bytes, after: int, most: int | None) -> list[tuple[int, bytes]]:
    scanned = ((n, page) for n, page in _pages(content) if n > after and _is_scanned(page, _blocks(page)))
    return [
        (number, images.jpeg(page.render(scale=images.SIDE / max(page.get_size())).to_pil()))
        for number, page in islice(scanned, most)
    ]


def _pages(content: bytes) -> Iterator[tuple[int, pdfium.PdfPage]]:
    if b"%%EOF" not in content.rstrip(b"\0")[-10_000:]:  # PDFium might read what is left, and say nothing.
        raise Unreadable(CUT_SHORT)
    try:
        document = pdfium.PdfDocument(content)
    except pdfium.PdfiumError as error:
        locked = error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
        raise Unreadable(LOCKED if locked else CUT_SHORT) from None
    with closing(document):
        for number, page in enumerate(document, 1):
            with closing(page):
                yield number, page


def _blocks(page: pdfium.PdfPage) -> list[_Block]:
    characters = page.get_textpage()
    # One character for each of PDFium's, so that an offset in the text is an index of its own.
    text = "".join(chr(raw.FPDFText_GetUnicode(characters.raw, at)) for at in range(characters.count_chars()))
    blocks: list[_Block] = []
    above = math.inf
    for line in _LINE.finditer(text):
        (first, top), (last, bottom) = _type_at(characters, line.start()), _type_at(characters, line.end() - 1)
        # The middle decides between a large initial and a small footnote mark.
        size = sorted([first, last, _type_at(characters, (line.start() + line.end()) // 2)[0] or first])[1]
        if not blocks or size != blocks[-1].size or abs(above - top) > size * _PARAGRAPH_GAP:
            blocks.append(_Block(size, []))
        paired = line[0].encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        blocks[-1].lines.append(_UNPRINTED.sub("", paired))
        above = bottom
    return blocks


def _type_at(characters: pdfium.PdfTextPage, at: int) -> tuple[float, float]:
    """A character's size as printed, and its baseline. Many programs set all type in size 1, and scale it."""
    matrix, x, y = raw.FS_MATRIX(), ctypes.c_double(), ctypes.c_double()
    raw.FPDFText_GetMatrix(characters.raw, at, matrix)
    raw.FPDFText_GetCharOrigin(characters.raw, at, x, y)
    size = raw.FPDFText_GetFontSize(characters.raw, at) * math.hypot(matrix.c, matrix.d)
    return round(abs(size) * 2) / 2, y.value


def _length(block: _Block) -> int:
    return sum(map(len, block.lines))


def _is_scanned(page: pdfium.PdfPage, blocks: list[_Block]) -> bool:
    if sum(map(_length, blocks)) > _STAMP_CHARS:
        return False
    objects = list(page.get_objects())
    pixels = sum(math.prod(found.get_px_size()) for found in objects if isinstance(found, pdfium.PdfImage))
    # Beside words, a small picture is a logo. With none, many shapes are a drawing, or letters saved as outlines.
    return pixels > 500_000 if blocks else pixels > 0 or len(objects) > 20
