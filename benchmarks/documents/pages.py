"""The pages that every converter reads. A rule picks them, and it looks at no converter's output."""

import gzip
import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, cycle
from pathlib import Path

from pypdf import PageObject, PdfReader, PdfWriter

from benchmarks.documents import drawn

_DOCS = Path("/usr/share/doc")
# Each is in the folder of the Debian package that installs it.
MANUALS = {
    package: _DOCS / package / name
    for package, name in {
        "libtasn1-doc": "libtasn1.pdf",
        "bzip2": "manual.pdf.gz",
        "shared-mime-info": "shared-mime-info-spec.pdf",
        "valgrind": "valgrind_manual.pdf.gz",
        "fontconfig": "fontconfig-user.pdf.gz",
        "nettle-dev": "nettle.pdf.gz",
    }.items()
}
_DRAWN_EVERY = 4
_FEWEST_CHARACTERS = 200  # A page with less is blank, or only a title.
_GOLDEN = (5**0.5 - 1) / 2  # The fractional parts of its multiples are spread evenly, however few are taken.


@dataclass(frozen=True, slots=True)
class Page:
    name: str
    content: PageObject
    text: str  # What was drawn, or a real page's text layer.
    is_real: bool


def choose(total: int, manuals: Mapping[str, Path] = MANUALS) -> list[Page]:
    """Three real pages to each drawn one. A shorter list is the start of a longer one."""
    real, made = real_pages(manuals), drawn_pages()
    return [(index % _DRAWN_EVERY != 1 and next(real, None)) or next(made) for index in range(total)]


def real_pages(manuals: Mapping[str, Path] = MANUALS) -> Iterator[Page]:
    """A page from each installed manual in turn, until none has any left."""
    installed = [(package, _read(path)) for package, path in manuals.items() if path.exists()]
    left = {package: list(range(len(reader.pages))) for package, reader in installed}
    for turn, (package, reader) in enumerate(cycle(installed), 1):
        if not any(left.values()):
            return
        while indices := left[package]:
            index = indices.pop(int(turn * _GOLDEN % 1 * len(indices)))
            if len(text := reader.pages[index].extract_text()) >= _FEWEST_CHARACTERS:
                yield Page(f"{package}, page {index + 1}", reader.pages[index], text, is_real=True)
                break


def drawn_pages() -> Iterator[Page]:
    for seed, kind in zip(count(), cycle(drawn.KINDS)):
        file, text = drawn.draw(kind, seed)
        (content,) = PdfReader(io.BytesIO(file)).pages
        yield Page(f"drawn {kind}", content, text, is_real=False)


def join(pages: Iterable[Page], path: Path) -> Path:
    """Write the pages as one PDF."""
    writer = PdfWriter()
    for page in pages:
        writer.add_page(page.content, excluded_keys=["/Annots"])  # A link would bring along the page that it leads to.
    writer.write(path)
    return path


def _read(path: Path) -> PdfReader:
    data = path.read_bytes()
    return PdfReader(io.BytesIO(gzip.decompress(data) if path.suffix == ".gz" else data))
