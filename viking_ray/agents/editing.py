"""Replacing a string in a text file's original bytes. Every other byte stays, and so does the file's encoding."""

import base64
import re
from collections import Counter
from typing import Any

from viking_ray import limits
from viking_ray.errors import InvalidArgument
from viking_ray.parsing.encoding import decode_reversibly, encode_text, get_text_encoding

_LINE_ENDING = re.compile(r"(?>\r\n|\r|\n)")


def build_edit_operation(
    uri: str, content: bytes, stored_text: str, old_string: str, new_string: str, replace_all: bool
) -> tuple[dict[str, Any], int]:
    """The operation of a batch_write that edits the file, and the number of occurrences that it replaces."""
    codec = get_text_encoding(uri, content, stored_text)
    original = decode_reversibly(uri, content, codec)
    edited, match_count = _replace_string(uri, original, old_string, new_string, replace_all)
    if content == stored_text.encode():  # The file is read as it was written, and it stays so.
        return {"uri": uri, "content": edited}, match_count
    encoded = base64.b64encode(encode_text(uri, edited, codec)).decode()
    return {"uri": uri, "content_base64": encoded, "encoding": codec}, match_count


def _replace_string(uri: str, original: str, old_string: str, new_string: str, replace_all: bool) -> tuple[str, int]:
    """`read` shows every line ending as a newline, so a newline matches any. With a carriage return, both strings are
    literal."""
    is_literal = "\r" in old_string
    lines = [old_string] if is_literal else old_string.split("\n")
    pattern = re.compile(_LINE_ENDING.pattern.join(map(re.escape, lines)))
    match_count = sum(1 for _ in pattern.finditer(original)) if old_string else 0
    if match_count == 0:
        raise InvalidArgument(
            f"old_string is not in {uri}. Read it, and copy the text exactly. If read shows a conversion, as of a "
            "table or a web page, copy the text from the original, which download gives."
        )
    if match_count > 1 and not replace_all:
        raise InvalidArgument(f"old_string occurs {match_count} times. Give more of the text, or set replace_all.")
    if len(original) + match_count * (len(new_string) - len(old_string)) > limits.FILE_BYTES:
        raise InvalidArgument(f"{uri} would exceed {limits.FILE_BYTES // limits.MIB} MiB. Split it.")
    if is_literal or "\r" in new_string or "\r" not in original:
        return pattern.sub(lambda _: new_string, original), match_count
    [(usual_ending, _)] = Counter(match[0] for match in _LINE_ENDING.finditer(original)).most_common(1)

    def build_replacement(match: re.Match[str]) -> str:
        replaced_ending = _LINE_ENDING.search(match[0])
        return new_string.replace("\n", replaced_ending[0] if replaced_ending else usual_ending)

    return pattern.sub(build_replacement, original), match_count
