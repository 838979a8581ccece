"""What a checkout says about its own files, in .gitignore, .gitattributes and .gitmodules."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path as LocalPath
from typing import NamedTuple

import re2

from viking_ray import limits
from viking_ray.ingest.folders import Entry
from viking_ray.ingest.patterns import Patterns
from viking_ray.parsing.text import text_of


def _marked_generated(text: str) -> Iterable[str]:
    for pattern, attributes in re.findall(r"(?m)^[ \t]*([^#\s]\S*)[ \t](.*)", text):
        if marks := re.findall(r"([-!]?)linguist-(?:generated|vendored)(=false)?", attributes):
            yield pattern if ("", "") in marks else f"!{pattern}"


# Each file's text, as patterns of .gitignore.
_PATTERNS: dict[str, Callable[[str], Iterable[str]]] = {
    ".gitignore": lambda text: text.split("\n"),
    ".gitattributes": _marked_generated,
    ".gitmodules": lambda text: (f"/{path}/" for path in re2.findall(r'(?m)^\s*path\s*=\s*"?(.*?)"?\s*$', text)),
}


class Rules(NamedTuple):
    """The files in force, outermost first: each one's name, the way from its folder to here, and its patterns."""

    files: tuple[tuple[str, str, Patterns], ...] = ()

    @staticmethod
    def around(folder: LocalPath) -> "Rules":
        """Those of the checkout around a folder, unless they ignore the folder itself, which was asked for."""
        rules = Rules()
        top = next((above for above in (folder, *folder.parents) if os.path.exists(above / ".git")), None)
        if top is None:
            return rules
        rules = rules._with_file(".gitignore", top / ".git/info/exclude")
        for step in folder.relative_to(top).parts:
            for name in _PATTERNS:
                rules = rules._with_file(name, top / name)
            if rules.match(".gitignore", step + "/"):
                return Rules()
            rules, top = rules.below(step), top / step
        return rules

    def with_those_in(self, entries: list[Entry]) -> "Rules":
        rules = self
        for entry in entries:
            if entry.name in _PATTERNS and entry.read and 0 < entry.size <= limits.MIB:
                rules = rules._with(entry.name, entry.read())
        return rules

    def below(self, folder: str) -> "Rules":
        return Rules(tuple((name, f"{way}{folder}/", spec) for name, way, spec in self.files))

    def match(self, file: str, child: str) -> bool:
        for name, way, spec in reversed(self.files):
            if name == file and (verdict := spec.verdict(printable(way + child))) is not None:
                return verdict
        return False

    def _with_file(self, name: str, file: LocalPath) -> "Rules":
        direct = file.is_file() and file.resolve() == file
        return self._with(name, file.read_bytes()) if direct and file.stat().st_size <= limits.MIB else self

    def _with(self, name: str, content: bytes) -> "Rules":
        spec = Patterns(_PATTERNS[name](text_of(content) or ""))
        return Rules((*self.files, (name, "", spec))) if spec else self


def printable(path: str) -> str:
    return path.encode(errors="replace").decode()
