"""The definitions and opening comment of source code, by tree-sitter."""

import importlib
import math
import re
import time
from collections import deque
from functools import cache

from tree_sitter import Language, Node, Parser

from viking_ray.parsing.outline import Outline, first_sentence, shorten

LANGUAGES = {
    suffix: language
    for language, suffixes in {
        "c": ".c",
        "cpp": ".h .cc .cpp .cxx .hh .hpp .cu",
        "go": ".go",
        "java": ".java",
        "javascript": ".js .jsx .mjs .cjs",
        "python": ".py .pyi",
        "rust": ".rs",
        "tsx": ".tsx",
        "typescript": ".ts .mts .cts",
    }.items()
    for suffix in suffixes.split()
}
LARGEST_BYTES = 2**20  # Larger source is generated, and a syntax tree takes about a hundred times its size.
_CHUNK = 256

# The grammars name their nodes alike, so three patterns serve them all.
_FUNCTION = re.compile(r"(generator_)?(function|method|constructor|macro)_(definition|declaration|item)|type_spec")
_TYPE = re.compile(
    r"(abstract_)?(class|interface|enum|record|struct|union|trait|impl|mod|namespace|type_alias)"
    r"_(definition|declaration|item|specifier)"
)
_WRAPPER = re.compile(
    r"decorated_definition|export_statement|(template|type|lexical)_declaration|linkage_specification|preproc_if(def)?"
    r"|type_definition|declaration_list"
)
_PREAMBLE = re.compile(r".*comment|attribute_item|decorator")
_BOILERPLATE = re.compile(r"copyright|licen[sc]e|spdx|coding[:=]|^#!|noqa|eslint|go:build", re.IGNORECASE)
_COMMENT_MARKS = re.compile(r"^[ \t]*(?:[rRuU]?[\"']{3}|/\*+|\*+/?|//+!?|#+)|[\"']{3}|\*/", re.MULTILINE)


@cache
def _grammar(language: str) -> Language:
    if language in ("typescript", "tsx"):
        return Language(getattr(importlib.import_module("tree_sitter_typescript"), f"language_{language}")())
    return Language(importlib.import_module(f"tree_sitter_{language}").language())


def _parse(source: bytes, language: str) -> Node | None:
    """Some input makes a lexer read the rest of the file again at every token. Counted reads end that the same way on
    every machine. Other input makes recovery from errors take minutes, which only the clock shows."""
    allowance: float = 2000 + 30 * len(source) // _CHUNK
    deadline = time.thread_time() + 0.5 + 5 * len(source) / LARGEST_BYTES

    def read(offset: int, _: object) -> bytes:
        nonlocal allowance
        allowance = allowance - 1 if time.thread_time() < deadline else 0
        return source[offset : offset + _CHUNK] if allowance > 0 else b""

    root = Parser(_grammar(language)).parse(read).root_node
    whole, allowance, deadline = allowance > 0, math.inf, math.inf  # A node reads its text this way too.
    return root if whole else None


def outline(source: bytes, language: str) -> Outline | None:
    """None if it is too large or too costly to parse."""
    if len(source) > LARGEST_BYTES or (root := _parse(source, language)) is None:
        return None
    found = Outline(smallest_passage=300)
    bodies = deque([root])
    while bodies:
        preamble: int | None = None  # Comments and attributes stay with what they describe.
        for node in bodies.popleft().named_children:
            line = node.start_point[0] if preamble is None else preamble
            preamble = line if _PREAMBLE.fullmatch(node.type) else None
            if definition := _definition(node):
                found.starts.add(line)
                found.names.append(_name(definition))
                if _TYPE.fullmatch(definition.type) and (body := definition.child_by_field_name("body")):
                    bodies.append(body)
            elif _WRAPPER.fullmatch(node.type):
                bodies.append(node)
    found.names = [name for name in found.names if name]
    public = [name for name in dict.fromkeys(found.names) if not name.startswith("_")] or found.names
    found.abstract = _opening_comment(root) or (shorten(f"Defines {', '.join(public[:8])}.") if public else "")
    return found


def _definition(node: Node, depth: int = 0) -> Node | None:
    """The definition that this node is, or that it merely decorates, exports or names."""
    if _FUNCTION.fullmatch(node.type) or _TYPE.fullmatch(node.type):
        return node
    if node.type == "variable_declarator" and (value := node.child_by_field_name("value")):
        return node if value.type in ("arrow_function", "function_expression") else None
    if depth < 3 and _WRAPPER.fullmatch(node.type) and not node.type.startswith(("preproc", "declaration_list")):
        return next(filter(None, (_definition(child, depth + 1) for child in node.named_children)), None)
    return None


def _name(node: Node) -> str:
    named = node.child_by_field_name("name")
    while not named and (inner := node.child_by_field_name("declarator")):  # C hides the name in its declarators.
        node = inner
    named = named or node.child_by_field_name("type") or (node if node.type.endswith("identifier") else None)
    return " ".join(_text(named).split())[:80] if named else ""


def _opening_comment(root: Node) -> str:
    blocks: list[str] = []
    last = -2
    for node in root.named_children[:60]:
        docstring = node.type == "expression_statement" and _text(node).lstrip("rRuU").startswith(('"""', "'''"))
        if not docstring and not node.type.endswith("comment"):
            break
        if not docstring and node.start_point[0] == last + 1:
            blocks[-1] += "\n" + _text(node).rstrip()
        else:
            blocks.append(_text(node).rstrip())
        last = node.start_point[0]
    for block in blocks:
        paragraph = re.split(r"\n[ \t\r]*\n", _COMMENT_MARKS.sub("", block[:2000]).strip())[0]
        if re.search(r"\w", paragraph) and not _BOILERPLATE.search(paragraph):
            return first_sentence(paragraph)
    return ""


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")
