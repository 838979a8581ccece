"""Documents for tests, made by the libraries that people make them with."""

import io

import docx
import openpyxl
from fpdf import FPDF
from PIL import Image

PROSE = "The tide rises twice a day, and the harbour master writes down its height."


def saved(document, *options, **named):
    file = io.BytesIO()
    document.save(file, *options, **named)
    return file.getvalue()


def word(*paragraphs):
    document = docx.Document()
    for text in paragraphs:
        document.add_paragraph(text)
    return saved(document)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return saved(book)


def pdf(*pages, password=None):
    """A page is a list of pictures, of paragraphs, and of pairs of a font size and a paragraph."""
    document = FPDF()
    if password is not None:
        document.set_encryption("owner", password)
    for page in pages:
        document.add_page()
        for part in page:
            if isinstance(part, Image.Image):
                document.image(part, w=150)
            else:
                size, text = (11, part) if isinstance(part, str) else part
                document.set_font("helvetica", size=size)
                document.multi_cell(0, text=text, align="L")
                document.ln(6)
    return bytes(document.output())


def raw_pdf(drawing, forms=()):
    """One page. It and each form can draw the next form as /Next."""
    streams = [drawing, *forms]

    def resources(number):
        font = "/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>"
        return f"/Resources<<{font}/XObject<</Next {number + 1} 0 R>>>>"

    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R{resources(4)}>>",
        *(
            f"<</Subtype/Form/BBox[0 0 9 9]{resources(number)}/Length {len(stream)}>>\nstream\n{stream}\nendstream"
            for number, stream in enumerate(streams, 4)
        ),
    ]
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF\n".encode()


def endless_pdf():
    """Ten forms, each of which draws the next ten times. The last is slow to read, and leaves nothing in memory."""
    return raw_pdf("/Next Do", ["/Next Do " * 10] * 9 + ["q Q " * 10_000])
