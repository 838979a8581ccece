"""The cells of an Excel workbook, as the text that they display."""

import io
import os
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from itertools import groupby, islice
from typing import Any

import openpyxl  # type: ignore[import-untyped]
import xlrd  # type: ignore[import-untyped]

from viking_ray.formats.number_formats import format_number, format_text
from viking_ray.formats.outcome import CUT_SHORT, LOCKED, Unreadable

MAX_CELLS = 5_000_000
_EPOCH_1900, _EPOCH_1904 = datetime(1899, 12, 30), datetime(1904, 1, 1)
# Built-in formats that openpyxl lacks or misspells, by identifier. Most are East Asian dates and times.
_BUILTIN_FORMATS = {
    **dict.fromkeys([*range(27, 37), *range(50, 59)], "yyyy-mm-dd"),
    **dict.fromkeys([32, 33], "h:mm:ss"),
    44: '"$"#,##0.00;("$"#,##0.00);"$"-',
    47: "mm:ss.0",
}
_Sheets = Iterator[tuple[str, Iterator[list[str]]]]


def read_sheets(content: bytes) -> Iterator[tuple[str, list[list[str]]]]:
    """Each worksheet's name and rows. A sheet counts towards MAX_CELLS as its non-blank rows times its width."""
    cell_count = 0
    for name, sheet_rows in _read_xlsx(content) if content.startswith(b"PK") else _read_xls(content):
        rows, row_count, width = [], 0, 0
        for row in sheet_rows:
            while row and not row[-1]:
                row.pop()
            rows.append(row)
            row_count, width = row_count + bool(row), max(width, len(row))
            if cell_count + row_count * width > MAX_CELLS:
                raise Unreadable(f"is over the limit of {MAX_CELLS:,} cells. Split it")
        cell_count += row_count * width
        yield name, rows


def _read_xlsx(content: bytes) -> _Sheets:
    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
    book._date_formats = set()  # Keep serial numbers: openpyxl replaces one that is no valid date with an error.

    def format_cell(cell: Any) -> str:
        if cell.value is None:
            return ""
        try:
            code = _BUILTIN_FORMATS.get(cell.style_array.numFmtId) or cell.number_format
        except IndexError:  # The workbook does not define the cell's style.
            code = "General"
        return _format_value(cell.value, code or "General", book.epoch)

    with closing(book):
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some writers store wrong ones.
            yield sheet.title, (list(map(format_cell, row)) for row in _limit_empty_rows(sheet.rows))


def _limit_empty_rows(rows: Iterator[Any]) -> Iterator[Any]:
    """Shorten each run of absent rows, since one stray cell can be a million rows down."""
    for is_present, run in groupby(rows, bool):
        yield from islice(run, None if is_present else 3)


def _read_xls(content: bytes) -> _Sheets:
    with open(os.devnull, "w") as log:
        try:
            book = xlrd.open_workbook(file_contents=content, formatting_info=True, ragged_rows=True, logfile=log)
        except (xlrd.XLRDError, xlrd.compdoc.CompDocError) as error:
            raise Unreadable(LOCKED if "encrypted" in str(error) else CUT_SHORT) from None
    epoch = _EPOCH_1904 if book.datemode else _EPOCH_1900
    codes = {key: entry.format_str or _BUILTIN_FORMATS.get(key) for key, entry in book.format_map.items()}
    codes_by_style = {style.xf_index: codes.get(style.format_key) for style in book.xf_list}

    def format_cell(cell: Any) -> str:
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return xlrd.error_text_from_code.get(cell.value, "#N/A")
        value = bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value
        return _format_value(value, codes_by_style.get(cell.xf_index) or "General", epoch)

    for sheet in book.sheets():
        yield sheet.name, (list(map(format_cell, row)) for row in sheet.get_rows())


def _format_value(value: object, code: str, epoch: datetime) -> str:
    if isinstance(value, str):
        return format_text(value, code)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return format_number(value, code, epoch)
    return str(value).removesuffix(" 00:00:00")  # A date or time that the file stores in ISO 8601.
