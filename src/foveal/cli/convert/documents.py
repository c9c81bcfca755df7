"""Finds the documents that the arguments name, and the pages of each that are to be read."""

import mimetypes
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from foveal.cli.convert.flags import FORMATS
from foveal.cli.errors import CommandError
from foveal.cli.files import Attachment, Locked, NotMedia, attachments, file_hash, is_named_as_media, reading, walk
from foveal.cli.terminal import say


@dataclass(frozen=True, slots=True, eq=False)
class Document:
    path: Path  # As the user would name it.
    relative: Path  # Its path within the folder that was given, or its name if it was given itself.
    content: str  # A hash of its bytes.
    stamp: tuple[int, int]  # Its size and time of change, from before it was hashed.
    page_count: int
    pages: dict[int, Attachment]  # Those that are to be read, by their numbers.

    def check_unchanged(self) -> None:
        with reading(self.path):
            if _stamp(self.path) != self.stamp:
                raise ValueError("it changed while it was being converted")


def find_documents(
    inputs: Sequence[Path], output: Path, pages: Sequence[range] | None, password: str
) -> tuple[list[Document], list[str]]:
    """The documents, and an error for each file that should be one and cannot be read."""
    documents: list[Document] = []
    errors: list[str] = []
    others: list[Path] = []
    for path, (relative, is_named) in _files(inputs, output).items():
        try:
            found = _pages(path, password)
            chosen = {n: page for n, page in enumerate(found, 1) if not pages or any(n in each for each in pages)}
            if chosen:
                with reading(path):
                    stamp = _stamp(path)
                    content = file_hash(path)
                documents.append(Document(path, relative, content, stamp, len(found), chosen))
            else:
                say(f"Passing over {path}, which has {len(found)} page(s) and none of those in --pages.")
        except NotMedia:
            if is_named or _is_named_as_document(path):
                errors.append(f"{path} is damaged, or is not a PDF, a TIFF or a picture in a supported format.")
            else:
                others.append(path)
        except Locked as error:
            errors.append(f"{error.message} Give its password in --password.")
        except CommandError as error:
            errors.append(error.message)
    if others:
        say(f"Passing over {len(others)} file(s) that are not PDFs or pictures, such as {others[0]}.")
    return documents, errors


def _files(inputs: Sequence[Path], output: Path) -> dict[Path, tuple[Path, bool]]:
    """Each file once, with its relative path and whether an argument names it. Earlier outputs are left out."""
    files: dict[Path, tuple[Path, bool]] = {}
    seen: set[Path] = set()
    output = output.resolve()
    for given in inputs:
        for path in walk(given):
            is_named = path == given
            place = path.parent.resolve() / path.name
            is_output = not is_named and path.suffix[1:] in FORMATS and place.is_relative_to(output)
            if place not in seen and not is_output:
                seen.add(place)
                files[path] = Path(path.name) if is_named else path.relative_to(given), is_named
    return files


def _pages(path: Path, password: str) -> list[Attachment]:
    try:
        found = attachments(path, password)
    except Locked as error:
        try:
            found = attachments(path)  # A PDF that only forbids printing opens with no password, but not a wrong one.
        except Locked:
            raise error from None
    if found[0].kind in ("video", "audio"):
        raise NotMedia("")
    return found


def _is_named_as_document(path: Path) -> bool:
    kind = mimetypes.guess_type(f"file{path.suffix}")[0] or ""
    is_other = kind.startswith(("video/", "audio/")) or path.suffix.lower() in (".svg", ".gif", ".ico")
    return is_named_as_media(path) and not is_other


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
