"""Why a PDF cannot be read."""

from foveal.errors import FovealError


class PdfError(FovealError):
    """`message` completes a sentence whose subject is the file, as in "report.pdf has no pages."."""

    def of_page(self, page: int) -> str:
        """The message, for a sentence whose subject is that page."""
        return self.message.replace(f" at page {page}.", ".")


class PdfLocked(PdfError):
    """The PDF needs a password, or another one. The caller adds how to give it."""


class PdfTooSlow(PdfError):
    """PDFium passed the reader's time limit."""
