"""The folder of --cache-dir: writing to it safely, and removing what is no longer used.

Everything in it can be computed again. So nothing here takes a lock, and no failure to write stops a start.
The folder may also hold the user's own files, so only what `entry_name` named, or a partial file, is ever removed.
"""

import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from foveal.records import digest
from foveal.settings.declarations import variable

log = logging.getLogger(__name__)

_UNUSED_SECONDS = 30 * 24 * 3600
_ABANDONED_SECONDS = 3600  # A partial file that has not grown for this long belongs to a process that was killed.
PREFIX = "foveal-"
PARTIAL = ".partial"
_OWN_NAME = re.compile(rf"{PREFIX}(([a-z]+-)?[0-9a-f]{{32}}|\w{{8}}{re.escape(PARTIAL)})")


class CacheDir:
    """After the first write that fails, it warns and attempts no other."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_writable = True

    @staticmethod
    def at(cache_dir: str | None) -> "CacheDir":
        """The process's one instance for this value of --cache-dir. Its variable also counts for the offline API."""
        given = cache_dir or os.environ.get(variable("cache_dir"))
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "foveal")
        return _instance(Path(os.path.expanduser(given or default)).absolute())

    def write(self, path: Path, pieces: Iterable[bytes | memoryview]) -> bool:
        """Replace a file atomically, so that a process that has the old one open or mapped is not disturbed.

        There is no fsync, because each reader verifies a checksum.
        """
        if not self.is_writable:
            return False
        partial = None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(PARTIAL, PREFIX, dir=path.parent)
            with open(descriptor, "wb") as file:
                file.writelines(pieces)
            os.replace(partial, path)
            partial = None
        except OSError as error:
            self.give_up(error)
        finally:
            if partial:
                remove(Path(partial))
        return self.is_writable

    def give_up(self, error: OSError) -> None:
        self.is_writable = False
        log.warning(
            "Cannot write to %s (%s), so the next start will repeat this one's work. "
            "--cache-dir chooses another folder.",
            *(self.path, error.strerror),
        )


_instance = cache(CacheDir)


def entry_name(hashed: bytes, kind: str = "") -> str:
    """A name that `own_entries` recognizes. `kind` is a word in lower case."""
    return f"{PREFIX}{kind}{'-' if kind else ''}{hashed.hex()[:32]}"


def own_entries(folder: Path) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if _OWN_NAME.fullmatch(path.name)]
    except OSError:
        return []


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def unused_entries(folder: Path) -> list[Path]:
    """Foveal's files and folders that no start has marked as used for 30 days, or that were abandoned."""
    unused = []
    for path in own_entries(folder):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > (_ABANDONED_SECONDS if path.suffix == PARTIAL else _UNUSED_SECONDS):
                unused.append(path)
    return unused


def remove_unused(folder: Path) -> None:
    for path in unused_entries(folder):
        remove(path)


def remove_abandoned(folder: Path) -> None:
    for path in unused_entries(folder):
        if path.suffix == PARTIAL:
            remove(path)


def code_fingerprint(*modules: str) -> bytes:
    """A hash of the code in and under each module's folder. Unlike a version number, it changes with every edit."""
    hashes = []
    for module in modules:
        spec = find_spec(module)
        folder = Path(spec.origin).parent if spec and spec.origin else None
        for path in sorted(folder.rglob("*") if folder else ()):
            if path.suffix in (".py", ".so"):
                hashes.append(digest(path.name.encode(), path.read_bytes()))
    return digest(*hashes)
