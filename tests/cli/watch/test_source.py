import io
import time
from contextlib import closing
from fractions import Fraction

import pytest
from PIL import Image

from foveal.cli.errors import CommandError
from foveal.cli.watch.address import parse_source
from foveal.cli.watch.source import FrameSource
from support.live_peers import number_in, rtsp_camera
from support.videos import numbered, video_file


def opened(text, size=512):
    return closing(FrameSource(parse_source(str(text)), size))


def next_frame(source):
    deadline = time.monotonic() + 30
    while not (frame := source.newest()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return frame


@pytest.mark.parametrize(("kind", "copies"), [("mp4", 1), ("matroska", 1), ("h264", 1), ("mpegts", 2)])
def test_a_file_plays_at_its_own_pace_to_its_last_frame(tmp_path, kind, copies):
    count = 24 // copies
    parts = [[numbered(first + index) for index in range(count)] for first in range(0, 24, count)]
    path = tmp_path / "12:30 100%d.video"
    path.write_bytes(b"".join(video_file(images, kind, fps=25, g="5") for images in parts))
    frames = []
    with opened(path) as source:
        began = time.monotonic()
        while not source.exhausted:
            frames += filter(None, [source.newest()])
            time.sleep(0.15)
    numbers = [number_in(frame.jpeg) for frame in frames]
    assert numbers == sorted(set(numbers))
    assert numbers[-1] == 23
    assert time.monotonic() - began > 0.75
    for number, frame in zip(numbers, frames, strict=True):
        assert float(frame.label.removeprefix("0:")) == pytest.approx(number / 25, abs=0.2)


def test_a_frame_is_small_upright_and_in_square_pixels(tmp_path):
    def as_a_phone(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)

    picture = Image.new("RGB", (320, 160))
    picture.paste("white", (160, 0, 320, 160))
    (path := tmp_path / "phone.mp4").write_bytes(video_file([picture] * 2, prepare=as_a_phone))
    with opened(path, 128) as source:
        image = Image.open(io.BytesIO(next_frame(source).jpeg)).convert("L")
    assert image.size == (32, 128)
    assert image.getpixel((16, 10)) > 200 > 50 > image.getpixel((16, 118))


def test_an_rtsp_stream_is_never_behind_and_is_opened_again(capsys):
    with rtsp_camera("me:hunter@2") as camera, opened(f"rtsp://me:hunter%402@{camera.host}/live") as source:
        next_frame(source)
        before = camera.number
        while camera.number < before + 30:
            time.sleep(0.05)
        assert number_in(next_frame(source).jpeg) > before + 20
        camera.drop.set()
        while camera.drop.is_set():
            time.sleep(0.01)
        last = camera.number
        while number_in(next_frame(source).jpeg) <= last:
            pass
    said = capsys.readouterr().err
    assert f"Lost rtsp://{camera.host} (" in said
    assert f"Watching rtsp://{camera.host} again." in said
    assert "hunter" not in said


def test_a_wrong_password_is_reported_and_not_shown():
    with rtsp_camera("me:right") as camera, pytest.raises(CommandError, match="401 Unauthorized") as refusal:
        opened(f"rtsp://me:hunter2@{camera.host}/live?password=hunter2")
    assert "hunter2" not in refusal.value.message


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("RTSP://me:hun@ter@camera.test:554/live", "rtsp://camera.test:554"),
        ("rtsp://[::1]/user=me&password=hunter", "rtsp://[::1]"),
        ("rtsp://me:123/hunter@camera.test/live", "the rtsp stream"),
        ("http://camera.test?password=hun@ter", "the http stream"),
        ("rtsp:/me:hunter@camera.test", "SOURCE"),
        ("me:hunter@camera.test/live", "SOURCE"),
        ("/dev/video2", "camera /dev/video2"),
    ],
)
def test_a_name_holds_no_password(text, name):
    assert parse_source(text).name == name
