"""A batch's output file, which is also the only record of its progress."""

import fcntl
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from foveal.cli.batch.items import ID_PREFIX, Json
from foveal.cli.errors import CommandError
from foveal.cli.replacing import replacing

_LINE_PREFIX = f'{{"id": "{ID_PREFIX}'.encode()
_VERSION = 1  # Of a line's `asked` field.


@dataclass(frozen=True, slots=True)
class Asked:
    """How a line was asked for, as separate hashes. The line's id mixes them, so it cannot say which one changed."""

    input: str
    question: str | None  # None if the line was written without this record, which was added later.
    flags: tuple[str, ...]  # Each set of flags that the output had been run with. Only --redo adds a second.

    def json(self) -> Json:
        return {"version": _VERSION, "input": self.input, "question": self.question, "flags": self.flags}


@dataclass(slots=True, eq=False)
class Line:
    """What is kept in memory of a line. `Results.read` gives the rest."""

    id: str
    custom_id: str | int | None
    failed: bool
    asked: Asked | None
    offset: int
    size: int


class Results:
    """The locked output file. Opening it changes nothing, since it may turn out to be another batch's."""

    def __init__(self, path: Path, held: ExitStack) -> None:
        self.path = path
        self._held = held
        self._file = self._lock(path)
        self.lines: list[Line] = []
        self.models: set[str] = set()  # The models that gave the answers of earlier runs.
        self._end = self._load()

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator["Results"]:
        if path.exists() and not path.is_file():
            raise CommandError(f"{path} is not a plain file, which the output must be so that it can be resumed.")
        with ExitStack() as held:
            yield cls(path, held)

    def _lock(self, path: Path) -> BinaryIO:
        file = self._held.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(f"Another batch is writing {self.path}. Let it end, or give another --output.") from None
        return file

    def _load(self) -> int:
        """Load the earlier lines and return the offset of their end, leaving out a half-written last line."""
        end = self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            try:
                if text.strip():
                    self.lines.append(self._parse(json.loads(text), end, len(text)))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                if not text.endswith(b"\n") and _LINE_PREFIX.startswith(text.rstrip(b"\0")[: len(_LINE_PREFIX)]):
                    break
                raise CommandError(
                    f"Line {number} of {self.path} is not one that a batch wrote. Give another --output."
                ) from None
            end += len(text)
        return end

    def _parse(self, line: Any, offset: int, size: int) -> Line:
        if not line["id"].startswith(ID_PREFIX) or not isinstance(line["custom_id"], str | int | None):
            raise ValueError
        if line["error"] is not None:
            if not isinstance(line["error"]["message"], str):
                raise ValueError
        elif model := line["response"]["body"].get("model"):
            self.models.add(str(model))
        asked = None
        if given := line.get("asked"):
            if given["version"] > _VERSION:
                raise CommandError(f"A later release of Foveal wrote {self.path}. Upgrade, or give another --output.")
            asked = Asked(str(given["input"]), given["question"], tuple(map(str, given["flags"])))
        return Line(line["id"], line["custom_id"], line["error"] is not None, asked, offset, size)

    def read(self, line: Line) -> Json:
        return json.loads(self._bytes(line))

    def _bytes(self, line: Line) -> bytes:
        return os.pread(self._file.fileno(), line.size, line.offset)

    def repair(self) -> None:
        """Remove a half-written last line. This must come before any other change."""
        self._file.truncate(self._end)
        if self._end and os.pread(self._file.fileno(), 1, self._end - 1) != b"\n":
            self._append(b"\n")

    def add(
        self, key: str, custom_id: str | int | None, response: Json | None, error: Json | None, asked: Asked | None
    ) -> Line:
        fields = {"id": key, "custom_id": custom_id, "response": response, "error": error}
        text = json.dumps(fields | ({"asked": asked.json()} if asked else {})).encode() + b"\n"
        line = Line(key, custom_id, error is not None, asked, self._end, len(text))
        self._append(text)
        self.lines.append(line)
        return line

    def rewrite(self, dropped: Collection[Line], asked: Mapping[Line, Asked]) -> None:
        """Remove some lines and give others an `asked`, by writing a copy and renaming it, so a kill loses nothing.

        The old file stays locked, in case another run has already opened it.
        """
        if not (dropped or asked):
            return
        with replacing(self.path) as draft:
            copy = self._lock(draft)
            lines = [line for line in self.lines if line not in dropped]
            sizes = []
            for line in lines:
                text = self._bytes(line).removesuffix(b"\n")
                if line in asked:
                    text = json.dumps(json.loads(text) | {"asked": asked[line].json()}).encode()
                sizes.append(copy.write(text + b"\n"))
            copy.flush()
        self._file = copy
        self.lines = lines
        self._end = 0
        for line, size in zip(lines, sizes, strict=True):
            line.offset = self._end
            line.size = size
            line.asked = asked.get(line, line.asked)
            self._end += size

    def _append(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()
        self._end += len(data)
