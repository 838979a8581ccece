"""JSON as programs write it, made readable. No value is parsed and written again, so numbers stay as typed."""

import json
import re

import msgspec

from viking_ray.formats.outcome import Converted

_ESCAPE = re.compile(r"\\\\|\\u[dD][89abAB]\w\w\\u\w{4}|\\u\w{4}")
_MUST_STAY = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')


def read(text: str) -> Converted:
    if indented := _indented(text):
        return Converted(_unescaped(text if "\n" in text.strip() else indented + "\n"), False)
    # A record on each line, whatever the extension says.
    lines = (_unescaped(line) if line.startswith(("{", "[")) and _indented(line) else line for line in text.split("\n"))
    return Converted("\n".join(lines), False)


def _indented(text: str) -> str | None:
    try:
        return msgspec.json.format(text, indent=2)
    except (msgspec.DecodeError, RecursionError):
        return None


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        decoded = json.loads(f'"{escape[0]}"')
        return escape[0] if _MUST_STAY.search(decoded) else decoded

    return _ESCAPE.sub(character, text)
