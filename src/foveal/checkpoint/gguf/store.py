"""Parsed headers and assembled folders, in --cache-dir. An entry's name is a hash of all that it depends on."""

import atexit
import fcntl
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
from foveal.resources.cache_dir import (
    PARTIAL,
    PREFIX,
    CacheDir,
    code_fingerprint,
    entry_name,
    mark_used,
    remove,
    unused_entries,
)


@dataclass(frozen=True, slots=True)
class GgufStore:
    cache_dir: str | None
    section: str = "gguf"  # Its folder in the cache. An adapter and its base model are assembled in the same way.

    def header(self, identity: str, read: Callable[[], GgufHeader]) -> GgufHeader:
        """`identity` must change whenever the file does."""
        path = self._root / _name("header", os.fsencode(identity))
        with suppress(OSError, ValueError):
            header = GgufHeader.from_json(json.loads(path.read_bytes()))
            mark_used(path)
            return header
        header = read()
        CacheDir.at(self.cache_dir).write(path, [json.dumps(asdict(header)).encode()])
        return header

    def folder(self, files: Mapping[str, bytes], verify: Callable[[Path], None]) -> Path:
        """A folder with these files. A new one appears only once it is whole and `verify` has accepted it."""
        name = _name("model", *(part for name in sorted(files) for part in (os.fsencode(name), files[name])))
        folder = self._root / name
        _keep(folder)
        _prune(self._root)  # First, since it may free the space that is needed.
        if _is_whole(folder, files):
            return folder
        if (cache_dir := CacheDir.at(self.cache_dir)).is_writable:
            try:
                return _make(folder, files, verify)
            except OSError as error:
                cache_dir.give_up(error)
        try:
            folder = _temporary_root() / name
            return folder if _is_whole(folder, files) else _make(folder, files, verify)
        except OSError as error:
            raise StartupError(
                f"Neither {self._root} nor a temporary folder can be written: {error.strerror}. "
                "Give another folder in --cache-dir."
            ) from None

    @property
    def _root(self) -> Path:
        return CacheDir.at(self.cache_dir).path / self.section


def is_stored(folder: Path) -> bool:
    """Whether a store made this folder. No other's index may be believed, since an index can name any file."""
    return os.path.exists(_receipt(folder))


def _receipt(folder: Path) -> Path:
    """An empty file that vouches for one path. It is outside the folder, so a model's own files cannot include it."""
    folder = folder.resolve()
    return folder.parent / entry_name(digest(os.fsencode(folder)), "receipt")


def _name(kind: str, *parts: bytes) -> str:
    return entry_name(digest(code_fingerprint(__name__), *parts), kind)


def _is_whole(folder: Path, files: Mapping[str, bytes]) -> bool:
    try:
        return is_stored(folder) and all((folder / name).stat().st_size == len(files[name]) for name in files)
    except OSError:
        return False


def _make(folder: Path, files: Mapping[str, bytes], verify: Callable[[Path], None]) -> Path:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, PREFIX, folder.parent, ignore_cleanup_errors=True) as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        for name, content in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(content)
        _receipt(draft).touch()
        verify(draft)
        _receipt(folder).touch()
        try:
            draft.rename(folder)
        except OSError:  # Another service was first, or some of the folder's files have been damaged.
            for name in files:
                (folder / name).parent.mkdir(exist_ok=True)
                (draft / name).replace(folder / name)
    _keep(folder)
    return folder


def _keep(folder: Path) -> None:
    """Protect a folder from pruning. A server opens it again to restart a service, which may be months later."""
    for path in folder, _receipt(folder):
        mark_used(path)
        with suppress(OSError):
            _hold(path, path.stat().st_ino)


@cache
def _hold(path: Path, inode: int) -> None:
    """Take a shared lock until this process ends. `inode` tells an entry from an earlier one of the same name."""
    descriptor = os.open(path, os.O_RDONLY)
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


def _prune(root: Path) -> None:
    for path in unused_entries(root):
        with suppress(OSError):  # A running server holds it.
            descriptor = os.open(path, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(path)
            finally:
                os.close(descriptor)


@cache
def _temporary_root() -> Path:
    """Stands in for a cache that cannot be written, until this process ends."""
    root = tempfile.mkdtemp(prefix=PREFIX)
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root)
