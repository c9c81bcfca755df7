"""Chooses the name of each document's outputs, so that none replaces another document's or a file of the user's."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from foveal.cli.convert.documents import Document
from foveal.cli.convert.store import Store

_MOST_BYTES = 240  # In a file's name, which leaves room for a suffix.


def output_names(documents: Sequence[Document], formats: Sequence[str], store: Store) -> dict[Document, str]:
    """Each name is a path in the output folder, without the suffix. A document keeps the name that it had before."""
    candidates = {document: _candidates(document) for document in documents}
    wanted = Counter(chain.from_iterable({_folded(name) for name in each} for each in candidates.values()))
    owners = {_folded(name): (source, content) for name, source, content in store.owners()}

    def is_free(name: str, document: Document) -> bool:
        source, content = owners.get(_folded(name), (None, ""))
        if source and source != source_of(document) and content != document.content:
            return False
        files = [f"{name}.{suffix}" for suffix in formats]
        return all(store.signature(file) is not None or not os.path.lexists(store.folder / file) for file in files)

    names = {}
    for document, each in candidates.items():
        earlier = (name for name in each if owners.get(_folded(name), (None,))[0] == source_of(document))
        unshared = (name for name in each if wanted[_folded(name)] == 1)
        names[document] = next((name for name in chain(earlier, unshared) if is_free(name, document)), each[-1])
    return names


def source_of(document: Document) -> Path:
    return document.path.parent.resolve() / document.path.name


def _candidates(document: Document) -> list[str]:
    """For 2024/report.pdf: report, report.pdf, 2024/report, 2024/report.pdf, and so on up the folders."""
    source = source_of(document)
    outer = Path(os.path.abspath(document.path)).parts[1 : -len(document.relative.parts)]
    paths = [Path(*outer[start:], document.relative) for start in range(len(outer), -1, -1)]
    names = [each.as_posix() for path in paths for each in (path.parent / path.stem, path)]
    unique = f"{source.stem[:40]}-{hashlib.sha256(os.fsencode(source)).hexdigest()[:12]}"
    return [*(name for name in names if len(os.fsencode(Path(name).name)) <= _MOST_BYTES), unique]


def _folded(name: str) -> str:
    """Some file systems take names that differ only in case, or in how an accent is encoded, for the same."""
    return unicodedata.normalize("NFC", name).casefold()
