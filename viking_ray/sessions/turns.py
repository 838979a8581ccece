"""A turn is what may be kept of a message: without recalled text, without secrets, and with little of a tool's output.

Only turns are indexed or sent to a model.
"""

import re
from collections.abc import Collection
from datetime import datetime
from typing import Any

import msgspec

from viking_ray import masking, tokens, uris
from viking_ray.parsing.outline import shorten
from viking_ray.store.records import Call, Turn

CALL_CHARS = 300
MESSAGE_TOKENS = 4  # What a chat template adds.
_MASKED_CHARS = 20_000  # Of a tool's text. It is cut to length after masking, so that no secret is cut in two.
_FAILED = ("error", "failed", "failure")
_BLOCK = r"(?:relevant[-_]memories|openviking[-_]context|viking[-_]context|system-reminder)"
# What clients put around recalled text. A block that never ends takes the rest with it, unless a sentence names it.
_RECALLED = re.compile(
    rf"(?:^[ \t]*|(?=<{_BLOCK}>\r?\n))<({_BLOCK})(?:\s[^<>]*)?>.*?(?:</\1\s*>|\Z)"
    rf"|<({_BLOCK})(?:\s[^<>]*)?>(?:(?!<\2).)*?</\2\s*>"
    r"|<memory\s(?=[^<>]*uri=)[^<>]*(?:/>|>.*?(?:</memory\s*>|\Z))",
    re.DOTALL | re.IGNORECASE | re.MULTILINE,
)


def turn_of(index: int, message: dict[str, Any], peer: str, secrets: Collection[str]) -> Turn:
    def clean(text: str) -> str:
        return masking.masked(_RECALLED.sub("", text), secrets).strip()

    def call(part: dict[str, Any]) -> Call:
        given, output = (_as_text(part.get(field, "")) for field in ("tool_input", "tool_output"))
        failed, name = part.get("tool_status", "").lower() in _FAILED, part.get("tool_name") or "tool"
        if not failed and (uris.SCHEME in given + output or "viking" in name.lower()):  # It read from this store.
            output = ""
        if len(output) > _MASKED_CHARS:
            output = output[:_MASKED_CHARS].rpartition("\n")[0] + "\n" + output[-_MASKED_CHARS:].partition("\n")[2]
        output = " ".join(clean(output).split())
        if len(output) > CALL_CHARS:  # An error's cause is as often at its end.
            output = f"{shorten(output, CALL_CHARS // 2)} {output[-CALL_CHARS // 2 :]}"
        name, given = (shorten(" ".join(clean(text[:_MASKED_CHARS]).split()), CALL_CHARS) for text in (name, given))
        return Call(name, given, output, failed)

    parts = message["parts"] if message["role"] != "system" else []  # That is the program's, and was said by nobody.
    text = "\n".join(part.get("text", "") for part in parts if part["type"] == "text")
    text = call({"tool_output": text}).output if message["role"] == "tool" else clean(text)
    said, calls = datetime.fromisoformat(message["created_at"]), [call(p) for p in parts if p["type"] == "tool"]
    peer = message.get("peer_id", peer)
    return Turn(
        index, message["id"], message["role"], peer, said.timestamp(), said.date().isoformat(), text, tuple(calls)
    )


def count_message_tokens(parts: list[dict[str, Any]]) -> int:
    texts = (part.get("text", "") if part["type"] == "text" else msgspec.json.encode(part).decode() for part in parts)
    return MESSAGE_TOKENS + sum(map(tokens.count, texts))


def speaker_of(turn: Turn) -> str:
    return (turn.role == "user" and turn.peer.strip("# ")) or turn.role


def said(turn: Turn) -> str:
    return "\n".join(filter(None, [turn.text, *map(shown, turn.calls)]))


def shown(call: Call) -> str:
    return (
        f"{call.name} {call.input}".strip() + (" failed: " if call.failed else " → " * bool(call.output)) + call.output
    )


def _as_text(value: Any) -> str:
    """JSON loses its escapes, behind which a secret would not be known."""
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    is_json = text.lstrip().startswith(("{", "["))
    return re.sub(r'\\["\\/nrt]', lambda escape: msgspec.json.decode(f'"{escape[0]}"'), text) if is_json else text
