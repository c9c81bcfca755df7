"""The parent's side of the process in which PDFium runs. PDFium can crash or hang, and allows one thread at a time."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from PIL import Image

from foveal.media.pdf.errors import PdfError, PdfTooSlow
from foveal.media.pdf.pdfium import Pdfium
from foveal.records import PageSize, Size
from foveal.resources.cancellation import raise_if_cancelled
from foveal.resources.process import MAX_MEMORY_MIB, Process, ProcessDied


@dataclass(frozen=True, slots=True)
class Pdf:
    """A PDF's bytes or its path. A reader keeps the last PDF open, and knows it again by its `key`."""

    source: bytes | Path = field(repr=False)
    password: str = field(default="", repr=False)
    key: Hashable = field(default_factory=object)


class _TimedOut(Exception):
    pass


class PdfReader:
    """One child process, which starts at the first call and again after a failure. Threads take turns at it.

    Pages are counted from 1. Every method raises `PdfError` if the file is at fault, or if it takes over `seconds`.
    `check` is called while a call waits for the child, and stops the child by raising.
    """

    def __init__(self, seconds: float = 60, check: Callable[[], None] = raise_if_cancelled) -> None:
        self._seconds = seconds
        self._check = check
        self._lock = threading.Lock()
        self._process: Process | None = None
        self.open_key: Hashable = None  # The key of the PDF that the child has open.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the child. A later call starts another."""
        process, self._process = self._process, None
        self.open_key = None
        if process:
            process.close()

    def count(self, pdf: Pdf) -> int:
        return self._call(pdf, "count")

    def size(self, pdf: Pdf, page: int) -> PageSize:
        return PageSize(*self._call(pdf, "size", page))

    def sizes(self, pdf: Pdf) -> list[PageSize]:
        return [PageSize(*size) for size in self._call(pdf, "sizes")]

    def draw(self, pdf: Pdf, page: int, size: Size) -> Image.Image:
        """The page in RGB on white, with its annotations and form fields, at exactly this size."""
        pixels = self._call(pdf, "draw", page, size.width, size.height)
        return Image.frombytes("RGB", (size.width, size.height), pixels)

    def text(self, pdf: Pdf, page: int) -> str:
        """The page's text layer, as a model would write it. A scan has none."""
        return self._call(pdf, "text", page)

    def _call(self, pdf: Pdf, method: str, *arguments: int) -> Any:
        """The first of `arguments` is the page."""
        where = f" at page {arguments[0]}" if arguments else ""
        with self._lock:
            try:
                if self._process:
                    try:
                        return self._attempt(pdf, method, arguments)
                    except ProcessDied:
                        pass  # It may have been killed while idle, or harmed by an earlier file.
                return self._attempt(pdf, method, arguments)
            except ProcessDied:
                cause = f"It is damaged, or needs more than {MAX_MEMORY_MIB} MiB of memory."
                raise PdfError(f"crashed the PDF reader{where}. {cause}") from None
            except _TimedOut:
                raise PdfTooSlow(f"took more than {self._seconds:g} seconds to read{where}.") from None

    def _attempt(self, pdf: Pdf, method: str, arguments: tuple[int, ...]) -> Any:
        deadline = time.monotonic() + self._seconds

        def check() -> None:
            self._check()
            if time.monotonic() > deadline:
                raise _TimedOut

        try:
            process = self._process = self._process or Process.spawn(Pdfium)
            if self.open_key != pdf.key:
                self.open_key = None
                source = pdf.source.absolute() if isinstance(pdf.source, Path) else pdf.source
                process.call("open", source, pdf.password, check=check)
                self.open_key = pdf.key
            return process.call(method, *arguments, check=check)
        except PdfError:
            self.open_key = None  # The child opens a document again now and then, and that may be what failed.
            raise
        except BaseException:
            self.close()
            raise
