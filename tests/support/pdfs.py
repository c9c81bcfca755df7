"""PDFs whose text is known, drawn with reportlab."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil
from PIL import Image
from reportlab.lib.pagesizes import A4, LETTER
from reportlab.lib.utils import ImageReader, simpleSplit
from reportlab.pdfgen.canvas import Canvas

__all__ = ["A4", "LETTER"]

MARGIN = 72
Page = str | Image.Image | Callable[[Canvas], None]


def pdf(*pages: Page, size: tuple[float, float] = LETTER, password: str | None = None, font_size: int = 12) -> bytes:
    """Each page is text with a paragraph on each line, a picture that fills it like a scan, or a function that draws.

    The same arguments give the same bytes.
    """
    out = io.BytesIO()
    canvas = Canvas(out, pagesize=size, invariant=True, encrypt=password)
    for page in pages:
        if isinstance(page, str):
            write(canvas, page.splitlines(), size, font_size)
        elif isinstance(page, Image.Image):
            canvas.drawImage(ImageReader(page), 0, 0, *size)
        else:
            page(canvas)
        canvas.showPage()
    canvas.save()
    return out.getvalue()


def numbered(count: int, **options) -> bytes:
    """A PDF whose pages say "This is page 1." and so on."""
    return pdf(*(f"This is page {number + 1}." for number in range(count)), **options)


def write(canvas: Canvas, paragraphs: Sequence[str], size: tuple[float, float] = LETTER, font_size: int = 12) -> None:
    """Draw paragraphs from the top of the page, wrapped at the margins."""
    canvas.setFont("Helvetica", font_size)
    y = size[1] - MARGIN
    for paragraph in paragraphs:
        for line in simpleSplit(paragraph, "Helvetica", font_size, size[0] - 2 * MARGIN):
            canvas.drawString(MARGIN, y, line)
            y -= 1.25 * font_size
        y -= font_size


def by_hand(*pages: str, content: str = "") -> bytes:
    """A PDF with what reportlab cannot write. Each page is the entries of its dictionary, and draws `content`."""
    kids = " ".join(f"{4 + index} 0 R" for index in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        *(f"<< /Type /Page /Parent 2 0 R /Contents 3 0 R {entries} >>" for entries in pages),
    ]
    file = "%PDF-1.7\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    return f"{file}{table}trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(file)}\n%%EOF\n".encode()


def damaged() -> bytes:
    """The start of a PDF, as a download that broke off leaves it."""
    return numbered(1)[:200]


def without_pages() -> bytes:
    return by_hand()


def endless() -> bytes:
    """One page that opens at once, and has so many large shapes that drawing it outlasts any test."""
    return by_hand("/MediaBox [0 0 100 100]", content="0 0 m 100 0 l 50 100 l f " * 100_000)


def readers() -> set[psutil.Process]:
    """The children of this process in which PDFium runs."""
    found = set()
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            is_helper = child.cmdline()[-1:] == ["foveal.resources.process"]
            if is_helper and any("pdfium" in mapped.path for mapped in child.memory_maps()):
                found.add(child)
    return found
