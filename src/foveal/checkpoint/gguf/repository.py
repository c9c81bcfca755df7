"""The GGUF files of a folder or of a repository on the hub, and their headers."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from foveal.checkpoint import hub
from foveal.checkpoint.gguf.header import BLOCK_TYPES, DENSE_TYPES, GgufHeader
from foveal.checkpoint.gguf.store import GgufStore
from foveal.errors import StartupError

_HEADER_BYTES = (2**20, 2**24, 2**27)  # Fetched in turn, until they hold the header. Most of one is the tokenizer.


@dataclass(frozen=True, slots=True)
class Repository:
    name: str  # The hub id, or the folder as the user gave it.
    folder: Path  # On the hub, the snapshot's folder, which holds only what has been downloaded.
    files: list[str]  # The GGUF files, relative to `folder`.
    is_remote: bool = False
    has_card: bool = False  # Whether the hub has a README.md for it.

    @classmethod
    def in_folder(cls, folder: Path) -> "Repository":
        """A split model often has a subfolder of its own."""
        paths = (*folder.glob("*.gguf"), *folder.glob("*/*.gguf"))
        return cls(str(folder), folder.absolute(), [str(path.relative_to(folder)) for path in paths])

    def header(self, name: str, store: GgufStore) -> GgufHeader:
        """Refuses a file that cannot be read. Of one that is not downloaded yet, only the start is fetched."""
        path = self.folder / name
        try:
            if self.is_remote and name in self.files and not path.exists():
                header = store.header(str(path), partial(self._fetch_header, name))
            else:
                status = path.stat()
                identity = f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
                header = store.header(identity, partial(_parse, path, path, status.st_size))
        except FileNotFoundError:
            raise StartupError(f"{self.name} lacks {name}. Download all of the model's files.") from None
        except OSError as error:
            raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
        except (EOFError, ValueError) as error:
            reason = str(error) or "it is cut short"
            raise StartupError(f"{name} in {self.name} is no valid GGUF file: {reason}. Download it again.") from None
        return header

    def download(self, headers: list[GgufHeader]) -> None:
        paths = [Path(header.path) for header in headers]
        if missing := [str(path.relative_to(self.folder)) for path in paths if not path.exists()]:
            hub.download_files(self.name, self.folder.name, missing)

    def _fetch_header(self, name: str) -> GgufHeader:
        for length in _HEADER_BYTES:
            content, size = hub.read_start(self.name, self.folder.name, name, length)
            with tempfile.NamedTemporaryFile() as start:
                start.write(content)
                start.flush()
                try:
                    return _parse(Path(start.name), self.folder / name, size)
                except EOFError:
                    if len(content) < length:
                        break
        raise EOFError


def check_encoding(header: GgufHeader) -> None:
    """Refuse a file whose tensors Foveal cannot decode."""
    if unknown := {tensor.type for tensor in header.tensors.values()} - {*DENSE_TYPES, *BLOCK_TYPES}:
        raise StartupError(
            f"{header.name} has tensors in {', '.join(sorted(unknown))}, which Foveal does not read. "
            f"It reads {', '.join(DENSE_TYPES + BLOCK_TYPES)}. Choose another file, such as Q4_K_M."
        )
    if any("hadamard" in key for key in header.metadata):
        raise StartupError(f"{header.name} has Hadamard-rotated weights, which Foveal does not read.")


def _parse(start: Path, path: Path, size: int) -> GgufHeader:
    from foveal.checkpoint.gguf.parsing import parse  # Its library takes half a second to import.

    return parse(start, path, size)
