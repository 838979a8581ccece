"""The parts of a Word document that `unstructured` skips: text boxes, footnotes, endnotes and comments."""

from typing import Any

from docx.opc.constants import RELATIONSHIP_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import qn
from lxml import etree

from viking_ray.formats import markup

_FALLBACK = "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback"
_TEXT_BOX = qn("w:txbxContent")
_SEPARATORS = {qn(f"w:{tag}"): " " for tag in ("p", "tab", "br", "cr")} | {qn("w:noBreakHyphen"): "-"}
# Each kind's element name, relationship type, heading and label prefix.
_NOTE_KINDS = [
    ("footnote", RELATIONSHIP_TYPE.FOOTNOTES, "Footnotes", ""),
    ("endnote", RELATIONSHIP_TYPE.ENDNOTES, "Endnotes", "endnote-"),
    ("comment", RELATIONSHIP_TYPE.COMMENTS, "Comments", "comment-"),
]


def unwrap_text_boxes(document: Any) -> None:
    """Move the content of each text box to after the paragraph that anchors it."""
    parts = [document.part, *_find_parts(document, RELATIONSHIP_TYPE.HEADER, RELATIONSHIP_TYPE.FOOTER)]
    for part in parts:
        _remove_hidden_content(part.element)
        for text_box in reversed(list(part.element.iter(_TEXT_BOX))):
            if (anchor := next(text_box.iterancestors(qn("w:p")), None)) is not None:
                for block in reversed(list(text_box)):
                    anchor.addnext(block)


def extract_notes(document: Any) -> list[str]:
    """Replace each reference in `document` with a Markdown footnote label, and return the definitions as blocks."""
    blocks = []
    for kind, relationship_type, title, prefix in _NOTE_KINDS:
        notes: dict[str, Any] = {}
        for part in _find_parts(document, relationship_type):
            root = parse_xml(part.blob)
            _remove_hidden_content(root)
            notes |= {note.get(qn("w:id")): note for note in root.iter(qn(f"w:{kind}"))}
        labels: dict[str, str] = {}
        for reference in list(document.element.iter(qn(f"w:{kind}Reference"))):
            if (note_id := reference.get(qn("w:id"))) in notes:
                label = labels.setdefault(note_id, f"[^{prefix}{len(labels) + 1}]")
                reference.addnext(text := reference.makeelement(qn("w:t")))
                text.text = label
        if kind == "comment":  # A reply, or a comment on a footnote, may have no reference in the body.
            for note_id in notes:
                labels.setdefault(note_id, f"[^{prefix}{len(labels) + 1}]")
        if labels:
            blocks.append(markup.heading(1, title))
            blocks += [f"{label}: {_extract_text(notes[note_id])}" for note_id, label in labels.items()]
    return blocks


def _find_parts(document: Any, *relationship_types: str) -> list[Any]:
    relationships = document.part.rels.values()
    return [entry.target_part for entry in relationships if entry.reltype in relationship_types]


def _remove_hidden_content(root: Any) -> None:
    """Remove tracked deletions, and the copy of each text box that Word stores for older readers."""
    etree.strip_elements(root, qn("w:del"), qn("w:moveFrom"))
    for fallback in list(root.iter(_FALLBACK)):
        if any(choice.find(f".//{_TEXT_BOX}") is not None for choice in fallback.itersiblings(preceding=True)):
            fallback.getparent().remove(fallback)


def _extract_text(note: Any) -> str:
    elements = note.iter(qn("w:t"), *_SEPARATORS)
    text = " ".join("".join(_SEPARATORS.get(element.tag) or element.text or "" for element in elements).split())
    author = note.get(qn("w:author"))
    return f"{author}: {text}" if author else text
