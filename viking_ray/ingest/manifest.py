"""A table of sources, each with its destination and options.

A message names the line and the column but never quotes a cell, since any cell may hold a URL with a token.
"""

import difflib
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin

import pandas
import pyarrow.parquet

from viking_ray import requests, scratch, uris
from viking_ray.errors import InvalidArgument, Unavailable, VikingError
from viking_ray.ingest import addresses, sources, web
from viking_ray.ingest.buckets import Bucket
from viking_ray.parsing.text import text_of

_SPELLINGS = {
    "source": "source url uri path repo repository location src sourceurl sourcepath repourl repositoryurl",
    "to": "to destination dest target touri targeturi destinationuri",
    "ref": "ref branch commit revision gitref",
    "tags": "tags",
    "include": "include includes",
    "exclude": "exclude excludes",
    "ignore_dirs": "ignoredirs",
    "keep_generated": "keepgenerated",
    "confirm_removal": "confirmremoval",
    "processing_mode": "processingmode",
    "reason": "reason",
    "instruction": "instruction instructions",
}
_COLUMNS = {spelling: column for column, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_LISTS = ("tags", "include", "exclude", "ignore_dirs")
_FLAGS = ("keep_generated", "confirm_removal")
_TITLE_LINES = 50
_SPARE_CELLS = 16  # A row whose cells hold line breaks is wider than any one of its lines.

Rows = Iterator[tuple[str, dict[str, Any]]]  # Where each is, and its cells by column.


def read_manifest(path_or_url: str) -> list[requests.Add]:
    origin = addresses.origin_of(path_or_url)
    with addresses.discreet(path_or_url):
        content = _load(path_or_url)
        try:
            rows = ((where, _filled(row)) for where, row in _rows(content))
            adds = [_request(where, row, origin) for where, row in rows if row]
        except InvalidArgument as error:
            raise InvalidArgument(f"{origin}, {error}") from None
        if not adds:
            raise InvalidArgument(f"{origin} lists no sources. Add a row for each.")
    return adds


def _load(location: str) -> bytes:
    origin = addresses.origin_of(location)
    with scratch.file() as file:
        try:
            if addresses.scheme_of(location) in ("http", "https"):
                web.download(location, file, guarded=False)
                return file.read()
            if addresses.is_local(origin):
                return sources.existing(origin).read_bytes()
            if read := Bucket(location).top.read:
                return read()
        except IsADirectoryError:
            pass
        except OSError as error:
            raise Unavailable(f"{origin} cannot be read: {error.strerror or error}. Fix that, then retry.") from None
    raise InvalidArgument(f"{origin} is not a file. Give a manifest in CSV, JSONL or Parquet.")


def _rows(content: bytes) -> Rows:
    if content.startswith(b"PAR1"):
        return _parquet(content)
    if (text := text_of(content) if content else "") is None:
        raise InvalidArgument("as a whole: it is neither text nor Parquet. Save it as CSV.")
    text = re.sub(r"\A\s*```\w*$|^```\s*\Z", lambda fence: "\n" * fence[0].count("\n"), text, flags=re.M)
    return _jsonl(text) if re.match(r'(?:\s|\[|(?:#|//).*\n)*\{\s*"', text) else _csv(text)


def _parquet(content: bytes) -> Rows:
    try:
        table = pyarrow.parquet.ParquetFile(io.BytesIO(content)).read(use_threads=False)
    except (OSError, pyarrow.ArrowException):
        raise InvalidArgument("as a whole: it is damaged Parquet. Write it again.") from None
    columns = _columns("its columns", table.column_names)
    for number, row in enumerate(table.to_pylist(), 1):
        yield f"row {number}", dict(zip(columns, row.values(), strict=False))


def _jsonl(text: str) -> Rows:
    """Line by line, because a table reader would make the ref 1.10 into 1.1."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith(("#", "//")):
            row = None
            with suppress(ValueError):
                row = json.loads(line.rstrip(", "), parse_float=str, parse_int=str)
            if not isinstance(row, dict):
                raise InvalidArgument(f"line {number}: it is not a JSON object. Put one whole object on each line.")
            row = _filled(row)
            yield f"line {number}", dict(zip(_columns(f"line {number}", list(row)), row.values(), strict=True))


def _csv(text: str) -> Rows:
    lines = text.split("\n")
    # The header is the line that names the most columns. What is above it is a title, or Excel's sep= line.
    headers = [
        (len(known), -start, separator)
        for start, line in enumerate(lines[:_TITLE_LINES])
        for separator in "\t,;|"  # With one column they tie, and max() picks "|", which no URL holds.
        if "source" in (known := {_COLUMNS.get(_plain(cell)) for cell in line.split(separator)} - {None})
    ]
    if not headers:
        for number, line in enumerate(lines[:_TITLE_LINES], 1):
            if _COLUMNS.keys() & map(_plain, cells := re.split("[\t,;|]", line)):
                _columns(f"line {number}", cells)  # A typo is the likelier cause.
        raise InvalidArgument("line 1: no column is named source. Start with a header such as source,to,ref,tags.")
    _, start, separator = max(headers)
    lines, number = lines[-start:], 1 - start
    try:
        header, *rows = pandas.read_csv(
            io.StringIO("\n".join(lines)),
            sep=separator,
            names=range(max(line.count(separator) for line in lines) + _SPARE_CELLS),
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        ).values.tolist()
    except ValueError as error:
        number += int(row[1]) if (row := re.search(r"starting at row (\d+)", str(error))) else 0
        raise InvalidArgument(f'line {number}: a quote is never closed. Close it, or double it ("").') from None
    columns = _columns(f"line {number}", header)
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    for above, cells in zip([header, *rows], rows, strict=False):
        number += 1 + "".join(above).count("\n")
        if "".join(cells[width:]).strip():
            raise InvalidArgument(f"line {number}: it has more cells than the header. Quote a cell with {separator!r}.")
        if cells != header:  # Files that were joined repeat it.
            yield f"line {number}", dict(zip(columns, cells, strict=True))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _columns(where: str, names: list[str]) -> list[str]:
    """Each name's column, or "" for one of the user's own, such as notes."""
    columns: list[str] = []
    for name in map(_plain, names):
        column = _COLUMNS.get(name, "")
        if not column and (meant := _meant(name)):
            raise InvalidArgument(f"{where}: the column {name!r} is unknown. Name it {meant}, or something unlike it.")
        if column and column in columns:
            raise InvalidArgument(f"{where}: two columns give the {column}, one of them {name!r}. Remove one.")
        columns.append(column)
    return columns


def _meant(name: str) -> str:
    if name == "tag":
        return "tags (labels) or ref (a git tag)"
    swapped = [spelling for spelling in _COLUMNS if sorted(spelling) == sorted(name)]
    close = swapped or difflib.get_close_matches(name, _COLUMNS, n=1, cutoff=0.82)
    return _COLUMNS[close[0]] if close else ""


def _filled(row: dict[str, Any]) -> dict[str, Any]:
    cells = ((column, cell.strip() if isinstance(cell, str) else cell) for column, cell in row.items())
    return {column: cell for column, cell in cells if column and cell not in (None, "", []) and cell == cell}  # Or NaN.


def _request(where: str, row: dict[str, Any], manifest: str) -> requests.Add:
    for column, cell in row.items():
        if column in _LISTS:
            row[column] = _listed(cell) if isinstance(cell, str) else cell
        elif column not in _FLAGS and not isinstance(cell, str):  # As a number, 1.10 and 0123456 are already lost.
            raise InvalidArgument(f"{where}: the {column} is not text. Store the column as strings.")
    if "source" not in row:
        raise InvalidArgument(f"{where}: it has no source. Fill that in, or remove the row.")
    if "ref" in row:
        row["ref"] = re.sub(r'^="(.*)"$', r"\1", row["ref"])  # How a spreadsheet is made to keep leading zeros.
    try:
        uris.parse(row.get("to", uris.SCHEME))
    except VikingError:
        raise InvalidArgument(f"{where}: the destination is no URI. Write it as viking://resources/NAME.") from None
    try:
        return requests.Add.parse(row | {"path": _located(row["source"], manifest)})
    except InvalidArgument as error:
        raise InvalidArgument(f"{where}: {str(error).removeprefix('Invalid request. ')} Correct that cell.") from None


def _listed(cell: str) -> list[str]:
    if written := re.fullmatch(r"""\[\s*(['"].*['"])?\s*\]""", cell):  # A list, as pandas or JSON writes one.
        return [text for _, text in re.findall(r"""(['"])(.*?)\1""", written[1] or "")]
    return [part.strip() for part in re.split("[,;\n]", cell) if part.strip()]


def _located(source: str, manifest: str) -> str:
    if not addresses.is_local(source):
        return source
    if addresses.is_network_url(manifest):
        return urljoin(manifest, source)
    if os.path.isabs(source := os.path.expanduser(source)):
        return source
    scheme, marker, path = manifest.rpartition("://")
    beside = os.path.normpath(os.path.join(os.path.dirname(path), source))
    if not os.path.exists(beside):  # Perhaps typed on Windows.
        beside = os.path.normpath(beside.replace("\\", "/"))
    return scheme + marker + (beside.replace(os.sep, "/") if scheme else beside)
