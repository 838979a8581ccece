"""Finding the tables in a sheet's rows, and the header of each.

A row after a blank row is compared, by the types of its cells, with the rows before and after it. It continues the
table, or is a new header. If neither is evident, it starts a table with no column names.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from statistics import median_high
from typing import Literal, NamedTuple

Row = list[str]  # With no trailing empty cells.
_Role = Literal["data", "header", "ambiguous"]

_SAMPLE_ROWS, _TITLE_ROWS, _LOOKAHEAD_ROWS = 100, 20, 5
_CELL_TYPE = re.compile(
    r"(?P<missing>|[-\u2013\u2014?.]+|n/?a|nan|null|none|tb[acd]|unknown|missing|pending|#[a-z/0]+[!?]?)"
    r"|(?P<year>(?:19|20)\d\d)"
    r"|(?P<date>\d{4}-\d\d(?:-\d\d.*)?|\d\d?[./]\d\d?[./]\d{2,4}|[a-z]{3,9}[- ]\d{2,4} \(stored: .*)"
    r"|(?P<number>[-+($€£¥₹ ]*\d[\d.,:/ -]*(?:e[-+]?\d+)?[%$€£¥₹)]*(?: [ap]m)?|.* \(stored: .*)"
    r"|(?P<code>.*[\d@].*)",
    re.IGNORECASE,
)
_NUMERIC_TYPES = {"year", "date", "number"}
_DIGIT = re.compile(r"\d")


class Table(NamedTuple):
    titles: list[Row]  # The rows above the header.
    names: Row
    body: list[Row]


def split_tables(sheet_rows: Iterable[Row]) -> Iterator[Table]:
    rows, gaps = _remove_blank_rows(sheet_rows)
    if not rows:
        return
    start, has_header, row_index = 0, True, 0  # `start` is the first row of the current table.
    profile = None
    for boundary in sorted(gaps | _find_label_rows(rows)):
        if boundary <= row_index:
            continue
        sample_size = min(boundary - start, _SAMPLE_ROWS)
        if profile is None or sample_size > profile.row_count * 1.5 or not profile.is_complete:
            profile = _Profile(rows[start : start + sample_size], has_header)
        if boundary not in gaps and (profile.is_single_column or profile.has_value_of(rows[boundary])):
            continue
        row_index = boundary  # Advances past titles, to the row that may be a header.
        while row_index < len(rows) and _count_values(rows[row_index]) < 2:
            row_index += 1
            if profile.is_single_column and (row_index in gaps or row_index == len(rows)):
                row_index = boundary
                break
        if row_index == len(rows):  # Notes, or a table of one column.
            role: _Role = "ambiguous" if boundary in gaps and profile.body else "data"
        else:
            role = _classify_row(profile, rows, row_index, gaps, boundary in gaps)
        if role != "data":
            table = _build_table(rows[start:boundary], has_header)
            if role == "header" and has_header and _is_preamble(table, rows[row_index]):
                table = Table(rows[start:boundary], [], [])
            yield table
            start, has_header, profile = boundary, role == "header", None
    yield _build_table(rows[start:], has_header)


def _remove_blank_rows(sheet_rows: Iterable[Row]) -> tuple[list[Row], set[int]]:
    """The other rows, and the indexes of those that follow a gap. The spacing of a double-spaced file is no gap."""
    rows: list[Row] = []
    blank_counts: dict[int, int] = {}
    for row in sheet_rows:
        if row:
            rows.append(row)
        elif rows:
            blank_counts[len(rows)] = blank_counts.get(len(rows), 0) + 1
    blank_counts.pop(len(rows), None)
    spacing = min(blank_counts.values(), default=0) if len(blank_counts) == len(rows) - 1 else 0
    return rows, {index for index, count in blank_counts.items() if count > spacing}


def _find_label_rows(rows: list[Row]) -> set[int]:
    """The indexes of rows without digits that follow a row with digits: a table may start there without a gap."""
    has_digits = [bool(_DIGIT.search("".join(row))) for row in rows]
    return {index for index, (previous, current) in enumerate(pairwise(has_digits), 1) if previous and not current}


def _build_table(rows: list[Row], has_header: bool) -> Table:
    if not has_header:
        return Table([], [], rows)
    index = _find_header(rows[:_SAMPLE_ROWS])
    if _get_cell_type(rows[index][0]) in _NUMERIC_TYPES:  # The data begins at once.
        return Table(rows[:index], [], rows[index:])
    return Table(rows[:index], rows[index], rows[index + 1 :])


def _find_header(rows: list[Row]) -> int:
    """The first row of the usual width, if it holds only labels. Failing that, the first that is more than a title."""
    indexes = [index for index, row in enumerate(rows) if _count_values(row) > 1]
    if len(indexes) < 2 or indexes[0] > _TITLE_ROWS:  # One column, perhaps with a comma in some value.
        return 0
    width = median_high(len(rows[index]) for index in indexes)
    index = next(index for index in indexes if len(rows[index]) >= width)
    has_numbers = any(_get_cell_type(cell) in _NUMERIC_TYPES for cell in rows[index])
    return indexes[0] if has_numbers and not _is_year_sequence(rows[index]) else index


def _is_preamble(table: Table, next_header: Row) -> bool:
    """Whether `table` may be key-value pairs that describe a wider table below it."""
    if _count_values(next_header) < 3 or len(table.body) > _TITLE_ROWS or _count_values(table.names) != 2:
        return False
    value_types = {_get_cell_type(row[-1]) for row in table.body}
    return len(table.body) < 2 or not (value_types <= {"number", "year", "missing"} or value_types == {"date"})


class _Profile:
    """The header and the column types of the first rows of a table."""

    def __init__(self, rows: list[Row], has_header: bool) -> None:
        _, self.names, self.body = _build_table(rows, has_header)
        self.row_count = len(rows)
        self.width = max(map(len, rows))
        self.is_single_column = all(_count_values(row) < 2 for row in rows)
        # Titles alone, or titles and a header, are not a table yet.
        self.is_complete = len(rows) > _TITLE_ROWS or sum(_count_values(row) > 1 for row in rows) > 1
        self.types = _collect_types(self.body)
        self.columns = self.types.keys() | {column for column, name in enumerate(self.names) if name}
        self.values = {pair for row in self.body for pair in enumerate(row) if pair[1]}

    def has_value_of(self, row: Row) -> bool:
        """Whether a cell of `row` repeats a value in the same column of the body."""
        return not self.values.isdisjoint(enumerate(row))


def _classify_row(profile: _Profile, rows: list[Row], index: int, gaps: set[int], follows_gap: bool) -> _Role:
    row = rows[index]
    is_list = profile.is_single_column and _count_values(row) < 2 and len(profile.body) > 1
    if not profile.is_complete and not is_list:
        return "data"
    types = {column: cell_type for column, cell in enumerate(row) if (cell_type := _get_cell_type(cell)) != "missing"}
    known_types = {column: profile.types.get(column, set()) for column in types}
    value_types = set(types.values())
    if "year" in value_types and _is_year_sequence(row) and {"year"} not in known_types.values():
        return "header" if index + 1 < len(rows) else "ambiguous"
    matching_types = {cell_type for column, cell_type in types.items() if cell_type in known_types[column]}
    if "number" in value_types or matching_types & _NUMERIC_TYPES:
        # No header has such values, but they may belong to a table that has no header.
        is_shifted = len(types.keys() - profile.columns) > len(types) / 2
        has_new_types = not matching_types & _NUMERIC_TYPES and any(
            known_types[column] == {"text"} for column in types if types[column] == "number"
        )
        return "ambiguous" if follows_gap and (is_shifted or has_new_types) else "data"

    end = next((end for end in range(index + 2, index + _LOOKAHEAD_ROWS) if end in gaps), index + _LOOKAHEAD_ROWS)
    next_rows = rows[index + 1 : end]
    next_types = _collect_types(next_rows)
    # Columns whose earlier values all have digits, and where this row has another type.
    conflicts = [
        column for column, known in known_types.items() if known and "text" not in known and types[column] not in known
    ]
    # Columns where this row has a label above values with digits, which the table so far does not explain.
    labelled = [
        column
        for column, following in next_types.items()
        if column in types
        and not following & {"text", types[column]}
        and types[column] != "year"
        and (column in conflicts or not following & known_types[column])
    ]
    has_known_value = profile.has_value_of(row)
    repeats_name = any(cell and cell == name for cell, name in zip(row, profile.names, strict=False))
    is_wider = len(row) > profile.width and any(len(next_row) == len(row) for next_row in next_rows)
    may_be_header = (
        bool(next_rows)
        and not has_known_value
        and len({row[column] for column in types}) == _count_values(row)
        and next_types.keys() - types.keys() <= {0}
    )
    if may_be_header and (repeats_name or is_wider):
        return "header"
    if not follows_gap:
        return "ambiguous" if may_be_header and len(conflicts) > 1 and labelled else "data"
    if may_be_header and labelled:
        # A remark in a numeric column is usually in lower case, unlike the names.
        is_remark = row[labelled[0]].islower() and not "".join(row).islower() and len(labelled) == 1
        return "ambiguous" if is_remark else "header"
    is_lone_row = index + 1 in gaps or not next_rows
    if is_lone_row or has_known_value or not may_be_header or "code" in matching_types:
        return "ambiguous" if conflicts and not is_lone_row and not has_known_value else "data"
    return "ambiguous"


def _collect_types(rows: list[Row]) -> dict[int, set[str]]:
    types: dict[int, set[str]] = {}
    for row in rows:
        for column, cell in enumerate(row):
            if (cell_type := _get_cell_type(cell)) != "missing":
                types.setdefault(column, set()).add(cell_type)
    return types


def _get_cell_type(cell: str) -> str:
    """The name of a group of _CELL_TYPE, or "text"."""
    match = _CELL_TYPE.fullmatch(cell[:100])
    return (match and match.lastgroup) or "text"


def _is_year_sequence(row: Row) -> bool:
    types = list(map(_get_cell_type, row))
    years = [int(cell) for cell, cell_type in zip(row, types, strict=True) if cell_type == "year"]
    return "number" not in types and {right - left for left, right in pairwise(years)} in ({1}, {-1})


def _count_values(row: Row) -> int:
    return len(row) - row.count("")
