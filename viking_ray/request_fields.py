"""Checking a request's field names, so that no field that a caller sends is dropped silently.

A field that the request does not declare is an error if the operation changes data, and otherwise a warning. A request
class can also name fields of OpenViking's clients that have no effect here, and fields whose effect is not available.
"""

import difflib
from collections.abc import Collection
from typing import Any, NamedTuple

from viking_ray.errors import InvalidArgument

ALWAYS_IGNORED_FIELDS = frozenset({"telemetry", "profile"})
MAX_REPORTED_FIELDS = 5
MAX_NAME_CHARS = 80


class UnsupportedField(NamedTuple):
    """A field of OpenViking's API. Only its `default` is accepted, or any empty value if it has none."""

    cure: str
    default: Any = None

    def accepts(self, value: Any) -> bool:
        return not value if self.default is None else value == self.default


class FieldCheck:
    """The policy for the unknown fields of one request, and the warnings that it has produced."""

    def __init__(self, changes_data: bool) -> None:
        self.changes_data = changes_data
        self.warnings: list[str] = []

    def report_unknown(self, unknown_names: list[str], known_names: Collection[str]) -> None:
        reported_names = [name[:MAX_NAME_CHARS] for name in unknown_names[:MAX_REPORTED_FIELDS]]
        messages = [_describe_unknown_field(name, known_names) for name in reported_names]
        if not self.changes_data:
            self.warnings += [f"{message} It was ignored." for message in messages]
            return
        problems = [
            {"loc": [name], "message": message, "type": "extra_forbidden"}
            for name, message in zip(reported_names, messages, strict=True)
        ]
        known_fields = f" The known fields are: {', '.join(known_names)}." if known_names else ""
        raise InvalidArgument(f"{' '.join(messages)} Nothing was changed.{known_fields}", validation_errors=problems)


def merge_fields(*sources: dict[str, Any]) -> dict[str, Any]:
    """The fields of several `sources`, such as a URL and a body, of which none may contradict another."""
    merged: dict[str, Any] = {}
    for fields in sources:
        for name, value in fields.items():
            if merged.get(name) in (None, ""):
                merged[name] = value
            elif value not in (None, merged[name]) and name not in ALWAYS_IGNORED_FIELDS:
                raise InvalidArgument(f"{str(name)[:MAX_NAME_CHARS]!a} is given twice, with two values. Give it once.")
    return merged


def _describe_unknown_field(name: str, known_names: Collection[str]) -> str:
    nearest = difflib.get_close_matches(name.lower(), known_names, n=1, cutoff=0)
    if not nearest:
        return f"Unknown field {name!a}: this call takes no fields."
    return f"Unknown field {name!a}; the nearest known field is {nearest[0]!r}."
