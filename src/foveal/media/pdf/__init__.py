"""Reads PDFs with PDFium, in a child process: their pages' sizes, pictures and text."""

from foveal.media.pdf.errors import PdfError, PdfLocked, PdfTooSlow
from foveal.media.pdf.reader import Pdf, PdfReader
from foveal.records import PageSize

__all__ = ["PageSize", "Pdf", "PdfError", "PdfLocked", "PdfReader", "PdfTooSlow"]
