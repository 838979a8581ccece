"""Relative dates, made absolute. The speaker's words stay, and the date follows them."""

import re
from datetime import date, timedelta

_DAYS = {"yesterday": -1, "last night": -1, "today": 0, "tonight": 0, "this morning": 0, "tomorrow": 1}
_DAYS |= {"the day before yesterday": -2, "the day after tomorrow": 2}
_DAYS |= {"前天": -2, "昨天": -1, "今天": 0, "明天": 1, "后天": 2}
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_STEPS = {"last": -1, "this": 0, "next": 1, "上": -1, "去": -1, "本": 0, "今": 0, "下": 1, "明": 1}
_UNITS = {"周": "week", "个月": "month", "年": "year"}
_COUNTS = ("a", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_COUNT = rf"(?:\d{{1,2}}|{'|'.join(_COUNTS)})"
_RELATIVE = re.compile(
    rf"(?<![a-z])(?:(?P<day>{'|'.join(sorted(_DAYS, key=len, reverse=True))})"
    rf"|(?P<step>last|this|next) (?P<unit>week|month|year|{'|'.join(_WEEKDAYS)})"
    rf"|(?P<ago>{_COUNT}) (?P<past>day|week|month|year)s? ago|in (?P<ahead>{_COUNT}) (?P<coming>day|week|month|year)s?"
    r"|(?P<han>[上本下]周(?![一二三四五六日末])|[上下]个月|[去今明]年))(?![a-z'’]| ?\(\d)",
    re.IGNORECASE,
)


def absolute(text: str, day: str) -> str:
    return _RELATIVE.sub(lambda match: f"{match[0]} ({_resolved(match, date.fromisoformat(day))})", text)


def _resolved(match: re.Match[str], today: date) -> str:
    found = {name: value.lower() for name, value in match.groupdict().items() if value}
    if "day" in found:
        steps, unit = _DAYS[found["day"]], "day"
    elif "han" in found:
        steps, unit = _STEPS[found["han"][0]], _UNITS[found["han"][1:]]
    elif "step" in found:
        steps, unit = _STEPS[found["step"]], found["unit"]
    else:
        count = found.get("ago") or found["ahead"]
        steps = (int(count) if count.isdecimal() else max(_COUNTS.index(count), 1)) * (-1 if "ago" in found else 1)
        unit = found.get("past") or found["coming"]
    if unit in _WEEKDAYS:
        ahead = (_WEEKDAYS.index(unit) - today.weekday()) % 7
        steps, unit = ahead - 7 if steps < 0 else ahead or 7 * steps, "day"
    months = today.year * 12 + today.month - 1 + steps
    monday = today + timedelta(7 * steps - today.weekday())
    return {
        "day": str(today + timedelta(steps)),
        "week": f"{monday}/{monday + timedelta(6)}",
        "month": f"{months // 12}-{months % 12 + 1:02}",
        "year": str(today.year + steps),
    }[unit]
