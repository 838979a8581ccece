"""Jupyter notebooks: their prose, their code, and the start of what it printed."""

import re
import string
from collections.abc import Iterator

import msgspec

from viking_ray.formats.markup import fenced, joined
from viking_ray.formats.outcome import Converted

OUTPUT_CHARS = 1000
_NOISE = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]+|\x1b\[[\d;]*[a-zA-Z]")  # Inline pictures, and colours.
_TOKEN_CHARACTERS = string.ascii_letters + string.digits + "_-"
_Lines = str | list[str]


class _Data(msgspec.Struct):
    text: _Lines = msgspec.field(default="", name="text/plain")


class _Output(msgspec.Struct):
    text: _Lines = ""
    data: _Data = msgspec.field(default_factory=_Data)
    ename: str = ""
    evalue: str = ""


class _Cell(msgspec.Struct):
    cell_type: str
    source: _Lines = ""
    outputs: list[_Output] = []


class _Language(msgspec.Struct):
    name: str = ""


class _Metadata(msgspec.Struct):
    language_info: _Language = msgspec.field(default_factory=_Language)


class _Notebook(msgspec.Struct):
    cells: list[_Cell]
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


def read(text: str) -> Converted:
    try:
        notebook = msgspec.json.decode(text, type=_Notebook)
    except msgspec.DecodeError:
        return Converted(_NOISE.sub("", text), False)
    language = notebook.metadata.language_info.name
    return Converted(joined(block for cell in notebook.cells for block in _blocks(cell, language)), True)


def _blocks(cell: _Cell, language: str) -> Iterator[str]:
    source = _text(cell.source)
    yield source if cell.cell_type == "markdown" else fenced(source, language if cell.cell_type == "code" else "")
    outputs = (out.text or out.data.text or (out.ename and f"{out.ename}: {out.evalue}") for out in cell.outputs)
    printed = "\n".join(_text(output).rstrip() for output in outputs if output)
    yield fenced(_truncate_output(printed), "output")


def _truncate_output(output: str) -> str:
    """Drop a word that OUTPUT_CHARS would split, because the start of an access token is not detected and masked."""
    if len(output) <= OUTPUT_CHARS:
        return output
    return (output[: OUTPUT_CHARS + 1].rstrip(_TOKEN_CHARACTERS) or output)[:OUTPUT_CHARS] + "…"


def _text(lines: _Lines) -> str:
    return _NOISE.sub("", "".join(lines))
