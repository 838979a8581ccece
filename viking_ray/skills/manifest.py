"""SKILL.md: reading it, checking it against the Agent Skills specification, and making one from a dict."""

import json
import re
from typing import Any, NamedTuple

import yaml

from viking_ray import limits
from viking_ray.errors import SkillInvalid

Json = dict[str, Any]
NAME = re.compile(r"\w[\w.-]{0,63}")  # What can be stored. The specification allows less.
PLACEHOLDER = re.compile(r"\{\{ov_privacy:skill:([\w.-]{1,64}):([^{}\n]{1,200})\}\}")
FIELDS = ("name", "description", "license", "compatibility", "metadata", "allowed-tools", "tags")
BODY_LINES, ALIASES, NESTING = 500, 20, 20
_FRONT = re.compile(r"(\s*---[ \t]*\n)(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
_PLAIN_DESCRIPTION = re.compile(r"^description:[ \t]+(?![\s|>\"'])(.*(?:\n[ \t]+.*)*)", re.MULTILINE)
# To YAML, a placeholder's braces would open a mapping.
_HIDE, _SHOW = str.maketrans("{}", "\ue000\ue001"), str.maketrans("\ue000\ue001", "{}")


class Manifest(NamedTuple):
    name: str
    description: str
    tags: list[str]
    allowed_tools: list[str]
    body_lines: int
    errors: list[Json]
    warnings: list[Json]

    @property
    def causes(self) -> str:
        return " ".join(error["message"] for error in self.errors)


class _Loader(yaml.BaseLoader):
    """It makes only strings, lists and dicts, whatever tags there are. So `1.10` and `no` stay text."""

    aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.aliases > ALIASES:
            raise SkillInvalid(f"The front matter has more than {ALIASES} aliases. Write the values out.")
        return super().compose_node(parent, index)

    def fetch_flow_collection_start(self, token: Any) -> None:
        if self.flow_level >= NESTING:  # Each token costs the scanner a step for every open bracket.
            raise RecursionError
        super().fetch_flow_collection_start(token)


def parse(text: str, folder: str = "", strict: bool = False) -> Manifest:
    """Agents load skills that bend the specification, so unless `strict`, only what makes one unusable is an error."""
    try:
        fields, body = _split(text)
    except SkillInvalid as error:
        return Manifest("", "", [], [], 0, [{"rule": "front_matter", "message": str(error), "field": ""}], [])
    name, description, lines = _text(fields.get("name")), _text(fields.get("description")), len(body.splitlines())
    metadata, compatibility = fields.get("metadata") or {}, fields.get("compatibility", "-")
    errors: list[Json] = []
    warnings: list[Json] = []
    bent = errors if strict else warnings

    def check(into: list[Json], field: str, rule: str, holds: object, message: str) -> None:
        if not holds:
            into.append({"rule": f"{field}_{rule}", "message": f"The {field} {message}.", "field": field})

    check(errors, "name", "required", name, "is missing, or is not text. Give one, such as pdf-forms")
    check(errors, "description", "required", description, "is missing, or is not text. Say what it does, and when")
    if name:
        regular = name == name.lower() and re.fullmatch(r"[^\W_]+(-[^\W_]+)*", name[:65])
        usable = NAME.fullmatch(name) and len(name.encode()) <= limits.NAME_BYTES
        cure = "must be up to 64 small letters, digits and single hyphens, such as pdf-forms"
        check(bent if usable else errors, "name", "format", usable and regular, cure)
        check(bent, "name", "matches_folder", folder in ("", name), "is not that of its folder. Rename either")
    check(bent, "description", "length", len(description) <= 1024, "has over 1,024 characters. Shorten it")
    check(bent, "compatibility", "length", 0 < len(_text(compatibility)) <= 500, "must be 1 to 500 characters of text")
    flat = isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())
    check(bent, "metadata", "format", flat, "must map names to text")
    for field in (field for field in fields if field not in FIELDS):
        check(bent, _text(field), "unknown", False, "field is not in the specification. Move it under metadata")
    check(warnings, "body", "length", lines <= BODY_LINES, f"has over {BODY_LINES} lines. Move detail to other files")
    tools = _texts(fields.get("allowed-tools"), r"(?:\([^()]*\)|[^\s,])+")
    return Manifest(name, description, _texts(fields.get("tags"), "[^,]+"), tools, lines, errors, warnings)


def text_of_dict(data: Json, name: str = "") -> str:
    """Of {name, description, content}, or of an MCP tool's definition."""
    if (schema := data.get("inputSchema", data.get("input_schema"))) is not None:
        tool, arguments = _text(data.get("name")), json.dumps(schema, indent=2, ensure_ascii=False)
        about = _text(data.get("description")) or _text(data.get("title")) or tool
        usage = f"Call the MCP tool `{tool}`, with arguments of this schema:\n\n```json\n{arguments}\n```\n"
        words = re.findall(r"[^\W_]+", re.sub("(?<=[a-z0-9])(?=[A-Z])", "-", tool).lower())
        data = {"name": "-".join(words), "description": about, "content": f"# {tool}\n\n{usage}"}
    if not isinstance(content := data.get("content") or "", str):
        raise SkillInvalid("The content is not text. Give the instructions in Markdown.")
    fields, body = _split(content) if _FRONT.match(content) else ({"name": name}, "\n" + content)
    given = {key.replace("_", "-"): value for key, value in data.items() if value not in (None, "", [])}
    fields |= {field: given[field] for field in FIELDS if field in given}
    _check_size(json.dumps(fields, ensure_ascii=False))
    front = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=limits.SKILL_FRONT_CHARS)
    return f"---\n{front.translate(_SHOW)}---\n{body}"


def _split(text: str) -> tuple[Json, str]:
    if not (front := _FRONT.match(text)):
        raise SkillInvalid("There is no front matter. Begin with name and description, between two lines of ---.")
    _check_size(front[2])
    header = PLACEHOLDER.sub(lambda found: found[0].translate(_HIDE), front[2])
    # People paste no-break spaces, and leave a colon in a description unquoted.
    mended = header.replace("\xa0", " ")
    mended = _PLAIN_DESCRIPTION.sub(lambda found: "description: >-\n  " + " ".join(found[1].split()), mended)
    causes = []
    for attempt in (header, mended):
        try:
            if isinstance(fields := yaml.load(attempt, _Loader), dict):
                return fields, text[front.end() :]
            causes.append("it is not lines of `field: value`")
        except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a secret.
            line = front[1].count("\n") + 1 + (error.problem_mark.line if error.problem_mark else 0)
            causes.append(f"line {line}: {error.problem}")
        except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
            causes.append("it holds a control character, or is nested too deeply")
    raise SkillInvalid(f"The front matter is not valid YAML ({causes[0]}). Mend it, or quote the value.")


def _check_size(front: str) -> None:
    if len(front) > limits.SKILL_FRONT_CHARS:
        raise SkillInvalid(f"The front matter is over {limits.SKILL_FRONT_CHARS:,} characters. Move text to the body.")


def _text(value: object) -> str:
    return value.strip().translate(_SHOW).encode(errors="replace").decode() if isinstance(value, str) else ""


def _texts(value: object, item: str) -> list[str]:
    return list(filter(None, map(_text, value if isinstance(value, list) else re.findall(item, _text(value)))))
