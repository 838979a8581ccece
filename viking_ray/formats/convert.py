"""Which format a file is in, and so who reads it.

Content decides where it can, since extensions lie. Plain text is decoded here. Every parser runs in a child process,
within limits, and is named by a string so that this process never imports it.
"""

import re
from pathlib import PurePosixPath

from viking_ray.formats import child
from viking_ray.formats.outcome import CUT_SHORT, LOCKED, Converted, Limits, Unreadable, Unsupported
from viking_ray.formats.pages import with_pages
from viking_ray.limits import FILE_BYTES, MIB
from viking_ray.parsing.text import text_of

__all__ = ["Converted", "Limits", "Unreadable", "Unsupported", "convert", "pictures", "with_pages"]

_EXCEL = (".xls", ".xlsx", ".xlsm")
_OFFICE = (".doc", ".docx", ".ppt", ".pptx", *_EXCEL)
_JSON = (".json", ".jsonl", ".ndjson", ".geojson")
_MAY_BE_PAGE = ("", ".html", ".htm", ".xhtml", ".pdf", *_OFFICE)
_LONG_LINE = 200
_DEFAULTS = Limits()

_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_IMAGE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}", re.DOTALL)
_PAGE = re.compile(r"<(!doctype\s+html|html|body)\b", re.IGNORECASE)
_QUOTED_CODE = re.compile(r"<(script|style|pre|code|tt)\b.*?(</\1|\Z)", re.IGNORECASE | re.DOTALL)
_TEMPLATE = re.compile(r"\{[{%]|<%|<\?(php|=)")


def convert(name: str, content: bytes, limits: Limits = _DEFAULTS) -> Converted:
    """Of the name, only the extension matters."""
    suffix = PurePosixPath(name).suffix.lower()

    def read(parser: str, *arguments: object) -> Converted:
        converted: Converted = child.call(f"{__package__}.{parser}", limits, *arguments)
        encoded = converted.text.encode(errors="replace")  # Half a surrogate pair could not be stored.
        if len(encoded) > FILE_BYTES:
            raise Unreadable(f"has more text than the limit of {FILE_BYTES // MIB} MiB. Split it")
        return converted._replace(text=encoded.decode())

    if _IMAGE.match(content):
        return read("images:read", content)
    if content.startswith(b"%PDF-") or (suffix == ".pdf" and b"%PDF-" in content[:1024]):
        return read("pdf:read", content)
    if content.startswith(_ZIP):
        return read("office:read_zip", content, suffix in _OFFICE)
    if content.startswith(_OLD_OFFICE) and "EncryptedPackage".encode("utf-16-le") in content:
        raise Unreadable(LOCKED)
    if content.startswith(_OLD_OFFICE) and suffix in _EXCEL:
        return read("office:read_workbook", content)
    if content.startswith((_OLD_OFFICE, b"{\\rtf")) and suffix in (".rtf", *_OFFICE):
        raise Unreadable("is in an old Office format. Save it as .docx, .pptx or PDF")
    if (text := text_of(content)) is None:
        raise Unreadable(CUT_SHORT) if suffix in (".pdf", *_OFFICE) else Unsupported()

    if suffix in _MAY_BE_PAGE and text[:1024].lstrip().startswith("<"):
        # Many programs export "Excel" files that are a table in HTML.
        if _is_page(text) or (suffix in _EXCEL and "<table" in text):
            return read("office:read_html", text, suffix in _EXCEL)
    elif suffix in (".csv", ".tsv", *_EXCEL):
        return read("tables:read", text)
    elif suffix == ".ipynb":
        return read("notebooks:read", text)
    elif suffix in _JSON and ("\\u" in text or (len(text) > _LONG_LINE and "\n" not in text.strip())):
        return read("json_text:read", text)
    return Converted(text, False)


def pictures(
    content: bytes, media: str, limits: Limits = _DEFAULTS, after: int = -1, most: int | None = None
) -> list[tuple[int, bytes]]:
    """JPEGs for a vision model: an image as number 0, or the scanned pages `after` one, with their numbers."""
    module = "images" if media == "image" or _IMAGE.match(content) else "pdf"
    return child.call(f"{__package__}.{module}:pictures", limits, content, after, most)


def _is_page(html: str) -> bool:
    """A fragment or a template is source code, whose tags are what people look for."""
    return bool(_PAGE.search(html, 0, 4096)) and not _TEMPLATE.search(_QUOTED_CODE.sub("", html))
