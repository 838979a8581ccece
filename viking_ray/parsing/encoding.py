"""The encoding of a text file's original bytes, so that an append or an edit can keep it."""

import codecs

from viking_ray.errors import InvalidArgument
from viking_ray.parsing.text import decode_text, detect_encoding, list_possible_encodings

# Codecs that would write a byte order mark, and guess the byte order, are replaced by one that does neither.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


def get_text_encoding(uri: str, content: bytes, text: str) -> str:
    """The codec in which text is added to `content`, whose stored text is `text`. A binary file is refused."""
    if content == text.encode():
        return "utf-8"
    detected = detect_encoding(content)
    if detected is None:
        raise create_binary_file_error(uri)
    for byte_order_mark, codec in _BYTE_ORDER_MARKS:
        if content.startswith(byte_order_mark):
            return codec
    if detected == "utf-8":
        return detected
    # Detection is statistical, so an earlier append or edit can have changed its result. The stored text decides,
    # unless it is a conversion. Of several codecs that give the same text, cp1252 is by far the most common.
    candidates = ["cp1252", detected, *list_possible_encodings(content)]
    for expected_text in (text, decode_text(content, detected)):
        for codec in candidates:
            if decode_text(content, codec) == expected_text:
                return codec
    return detected


def create_binary_file_error(uri: str) -> InvalidArgument:
    return InvalidArgument(
        f"{uri} is not text but a binary file, which an append or an edit would destroy. "
        "Write the text to another file, or replace this one."
    )


def encode_text(uri: str, text: str, encoding: str) -> bytes:
    try:
        return text.encode(encoding, "surrogateescape")
    except UnicodeEncodeError as error:
        raise InvalidArgument(
            f"{uri} is saved in {encoding}, which has no {text[error.start]!r}. "
            "Leave that character out, or replace the whole file, which saves it in UTF-8."
        ) from None


def decode_reversibly(uri: str, content: bytes, encoding: str) -> str:
    """A string that `encode_text` turns back into exactly `content`, stray bytes and byte order mark included."""
    try:
        text = content.decode(encoding, "surrogateescape")
        if text.encode(encoding, "surrogateescape") == content:
            return text
    except UnicodeError:
        pass
    raise InvalidArgument(f"{uri} is not valid {encoding}, so an edit would change other bytes. Replace the file.")
