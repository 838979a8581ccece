"""Rendering a cell's value by its Excel number format code (ECMA-376 part 1, 18.8.31), with en-US separators.

If the format rounds or hides part of the value, the stored value follows: `33% (stored: 0.333)`.
"""

import operator
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

_TOKEN = re.compile(
    r'"[^"]*"|\[[^\]]*\]|[\\_*].|general|am/pm|a/p|e[-+]|y+|m+|d+|h+|s+|(?<=[s\]])\.0+|.', re.IGNORECASE | re.DOTALL
)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=) *(-?\d+(?:\.\d+)?)\]")
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_DATE_TOKEN = re.compile(r"\[?(y+|m+|d+|h+|s+)\]?")
_FRACTION = re.compile(r"([#0]+ +)?[#0?]+/([#?]+|[1-9]\d*)")
_PLACEHOLDERS = ("0", "#", "?")
_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}
_DATE_DIRECTIVES = {
    "y": "%y",
    "yy": "%y",
    "yyyy": "%Y",
    "m": "%m",
    "mm": "%m",
    "mmm": "%b",
    "mmmm": "%B",
    "d": "%d",
    "dd": "%d",
    "ddd": "%a",
    "dddd": "%A",
}
_DAY_SECONDS = 86_400
_DECIMAL_CONTEXT = Context(prec=600, rounding=ROUND_HALF_UP)  # Enough for the largest float with 255 decimals.


class _Section(NamedTuple):
    """One of the semicolon-separated parts of a format code."""

    tokens: list[str]
    condition: tuple[Callable[[float, float], bool], float] | None
    date_units: set[str]  # The first letters of its date and time tokens.


class _Layout(NamedTuple):
    """A section for decimal numbers. `integer` and `decimals` are the tokens on either side of the decimal point."""

    integer: list[str]
    decimals: list[str]
    prefix: str
    suffix: str
    scale: int  # The power of ten by which the value is multiplied.
    decimal_count: int
    is_grouped: bool


def format_text(text: str, code: str) -> str:
    if "@" not in code or not text or "@" not in (tokens := _parse_sections(code)[-1].tokens):
        return text
    return "".join(text if token == "@" else _render_literal(token) for token in tokens)


@lru_cache(maxsize=8192)
def format_number(value: float, code: str, epoch: datetime) -> str:
    """`epoch` is the date of serial number 0 in the workbook's date system."""
    stored = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel keeps 15 significant digits.
    if code == "General":
        return stored
    try:
        section, sign = _select_section(value, code)
        if section.date_units:
            return _format_date(value, section, epoch)
        text, is_exact = _format_magnitude(Decimal(stored).copy_abs(), section)
    except (ArithmeticError, ValueError):  # The value is out of the format's range, or the code is malformed.
        return stored
    if not (text := text.strip()):
        return stored
    return sign + text if is_exact else f"{sign}{text} (stored: {stored})"


@lru_cache(maxsize=1024)
def _parse_sections(code: str) -> list[_Section]:
    token_lists: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            token_lists.append([])
        else:
            token_lists[-1].append(token)
    sections = []
    for tokens in token_lists:
        conditions = [(_COMPARISONS[match[1]], float(match[2])) for match in map(_CONDITION.match, tokens) if match]
        date_units = {match[1][0] for token in tokens if (match := _DATE_TOKEN.fullmatch(token.lower()))}
        if any(token in _PLACEHOLDERS for token in tokens):  # The letters are an unquoted unit or currency.
            date_units = set()
        sections.append(_Section(tokens, conditions[0] if conditions else None, date_units))
    return sections


def _select_section(value: float, code: str) -> tuple[_Section, str]:
    """The section that applies to `value`, and the sign to put before its output."""
    sections, sign = _parse_sections(code), "-" if value < 0 else ""
    if len(sections) > 1 and "@" in sections[-1].tokens:
        sections = sections[:-1]
    if sections[0].condition or (len(sections) > 1 and sections[1].condition):
        for section in sections:
            if not section.condition or section.condition[0](value, section.condition[1]):
                return section, "" if {"-", "\\-", "(", "\\("} & set(section.tokens) else sign
        raise ValueError(f"No section of {code!r} applies to {value}")
    if value < 0 and len(sections) > 1:
        # A section that marks negative values only by colour needs a sign in plain text.
        positive, negative = (set("".join(map(_render_literal, section.tokens))) for section in sections[:2])
        return sections[1], "" if negative - positive - set("0#?,. ") or "-" in negative else sign
    return sections[2 if value == 0 and len(sections) > 2 else 0], sign


@lru_cache(maxsize=1024)
def _render_literal(token: str) -> str:
    if token.startswith("[$"):  # A currency symbol and a locale identifier.
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":  # A colour, a condition or padding.
        return ""
    if token[0] == '"':
        return token[1:-1]
    return token.removeprefix("\\")


def _format_magnitude(number: Decimal, section: _Section) -> tuple[str, bool]:
    """The text for a non-negative `number`, and whether that text has all of its digits."""
    tokens = section.tokens
    if (layout := _parse_layout(tuple(tokens))) is None:
        is_general = [token.lower() in ("general", "@") for token in tokens]
        parts = [f"{number:f}" if is_general[index] else _render_literal(token) for index, token in enumerate(tokens)]
        return "".join(parts), any(is_general) or not number
    number = number.scaleb(layout.scale)
    if "/" in tokens and (match := _FRACTION.search("".join(tokens).replace("\\", ""))):
        text, is_exact = _format_fraction(Fraction(number), bool(match[1]), match[2])
        return layout.prefix + text + layout.suffix.removeprefix(f"/{match[2]}"), is_exact

    exponent_text = ""
    if layout.suffix[:2].upper() in ("E+", "E-"):
        step = max(len(layout.integer), 1)
        exponent = number.adjusted() // step * step if number else 0
        number, exponent_text = number.scaleb(-exponent), f"E{exponent:+03d}"
    rounded = number.quantize(Decimal(1).scaleb(-layout.decimal_count), context=_DECIMAL_CONTEXT)
    integer_digits, _, decimal_digits = f"{rounded:f}".partition(".")
    text = _fill_integer(layout.integer, integer_digits.lstrip("0"))
    if layout.is_grouped and text.isdecimal():
        text = f"{int(text):,}"
    if decimals := _fill_decimals(layout.decimals, decimal_digits.rstrip("0")):
        text += f".{decimals}"
    suffix = exponent_text + layout.suffix[2:].lstrip("0#") if exponent_text else layout.suffix
    return layout.prefix + text + suffix, rounded == number


@lru_cache(maxsize=1024)
def _parse_layout(tokens: tuple[str, ...]) -> _Layout | None:
    """None if `tokens` has no digit placeholder."""
    indexes = []
    for index, token in enumerate(tokens):
        if token.upper() in ("E+", "E-") or (token == "/" and "".join(tokens[index + 1 : index + 2]) not in "0#?"):
            break  # An exponent or a fixed denominator is part of the suffix.
        if token in _PLACEHOLDERS:
            indexes.append(index)
    if not indexes:
        return None
    start, end = indexes[0], indexes[-1] + 1
    if tokens[start - 1 : start] == (".",):
        start -= 1
    digits = tokens[start:end]
    point = digits.index(".") if "." in digits else len(digits)
    integer, decimals = ([token for token in part if token != ","] for part in (digits[:point], digits[point + 1 :]))
    thousands_count = 0  # Each comma after the last placeholder divides by 1,000.
    while tokens[end : end + 1] == (",",):
        thousands_count, end = thousands_count + 1, end + 1
    return _Layout(
        integer=integer or ["#"],
        decimals=decimals,
        prefix="".join(map(_render_literal, tokens[:start])),
        suffix="".join(map(_render_literal, tokens[end:])),
        scale=2 * tokens.count("%") - 3 * thousands_count,
        decimal_count=sum(token in _PLACEHOLDERS for token in decimals),
        is_grouped="," in digits,
    )


def _fill_integer(tokens: list[str], digits: str) -> str:
    """Fill placeholders from the right. The first one takes all remaining `digits`."""
    if tokens[-1] == "0" and set(tokens) <= {"0", "#"}:
        return digits.zfill(tokens.count("0"))
    text = ""
    for token in reversed(tokens):
        if token in _PLACEHOLDERS:
            text, digits = (digits[-1:] or token.strip("#?")) + text, digits[:-1]
        elif digits or token != "\\,":
            text = _render_literal(token) + text
    return digits + text


def _fill_decimals(tokens: list[str], digits: str) -> str:
    text = ""
    for token in tokens:
        if token in _PLACEHOLDERS:
            text, digits = text + (digits[:1] or token.strip("#?")), digits[1:]
        else:
            text += _render_literal(token)
    return text


def _format_fraction(number: Fraction, is_mixed: bool, denominator_code: str) -> tuple[str, bool]:
    if denominator_code.isdecimal():
        denominator = int(denominator_code)
    else:
        denominator = number.limit_denominator(10 ** len(denominator_code) - 1).denominator
    numerator = int(number * denominator + Fraction(1, 2))
    whole, remainder = divmod(numerator, denominator) if is_mixed else (0, numerator)
    text = f"{whole or ''} {remainder}/{denominator}".lstrip() if remainder else str(whole)
    return text, Fraction(numerator, denominator) == number


def _format_date(serial: float, section: _Section, epoch: datetime) -> str:
    """A full date is in ISO 8601, since its order of day and month depends on the locale that displays it."""
    duration = timedelta(milliseconds=round(abs(serial) * _DAY_SECONDS * 1000))
    if serial < 0 and (section.date_units & {"y", "d"}):
        raise ValueError(f"The date serial {serial} is negative")
    # The 1900 date system counts a 29 February 1900, which did not exist.
    moment = epoch + duration + timedelta(days=epoch.year < 1900 and 1 <= serial < 60)
    stored = moment.isoformat(" ", "milliseconds").removesuffix(".000").removesuffix(" 00:00:00")
    if section.date_units >= {"y", "d"}:
        return stored if serial >= 1 else moment.time().isoformat()

    tokens = [token.lower() for token in section.tokens]
    is_elapsed = any(token[0] == "[" and _DATE_TOKEN.fullmatch(token) for token in tokens)
    parts, precision = [], _DAY_SECONDS * 1000  # In milliseconds.
    is_time = bool(section.date_units & {"h", "s"}) or is_elapsed
    has_meridiem = "am/pm" in tokens or "a/p" in tokens
    for token, original in zip(tokens, section.tokens, strict=True):
        unit = token.strip("[]")
        if _DATE_TOKEN.fullmatch(token) and is_time and unit[0] in _UNIT_SECONDS:
            if section.date_units & {"y", "d"}:  # "m" may be the month or the minute.
                return stored
            count = int(duration.total_seconds()) // _UNIT_SECONDS[unit[0]]
            if token == unit:
                count %= 24 if unit[0] == "h" else 60
            if unit[0] == "h" and has_meridiem:
                count = count % 12 or 12
            parts.append(str(count).zfill(len(unit)))
            precision = min(precision, _UNIT_SECONDS[unit[0]] * 1000)
        elif _DATE_TOKEN.fullmatch(token):
            directive = _DATE_DIRECTIVES.get(token, _DATE_DIRECTIVES[token[0] * 4])
            parts.append(moment.strftime(directive).lstrip("0" if len(token) == 1 else ""))
        elif token in ("am/pm", "a/p"):
            parts.append("AM" if moment.hour < 12 else "PM")
        elif token.startswith(".0"):
            parts.append(f".{moment.microsecond:06d}"[: len(token)])
            precision = 10 ** max(4 - len(token), 0)
        else:
            parts.append(_render_literal(original))
    text = ("-" if serial < 0 else "") + "".join(parts)
    range_seconds = _DAY_SECONDS if "h" in section.date_units else 3600 if "m" in section.date_units else 60
    if not is_time or (duration.days and not is_elapsed and moment.year > 1904):
        return f"{text} (stored: {stored})"
    if duration % timedelta(milliseconds=precision) or (duration.total_seconds() >= range_seconds and not is_elapsed):
        return f"{text} (stored: {'-' if serial < 0 else ''}{duration})"
    return text
