"""The calls to PDFium. They run only in a `PdfReader`'s child process."""

import math
import os
from pathlib import Path

import pypdfium2
from pypdfium2 import raw

from foveal.media.pdf.errors import PdfError, PdfLocked
from foveal.media.pdf.text import clean_text

MAX_TEXT_CHARACTERS = 2**15  # For a page.
_LOADS_PER_OPENING = 32  # PDFium keeps every font and picture that it has parsed until the document is closed.
_WHITE = (255, 255, 255, 255)


class Pdfium:
    """Holds one open document. Pages are counted from 1."""

    def __init__(self) -> None:
        self._document: pypdfium2.PdfDocument | None = None
        self._source: bytes | Path = b""  # PDFium reads from these bytes for as long as the document is open.
        self._password = ""
        self._loads = 0

    def open(self, source: bytes | Path, password: str) -> None:
        if self._document is not None:
            self._document.close()
        self._document = None
        self._source = source
        self._password = password
        self._loads = 0
        self._document = _load(source, password)

    def count(self) -> int:
        assert self._document is not None
        return len(self._document)

    def size(self, number: int) -> tuple[float, float]:
        """This does not parse the page's content."""
        assert self._document is not None
        self._check_number(number)
        try:
            width, height = self._document.get_page_size(number - 1)
        except pypdfium2.PdfiumError:
            raise _damaged(number) from None
        if not (0 < width < math.inf and 0 < height < math.inf):
            raise _damaged(number)
        return width, height

    def sizes(self) -> list[tuple[float, float]]:
        return [self.size(number + 1) for number in range(self.count())]

    def draw(self, number: int, width: int, height: int) -> bytes:
        """RGB rows. pypdfium2's `render` takes only a scale, and its rounding can add a pixel to either side."""
        page = self._page(number)
        bitmap = pypdfium2.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR, rev_byteorder=True)
        try:
            bitmap.fill_rect(_WHITE, 0, 0, width, height)
            arguments = (bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER)
            raw.FPDF_RenderPageBitmap(*arguments)
            if page.formenv:
                raw.FPDF_FFLDraw(page.formenv, *arguments)
            return bytes(bitmap.buffer)
        finally:
            bitmap.close()
            page.close()

    def text(self, number: int) -> str:
        page = self._page(number)
        try:
            return clean_text(page.get_textpage().get_text_bounded()[:MAX_TEXT_CHARACTERS])
        except pypdfium2.PdfiumError:
            raise _damaged(number) from None
        finally:
            page.close()

    def _page(self, number: int) -> pypdfium2.PdfPage:
        self._check_number(number)
        if self._loads == _LOADS_PER_OPENING:
            self.open(self._source, self._password)
        self._loads += 1
        assert self._document is not None
        try:
            return self._document[number - 1]
        except pypdfium2.PdfiumError:
            raise _damaged(number) from None

    def _check_number(self, number: int) -> None:
        if not 1 <= number <= (count := self.count()):
            raise PdfError(f"has no page {number}: its last is page {count}.")


def _load(source: bytes | Path, password: str) -> pypdfium2.PdfDocument:
    """pypdfium2's own loading would report a file without pages with the error of the file before it."""
    secret = password.encode(errors="surrogateescape")
    if isinstance(source, Path):
        handle = raw.FPDF_LoadDocument(os.fsencode(source) + b"\0", secret + b"\0")
    else:
        handle = raw.FPDF_LoadMemDocument64(source, len(source), secret + b"\0")
    if not handle:
        raise _refusal(raw.FPDF_GetLastError(), password)
    document = pypdfium2.PdfDocument(handle)
    try:
        document.init_forms()  # Without this, text typed into a form is not drawn.
    except pypdfium2.PdfiumError:
        raise PdfError("has a damaged form.") from None
    if len(document) < 1:
        raise PdfError("has no pages.")
    return document


def _refusal(code: int, password: str) -> PdfError:
    match code:
        case raw.FPDF_ERR_PASSWORD:
            return PdfLocked("is locked, and the password is wrong." if password else "is locked with a password.")
        case raw.FPDF_ERR_SECURITY:
            return PdfError("is locked with a certificate or with DRM, which cannot be read. Save an unlocked copy.")
        case raw.FPDF_ERR_FILE:
            return PdfError("cannot be opened: it is missing, or its permissions forbid it.")
    return PdfError("is damaged, or is not a PDF.")


def _damaged(number: int) -> PdfError:
    return PdfError(f"is damaged at page {number}.")
