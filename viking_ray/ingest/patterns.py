"""Patterns as .gitignore has them, in linear time.

As in git, one speaks only of the entry that it names, and the last to match wins. pathspec lets a directory's pattern
decide for everything below it, which takes files that git ignores, and drops some that it tracks.
"""

import re
from collections.abc import Iterable
from contextlib import suppress

import re2

from viking_ray import limits

_TOKENS = re.compile(r"\\.|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^\]]){0,100}+\]|(?<![^/])\*\*(?:/|$)|.", re.DOTALL)
_QUIET = re2.Options()
_QUIET.log_errors, _QUIET.dot_nl = False, True


class Patterns:
    def __init__(self, lines: Iterable[str]) -> None:
        self._set, self._verdicts = re2.Set.FullMatchSet(_QUIET), list[bool]()
        for line in lines:
            line = re.sub(r"(?<![\\ ]) +$", "", line)
            if line.strip("!/") and not line.startswith("#") and len(line) <= limits.PATTERN_CHARS + 1:
                with suppress(re2.error):  # As git does, pass over a line that is no pattern.
                    self._set.Add(_translate(line.removeprefix("!")))
                    self._verdicts.append(not line.startswith("!"))
        try:
            self._set.Compile()
        except re2.error:
            raise ValueError("its patterns are too many to match") from None

    def __bool__(self) -> bool:
        return bool(self._verdicts)

    def verdict(self, path: str) -> bool | None:
        """A directory's path ends with a slash."""
        return self._verdicts[max(found)] if self and (found := self._set.Match(path)) else None

    def covers(self, path: str) -> bool:
        """By the verdict on the file, or else on the nearest directory above it that has one."""
        ways = [path, *(path[: slash.end()] for slash in reversed(list(re.finditer("/", path))))]
        return next((verdict for way in ways if (verdict := self.verdict(way)) is not None), False)


def _translate(pattern: str) -> str:
    name = pattern.removesuffix("/")
    start, end = "" if "/" in name else "(?:.*/)?", "/" if pattern.endswith("/") else "/?"
    tokens = _TOKENS.findall(name.removeprefix("/"))
    # A last `*` must take something, or `a/*` would name the directory `a/` itself.
    last = "[^/]+" if tokens[-1] == "*" and tokens[-2:-1] in ([], ["/"], ["**/"]) else _regex(tokens[-1])
    return start + "".join(map(_regex, tokens[:-1])) + last + end


def _regex(token: str) -> str:
    if token.startswith("**"):
        return "(?:.*/)?" if token.endswith("/") else ".+"
    if len(token) > 2 and token[0] == "[":
        return f"[^{token[2:-1]}/]" if token[1] in "!^" else token
    return {"*": "[^/]*", "?": "[^/]"}.get(token) or re2.escape(token[-1])
