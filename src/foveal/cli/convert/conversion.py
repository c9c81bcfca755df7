"""One run's work: reads the pages that the store lacks, and writes each document as soon as its last page is in."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial

from foveal.cli.convert import pictures
from foveal.cli.convert.documents import Document
from foveal.cli.convert.model import ServedModel
from foveal.cli.convert.names import output_names, source_of
from foveal.cli.convert.outputs import Output
from foveal.cli.convert.pages import Page
from foveal.cli.convert.reader import PageReader, word_counts
from foveal.cli.convert.recipes import OcrRecipe
from foveal.cli.convert.store import Store
from foveal.cli.errors import CommandError
from foveal.cli.progress import progress_bar, say_above_bar
from foveal.cli.sender import Job, Sender

_FEWEST_WAITING = 3


class Conversion:
    def __init__(
        self, documents: Sequence[Document], formats: Sequence[str], store: Store, checkpoint: str, recipe: OcrRecipe
    ) -> None:
        self._formats = formats
        self._store = store
        self._checkpoint = checkpoint
        self._recipe = recipe
        self._settings = _digest(checkpoint, asdict(recipe))
        self.names = output_names(documents, formats, store)
        self._unread = {
            document: document.pages.keys() - store.finished_pages(document.content, self._settings)
            for document in documents
        }
        self._failed: set[Document] = set()
        self.total_pages = sum(len(document.pages) for document in documents)
        self.failed_pages = 0

    @property
    def unread_pages(self) -> int:
        return sum(map(len, self._unread.values()))

    def write_finished(self) -> None:
        """Write what earlier runs have read. A file that is up to date is left alone, with any edits in it."""
        for document, unread in self._unread.items():
            if not unread:
                self._write(document)

    def read(self, sender: Sender, model: ServedModel) -> None:
        with progress_bar(self.total_pages, self.total_pages - self.unread_pages, "page") as bar:

            def progress() -> None:
                if self.failed_pages:
                    bar.set_postfix(failed=self.failed_pages, refresh=False)
                bar.update()

            asyncio.run(sender.run(self._jobs(sender, model, progress)))

    def _jobs(self, sender: Sender, model: ServedModel, progress: Callable[[], None]) -> Iterator[Job]:
        # Only a few pages wait for their first token. That keeps the tower busy and the pages in order, and the number
        # that are decoding follows the server's speed.
        waiting = asyncio.Semaphore(max(sender.concurrency // 16, _FEWEST_WAITING))

        async def convert(document: Document, number: int) -> None:
            await waiting.acquire()
            with ExitStack() as place:
                place.callback(waiting.release)
                page = await self._read_page(document, number, sender, model, on_token=place.close)
            self._record(document, number, page)
            progress()
            if not self._unread[document]:
                await asyncio.to_thread(self._write, document)

        for document, unread in self._unread.items():
            for number in sorted(unread):
                yield Job(0, partial(convert, document, number))

    async def _read_page(
        self, document: Document, number: int, sender: Sender, model: ServedModel, on_token: Callable[[], None]
    ) -> Page:
        source = document.pages[number]
        try:
            whole = await asyncio.to_thread(pictures.draw, source, self._recipe.pixels)
            text_layer = await asyncio.to_thread(source.text)
            document.check_unchanged()
        except CommandError as error:
            return Page(failure=error.message)
        return await PageReader(sender, model, text_layer, on_token).read(whole) if whole else Page()

    def _record(self, document: Document, number: int, page: Page) -> None:
        earlier = self._store.page(document.content, self._settings, number)
        if not page.failure or word_counts(page.transcripts).total() >= word_counts(earlier.transcripts).total():
            self._store.add_page(document.content, self._settings, number, page)
        self._unread[document].remove(number)
        if page.failure:
            self.failed_pages += 1
            self._failed.add(document)
            say_above_bar(f"{document.path}: page {number} failed. {page.failure}")

    def _write(self, document: Document) -> None:
        store = self._store
        load = partial(store.page, document.content, self._settings)
        output = Output(document, self._checkpoint, self._recipe.markup, load)
        signature = _digest(document.content, self._settings, list(document.pages))
        has_failed = document in self._failed
        for suffix in self._formats:
            file = f"{self.names[document]}.{suffix}"
            path = store.folder / file
            if store.signature(file) == signature and path.exists():
                continue
            if store.is_edited(file):
                say_above_bar(f"{path} has been edited, so it is left as it is. Delete it to have it written again.")
                continue
            with store.writing(file, source_of(document), document.content, "" if has_failed else signature):
                output.write(path)


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]
