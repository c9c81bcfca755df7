"""PDFs in the encoder: which pages are drawn and at what size, what is cached, and files that hang PDFium."""

import asyncio
from contextlib import aclosing, closing
from dataclasses import replace

import pytest
import torch

from foveal.errors import BadMedia, FileNeeded
from foveal.families import Family
from foveal.media.pdf import Pdf, PdfReader, PdfTooSlow
from foveal.records import EncodeRequest, Header, PageSize, PdfPage, Plan, Size
from foveal.services.encoder.encoder import Encoder
from foveal.services.encoder.fair_queue import Priority
from foveal.services.encoder.pdfs import documents, readers
from foveal.settings import Settings
from support import pdfs
from support.encoding import embeddings, encode_request
from support.images import media
from support.waiting import until

FILE = pdfs.numbered(3, size=(256, 256))


def new_encoder(checkpoint, **settings):
    return aclosing(Encoder(checkpoint, Settings("", dtype="float32", **settings)))


@pytest.fixture
async def encoder(tiny_vlm):
    async with new_encoder(tiny_vlm) as encoder:
        yield encoder


@pytest.fixture
def page(tiny_vlm):
    def request(number):
        item = replace(media(FILE), page=number, header=Header(256, 256))
        return EncodeRequest(item, Family.of(tiny_vlm).prompter().plan(item, {}))

    return request


async def test_a_page_has_the_embeddings_of_its_picture_and_is_drawn_once(tiny_vlm, encoder, page):
    first, second, again = [await embeddings(encoder, page(number)) for number in (1, 2, 2)]
    assert encoder.counters()["pages_drawn"] == 2
    assert torch.equal(second, again)
    assert not torch.equal(first, second)
    with PdfReader() as reader:
        picture = reader.draw(Pdf(FILE), 2, Size(256, 256))
    assert torch.equal(second, await embeddings(encoder, encode_request(tiny_vlm, picture)))


async def test_a_second_encoder_finds_the_pages_and_their_embeddings_in_redis(tiny_vlm, page, redis_server):
    results = []
    for work in (1, 0):
        async with new_encoder(tiny_vlm, redis=redis_server.url, redis_timeout=10) as encoder:
            await encoder.cache.shared.connection.open()
            pages = await encoder.read_pdf(media(FILE))
            assert pages == tuple(PdfPage(PageSize(256, 256), f"This is page {n}.") for n in (1, 2, 3))
            results.append(await embeddings(encoder, page(1)))
            assert (encoder.counters()["items_probed"], encoder.counters()["pages_drawn"]) == (work, work)
    assert torch.equal(*results)


async def test_a_page_needs_no_file_once_its_own_scope_has_sent_it(encoder, page):
    bare = replace(page(1), media=page(1).media.without_payload())
    await encoder.read_pdf(media(FILE), b"another tenant")
    with pytest.raises(FileNeeded):
        await embeddings(encoder, bare)
    with pytest.raises(BadMedia, match="does not match its hash"):
        await embeddings(encoder, replace(bare, media=replace(bare.media, file=pdfs.numbered(1))))
    await encoder.read_pdf(media(FILE))
    assert len(await embeddings(encoder, bare)) == bare.plan.tokens


async def test_the_text_of_a_pdf_is_bounded(encoder, monkeypatch):
    monkeypatch.setattr(documents, "MAX_PREDICTION_CHARACTERS", 19)
    assert [page.text for page in await encoder.read_pdf(media(FILE))] == ["This is page 1.", "This", ""]


async def test_a_pdf_whose_text_cannot_be_read_keeps_its_pages(encoder, page, monkeypatch):
    read = PdfReader.text

    def text(reader, pdf, number):
        if number == 2:
            raise PdfTooSlow("took too long.")
        return read(reader, pdf, number)

    monkeypatch.setattr(PdfReader, "text", text)
    assert [each.text for each in await encoder.read_pdf(media(FILE))] == ["This is page 1.", "", ""]
    assert len(await embeddings(encoder, page(2))) == page(2).plan.tokens


@pytest.mark.parametrize(
    ("sizes", "drawn"),
    [
        ((), Size(1000, 2000)),
        ((Size(250, 500),), Size(250, 500)),
        ((Size(500, 500),), Size(500, 1000)),
        ((Size(100, 200), Size(500, 500)), Size(500, 1000)),
        ((Size(1024, 2048),), Size(1000, 2000)),
    ],
)
def test_a_page_is_drawn_no_larger_than_its_plan_needs(sizes, drawn):
    assert documents.drawing_size(Header(1000, 2000), Plan(1, sizes)) == drawn


async def test_a_page_that_hangs_holds_no_cores_and_its_child_ends_with_the_call(encoder, page):
    others = pdfs.readers()
    await encoder.read_pdf(media(FILE))
    (child,) = pdfs.readers() - others
    child.suspend()
    call = asyncio.create_task(embeddings(encoder, page(1)))
    await until(lambda: encoder.counters()["items_decoded"])
    assert not encoder._cores._claimed
    call.cancel()
    await until(lambda: not child.is_running())
    assert len(await embeddings(encoder, page(1))) == page(1).plan.tokens


async def test_jobs_that_hang_in_every_quick_reader_make_way_and_finish_in_the_slow_lane(monkeypatch):
    monkeypatch.setattr(readers, "QUICK_SECONDS", 0.2)
    others = pdfs.readers()

    def count(pages):
        priority = Priority(b"", 0, pages)
        return asyncio.create_task(pool.run(Pdf(pdfs.numbered(pages)), PdfReader.count, priority))

    with closing(readers.ReaderPool(2, timeout=600)) as pool:
        await asyncio.gather(count(1), count(2))
        children = pdfs.readers() - others
        assert len(children) == 2
        for child in children:
            child.suspend()
        hung = [count(1), count(2)]
        async with asyncio.timeout(60):
            assert await count(3) == 3
            done, waiting = await asyncio.wait(hung, return_when=asyncio.FIRST_COMPLETED)
        assert all(task.result() == hung.index(task) + 1 for task in done)
        for task in waiting:
            task.cancel()
