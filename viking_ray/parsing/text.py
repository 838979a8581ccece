"""From a saved file's bytes to text."""

import chardet

_ERA = chardet.EncodingEra.MODERN_WEB


def text_of(content: bytes) -> str | None:
    """A saved file's text, with plain newlines and no byte order mark. None if it is not text."""
    decoded = _decode_content(content)
    if decoded is None:
        return None
    return _normalize_text(decoded[0])


def decode_text(content: bytes, encoding: str) -> str:
    """As `text_of`, for a known `encoding`."""
    return _normalize_text(content.decode(encoding, "replace"))


def detect_encoding(content: bytes) -> str | None:
    """The codec with which `text_of` decodes `content`. None if it is not text."""
    decoded = _decode_content(content)
    return None if decoded is None else decoded[1]


def list_possible_encodings(content: bytes) -> list[str]:
    """The codecs in which `content` is valid, the most likely first."""
    results = chardet.detect_all(content, ignore_threshold=True, encoding_era=_ERA, prefer_superset=True)
    return [result["encoding"] for result in results if result["encoding"]]


def normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _normalize_text(text: str) -> str:
    return normalize_newlines(text.removeprefix("\ufeff"))


def _decode_content(content: bytes) -> tuple[str, str] | None:
    """The text and its codec."""
    if content.startswith((b"%PDF-", b"{\\rtf", b"\x1f\x8b")):  # These can pass for text, but their bytes are not it.
        return None
    text = content.decode(errors="replace")
    # A stray byte does not make a file of UTF-8 something else, and in no other encoding are most sequences valid.
    errors = text.count("\ufffd") - content.count("\ufffd".encode())
    if "\0" in text or (errors and 5 * errors > len(text) - len(text.encode("ascii", "ignore"))):
        found = chardet.detect(content, encoding_era=_ERA, prefer_superset=True)["encoding"]
        if found is None or (text := content.decode(found, "replace")).rstrip("\0").count("\0") > 1 + len(text) / 1000:
            return None
        return text, found
    return text, "utf-8"
