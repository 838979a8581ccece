"""Other programs' settings files. An edit leaves the rest of a file as it was, and nothing is written before `save`."""

import difflib
import json
import os
import re
import tomllib
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import json5
import tomlkit
import tree_sitter_javascript
from tree_sitter import Language, Node, Parser

from viking_ray.errors import FailedPrecondition
from viking_ray.packs.saving import replacing

Keys = tuple[str | int, ...]


class File:
    """`changes` names what was edited, and shows no value but ours: the user's may be secrets."""

    def __init__(self, path: Path) -> None:
        self.path, self.changes = path, list[str]()
        try:
            text = path.read_bytes().decode()
        except FileNotFoundError:
            text = ""
        except OSError as error:
            raise self.unusable(f"cannot be read ({error.strerror})") from None
        except UnicodeDecodeError:
            raise self.unusable("is not in UTF-8") from None
        self._mark = "\ufeff" * text.startswith("\ufeff")
        self._newline = "\r\n" if 0 < text.count("\n") == text.count("\r\n") else "\n"
        self.text = text.removeprefix(self._mark).replace(self._newline, "\n")

    def unusable(self, cause: str) -> FailedPrecondition:
        return FailedPrecondition(f"{self.path} {cause}. Nothing was changed. Correct that, and run this again.")

    def fill(self, text: str) -> None:
        if text != self.text:
            self.text, self.changes = text, ["+ the whole file" if text else "- the whole file"]

    def save(self) -> None:
        if "".join(self.text.split()) in ("", "{}") and not self.path.is_symlink():
            return self.path.unlink(missing_ok=True)
        with replacing(self.path.resolve()) as file:
            file.write((self._mark + self.text.replace("\n", self._newline)).encode())
            with suppress(FileNotFoundError):
                os.chmod(file.name, self.path.stat().st_mode)


class Settings(File):
    """TOML, or JSON with all that JSON5 allows."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._toml = path.suffix == ".toml"
        self.text = self.text if self.text.strip() or self._toml else "{}\n"
        try:
            self._data = self._parse()
        except (ValueError, RecursionError) as error:
            cause = str(error).replace("<string>:", "line ")
            raise self.unusable(f"is not valid {'TOML' if self._toml else 'JSON'} ({cause})") from None

    def get(self, keys: Keys, kind: type = object) -> Any:
        """None if it is absent."""
        try:
            value = self.get(keys[:-1], list if isinstance(keys[-1], int) else dict)[keys[-1]] if keys else self._data
        except (LookupError, TypeError):  # The latter if its parent is absent too.
            return None
        if not isinstance(value, kind):
            raise self.unusable(f"needs {'a list' if kind is list else 'an object'} at {_name(keys) or 'its top'}")
        return value

    def put(self, keys: Keys, value: Any) -> None:
        """An object is merged into one that is there, so that the user's additions to it stay."""
        if isinstance(present := self.get(keys), dict) and isinstance(value, dict):
            for key, item in value.items():
                self.put((*keys, key), item)
        elif present != value:
            self.changes.append(f"{'+' if present is None else '~'} {_name(keys)} = {_dump(value)}")
            while self.get(keys[:-1]) is None:
                keys, value = keys[:-1], [value] if isinstance(keys[-1], int) else {keys[-1]: value}
            self._edit(keys, value)

    def drop(self, keys: Keys) -> None:
        """What held nothing else goes with it."""
        if self.get(keys) is not None:
            self.changes.append(f"- {_name(keys)}")
            while len(keys) > 1 and len(self.get(keys[:-1])) == 1:
                keys = keys[:-1]
            self._edit(keys, None)

    def _parse(self) -> Any:
        if self._toml:
            return tomllib.loads(self.text)
        with suppress(ValueError):
            return json.loads(self.text)  # Claude Code's file grows to megabytes, for which json5 needs minutes.
        return json5.loads(self.text)

    def _edit(self, keys: Keys, value: Any) -> None:
        _assign(self._data, keys, value)
        with suppress(ValueError, LookupError):
            self.text = (_edit_toml if self._toml else _edit_json)(self.text, keys, value)
            if self._parse() == self._data:
                return
        raise self.unusable(f"spells {_name(keys[:1])} in a way that cannot be edited safely, such as twice")


def _name(keys: Keys) -> str:
    return ".".join(map(str, keys))


def _dump(value: Any, indent: str | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def _assign(tree: Any, keys: Keys, value: Any) -> None:
    parent = reduce(getitem, keys[:-1], tree)
    if value is None:
        del parent[keys[-1]]
    elif keys[-1] == len(parent):
        parent.append(value)
    else:
        parent[keys[-1]] = value


def _edit_toml(text: str, keys: Keys, value: Any) -> str:
    if isinstance(value, dict):  # At the end, a new table parts no comment from its subject.
        table = tomlkit.dumps(reduce(lambda inner, key: {key: inner}, reversed(keys), value))
        with suppress(ValueError):  # An inline table cannot be added to from outside.
            tomllib.loads(longer := f"{text}\n{table}" if text else table)
            return longer
    _assign(document := tomlkit.parse(text), keys, value)
    # To tomlkit, the comments above the next table belong to the one that is removed.
    lines = difflib.ndiff(text.splitlines(True), document.as_string().splitlines(True))
    return "".join(line[2:] for line in lines if re.match(r"[ +]|- \s*#", line)).rstrip("\n") + "\n"


def _items(node: Node) -> list[Node]:
    return [child for child in node.named_children if child.type != "comment"]


def _edit_json(text: str, keys: Keys, value: Any) -> str:
    """JSON5 is an expression in JavaScript, whose parser says where each part lies."""
    source = f"({text}\n)".encode()
    node = _items(_items(Parser(Language(tree_sitter_javascript.language())).parse(source).root_node.children[0])[0])[0]
    for key in keys:
        parent, items = node, _items(node)
        names = (source[each.start_byte : each.children[0].end_byte].decode().strip("\"'") for each in items)
        named: dict[str | int, Node] = dict(
            zip(names if isinstance(key, str) else range(len(items)), items, strict=True)
        )
        if item := named.get(key):
            node = _items(item)[-1] if item.type == "pair" else item
    unit = found[1] if (found := re.search(r"\n([ \t]+)[\"'\w]", text)) else "  "
    margin = "\n" + unit * len(keys)
    written = _dump(value, unit).replace("\n", margin)
    commas = [child for child in parent.children if child.type == ","]
    if item is None:
        last, trailing = parent.children[-2].end_byte, "," * (0 < len(items) == len(commas))
        closing = margin.removesuffix(unit) * (b"\n" not in source[last : parent.end_byte])
        edits = [(last, last, margin + f"{_dump(key)}: " * isinstance(key, str) + written + trailing + closing)]
        edits += [(each.end_byte, each.end_byte, ",") for each in items[-1:] if not trailing]
    elif value is None:
        ends_line = re.match(rb",?\s*\n", source[item.end_byte :])
        edits = [(len(source[: item.start_byte].rstrip()) if ends_line else item.start_byte, item.end_byte, "")]
        edits += [(comma.start_byte, comma.end_byte, "") for comma in commas[: items.index(item) + 1][-1:]]
    else:
        edits = [(node.start_byte, node.end_byte, written)]
    for start, end, new in sorted(edits, key=lambda edit: -edit[0]):
        source = source[:start] + new.encode() + source[end:]
    return source[1:-2].decode()
