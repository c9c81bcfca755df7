"""Finds a user's files, and turns them into the content parts of a message. A file's bytes decide its kind."""

import hashlib
import io
import math
import mimetypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pybase64
from av.stream import Disposition
from PIL import Image, UnidentifiedImageError

from foveal.cli.errors import CommandError
from foveal.errors import BadMedia
from foveal.media.container import open_container
from foveal.media.header import PDF_START_BYTES, has_pdf_signature
from foveal.media.images import decode_image
from foveal.media.opening import FORMATS
from foveal.media.pdf import PageSize, Pdf, PdfError, PdfLocked, PdfReader
from foveal.media.png import PNG_START
from foveal.records import Media, Modality, Size
from foveal.settings import MIB

Kind = Literal["image", "video", "audio", "pdf"]
Fit = Callable[[float, float], Size]  # The size in pixels for an image or a page of this width and height.

_PAGE_PIXELS = 2048  # The longer side of a rendered PDF page.
_MAX_DPI = 300  # A small page is rendered with fewer pixels.
_LARGEST_FILE = 768 * MIB  # Its base64 is 1,024 MiB, the most that --max-request-mb can allow.
_READER = PdfReader()  # Its child process starts at the first PDF, and ends when the command does.


class NotMedia(CommandError):
    """The file is of no kind that a server takes."""


class Locked(CommandError):
    """A PDF needs a password, or another one. The command adds how to give it."""


@dataclass(frozen=True, slots=True)
class Attachment:
    """A whole file, or a page of a PDF or a TIFF."""

    path: Path
    kind: Kind
    page: int = 0  # Counted from 1. It is 0 for a whole file.
    pdf: Pdf | None = None

    def part(self, detail: str | None) -> dict[str, Any]:
        with reading(self.path):
            url = "data:application/octet-stream;base64," + pybase64.b64encode_as_string(self._bytes())
        name = "image_url" if self.kind == "pdf" else f"{self.kind}_url"
        return {"type": name, name: {"url": url} | ({"detail": detail} if detail and self.kind != "audio" else {})}

    def picture(self, fit: Fit) -> Image.Image:
        """The image or the page, in upright RGB."""
        with reading(self.path):
            if self.pdf:
                return self._draw(self.pdf, fit)
            image = Image.fromarray(decode_image(Media(Modality.IMAGE), self._bytes()))
            size = fit(*image.size)
            return image.resize((size.width, size.height), Image.Resampling.LANCZOS)

    def text(self) -> str:
        """A PDF page's text layer. It only makes decoding faster, so one that cannot be read counts as empty."""
        with suppress(PdfError):
            return _READER.text(self.pdf, self.page) if self.pdf else ""
        return ""

    def _bytes(self) -> bytes:
        if not self.page:
            if (size := self.path.stat().st_size) > _LARGEST_FILE:
                raise ValueError(f"it has {size // MIB} MiB, and no server takes over {_LARGEST_FILE // MIB}")
            return self.path.read_bytes()
        out = io.BytesIO()
        if self.pdf:
            self._draw(self.pdf, _default_size).save(out, "PNG", compress_level=1)
        else:
            # Given a path, Pillow maps an uncompressed page into memory, and scrambles it if it is rotated.
            with self.path.open("rb") as file, Image.open(file, formats=["TIFF"]) as image:
                image.seek(self.page - 1)
                image.copy().save(out, "TIFF", compression="tiff_lzw")
        return out.getvalue()

    def _draw(self, pdf: Pdf, fit: Fit) -> Image.Image:
        page = _READER.size(pdf, self.page)
        return _READER.draw(pdf, self.page, fit(page.width, page.height))


def _default_size(width: float, height: float) -> Size:
    return PageSize(width, height).fit(min(_PAGE_PIXELS, math.ceil(max(width, height) * _MAX_DPI / 72)))


def attachments(path: Path, password: str | None = None) -> list[Attachment]:
    with reading(path):
        if not path.is_file():
            path.stat()  # Raises a more exact error if the file is missing.
            raise ValueError("it is not a plain file")
        with path.open("rb") as file:
            start = file.read(PDF_START_BYTES)
        if start.startswith(PNG_START):  # Pillow would refuse a PNG that has much text.
            return [Attachment(path, "image")]
        with suppress(UnidentifiedImageError), Image.open(path, formats=FORMATS) as image:
            frames = getattr(image, "n_frames", 1) if image.format in ("TIFF", "GIF") else 1
            if frames > 1 and image.format == "TIFF":
                return [Attachment(path, "image", page + 1) for page in range(frames)]
            return [Attachment(path, "video" if frames > 1 else "image")]
        if has_pdf_signature(start):
            pdf = Pdf(path, password or "")
            return [Attachment(path, "pdf", page + 1, pdf) for page in range(_READER.count(pdf))]
        if kind := _video_or_audio(path):
            return [Attachment(path, kind)]
    raise NotMedia(f"{path} is damaged, or is not an image, a video, a sound or a PDF in a supported format.")


def walk(path: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files that are not hidden, sorted by name. An unlistable folder is yielded too, and fails later."""
    try:
        real = path.resolve()
        names = sorted(os.listdir(path))
    except (OSError, RuntimeError):
        yield path
        return
    if real not in ancestors:  # A symlink may lead back to an ancestor.
        for name in names:
            if not name.startswith("."):
                yield from walk(path / name, ancestors | {real})


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_named_as_media(path: Path) -> bool:
    kind = mimetypes.guess_type(f"file{path.suffix}")[0] or ""
    # Some versions of Python's mimetypes lack these.
    unlisted = path.suffix.lower() in (".webp", ".mkv", ".flac", ".m4a", ".ogg")
    return unlisted or kind.startswith(("image/", "video/", "audio/", "application/pdf"))


def _video_or_audio(path: Path) -> Kind | None:
    # Opened by descriptor, the file has no name, whose extension FFmpeg would take as a hint of its format.
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
        if (container := open_container(file, Modality.VIDEO, Modality.AUDIO)) is None:
            return None
        with container:
            if any(not stream.disposition & Disposition.attached_pic for stream in container.streams.video):
                return "video"
            return "audio" if container.streams.audio else None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any exception into a `CommandError` that names the file. Decoders raise many kinds on a damaged file."""
    try:
        yield
    except BadMedia as error:
        raise CommandError(f"{path} {error.reason}") from None
    except PdfError as error:
        raise (Locked if isinstance(error, PdfLocked) else CommandError)(f"{path} {error.message}") from None
    except Exception as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__
        raise CommandError(f"{path} cannot be read: {reason}.") from None
