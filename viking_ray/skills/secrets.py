"""Moving a skill's secrets to its writer's privacy config, and filling them in again.

Invariant: a version of a config carries the seal of the skill that it was given to, and fills only a skill with that
seal. So a shared skill gets nothing meant for a private one, and nothing at all once someone else has changed it.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache
from itertools import count
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from viking_ray import limits, uris
from viking_ray.catalog import privacy
from viking_ray.errors import Conflict, InvalidArgument, SkillInvalid
from viking_ray.identity import Identity
from viking_ray.masking import SHORTEST_KNOWN, Secret, merged
from viking_ray.parsing.text import text_of
from viking_ray.skills import places
from viking_ray.skills.manifest import NAME, PLACEHOLDER
from viking_ray.skills.scanning import blanked, exposure, real_secrets
from viking_ray.store import tree
from viking_ray.store.account import Draft
from viking_ray.store.records import PutSecrets, SecretVersion
from viking_ray.store.state import State
from viking_ray.store.tree import Directory, File
from viking_ray.uris import Path

Read = Callable[[bytes], bytes]
LONGEST_WORD = 11  # A password such as "postgres" is also a word, so it is taken only where it is named as one.


class Moved(NamedTuple):
    """The secrets that one change takes out of one skill."""

    folder: Path
    whole: bool  # No file of the skill is left from before.
    config: PutSecrets | None  # As it was when their fields were chosen.
    values: dict[Path, dict[str, str]]  # By file and field.


def config_of(state: State, who: Identity, folder: Path) -> PutSecrets | None:
    return state.privacy.get(PutSecrets(who.user, places.CATEGORY, folder[-1]).name)


def filled(state: State, who: Identity, path: Path, text: str) -> str:
    folder = places.folder_of(path)
    if not (folder and (config := config_of(state, who, folder)) and PLACEHOLDER.search(text)):
        return text
    values = _values(config.current) if config.current.seal == places.seal_of(state.root, folder) else {}
    if sum(len(values.get(found[2], "")) for found in PLACEHOLDER.finditer(text)) > limits.FILE_BYTES:
        raise InvalidArgument(f"Filled in, {uris.show(path)} is over the limit of a file. Use download.")
    return PLACEHOLDER.sub(lambda found: values.get(found[2], found[0]) if found[1] == folder[-1] else found[0], text)


class Remover:
    """For the files of one change to one skill. A value that is named as a secret in one is taken out of all."""

    def __init__(
        self, state: State, who: Identity, folder: Path, texts: dict[Path, str], read: Read, replacing: bool = False
    ) -> None:
        self._name, config = folder[-1], config_of(state, who, folder)
        files = {path: node for path, node in tree.walk_all(state.root, [folder]) if isinstance(node, File)}
        self.moved = Moved(folder, replacing or files.keys() <= texts.keys(), config, {})
        self._old = {path: read(files[path].text).decode() for path in texts if config and path in files}
        self._active = _values(config.current) if config else {}
        versions = (*config.versions, config.current) if config else ()
        self._known = {value: field for version in versions for field, value in _values(version).items()}
        self._scan = cache(lambda text: list(real_secrets(text, self._name)))
        for text in map(blanked, texts.values()):
            for start, end, name in self._scan(text):
                self._known[text[start:end]] = self._known.get(text[start:end]) or name
        if len(self._known) > limits.SKILL_SECRETS:
            raise _too_many(self._name)
        # A new value takes over a field only from the text that it replaces.
        taken = set() if self.moved.whole else self._active.keys() - _fields_in(self._old.values())
        self._fields = {field: self._active.get(field) for field in taken | _fields_in(texts.values())}
        present = {f: value for f, value in self._active.items() if any(value in text for text in texts.values())}
        self._fields |= present

    def cleaned(self, path: Path, content: bytes) -> bytes:
        text, parts, at = text_of(content) or "", [], 0
        values = self.moved.values.setdefault(path, {})
        self._fields = {field: self._active.get(field) for field in _fields_in([text])} | self._fields  # An append's.
        for start, end, name in merged(self._secrets(path, blanked(text))):
            values[field := self._field(text[start:end], name)] = text[start:end]
            parts += [text[at:start], f"{{{{ov_privacy:skill:{self._name}:{field}}}}}"]
            at = end
        if parts and not NAME.fullmatch(self._name):
            raise SkillInvalid(f"A skill with secrets needs a name such as pdf-forms. Rename {self._name}.")
        return "".join([*parts, text[at:]]).encode() if parts else content

    def _secrets(self, path: Path, text: str) -> Iterable[Secret]:
        yield from self._scan(text)
        for value in self._known:
            if len(value) > (LONGEST_WORD if value.isalpha() else SHORTEST_KNOWN - 1) and value not in self._name:
                yield from (Secret(*found.span(), "") for found in re.finditer(re.escape(value), text))
        # What a read filled in may look like no secret, but it follows the same words as before.
        old = PLACEHOLDER.split(self._old.get(path, ""))
        before = {(words[-12:], field) for words, field in zip(old[::3], old[2::3], strict=False)}
        for words, field in sorted(before)[: limits.SKILL_SECRETS]:
            if value := self._active.get(field, ""):
                pattern = rf"(?<={re.escape(words)}){re.escape(value)}(?!\w)"
                yield from (Secret(*found.span(), field) for found in re.finditer(pattern, text))

    def _field(self, value: str, name: str) -> str:
        if not (field := next((field for field, held in self._fields.items() if held == value), "")):
            stem = re.sub(r"\W+", "_", (self._known.get(value) or name).lower())[:100] or "secret"
            names = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
            self._fields[field := next(free for free in names if free not in self._fields)] = value
            if len(self._fields) > limits.SKILL_SECRETS:
                raise _too_many(self._name)
        return field


class Writes:
    """Those of a batch that go into skills."""

    def __init__(self, state: State, who: Identity, texts: Iterable[tuple[Path, str]], read: Read) -> None:
        skills: dict[Path, dict[Path, str]] = {}
        for path, text in texts:
            if folder := places.folder_of(path):
                skills.setdefault(folder, {})[path] = text
        self._removers = {folder: Remover(state, who, folder, each, read) for folder, each in skills.items()}

    def cleaned(self, path: Path, content: bytes) -> bytes:
        if remover := self._removers.get(places.folder_of(path)):
            return remover.cleaned(path, content)
        if reason := exposure(path, content):  # It lies among the skills, but in none.
            raise InvalidArgument(f"{uris.show(path)} {reason}.")
        return content

    def keep(self, draft: Draft, who: Identity, before: Directory, skipped: list[Path]) -> None:
        for remover in self._removers.values():
            keep(draft, who, before, remover.moved, skipped)


def keep(draft: Draft, who: Identity, before: Directory, moved: Moved, skipped: Iterable[Path] = ()) -> list[str]:
    """Once the files are in the draft. Returns the fields."""
    folder, config = moved.folder, config_of(draft.state, who, moved.folder)
    values = {field: value for path in moved.values.keys() - skipped for field, value in moved.values[path].items()}
    if values and config != moved.config:
        raise Conflict(f"The secrets of {folder[-1]} changed meanwhile. Retry.", resource=uris.show(folder))
    seal, fields = places.seal_of(draft.state.root, folder), sorted(values)
    ours = bool(config and config.current.seal == places.seal_of(before, folder))
    known = values.items() <= (_values(config.current) if config else {}).items()
    if config and ours and seal != (old := config.current.seal):  # Their own change keeps their trust.
        versions = (replace(each, seal=seal) if each.seal == old else each for each in config.versions)
        draft.do(replace(config, versions=tuple(versions)))
    if config and not ours and config.current.seal == places.PRIVATE and places.has_private(before, who, folder[-1]):
        if not known:
            message = f"Your privacy config {folder[-1]} is that of your private skill. Give this one another name."
            raise Conflict(message, resource=uris.show(folder))
    elif values and not (ours and known):
        if config and not ours and not moved.whole and places.PRIVATE not in (seal, config.current.seal):
            seal, ours = config.current.seal, True  # Files that someone else changed remain, so it stays unfilled.
        new = {"category": places.CATEGORY, "target_key": folder[-1], "change_reason": "Moved out of the skill"}
        privacy.put(draft, who, privacy.NewSecrets.parse(new | {"values": values}), ours, seal)
    return fields


def _too_many(name: str) -> SkillInvalid:
    return SkillInvalid(f"{name} and its privacy config have over {limits.SKILL_SECRETS} secrets. Leave its data out.")


def _values(version: SecretVersion) -> dict[str, str]:
    values = msgspec.json.decode(version.values).items()
    texts = {field: value if isinstance(value, str) else msgspec.json.encode(value).decode() for field, value in values}
    return {
        field: text for field, text in texts.items() if PLACEHOLDER.fullmatch(f"{{{{ov_privacy:skill:a:{field}}}}}")
    }


def _fields_in(texts: Iterable[str]) -> set[str]:
    return {found[2] for text in texts for found in PLACEHOLDER.finditer(text)}
