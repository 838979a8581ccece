"""The `filter` language of the wire protocol, and times as callers write them."""

import math
import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from viking_ray import uris
from viking_ray.errors import InvalidArgument
from viking_ray.identity import Identity
from viking_ray.index.conditions import ALWAYS, NEVER, All, Between, Condition, Either, Labelled, Not, Under

MOST_CONDITIONS, MOST_NESTING = 1000, 16
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_LABELS = ("tags", "tag_keys", "context_type")
_RANGES = ("created_at", "updated_at", "size", "level")


def none_of(conditions: Iterable[Condition]) -> Condition:
    return Not(Either(tuple(conditions)))


def parse(given: dict[str, Any], who: Identity, levels: set[int]) -> Condition:
    """The condition on entries of these levels."""
    if not given:
        return ALWAYS
    return Either(tuple(_Parser(who, level).parse(given, 0) for level in sorted(levels)))


def build_time_range(who: Identity, field: str, low: float, high: float, is_summary: bool) -> Condition:
    """No time range selects the summary of a directory of memories or sessions: it quotes messages of any time."""
    if not is_summary:
        return Between(field, low, high)
    undated: list[Condition] = [Labelled("context_type", "memory"), Under(who.home, 0)]
    undated += [Under((*who.home, name)) for name in ("sessions", "peers", "agent")]
    return All((Between(field, low, high), none_of(undated)))


def moment(value: Any, end_of_day: bool = False) -> float:
    if isinstance(value, int | float) and abs(value) < 1e18:
        return float(value)
    if age := re.fullmatch("([0-9]{1,9})([smhdw])", str(value)):
        return time.time() - int(age[1]) * _SECONDS[age[2]]
    try:
        parsed = datetime.fromisoformat(value)
    except (TypeError, ValueError):
        raise InvalidArgument(f"{value!r} is not a time. Use ISO 8601, or an age such as 30m, 2h or 7d.") from None
    whole_day = end_of_day and len(value) <= len("2000-01-01")
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp() + whole_day * (_SECONDS["d"] - 1e-6)


class _Parser:
    def __init__(self, who: Identity, level: int) -> None:
        self._who, self._level, self._conditions = who, level, 0

    def parse(self, node: Any, nesting: int) -> Condition:
        if not isinstance(node, dict) or node.get("op") not in ("and", "or", "must", "must_not", "range"):
            raise _invalid(node, "a condition is an object whose op is and, or, must, must_not or range")
        if node["op"] == "range":
            return self._range(node)
        if not isinstance(conds := node.get("conds"), list):
            raise _invalid(node, "conds must be a list")
        self._conditions += len(conds)
        if self._conditions > MOST_CONDITIONS or nesting > MOST_NESTING:
            raise InvalidArgument(f"A filter may have {MOST_CONDITIONS} conditions, {MOST_NESTING} deep. Use fewer.")
        if node["op"] in ("and", "or"):
            return (All if node["op"] == "and" else Either)(tuple(self.parse(part, nesting + 1) for part in conds))
        matches = Either(tuple(self._equals(node, value) for value in conds))
        return matches if node["op"] == "must" else Not(matches)

    def _equals(self, node: dict[str, Any], value: Any) -> Condition:
        field = node.get("field")
        if field in _RANGES:
            return self._range({"field": field, "gte": value, "lte": value})
        if field not in ("uri", "path", *_LABELS) or not isinstance(value, str):
            raise _invalid(node, f"field is one of uri, {', '.join(_LABELS)} (with text values), {', '.join(_RANGES)}")
        if field in _LABELS:
            return Labelled(field, value)
        if not (depth := re.fullmatch(r"(?:-d=(-1|[0-9]{1,4}))?", str(node.get("para") or "").strip())):
            raise _invalid(node, 'para is a depth, such as "-d=1"')
        uri = value if value.startswith(uris.SCHEME) else uris.SCHEME + value
        return Under(self._who.resolve(uri), int(depth[1] or -1))

    def _range(self, node: dict[str, Any]) -> Condition:
        field = node.get("field")
        bounds = {key: node[key] for key in ("gt", "gte", "lt", "lte") if node.get(key) is not None}
        if field not in _RANGES or not bounds:
            raise _invalid(node, f"a range has gt, gte, lt or lte, on one of {', '.join(_RANGES)}")
        if field in ("size", "level") and not all(isinstance(value, int | float) for value in bounds.values()):
            raise _invalid(node, f"{field} is a number")
        at = {key: moment(value, end_of_day=key in ("gt", "lte")) for key, value in bounds.items()}
        low = max(at.get("gte", -math.inf), math.nextafter(at.get("gt", -math.inf), math.inf))
        high = min(at.get("lte", math.inf), math.nextafter(at.get("lt", math.inf), -math.inf))
        if field == "level":
            return ALWAYS if low <= self._level <= high else NEVER
        if field == "size":
            return Between(field, low, high)
        return build_time_range(self._who, field, low, high, is_summary=self._level < 2)


def _invalid(node: Any, rule: str) -> InvalidArgument:
    return InvalidArgument(f"The filter is not valid at {str(node)[:200]}: {rule}.")
