"""Replaces a file at once, so that neither a reader nor a kill finds half of it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write and flush. It then takes the place and the permissions of the file, or a link's target."""
    real = path.resolve()
    draft = real.with_name(f".{real.name}.new")
    try:
        with draft.open("wb") as held:
            if real.exists():
                shutil.copymode(real, draft)
            yield draft
            os.fsync(held.fileno())
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)
