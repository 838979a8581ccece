"""Which secrets in a skill's text are real. Skills are manuals, and their readers need the examples."""

import re
from collections.abc import Iterator

from viking_ray import uris
from viking_ray.masking import Secret, secrets_in
from viking_ray.parsing.text import text_of
from viking_ray.skills.manifest import PLACEHOLDER
from viking_ray.skills.places import SHARED
from viking_ray.uris import Path

_EXAMPLE = re.compile(r"\.\.\.$|…|[_-]your[_-]|^\)? .* |\.\.\. ")  # Or the prose between two pieces of code.
_CODE = re.compile(r"(?i)\S*(token|key) [a-z_]+(\.[a-z_]+)+")  # Such as process.env.TOKEN.
# With the words before them: a variable in code, and a stressed word in prose.
_UNQUOTED = re.compile(r"(?:Token: [a-z]+(?:Key|Token)|(?:token|credential) is \*[a-z]+\*)$")


def real_secrets(text: str, skill: str) -> Iterator[Secret]:
    for secret in secrets_in(text):
        value, named = text[secret.start : secret.end], text[max(secret.start - 16, 0) : secret.end]
        stands_in = value == skill or _EXAMPLE.search(value) or _CODE.fullmatch(f"{secret.name} {value}")
        if not (stands_in or _UNQUOTED.search(named)):
            yield secret


def blanked(text: str) -> str:
    """A placeholder's own words, such as `reset-password:token`, are no secret."""
    return PLACEHOLDER.sub(lambda found: "\n" * len(found[0]), text.replace("\xa0", " "))


def exposure(path: Path, content: bytes, converted: str = "") -> str:
    """Why a file may not be stored at this path as it is, if it may not."""
    for text in dict.fromkeys([text_of(content) or "", converted]) if uris.within(path[:-1], SHARED) else ():
        for secret in real_secrets(blanked(text), path[len(SHARED)]):
            line = text.count("\n", 0, secret.start) + 1
            return f"seems to have a secret in line {line}, which every user would see. Take it out, or use add_skill"
    return ""
