"""Tests and changelogs repeat the words of what they are about, and are seldom what a question is after."""

import re

from viking_ray.parsing.document import PROSE
from viking_ray.uris import Path

_TEST_FOLDERS = frozenset(("test", "tests", "__tests__", "testdata"))
_TEST = re.compile(r"(test_.*|tests|conftest|.*([_.](test|spec)|[a-z]Tests?))\.\w+")
_CHANGELOG = re.compile(
    r"((?i:change_?log|changes|release[-_]?notes)|NEWS|HISTORY)(\.(md|rst|txt))?|(news|history)\.rst"
)
_ASKING = re.compile(r"(?<![a-z])(test|specs?\b|fixture|change ?log|changed|release|version)|(?-i:Test)", re.IGNORECASE)


def is_aside(path: Path) -> bool:
    """Prose is never a test, wherever it lies."""
    _, dot, suffix = path[-1].rpartition(".")
    if not dot or dot + suffix.lower() in PROSE:
        return bool(_CHANGELOG.fullmatch(path[-1]))
    return not _TEST_FOLDERS.isdisjoint(path) or bool(_TEST.fullmatch(path[-1]))


def asks_for_asides(text: str) -> bool:
    return bool(_ASKING.search(text))
