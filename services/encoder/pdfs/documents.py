"""Keeps the encoder's latest PDFs, lists their pages, and draws a page at the size that its plan needs."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from PIL import Image

from foveal.errors import FileNeeded
from foveal.media.header import content_hash
from foveal.media.limits import MediaLimits
from foveal.media.pdf import Pdf, PdfError, PdfLocked, PdfReader, PdfTooSlow
from foveal.records import MAX_PREDICTION_CHARACTERS, EncodeRequest, Header, Media, PdfPage, Plan, Size, digest
from foveal.resources.cancellation import raise_if_cancelled
from foveal.rpc.threads import off_loop
from foveal.services.encoder.cache.embedding_cache import FairLRU
from foveal.services.encoder.fair_queue import Priority
from foveal.services.encoder.pdfs.readers import ReaderPool
from foveal.settings import MIB, Settings

T = TypeVar("T")

_TEXT_SECONDS = 5  # No later page's text is read. It only makes decoding faster, so it is not worth a longer wait.
_REMEDIES: dict[type[PdfError], str] = {
    PdfLocked: " Send a copy that needs none.",
    PdfTooSlow: " The limit is --pdf-timeout.",
}


class Documents:
    def __init__(self, settings: Settings, readers: int) -> None:
        self._limits = MediaLimits(settings)
        self._files = FairLRU(settings.pdf_cache_mb * MIB)
        self._readers = ReaderPool(readers, settings.pdf_timeout)
        self._turns = WeakValueDictionary[tuple[bytes, bytes], asyncio.Lock]()  # By client and file.
        self.pages_drawn = 0

    def close(self) -> None:
        self._readers.close()

    async def with_file(self, media: Media, cache_scope: bytes, client: bytes) -> Media:
        """The item with the kept copy of its file, so that all pages share one, whose hash is verified only once."""
        key = digest(cache_scope, media.content_hash)
        if (file := self._files.get(key)) is not None:
            return replace(media, file=file)
        if media.file is None:
            raise FileNeeded("This encoder does not have the PDF. Send the item with its file.")
        if await off_loop(len(media.file), content_hash, media) != media.content_hash:
            raise media.refuse("does not match its hash.")
        self._files.put(key, media.file, client)
        return replace(media, file=self._files.get(key) or media.file)  # Another call may have been first.

    async def pages(self, media: Media, priority: Priority) -> list[PdfPage]:
        async with self._turn(media, priority):
            return await self._run(media, partial(self._read, media), priority)

    @asynccontextmanager
    async def drawn(self, request: EncodeRequest, priority: Priority) -> AsyncIterator[Image.Image]:
        """The page's picture. The PDF's next page is not drawn until the block ends, so pictures do not pile up."""
        media = request.media
        if not (media.header.width and media.header.height):
            raise media.refuse("has no width or no height.")
        self._limits.check(media, media.header)
        size = drawing_size(media.header, request.plan)
        async with self._turn(media, priority):
            picture = await self._run(media, lambda reader, pdf: reader.draw(pdf, media.page, size), priority)
            self.pages_drawn += 1
            yield picture

    def _turn(self, media: Media, priority: Priority) -> asyncio.Lock:
        """A client's PDF takes one reader at a time, however many of its pages are wanted."""
        return self._turns.setdefault((priority.client, media.content_hash), asyncio.Lock())

    async def _run(self, media: Media, work: Callable[[PdfReader, Pdf], T], priority: Priority) -> T:
        assert media.file is not None
        try:
            return await self._readers.run(Pdf(media.file, key=media.content_hash), work, priority)
        except PdfError as error:
            raise media.refuse(error.of_page(media.page) + _REMEDIES.get(type(error), "")) from None

    def _read(self, media: Media, reader: PdfReader, pdf: Pdf) -> list[PdfPage]:
        self._limits.check_pages(media, reader.count(pdf))
        sizes = reader.sizes(pdf)
        texts = _texts(reader, pdf, len(sizes))
        return [PdfPage(size, next(texts, "")) for size in sizes]


def _texts(reader: PdfReader, pdf: Pdf, pages: int) -> Iterator[str]:
    """The text of the first pages, as far as it can be read in time. A page whose text fails may still be drawn."""
    deadline = time.monotonic() + _TEXT_SECONDS
    room = MAX_PREDICTION_CHARACTERS
    with suppress(PdfError):
        for number in range(1, pages + 1):
            raise_if_cancelled()
            if not room or time.monotonic() > deadline:
                return
            yield (text := reader.text(pdf, number)[:room])
            room -= len(text)


def drawing_size(header: Header, plan: Plan) -> Size:
    """The header's size or, if the plan only shrinks the page, the smallest of that shape that it need not enlarge."""
    scales = [max(size.width / header.width, size.height / header.height) for size in plan.sizes]
    scale = min(max(scales, default=1), 1)
    sides = (min(max(math.ceil(side * scale), 1), side) for side in (header.width, header.height))
    return Size(*sides)
