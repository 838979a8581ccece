"""CSV files and sheets. Each row becomes a line that names its columns, so any passage or grep hit stands alone."""

import csv
import io
import re
from collections.abc import Iterable
from itertools import zip_longest

import clevercsv

from viking_ray.formats.markup import heading, joined, plain
from viking_ray.formats.outcome import Converted
from viking_ray.formats.table_detection import Table, split_tables
from viking_ray.limits import FILE_BYTES

_SEPARATOR_LINE = re.compile(r'\s*"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


def read(text: str) -> Converted:
    text = text.replace("\0", "")  # The padding of fixed-width exports.
    if declared := _SEPARATOR_LINE.match(text):
        separator, text = declared[1], text[declared.end() :]
    else:
        dialect = clevercsv.Detector().detect(text[:20_000], delimiters=[",", ";", "\t", "|"])
        separator = dialect.delimiter if dialect else ""
    csv.field_size_limit(FILE_BYTES)
    try:
        rows = list(csv.reader(io.StringIO(text), delimiter=separator or "\0", skipinitialspace=True, strict=True))
    except csv.Error:  # After a stray quote, nobody can tell which column a value is in.
        return Converted(text, False)
    return Converted(records(rows), True)


def records(cells: Iterable[Iterable[str]], title_level: int = 1) -> str:
    return joined(_render_table(table, title_level) for table in split_tables(map(_trimmed, cells)))


def _render_table(table: Table, title_level: int) -> str:
    above = [" ".join(filter(None, row)) for row in table.titles]
    blocks = [*(heading(title_level, title.removeprefix("# ")) for title in above[:1]), *map(plain, above[1:])]
    if table.names:
        blocks.append(f"Columns: {', '.join(filter(None, table.names))}")
    return joined([*blocks, "\n".join(_record(table.names, row) for row in table.body)])


def _trimmed(cells: Iterable[str]) -> list[str]:
    row = [cell.strip().replace("\n", " ") for cell in cells]
    while row and not row[-1]:
        row.pop()
    return row


def _record(names: list[str], row: list[str]) -> str:
    pairs = zip_longest(names[: len(row)], row)
    return "- " + " | ".join(f"{name}: {value}" if name else value for name, value in pairs if value)
