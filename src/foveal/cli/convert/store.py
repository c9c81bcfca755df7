"""What lets a run resume: the pages that have been read, and the files that have been written from them."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from foveal.cli.convert.pages import Page, Transcript
from foveal.cli.errors import CommandError
from foveal.cli.files import file_hash

FILE_NAME = ".foveal-convert.sqlite"

_VERSION = 1
_SCHEMA = f"""
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS pages (content, settings, number, failure, page, PRIMARY KEY (content, settings, number));
CREATE TABLE IF NOT EXISTS files (file PRIMARY KEY, source, content, signature, written);
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class Store:
    """A SQLite file in the output folder. Pages are kept by the hash of their document and of the settings."""

    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder = folder
        self._database = database
        self._lock = threading.Lock()
        self._replaced: set[str] = set()  # The hashes from which files had been written before this run wrote them.

    @classmethod
    @contextmanager
    def open(cls, folder: Path) -> Iterator["Store"]:
        if folder.exists() and not folder.is_dir():
            raise CommandError(f"{folder} is a file. --output is the folder in which to write a file for each input.")
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / FILE_NAME
        try:
            with closing(sqlite3.connect(path, 0, isolation_level=None, check_same_thread=False)) as database:
                database.execute("PRAGMA locking_mode = EXCLUSIVE")  # The lock is then held until the process ends.
                if database.execute("PRAGMA user_version").fetchone()[0] > _VERSION:
                    raise CommandError(f"{path} is from a later Foveal. Upgrade, or give another --output.")
                database.executescript(_SCHEMA)
                yield (store := cls(folder, database))
                store._drop_replaced()
        except sqlite3.Error as error:
            if (name := getattr(error, "sqlite_errorname", "")) == "SQLITE_BUSY":
                message = f"Another `foveal convert` is writing to {folder}. Let it end, or give another --output."
                raise CommandError(message) from None
            is_damaged = name in ("SQLITE_CORRUPT", "SQLITE_NOTADB")
            remedy = "Delete it to start afresh" if is_damaged else "Check the folder's permissions and free space"
            raise CommandError(f"{path} cannot be used: {error}. {remedy}, or give another --output.") from None

    def _run(self, statement: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()

    def finished_pages(self, content: str, settings: str) -> set[int]:
        """A page that failed is not finished."""
        statement = "SELECT number FROM pages WHERE content = ? AND settings = ? AND NOT failure"
        return {number for (number,) in self._run(statement, content, settings)}

    def add_page(self, content: str, settings: str, number: int, page: Page) -> None:
        row = content, settings, number, bool(page.failure), json.dumps(asdict(page))
        self._run("INSERT OR REPLACE INTO pages VALUES (?, ?, ?, ?, ?)", *row)

    def page(self, content: str, settings: str, number: int) -> Page:
        """It is empty if it has not been read."""
        statement = "SELECT page FROM pages WHERE content = ? AND settings = ? AND number = ?"
        if not (rows := self._run(statement, content, settings, number)):
            return Page()
        fields = json.loads(rows[0][0])
        return Page(**fields | {"transcripts": tuple(Transcript(**each) for each in fields["transcripts"])})

    def owners(self) -> Iterator[tuple[str, Path, str]]:
        """The name without its suffix of each file that was written, and the path and the hash of its document."""
        for file, source, content in self._run("SELECT file, source, content FROM files"):
            yield os.fsdecode(file).rpartition(".")[0], Path(os.fsdecode(source)), content

    def signature(self, file: str) -> str | None:
        """What the file was written from. It is empty if that is to be done again, and None if the file is not ours."""
        rows = self._run("SELECT signature FROM files WHERE file = ?", os.fsencode(file))
        return rows[0][0] if rows else None

    def is_edited(self, file: str) -> bool:
        rows = self._run("SELECT written FROM files WHERE file = ? AND written != ''", os.fsencode(file))
        return bool(rows) and (self.folder / file).exists() and rows[0][0] != file_hash(self.folder / file)

    @contextmanager
    def writing(self, file: str, source: Path, content: str, signature: str) -> Iterator[None]:
        """The file is recorded before it is written too, so that it is known as ours after a kill."""
        key = os.fsencode(file)
        self._replaced.update(old for (old,) in self._run("SELECT content FROM files WHERE file = ?", key))
        self._run("INSERT OR REPLACE INTO files VALUES (?, ?, ?, '', '')", key, os.fsencode(source), content)
        yield
        written = file_hash(self.folder / file)
        self._run("UPDATE files SET signature = ?, written = ? WHERE file = ?", signature, written, key)

    def _drop_replaced(self) -> None:
        """Drop the pages of documents that have changed since, unless another file was written from the same bytes."""
        for content in self._replaced - {content for _, _, content in self.owners()}:
            self._run("DELETE FROM pages WHERE content = ?", content)
