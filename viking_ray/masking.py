"""Secrets in conversations and skills: the tokens that `secret_scanner` finds, and values named as secrets."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from viking_ray import secret_scanner

MASK = secret_scanner.MASK
SHORTEST_KNOWN = 6
# Also matches a key whose end was cut off, or whose body is not valid.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----[^-]*(?:-(?!----)[^-]*)*(?:-----END [A-Z0-9 ]{1,50}-----)?"
)
_KEY_PREFIX = re.compile(r"(?<![\w-])(?:sk|pk|rk|whsec)[-_](?=[\w-]{0,200}\d)[\w-]{16,}", re.ASCII)
_NAME = (
    r"(?P<name>(?<![A-Za-z0-9_])(?:[A-Za-z0-9]{1,20}[_-]){0,4}[A-Za-z]{0,20}?"
    r"(?:pass(?:word|wd|phrase|code)|pwd|secret|token|credentials?|(?:api|access|secret|private|root)[ _-]?key"
    r"|(?<=_)(?-i:PASS))|(?<![A-Za-z])(?-i:PIN)|密码|密钥|口令|令牌)"
)
_PASSWORD_NAME = re.compile(r"(?i)pass|pwd|密码|口令")
_CJK_PUNCTUATION = "，。；、！？"
_CJK_LETTERS = "\u3040-\u30ff\u3400-\u9fff"
# In Chinese prose no space follows a value, so there it ends at the next Chinese character.
_NAMED = re.compile(
    rf"""{_NAME}(?:["'*]{{0,2}}[ \t]{{0,3}}(?:(?P<assigned>:=|=>|[:=])|：)(?:\*\*(?=[ \t]))?[ \t]{{0,4}}"""
    r"""|(?: (?:for|of|to|on)(?: [\w.@-]{1,40}){1,4}?)? (?:is|was)(?: now)?:? |[是为] ?)"""
    r"""(?:(?P<quote>["'`]|\*\*)(?!(?P=quote))(?P<quoted>(?:\\.|[^\n\\]){3,500}?)(?P=quote)(?![A-Za-z0-9])"""
    rf"""|(?P<bare>(?(assigned)[^\s{_CJK_PUNCTUATION}]|[^\s{_CJK_PUNCTUATION}{_CJK_LETTERS}]){{3,500}}))""",
    re.IGNORECASE,
)
# Looser ways to name a password. Ordinary text has them too, so the value must have a letter and a digit.
_LOOSELY_NAMED_PASSWORD = re.compile(
    r"(?i)(?<![\w-])(?:(?:pass|pw)[ \t]?[:=]|password[ \t]?(?:->|→|to |:[ \t]?\r?\n))[ \t]{0,4}"
    r"(?P<value>(?=\S{0,50}\d)(?=\S{0,50}[a-z])\S{6,500})"
)
_CARRIED = re.compile(
    r"(?P<name>Bearer|Authorization: Basic) (?=[\w.~+/-]{0,200}[0-9=])(?P<bare>[\w.~+/=-]{12,})"
    r"|://[^\s/:@]{0,100}:(?P<password>[^\s/]{1,500})@"
    r"""|\b(?:curl [^\n]{0,200}?(?<= )(?:-u ?|--user )["']?[^\s:]{0,100}:"""
    r"""|(?:mysql|mariadb)[a-z]{0,6} [^\n]{0,200}?(?<= )-p["']?)(?P<argument>[^\s"'`]{1,500})""",
    re.ASCII,
)
# A whole value that refers to a secret: a variable, a call, a template's field or a manual's example.
_PLACEHOLDER = re.compile(
    r"\$(?:[A-Z]+|[A-Z][A-Z0-9]*_\w+|[a-z]+_[a-z_]+|\d|(?i:[a-z:]*(?:pass|pwd|secret|token|key)[a-z_]*))"
    r"|\$[{(](?:[{ ].*|[A-Za-z_][\w.]*(?:[-: )}].*)?|)|\{\{.*|\{[\w.]*\}?|<[A-Za-z][A-Za-z _-]*>?|<[\w -]+>"
    r"|%[sd]|%\(\w+\)s|%[A-Z_]+%|\[secret.*|[*.xX_-]+|[A-Z]+(?:_[A-Z]+)+"
    r"|(?i:(?:your|example)(?:[ _-][a-z _-]*|[a-z]*(?:pass|secret|token|key)[a-z]*)?|none|null|true|false)"
    r"""|[A-Za-z_]+(?:\.[A-Za-z_]+)*[(\[](?:["'].*|[a-z_.]*[)\]]*)"""
)
# The start of a value that is no token. A password may start in any of these ways.
_NOT_A_TOKEN = re.compile(r"[$<{%(]|.*\w[(\[]|(?i:your|example)")
# What is said about a password, and is none.
_ABOUT = re.compile(
    r"(?i)\w+(ed|ing|ly|ble)|wrong|(in)?correct|(in)?valid|weak|strong|short|long|empty|blank|still|also|never|always"
    r"|only|just|very|same|different|kept|reset|sent|lost|optional|string|secret|safe|secure|\w*password|\w+\.\w+"
)


class Secret(NamedTuple):
    start: int
    end: int
    name: str  # What it is called in the text, if anything.


def secrets_in(text: str, use_kingfisher: bool = True) -> list[Secret]:
    return merged(_find_secrets(text, use_kingfisher))


def merged(secrets: Iterable[Secret]) -> list[Secret]:
    """In order, and without overlaps."""
    found: list[Secret] = []
    for secret in sorted(secrets, key=lambda secret: (secret.start, -secret.end, not secret.name)):
        if found and secret.start < found[-1].end:
            found[-1] = found[-1]._replace(end=max(secret.end, found[-1].end))
        else:
            found.append(secret)
    return found


def masked(text: str, known: Iterable[str] = (), use_kingfisher: bool = True) -> str:
    """A process that must start fast passes use_kingfisher=False, since loading its rules takes 0.4 s."""
    for value in sorted((value for value in known if len(value) >= SHORTEST_KNOWN), key=len, reverse=True):
        text = text.replace(value, MASK)
    parts, at = [], 0
    for start, end, _ in secrets_in(text, use_kingfisher):
        parts += [text[at:start], MASK]
        at = end
    return "".join([*parts, text[at:]])


def _find_secrets(text: str, use_kingfisher: bool) -> Iterator[Secret]:
    yield from _find_tokens(text, use_kingfisher)
    for match in _CARRIED.finditer(text):
        group = match.lastgroup or 0
        if not _PLACEHOLDER.fullmatch(match[group].rstrip(".,;")):
            yield Secret(*match.span(group), "token" if match["bare"] else "password")
    for match in _LOOSELY_NAMED_PASSWORD.finditer(text):
        value = match["value"].rstrip(".,;")
        if not _PLACEHOLDER.fullmatch(value):
            yield Secret(match.start("value"), match.start("value") + len(value), "password")
    yield from _find_named_values(text)


def _find_named_values(text: str) -> Iterator[Secret]:
    position = 0
    while match := _NAMED.search(text, position):
        start = match.start("quoted" if match["quoted"] else "bare")
        value = _get_named_value(match)
        if value:
            yield Secret(start, start + len(value), match["name"])
        position = start + len(value)  # A value that is no secret may contain another name.


def _find_tokens(text: str, use_kingfisher: bool) -> Iterator[Secret]:
    for pattern in (_PRIVATE_KEY, _KEY_PREFIX):
        yield from (Secret(*match.span(), "") for match in pattern.finditer(text))
    encoded = text.encode(errors="surrogatepass")
    byte_offset = char_offset = 0
    for start, end in secret_scanner.find_token_spans(encoded, use_kingfisher):
        char_start = char_offset + len(encoded[byte_offset:start].decode(errors="surrogatepass"))
        byte_offset, char_offset = end, char_start + len(encoded[start:end].decode(errors="surrogatepass"))
        yield Secret(char_start, char_offset, "")


def _get_named_value(match: re.Match[str]) -> str:
    """Return the value of a match of _NAMED without the punctuation that follows it, or "" if it is no secret."""
    is_password = bool(_PASSWORD_NAME.search(match["name"]))
    value = match["quoted"]
    if not value:
        if _PLACEHOLDER.fullmatch(match["bare"].rstrip(".,;\"'`")):
            return ""
        value = match["bare"] if is_password else re.split(r"[^!#-&(-_a-~]", match["bare"])[0]
        value = value.rstrip(".,;)]}\"'`")
        # A plain word is taken for a password, but not for a token: "the token is expired", "token: string".
        is_plain = re.fullmatch(r"[a-z_.-]+|(?:[A-Z][a-z]+)+|[0-9]{1,3}", value)
        if is_plain and (not is_password or len(value) < 4 or _ABOUT.fullmatch(value)):
            return ""
    if _PLACEHOLDER.fullmatch(value) or not re.search(r"\w|\S{6}", value):
        return ""
    if not is_password and (len(value) < 4 or _NOT_A_TOKEN.match(value)):
        return ""
    return value
