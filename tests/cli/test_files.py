import base64
import io
import os
import wave

import pytest
from PIL import Image

from foveal.cli.errors import CommandError
from foveal.cli.files import attachments
from foveal.records import Size
from support.images import noise, saved
from support.videos import video_file

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]


def sound():
    out = io.BytesIO()
    with wave.open(out, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    return out.getvalue()


def payload(part):
    return base64.b64decode(part[part["type"]]["url"].partition(",")[2])


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        *[(lambda k=k: saved(noise(32, 32), k), "image_url") for k in ("JPEG", "WEBP", "GIF", "TIFF", "HEIF", "AVIF")],
        (lambda: saved(noise(32, 32), "JPEG", comment=b"from %PDF-1.7"), "image_url"),
        (lambda: saved(noise(32, 32), "GIF", save_all=True, append_images=[noise(32, 32, 1)]), "video_url"),
        (lambda: video_file([noise(32, 32)] * 2), "video_url"),
        (lambda: video_file([noise(32, 32)] * 2, "matroska"), "video_url"),
        (sound, "audio_url"),
    ],
)
def test_a_file_is_sent_whole_as_what_it_is_whatever_its_name(tmp_path, make, kind):
    (path := tmp_path / "file.pdf").write_bytes(make())
    (part,) = [attachment.part(None) for attachment in attachments(path)]
    assert (part["type"], payload(part)) == (kind, path.read_bytes())


@pytest.mark.parametrize(("kind", "size"), [("PDF", (1024, 2048)), ("TIFF", (400, 800))])
def test_each_page_is_an_image(tmp_path, kind, size):
    first, *others = [Image.new("RGB", (400, 800), colour) for colour in COLOURS]
    first.save(path := tmp_path / "scan.jpg", kind, save_all=True, append_images=others)
    pages = [Image.open(io.BytesIO(payload(attachment.part(None)))) for attachment in attachments(path)]
    assert [page.size for page in pages] == [size] * 3
    assert [page.getpixel((99, 99)) for page in pages] == [pytest.approx(colour, abs=3) for colour in COLOURS]


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_a_page_is_a_picture_of_the_size_that_is_asked_for(tmp_path, kind):
    first, *others = [Image.new("RGB", (400, 800), colour) for colour in COLOURS]
    first.save(path := tmp_path / "scan", kind, save_all=True, append_images=others)
    picture = attachments(path)[1].picture(lambda width, height: Size(round(width / 4), round(height / 8)))
    assert (picture.size, picture.getpixel((50, 50))) == ((100, 100), pytest.approx(COLOURS[1], abs=3))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda _: None, "No such file"),
        (os.mkfifo, "not a plain file"),
        (lambda path: path.write_bytes(b""), "is damaged, or is not"),
        (lambda path: path.write_bytes(b"%PDF-1.7 and no more"), "is damaged, or is not a PDF"),
        (lambda path: path.write_text("ffconcat version 1.0\nfile other.mp4\n"), "is damaged, or is not"),
    ],
)
def test_a_file_that_cannot_be_sent_says_why(tmp_path, make, cause):
    make(path := tmp_path / "file")
    with pytest.raises(CommandError, match=f"^{path} .*{cause}"):
        attachments(path)
