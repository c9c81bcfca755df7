"""Small results that are slow to compute and the same at every start, kept under --cache-dir.

With them, only the renderer imports transformers, and the encoder does not profile its tower again. Like logging, the
cache belongs to the process, and is off until a service's command turns it on.
"""

import marshal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from foveal.records import digest
from foveal.resources.cache_dir import CacheDir, entry_name, mark_used, remove_unused

T = TypeVar("T")

_CHECKSUM_BYTES = 32
_folder: CacheDir | None = None


def enable(folder: CacheDir) -> None:
    global _folder
    _folder = folder
    remove_unused(folder.path / "startup")


def is_enabled() -> bool:
    return _folder is not None


def has(key: bytes) -> bool:
    """Whether `get` would return without calling `make`."""
    return _read(key) is not None


def get(key: bytes, make: Callable[[], T]) -> T:
    """What `make` returns, which is kept if it consists of built-in types. `key` must cover all that it depends on."""
    if (data := _read(key)) is not None:
        value: T = marshal.loads(data)
        return value
    value = make()
    if _folder:
        with suppress(ValueError):  # It has another type.
            data = marshal.dumps(value)  # type: ignore[arg-type]
            _folder.write(_path(_folder, key), [digest(key, data), data])
    return value


def _read(key: bytes) -> bytes | None:
    if _folder:
        with suppress(OSError):
            content = (path := _path(_folder, key)).read_bytes()
            if content[:_CHECKSUM_BYTES] == digest(key, data := content[_CHECKSUM_BYTES:]):
                mark_used(path)
                return data
    return None


def _path(folder: CacheDir, key: bytes) -> Path:
    # marshal keeps tuples and integer keys, which JSON does not, but its format belongs to one version of Python.
    return folder.path / "startup" / entry_name(digest(key, sys.version.encode()))
