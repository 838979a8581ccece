"""Each format, as people really save it."""

import io
import json
import zipfile
from datetime import datetime

import docx
import openpyxl
import pptx
import pytest
from docx.opc.constants import CONTENT_TYPE, RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from PIL import Image
from samples import PROSE, pdf, raw_pdf, saved, word, workbook

from viking_ray.formats.convert import Converted, Unreadable, Unsupported, convert, pictures, with_pages
from viking_ray.parsing import markdown, passages

CHINESE = "潮汐是海水在月球和太阳引力作用下产生的周期性涨落现象，每天两次。\n"
OLD_OFFICE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(504)


def text(name, content):
    return convert(name, content.encode() if isinstance(content, str) else content).text


def cut(converted):
    encoded = converted.encode()
    return [encoded[start:end].decode() for start, end, _, _ in passages.cut(encoded, markdown.outline(converted))]


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def opened(jpeg):
    return Image.open(io.BytesIO(jpeg), formats=["JPEG"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_text_is_the_same_in_any_encoding(encoding):
    assert convert("tides.txt", CHINESE.encode(encoding)) == Converted(CHINESE, False)
    assert CHINESE in text("tides.html", f"<html><body><p>{CHINESE}</p></body></html>".encode(encoding))


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("a.md", "# Tides\n\n<html> is a tag, and %PDF-1.4 a header.\n"),
        ("a.py", "print('\\u00e9')\n"),
        ("BMW", "BMW makes cars.\n"),
        ("row.html", "<tr><td>A fragment</td></tr>\n"),
        ("base.html", "<!DOCTYPE html><html><body><h1>Site</h1>{% block body %}{% endblock %}</body></html>"),
        ("index.html", '<!DOCTYPE html><html><body><div id="root"></div><script src="a.js"></script></body></html>'),
        ("package.json", '{\n    "version":   1.10,\n    "files": ["a", "b"]\n}\n'),
        ("broken.json", '{"name": "caf\\u00e9", ' + '"a": 1, ' * 50),
        ("broken.ipynb", '{"cells": ['),
        ("stray.csv", 'size,name\n1,"open\n2,closed\n'),
        ("empty.docx", ""),
    ],
)
def test_what_stays_as_it_is(name, source):
    assert convert(name, source.encode()) == Converted(source, False)


def test_word():
    document = docx.Document()
    document.add_heading("Tides", 1)
    document.add_paragraph("Short line")
    document.add_paragraph("# not a heading")
    document.add_heading("Kinds", 2)
    for style, item in [("List Bullet", "Spring"), ("List Bullet 2", "Equinox"), ("List Number", "Neap")]:
        document.add_paragraph(item, style)
    table = document.add_table(3, 2)
    table.cell(1, 0).merge(table.cell(2, 0))
    for place, value in {(0, 0): "Port", (0, 1): "Höhe", (1, 0): "Brest", (1, 1): "6|7", (2, 1): "007"}.items():
        table.cell(*place).text = value
    assert convert("TIDES.DOCX", saved(document)) == Converted(
        "# Tides\n\nShort line\n\n\\# not a heading\n\n## Kinds\n\n- Spring\n    - Equinox\n1. Neap\n\n"
        "| Port | Höhe |\n| --- | --- |\n| Brest | 6\\|7 |\n| Brest | 007 |\n",
        True,
    )


def test_word_reads_as_with_its_changes_accepted():
    document = docx.Document()
    paragraph = document.add_paragraph("Pay ")._p
    for tag, inner in [
        ("del", "<w:r><w:delText>ten</w:delText></w:r>"),
        ("ins", "<w:r><w:t>twenty</w:t></w:r>"),
        ("r", '<w:lastRenderedPageBreak/><w:t xml:space="preserve"> to </w:t>'),
        ("sdt", "<w:sdtPr/><w:sdtContent><w:r><w:t>Ada</w:t></w:r></w:sdtContent>"),
    ]:
        paragraph.append(parse_xml(f"<w:{tag} {nsdecls('w')}>{inner}</w:{tag}>"))
    assert text("contract", saved(document)) == "Pay twenty to Ada\n"


def build_paragraph(content):
    return f'<w:p><w:r><w:t xml:space="preserve">{content}</w:t></w:r></w:p>'


def append_xml(paragraph, xml):
    namespaces = (
        f'{nsdecls("w", "wp")} xmlns:v="urn:schemas-microsoft-com:vml" '
        'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
    )
    paragraph._p.extend(list(parse_xml(f"<w:p {namespaces}>{xml}</w:p>")))


def add_notes(document, kind, notes):
    entries = "".join(f'<w:{kind} w:id="{note_id}">{xml}</w:{kind}>' for note_id, xml in notes.items())
    xml = f"<w:{kind}s {nsdecls('w')}>{entries}</w:{kind}s>"
    content_type = getattr(CONTENT_TYPE, f"WML_{kind.upper()}S")
    part = Part(PackURI(f"/word/{kind}s.xml"), content_type, xml.encode(), document.part.package)
    document.part.relate_to(part, getattr(RELATIONSHIP_TYPE, f"{kind.upper()}S"))


def test_word_keeps_footnotes_endnotes_and_comments():
    document = docx.Document()
    edited = "<w:p><w:del><w:r><w:delText>Gross</w:delText></w:r></w:del><w:ins><w:r><w:t>Net</w:t></w:r></w:ins></w:p>"
    footnotes = {0: "<w:p/>", 2: build_paragraph("In metres."), 3: build_paragraph("Deleted.")}
    add_notes(document, "footnote", footnotes | {7: edited + build_paragraph("of tax.")})
    add_notes(document, "endnote", {2: build_paragraph("Almanac, 2024.")})
    paragraph = document.add_paragraph("The fee is 120")
    document.add_comment(paragraph.runs, "Too high?", author="Ada")
    append_xml(paragraph, '<w:r><w:footnoteReference w:id="7"/><w:endnoteReference w:id="2"/></w:r>')
    append_xml(paragraph, '<w:del><w:r><w:footnoteReference w:id="3"/></w:r></w:del>')
    cell = document.add_table(1, 1).cell(0, 0)
    append_xml(cell.paragraphs[0], '<w:r><w:t>Height</w:t><w:footnoteReference w:id="2"/></w:r>')
    assert text("a.docx", saved(document)) == (
        "The fee is 120[^comment-1][^1][^endnote-1]\n\n| Height[^2] |\n| --- |\n\n"
        "# Footnotes\n\n[^1]: Net of tax.\n\n[^2]: In metres.\n\n# Endnotes\n\n[^endnote-1]: Almanac, 2024.\n\n"
        "# Comments\n\n[^comment-1]: Ada: Too high?\n"
    )


def test_word_keeps_each_text_box_once():
    def build_box(content, tag="wp:anchor"):
        return f"<w:drawing><{tag}><w:txbxContent>{build_paragraph(content)}</w:txbxContent></{tag}></w:drawing>"

    document = docx.Document()
    legacy = f"<w:pict><v:textbox><w:txbxContent>{build_paragraph('Floating')}</w:txbxContent></v:textbox></w:pict>"
    choices = f"<mc:Choice>{build_box('Floating')}</mc:Choice><mc:Fallback>{legacy}</mc:Fallback>"
    paragraph = document.add_paragraph("Anchor")
    append_xml(paragraph, f"<w:r><mc:AlternateContent>{choices}</mc:AlternateContent></w:r>")
    append_xml(paragraph, f"<w:r>{build_box('Inline', 'wp:inline')}</w:r><w:del><w:r>{build_box('Old')}</w:r></w:del>")
    append_xml(document.add_table(1, 1).cell(0, 0).paragraphs[0], f"<w:r>{build_box('In a cell')}</w:r>")
    append_xml(document.sections[0].header.paragraphs[0], f"<w:r>{build_box('Letterhead')}</w:r>")
    assert text("a.docx", saved(document)) == "Letterhead\n\nAnchor\n\nFloating\n\nInline\n\n| In a cell |\n| --- |\n"


def test_a_repeated_heading_keeps_each_section():
    document = docx.Document()
    for number in range(40):
        document.add_heading("Notes", 2)
        document.add_paragraph(f"word{number}")
    assert cut(text("notes.docx", saved(document))) == [f"## Notes\n\nword{number}" for number in range(40)]


def test_powerpoint():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[1])
    slide.shapes.title.text = "Tides"
    slide.placeholders[1].text = f"Spring\nEquinox\n{PROSE}"
    slide.placeholders[1].text_frame.paragraphs[1].level = 1
    slide.notes_slide.notes_text_frame.text = "Mention the moon."
    table = deck.slides.add_slide(deck.slide_layouts[6]).shapes.add_table(2, 1, 0, 0, 99, 99).table
    table.cell(0, 0).text, table.cell(1, 0).text = "Port", "Brest"
    assert text("deck.pptx", saved(deck)) == (
        f"# Slide 1: Tides\n\n- Spring\n    - Equinox\n- {PROSE}\n\nNotes: Mention the moon.\n\n"
        "# Slide 2\n\n| Port |\n| --- |\n| Brest |\n"
    )


def test_excel():
    ports = [
        [None, "Ports of 2024"],
        [],
        [None, "Code", "Height", "Day", 2024],
        [None, "007", 3.14159265358, datetime(2024, 3, 1), 12345678901],
        [],
        [None, "NA", 0.1 + 0.2, None, None],
    ]
    assert text("ports.xlsx", workbook(Ports=ports, Empty=[], Crew=[["007"], ["1.50"]])) == (
        "# Ports\n\n## Ports of 2024\n\nColumns: Code, Height, Day, 2024\n\n"
        "- Code: 007 | Height: 3.14159265358 | Day: 2024-03-01 | 2024: 12345678901\n- Code: NA | Height: 0.3\n\n"
        "# Crew\n\n- 007\n- 1.50\n"
    )


ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
PHONE = "[<=9999999]###-####;(###) ###-####"


@pytest.mark.parametrize(
    ("value", "code", "expected"),
    [
        (0.15, "0%", "15%"),
        (0.07, "0.0%", "7.0%"),
        (0.333, "0%", "33% (stored: 0.333)"),
        (5, '0"%"', "5%"),
        (7, "00000", "00007"),
        (2134, "00000-0000", "00000-2134"),
        (42, '"INV-"0000', "INV-0042"),
        (5551234567, PHONE, "(555) 123-4567"),
        (1234567, PHONE, "123-4567"),
        (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
        (-5, '"$"0', "-$5"),
        (-1234.5, ACCOUNTING, "$(1,234.50)"),
        (0, ACCOUNTING, "$-"),
        (-5, "0.0;[Red]0.0", "-5.0"),
        (-5, "0.0_);[Red]#,##0.00", "-5.00"),
        (2.675, "0.00", "2.68 (stored: 2.675)"),
        (0.1 + 0.2, "0.00", "0.30"),
        (1234567, '0.0,,"M"', "1.2M (stored: 1234567)"),
        (12300, "0.00E+00", "1.23E+04"),
        (1.5, "# ?/?", "1 1/2"),
        (0.5, "# ?/8", "4/8"),
        (5, 'General" kg"', "5 kg"),
        (1, '"Yes";;"No"', "Yes (stored: 1)"),
        (5, ";;;", "5"),
        (5, "@", "5"),
        ("17", '"No. "@', "No. 17"),
        (True, "General", "TRUE"),
        ("#DIV/0!", "0%", "#DIV/0!"),
        (0.5625, "h:mm AM/PM", "1:30 PM"),
        (0.5626157407407407, "hh:mm", "13:30 (stored: 13:30:10)"),
        (1.5, "[h]:mm", "36:00"),
        (83.4 / 86400, "mm:ss.0", "01:23.4"),
        (45352.5, "h:mm", "12:00 (stored: 2024-03-01 12:00:00)"),
        (45352, "mmm-yy", "Mar-24 (stored: 2024-03-01)"),
        (45352.5, "m/d/yy", "2024-03-01 12:00:00"),
        (10**9, "yyyy-mm-dd", "1000000000"),
    ],
)
def test_excel_applies_number_formats(value, code, expected):
    book = openpyxl.Workbook()
    book.active.append(["Name", "Value"])
    book.active.append(["a", value])
    book.active["B2"].number_format = code
    assert text("a.xlsx", saved(book)).splitlines()[-1] == f"- Name: a | Value: {expected}"


STAFF = "Employee,Salary\nAnn,100\nBob,200\n"
CITIES = "Name,City\nAnn,Paris\nBob,Rome\n"


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        # A new header.
        (STAFF + "\nProduct,Units\nWidget,7", "- Product: Widget | Units: 7"),
        (STAFF + "\nStock\n\nProduct,Units\n\nWidget,7", "- Product: Widget | Units: 7"),
        (STAFF + "\nRegion,2029,2030\nNorth,1,2", "- Region: North | 2029: 1 | 2030: 2"),
        (STAFF + "\nRegion,Q1\nNorth,15%", "- Region: North | Q1: 15%"),
        (STAFF + "Employee,Bonus\nAnn,5", "- Employee: Ann | Bonus: 5"),
        (CITIES + "\nProduct,Units\nWidget,7", "- Product: Widget | Units: 7"),
        (CITIES + "\nName,Team\nAnn,Core", "- Name: Ann | Team: Core"),
        ("By,Ada\nYear,2024\n\nPort,Height,Tide\nBrest,6,high", "- Port: Brest | Height: 6 | Tide: high"),
        # One table with a blank row.
        (STAFF + "\nCy,300\nDi,400", "- Employee: Di | Salary: 400"),
        (STAFF + "\nCy,n/a\nDi,400", "- Employee: Di | Salary: 400"),
        (STAFF + "\nContractors\nCy,300\nDi,400", "- Employee: Di | Salary: 400"),
        (STAFF + "Cy,Absent\nDi,400", "- Employee: Di | Salary: 400"),
        (CITIES + "\nCy,Paris\nDi,Oslo", "- Name: Di | City: Oslo"),
        (CITIES + "\nDi,Oslo", "- Name: Di | City: Oslo"),
        ("Name,City\n\nAnn,Paris\nDi,Oslo", "- Name: Di | City: Oslo"),
        (CITIES.replace("\n", "\n\n") + "Cy,Bonn\n\nDi,Oslo", "- Name: Di | City: Oslo"),
        # Ambiguous.
        (CITIES + "\nProduct,Colour\nWidget,Red", "- Widget | Red"),
        (STAFF + "\nCy,on leave\nDi,400", "- Di | 400"),
        (STAFF + "\nProduct,2024\nWidget,7", "- Widget | 7"),
        (STAFF + "\n,,1,2\nCy,,3,4", "- Cy | 3 | 4"),
        (CITIES + "\nWidget,7\nBolt,8", "- Bolt | 8"),
        (STAFF + "\nSource: payroll", "- Source: payroll"),
    ],
)
def test_a_row_has_only_the_column_names_of_its_own_table(name, source, expected):
    rows = [line.split(",") for line in source.split("\n")]
    assert text(name, source if name == "a.csv" else workbook(Sheet=rows)).splitlines()[-1] == expected


def test_a_table_above_a_wider_and_longer_table_keeps_its_header():
    assert text("a.csv", STAFF + "\nStock\nPart,Units,Bin\n" + "Bolt,7,A\n" * 4) == (
        "Columns: Employee, Salary\n\n- Employee: Ann | Salary: 100\n- Employee: Bob | Salary: 200\n\n"
        "# Stock\n\nColumns: Part, Units, Bin\n\n" + "- Part: Bolt | Units: 7 | Bin: A\n" * 4
    )


@pytest.mark.parametrize("name", ["page.HTM", "page"])
def test_a_web_page(name):
    page = """<!doctype html><title>Tides &amp; ports</title><style>p {color: red}</style><nav>Home</nav><form>
        <h2>Kinds</h2><ul><li>Spring<ul><li>Equinox</li></ul></li></ul><script>track({{}})</script>
        <details><summary>Why?</summary>The <b>moon</b>.</details><pre># {{ code }}\n  more</pre>
        <table><caption>Heights</caption><tr><th>Port<th>m<tr><td>Brest<td>6.10</table></form>"""
    assert text(name, page) == (
        "# Tides & ports\n\n## Kinds\n\n- Spring\n    - Equinox\n\nWhy?\n\nThe moon.\n\n```\n# {{ code }}\n  more\n```"
        "\n\nHeights\n\n| Port | m |\n| --- | --- |\n| Brest | 6.10 |\n"
    )


ROWS = [["code", "town", "price"], ["007", "Besançon, Doubs", "1.50"], ["NA", "Orléans à l'été", "1e3"]]
RECORDS = (
    "Columns: code, town, price\n\n"
    "- code: 007 | town: Besançon, Doubs | price: 1.50\n- code: NA | town: Orléans à l'été | price: 1e3\n"
)


def separated(separator, newline="\n"):
    return "".join(separator.join(f'"{c}"' if separator in c else c for c in row) + newline for row in ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", separated(",")),
        ("a.CSV", separated(";", "\r\n").encode("cp1252")),
        ("a.csv", separated(",").replace("1.50", "1.50\0")),
        ("a.tsv", separated("\t")),
        ("a.csv", "sep=|\n" + separated("|")),
        ("a.csv", "\n,,\n" + separated(",", ",\n\n,,\n")),
        ("a.xls", separated("\t", "\r\n").encode("utf-16")),
        ("a.xls", "<table>" + "".join("<tr><td>" + "<td>".join(row) for row in ROWS) + "</table>"),
    ],
)
def test_a_table_is_the_same_however_it_was_saved(name, content):
    assert text(name, content) == RECORDS


def test_a_title_above_the_header_stays_a_title():
    assert (
        text("a.csv", "Prices, in euros\nBy;Ada\n\n" + separated(";")) == f"# Prices, in euros\n\nBy Ada\n\n{RECORDS}"
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('a,b\n1\n2,"x\ny",extra\n3,z\n', "Columns: a, b\n\n- a: 1\n- a: 2 | b: x y | extra\n- a: 3 | b: z\n"),
        ("a,b\n1,x,y\n2,x,z\n", "Columns: a, b\n\n- a: 1 | b: x | y\n- a: 2 | b: x | z\n"),
        ("1,Ada\n2,Bob\n", "- 1 | Ada\n- 2 | Bob\n"),
        ("name\nAda Lovelace\n", "Columns: name\n\n- name: Ada Lovelace\n"),
        ("url\n/a|b\n/c\n", "Columns: url\n\n- url: /a | b\n- url: /c\n"),
        ("a,b\n", "Columns: a, b\n"),
        (",,\n", ""),
    ],
)
def test_an_uneven_table_loses_nothing(source, expected):
    assert text("a.csv", source) == expected


def test_every_passage_of_a_long_table_names_its_columns():
    found = cut(text("a.csv", "port,height\n" + "".join(f"port {n},{n}.0\n" for n in range(500))))
    assert len(found) > 10 and all(passage.startswith("- port: port ") for passage in found[1:])


def test_json_on_one_line_is_indented_and_keeps_its_numbers():
    source = f'{{"n":[1.10,1E400,12345678901234567890123],"text":"{"a" * 200}"}}'
    assert text("a.json", source) == (
        f'{{\n  "n": [\n    1.10,\n    1E400,\n    12345678901234567890123\n  ],\n  "text": "{"a" * 200}"\n}}\n'
    )


def test_json_escapes_become_letters():
    record = {"name": "潮汐 🌊", "path": "C:\\users\\u00e9", "bell": "\a"}
    assert text("a.json", json.dumps(record, indent=4)) == json.dumps(record, indent=4, ensure_ascii=False)
    readable = json.dumps(record, ensure_ascii=False)
    assert text("a.jsonl", f"{json.dumps(record)}\n" * 2 + '{"cut') == f"{readable}\n" * 2 + '{"cut'


def test_a_notebook():
    outputs = [
        {"output_type": "stream", "text": ["\x1b[1m6.1\x1b[0m\n"]},
        {"output_type": "display_data", "data": {"image/png": "iVBORw0KGgo=", "text/plain": "<Figure>"}},
        {"output_type": "error", "ename": "KeyError", "evalue": "'port'", "traceback": ["long"]},
    ]
    cells = [
        {"cell_type": "markdown", "source": ["# Tides\n", "![plot](data:image/png;base64,iVBORw0KGgo=)"]},
        {"cell_type": "code", "source": "# Height\nplot()", "outputs": outputs},
        {"cell_type": "code", "source": "'```'", "outputs": [{"output_type": "stream", "text": "x" * 5000}]},
    ]
    assert text("a.ipynb", json.dumps({"cells": cells, "metadata": {"language_info": {"name": "python"}}})) == (
        "# Tides\n![plot]()\n\n```python\n# Height\nplot()\n```\n\n```output\n6.1\n<Figure>\nKeyError: 'port'\n```\n\n"
        f"````python\n'```'\n````\n\n```output\n{'x' * 1000}…\n```\n"
    )


@pytest.mark.parametrize(("name", "password"), [("a.pdf", None), ("download", None), ("no-printing.PDF", "")])
def test_a_pdf_has_headings_and_pages(name, password):
    pages = [(24, "Tides"), PROSE, "Café"], [], [(16, "Spring\ntides"), PROSE, "# rm\n<!-- page 9 -->"]
    assert convert(name, pdf(*pages, password=password)) == Converted(
        f"<!-- page 1 -->\n# Tides\n\n{PROSE}\n\nCafé\n\n<!-- page 2 -->\n\n"
        f"<!-- page 3 -->\n## Spring tides\n\n{PROSE}\n\n\\# rm\n <!-- page 9 -->\n",
        True,
    )


def test_a_pdf_with_scaled_type_and_a_broken_word():
    lines = [(20, 700, "Tides"), (10, 660, "Ask the har-"), (10, 648, "bour master.")]
    drawing = " ".join(f"BT /F 1 Tf {size} 0 0 {size} 50 {y} Tm ({line}) Tj ET" for size, y, line in lines)
    assert text("a.pdf", raw_pdf(drawing)) == "<!-- page 1 -->\n# Tides\n\nAsk the harbour master.\n"


def test_scanned_pages_go_to_a_vision_model_and_come_back_in_place():
    scan, logo = Image.new("RGB", (800, 1000), "red"), Image.new("RGB", (60, 20))
    content = pdf([scan], [PROSE], ["Scanned", scan], ["The end", logo])
    converted = convert("a.pdf", content)
    found = {number: opened(jpeg) for number, jpeg in pictures(content, converted.media)}
    assert (converted.media, list(found), found[1].height) == ("scan", [1, 3], 1600)
    assert found[1].getpixel((400, 400)) == pytest.approx((255, 0, 0), abs=5)
    assert with_pages(converted.text, {3: "Three\n", 1: "One"}) == (
        f"<!-- page 1 -->\nOne\n\n<!-- page 2 -->\n{PROSE}\n\n<!-- page 3 -->\nScanned\n\nThree\n\n"
        "<!-- page 4 -->\nThe end\n"
    )


def test_a_scan_has_no_text_of_its_own():
    page = Image.new("1", (80, 100))
    for content in (pdf([page], [page]), saved(page, "TIFF", save_all=True, append_images=[page])):
        assert convert("fax", content) == Converted("", True, "scan")
        assert [number for number, _ in pictures(content, "scan")] == [1, 2]
    assert with_pages("", {2: "Two"}) == "<!-- page 1 -->\n\n<!-- page 2 -->\nTwo\n"


def test_a_photograph_is_turned_upright_and_made_small():
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was on its side.
    ((number, jpeg),) = pictures(saved(Image.new("RGB", (3200, 1600)), "JPEG", exif=exif), "image")
    assert (number, opened(jpeg).size) == (0, (800, 1600))


@pytest.mark.parametrize(
    ("kind", "mode", "colour", "grey"),
    [
        ("PNG", "RGBA", (0, 0, 0, 0), 255),
        ("PNG", "I;16", 2**15, 128),
        ("JPEG", "CMYK", (0, 0, 0, 255), 0),
        *((kind, "L", 90, 90) for kind in ("GIF", "WEBP", "BMP", "TIFF")),
    ],
)
def test_an_image_looks_as_it_would_on_paper(kind, mode, colour, grey):
    content = saved(Image.new(mode, (8, 8), colour), kind)
    assert convert("picture", content) == Converted("", True, "image")
    assert opened(pictures(content, "image")[0][1]).getpixel((4, 4)) == pytest.approx((grey,) * 3, abs=3)


REFUSED = {
    "locked.pdf": (pdf([PROSE], password="secret"), "is protected by a password. Save a copy without one"),
    "half.pdf": (pdf([PROSE])[:-200], "is cut short"),
    "hollow.pdf": (b"%PDF-1.7\n%%EOF", "is cut short or damaged"),
    "book.pdf": (pdf(*[[Image.new("1", (8, 8))]] * 301), "has 301 scanned pages, over the limit of 300"),
    "half.docx": (word(PROSE)[:9000], "is cut short"),
    "hollow.docx": (zipped({"[Content_Types].xml": "<", "word/document.xml": ""}), "cannot be parsed .* new copy"),
    "locked.xlsx": (OLD_OFFICE + "EncryptedPackage".encode("utf-16-le"), "is protected by a password"),
    "old.doc": (OLD_OFFICE, "old Office format. Save it as .docx"),
    "old.PPT": (OLD_OFFICE, "old Office format"),
    "really-rtf.doc": (b"{\\rtf1 Tides}", "old Office format"),
    "half.png": (b"\x89PNG\r\n\x1a\n\0\0", "is cut short"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_reason(name):
    content, reason = REFUSED[name]
    with pytest.raises(Unreadable, match=reason):
        convert(name, content)


@pytest.mark.parametrize(
    "content", [b"\x7fELF" + bytes(range(256)), zipped({"word/list.txt": "a"}), OLD_OFFICE], ids=["elf", "zip", "ole"]
)
def test_other_formats_are_unsupported(content):
    with pytest.raises(Unsupported, match="is not text, or a format that can be read"):
        convert("a.bin", content)
