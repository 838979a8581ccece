"""Word, PowerPoint and web pages, by `unstructured`, and Excel."""

import importlib
import io
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterable
from html import unescape
from itertools import groupby
from types import ModuleType
from typing import Any

from viking_ray.formats import markup, tables
from viking_ray.formats.outcome import CUT_SHORT, Converted, Unreadable, Unsupported
from viking_ray.limits import MIB

EXPANDED_BYTES = 512 * MIB
_NO_LANGUAGE = [""]  # Spares the time to detect one.
_DROPPED_TAGS = re.compile(r"(</?)(?:form|details|summary|figure|figcaption)(?=[\s>])", re.IGNORECASE)
_TITLE = re.compile(r"<title>([^<]*\w[^<]*)</title>", re.IGNORECASE)
_NUMBERED = re.compile(r"\d+[.)] ")
_Rows = list[list[str]]


def read_zip(content: bytes, named_as_office: bool) -> Converted:
    try:
        entries = zipfile.ZipFile(io.BytesIO(content)).infolist()
    except zipfile.BadZipFile:
        raise (Unreadable(CUT_SHORT) if named_as_office else Unsupported()) from None
    folders = {entry.filename.partition("/")[0] for entry in entries}
    readers = {"word": _read_document, "ppt": _read_slides, "xl": read_workbook}
    kinds = sorted(folders & readers.keys())
    if not kinds or "[Content_Types].xml" not in folders:
        raise Unsupported()
    if sum(entry.file_size for entry in entries) > EXPANDED_BYTES:
        raise Unreadable(f"expands to more than the limit of {EXPANDED_BYTES // MIB} MiB. Split it")
    return readers[kinds[0]](content)


def _read_document(content: bytes) -> Converted:
    partition = _partitioner("docx").partition_docx
    import docx
    from docx.oxml.ns import qn
    from lxml import etree

    from viking_ray.formats import word_notes

    # unstructured would skip tracked insertions, form fields and the like, and cut paragraphs where a page ends.
    document, saved = docx.Document(io.BytesIO(content)), io.BytesIO()
    wrappers = ("ins", "moveTo", "sdt", "sdtContent", "smartTag", "fldSimple", "lastRenderedPageBreak")
    etree.strip_tags(document.element, *(qn(f"w:{tag}") for tag in wrappers))
    word_notes.unwrap_text_boxes(document)
    notes = word_notes.extract_notes(document)
    document.save(saved)
    return Converted(markup.joined([_markdown(partition(file=saved, languages=_NO_LANGUAGE)), *notes]), True)


def _read_slides(content: bytes) -> Converted:
    elements = _partitioner("pptx").partition_pptx(
        file=io.BytesIO(content), include_page_breaks=False, include_slide_notes=True, languages=_NO_LANGUAGE
    )
    blocks = []
    for number, slide in groupby(elements, lambda element: element.metadata.page_number):
        title, body, notes = f"Slide {number}", [], ""
        for element in slide:
            if element.category == "Title" and not element.metadata.category_depth:
                title += f": {element.text}"
            elif element.category == "NarrativeText":  # With no tagger, nothing else is judged to be narrative.
                notes = f"Notes: {markup.plain(element.text)}"
            else:  # Bullets usually come from the layout, where unstructured does not look.
                if element.category == "Title":  # Its guess for any short line, one level too deep.
                    element.metadata.category_depth -= 1
                if element.category != "Table":
                    element.category = "ListItem"
                body.append(element)
        blocks += [markup.heading(1, title), _markdown(body), notes]
    return Converted(markup.joined(blocks), True)


def read_workbook(content: bytes) -> Converted:
    blocks = []
    for name, rows in _import_optional("viking_ray.formats.workbooks").read_sheets(content):
        if text := tables.records(rows, title_level=2):
            blocks += [markup.heading(1, name), text]
    return Converted(markup.joined(blocks), True)


def read_html(html: str, is_sheet: bool) -> Converted:
    # unstructured drops these tags with all that they hold, and some sites put the whole page in a form.
    elements = _partitioner("html").partition_html(text=_DROPPED_TAGS.sub(r"\1div", html), languages=_NO_LANGUAGE)
    if not (text := _markdown(elements, tables.records if is_sheet else markup.table)):
        return Converted(html, False)  # The shell of an application.
    if not text.startswith("# ") and (title := _TITLE.search(html, 0, 10_000)):
        text = markup.joined([markup.heading(1, unescape(title[1])), text])
    return Converted(text, True)


def _markdown(elements: Iterable[Any], table: Callable[[_Rows], str] = markup.table) -> str:
    blocks = []
    for listed, run in groupby(elements, lambda element: element.category == "ListItem"):
        group = list(run)
        blocks += [_list(group)] if listed else [_block(element, table) for element in group]
    return markup.joined(blocks)


def _list(items: list[Any]) -> str:
    depths = [item.metadata.category_depth or 0 for item in items]
    least = min(depths)
    return "\n".join(
        "    " * (depth - least) + ("" if _NUMBERED.match(item.text) else "- ") + " ".join(item.text.split())
        for depth, item in zip(depths, items, strict=True)
    )


def _block(element: Any, table: Callable[[_Rows], str]) -> str:
    if element.category == "Title":
        return markup.heading((element.metadata.category_depth or 0) + 1, element.text)
    if element.category == "CodeSnippet":
        return markup.fenced(element.text)
    if element.category == "Table" and element.metadata.text_as_html:
        caption, rows = _cells(element.metadata.text_as_html)
        return markup.joined([markup.plain(caption), table(rows) if any(rows) else ""])
    return markup.plain(element.text)


def _cells(html: str) -> tuple[str, _Rows]:
    """A table's caption and rows. A merged cell is repeated down its rows, and its other columns are left empty."""
    import lxml.html

    root, rows = lxml.html.fromstring(html), []
    below: dict[int, dict[int, str]] = {}  # What merged cells put in later rows, by row and column.
    for number, row in enumerate(root.iter("tr")):
        cells, column = below.pop(number, {}), 0
        for cell in row:
            while column in cells:
                column += 1
            text = " ".join(" ".join(cell.itertext()).split())
            span = dict.fromkeys(range(column, column + int(cell.get("colspan", 1))), "") | {column: text}
            cells |= span
            for later in range(1, int(cell.get("rowspan", 1))):
                below.setdefault(number + later, {}).update(span)
        rows.append([cells.get(column, "") for column in range(max(cells) + 1)] if any(cells.values()) else [])
    return root.findtext("caption", ""), rows


def _partitioner(kind: str) -> Any:
    """Import unstructured so that it neither reports its use nor downloads a spaCy model.

    The model only tells narrative from other text, which is all one in Markdown. So the module that loads it is
    replaced by one that finds no words. This happens only in a child process, never in the user's own.
    """
    os.environ["DO_NOT_TRACK"] = "true"
    tagger = ModuleType("unstructured.nlp.tokenize")
    vars(tagger).update(dict.fromkeys(["pos_tag", "sent_tokenize", "word_tokenize"], lambda text: []))
    sys.modules.setdefault(tagger.__name__, tagger)
    return _import_optional(f"unstructured.partition.{kind}")


def _import_optional(module_name: str) -> Any:
    """Import a module that needs the `documents` extra."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise Unreadable(
            f"needs {error.name}, which is not installed. Run `pip install '.[documents]'` in viking-ray's checkout"
        ) from None
