"""Parsed headers and assembled folders, in --cache-dir. An entry's name is a hash of all that it depends on."""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from foveal.checkpoint.gguf.header import GgufHeader
from foveal.errors import StartupError
from foveal.records import digest
from foveal.resources.cache_dir import CacheDir, code_fingerprint


@dataclass(frozen=True, slots=True)
class GgufStore:
    cache_dir: str | None

    def header(self, identity: str, read: Callable[[], GgufHeader]) -> GgufHeader:
        """`identity` must change whenever the file does."""
        path = self._entry(os.fsencode(identity)).with_suffix(".json")
        with suppress(OSError, ValueError):
            return GgufHeader.from_json(json.loads(path.read_bytes()))
        header = read()
        with suppress(OSError):  # Services that start at once write the same bytes, and a torn file is no valid JSON.
            path.write_text(json.dumps(asdict(header)))
        return header

    def folder(self, files: Mapping[str, bytes], verify: Callable[[Path], None]) -> Path:
        """A folder with these files. A new one appears only once it is whole and `verify` has accepted it."""
        folder = self._entry(*(part for name in sorted(files) for part in (os.fsencode(name), files[name])))
        with suppress(OSError):
            if all((folder / name).stat().st_size == len(content) for name, content in files.items()):
                return folder
        try:
            with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as scratch:
                draft = Path(scratch, "model")
                draft.mkdir()
                for name, content in files.items():
                    (draft / name).write_bytes(content)
                verify(draft)
                try:
                    draft.rename(folder)
                except OSError:  # Another service was first, or some of the folder's files have been damaged.
                    for name in files:
                        (draft / name).replace(folder / name)
        except OSError as error:
            raise StartupError(
                f"{folder.parent} cannot be written: {error.strerror}. Give another folder in --cache-dir."
            ) from None
        return folder

    def _entry(self, *parts: bytes) -> Path:
        root = CacheDir.at(self.cache_dir).path / "gguf"
        with suppress(OSError):
            root.mkdir(parents=True, exist_ok=True)
        name = digest(code_fingerprint(__name__), *parts).hex()[:32]
        return (root if os.access(root, os.W_OK) else _temporary_root()) / name


@cache
def _temporary_root() -> Path:
    """Stands in for a cache that cannot be written, until this process ends."""
    root = tempfile.mkdtemp(prefix="foveal-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root)
