"""Reading PDFs in a child process."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import PngImagePlugin
from reportlab.lib.pdfencrypt import StandardEncryption

from foveal.media.pdf import PageSize, Pdf, PdfError, PdfLocked, PdfReader, PdfTooSlow
from foveal.media.pdf.text import clean_text
from foveal.records import Size
from foveal.rpc.threads import off_loop
from foveal.settings import MIB
from support import pdfs
from support.images import media, noise, saved
from support.waiting import eventually, until

RED_CORNER = "1 0 0 rg 0 0 100 100 re f"  # At the bottom left, before any rotation.
PARAGRAPHS = [
    "A page is drawn only when no cache has it, and its text layer tells the decoder which words are likely to come "
    "next, so that several of them can be checked in one step of the model.",
    "Nothing else changes.",
]


@pytest.fixture(scope="module")
def reader():
    with PdfReader() as reader:
        yield reader


def child_of(reader):
    """Start the reader's child, and return it."""
    others = pdfs.readers()
    reader.count(Pdf(pdfs.numbered(1)))
    (child,) = pdfs.readers() - others
    return child


def test_a_path_and_bytes_give_the_same_pages(reader, tmp_path):
    file = pdfs.numbered(3, size=(300, 400))
    (path := tmp_path / "café 報告.pdf").write_bytes(file)
    for pdf in Pdf(file), Pdf(path), Pdf(b"\xef\xbb\xbfWarning: junk first\n" + file):
        assert reader.sizes(pdf) == [PageSize(300, 400)] * 3
        assert [reader.text(pdf, page) for page in (3, 1)] == ["This is page 3.", "This is page 1."]


@pytest.mark.parametrize(
    ("entries", "size", "red"),
    [
        ("/MediaBox [0 0 200 400]", Size(20, 40), np.s_[30:, :10]),
        ("/MediaBox [0 0 200 400] /Rotate 90", Size(40, 20), np.s_[:10, :10]),
        ("/MediaBox [0 0 900 900] /CropBox [50 0 250 400]", Size(20, 40), np.s_[30:, :5]),
        ("/MediaBox [0 0 200 400] /UserUnit 50", Size(20, 40), np.s_[30:, :10]),
    ],
)
def test_a_page_is_drawn_on_white_as_a_viewer_shows_it(reader, entries, size, red):
    pdf = Pdf(pdfs.by_hand(entries, content=RED_CORNER))
    assert reader.size(pdf, 1).fit(40) == size
    expected = np.full((size.height, size.width, 3), 255)
    expected[red] = (255, 0, 0)
    assert np.array_equal(reader.draw(pdf, 1, size), expected)


def test_text_typed_into_a_form_is_drawn(reader):
    def ink(value):
        pdf = Pdf(pdfs.pdf(lambda canvas: canvas.acroForm.textfield(value, name="total", x=72, y=700)))
        return (np.asarray(reader.draw(pdf, 1, Size(612, 792))).max(2) < 100).sum()

    assert ink("1,234,567,890.00") > ink("") + 50


def test_a_text_layer_has_a_line_for_each_paragraph_and_a_scan_has_none(reader):
    pdf = Pdf(pdfs.pdf("\n".join(PARAGRAPHS), noise(20, 20)))
    assert [reader.text(pdf, 1), reader.text(pdf, 2)] == ["\n".join(PARAGRAPHS), ""]


def test_a_word_that_is_hyphenated_at_a_lines_end_is_joined(reader):
    def page(canvas):
        canvas.drawString(72, 700, "A well-known kind of docu-")
        canvas.drawString(72, 686, "ment.")

    assert reader.text(Pdf(pdfs.pdf(page)), 1) == "A well-known kind of document."


@pytest.mark.parametrize(
    ("found", "written"),
    [
        ("e\ufb03cient \ufb01les, x² and ½", "efficient files, x² and ½"),
        ("a\x00b\x1b[0m\tc\xa0 d\xade\r\n\r\n", "ab[0m c de"),
        ("Heading\r\nif (x) {\r\n}", "Heading\nif (x) {\n}"),
        (
            "A first item that fills its whole line\r\n• The next",
            "A first item that fills its whole line\n• The next",
        ),
        ("文" * 20 + "\r\n" + "字" * 5, "文" * 20 + "字" * 5),
        ("\u201cIt\u2019s\u201d", '"It\'s"'),
        ("", ""),
    ],
)
def test_text_is_cleaned(found, written):
    assert clean_text(found) == written


@pytest.mark.parametrize(
    ("pdf", "kind", "message"),
    [
        (Pdf(pdfs.damaged()), PdfError, "is damaged, or is not a PDF."),
        (Pdf(b""), PdfError, "is damaged, or is not a PDF."),
        (Pdf(pdfs.numbered(1, password="a")), PdfLocked, "is locked with a password."),
        (Pdf(pdfs.numbered(1, password="a"), "b"), PdfLocked, "is locked, and the password is wrong."),
        (Pdf(pdfs.without_pages()), PdfError, "has no pages."),
        (Pdf(pdfs.by_hand("", "").replace(b"5 0 R]", b"9 0 R]")), PdfError, "is damaged at page 2."),
    ],
)
def test_an_error_names_its_cause_and_the_reader_goes_on(reader, pdf, kind, message):
    with pytest.raises(kind) as error:
        reader.sizes(pdf)
    assert error.value.message == message
    assert reader.count(Pdf(pdfs.numbered(2))) == 2


def test_a_password_opens_a_pdf_and_one_that_only_forbids_copying_needs_none(reader):
    restricted = StandardEncryption("", "owner", canCopy=0, canPrint=0, strength=128)
    for pdf in Pdf(pdfs.numbered(1, password="sesame"), "sesame"), Pdf(pdfs.numbered(1, password=restricted)):
        assert reader.text(pdf, 1) == "This is page 1."
    with pytest.raises(PdfError, match="has no page 2: its last is page 1"):
        reader.text(pdf, 2)


def test_threads_share_a_reader(reader):
    files = [Pdf(pdfs.pdf(f"File {number}")) for number in range(4)] * 5
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(reader.text, files, [1] * 20)) == [f"File {number}" for number in range(4)] * 5


def test_a_child_that_was_killed_while_idle_is_replaced_without_an_error():
    with PdfReader() as reader:
        child_of(reader).kill()
        assert reader.count(Pdf(pdfs.numbered(2))) == 2


def test_a_pdf_that_kills_each_child_is_blamed():
    others = pdfs.readers()

    def kill():
        for child in pdfs.readers() - others:
            child.kill()

    with PdfReader(check=kill) as reader, pytest.raises(PdfError, match=r"crashed the PDF reader at page 1\."):
        reader.draw(Pdf(pdfs.endless()), 1, Size(2000, 2000))


@pytest.mark.parametrize("padding", [0, 8 * MIB])  # A socket does not hold the larger file, so sending it blocks.
def test_a_child_that_hangs_is_killed_at_the_time_limit(padding):
    with PdfReader() as reader:
        (child := child_of(reader)).suspend()
        reader._seconds = 0.2
        began = time.monotonic()
        with pytest.raises(PdfTooSlow, match=r"took more than 0\.2 seconds to read at page 1\."):
            reader.text(Pdf(pdfs.numbered(1) + b" " * padding), 1)
        assert time.monotonic() - began < 10
        assert not child.is_running()


async def test_cancelling_a_job_kills_its_child():
    begun = threading.Event()

    def job():
        begun.set()
        reader.count(Pdf(pdfs.numbered(1)))

    with PdfReader() as reader:
        (child := child_of(reader)).suspend()
        task = asyncio.create_task(off_loop(0, job))
        await until(begun.is_set)
        task.cancel()
        await until(lambda: not child.is_running())


def test_closing_a_reader_ends_its_child():
    with PdfReader() as reader:
        child = child_of(reader)
    eventually(lambda: not child.is_running())


def test_memory_is_flat_over_500_pages(tmp_path):
    (path := tmp_path / "scans.pdf").write_bytes(pdfs.pdf(*(noise(100, 100, seed) for seed in range(500))))
    pdf = Pdf(path)
    with PdfReader() as reader:
        child = child_of(reader)
        used = []
        for page in range(1, 501):
            reader.draw(pdf, page, Size(50, 50))
            used.append(child.memory_info().rss)
    assert max(used) - max(used[:50]) < 4 * MIB  # The pictures take 14 MiB.


def test_a_pdf_is_told_from_an_image_that_mentions_one():
    info = PngImagePlugin.PngInfo()
    info.add_text("Source", "%PDF-1.7")
    picture = noise(8, 8)
    assert not media(saved(picture, pnginfo=info)).is_pdf
    assert not media(saved(picture, "JPEG", comment=b"%PDF-1.7")).is_pdf
    assert media(pdfs.numbered(1)).is_pdf
    assert media(b"\r\n" + pdfs.numbered(1)).is_pdf
