import io

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from foveal.errors import BadMedia
from foveal.formats.arrays import to_tensor
from foveal.media.decode import decode
from foveal.offline.items import MediaConverter
from foveal.records import Header, Media, Modality
from support.images import media, noise, saved

IMAGE = noise(10, 6)
PIXELS = np.array(IMAGE)
CHW = torch.tensor(PIXELS).permute(2, 0, 1)
ROWS = torch.linspace(-1, 1, 2 * 5 * 48).view(2, 5, 48)


def items(word, value, embedding_shape=(1, 48)):
    return MediaConverter(embedding_shape, 1000).convert_all(Media(Modality[word.upper()], origin="data"), value)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


@pytest.mark.parametrize(
    "file",
    [
        *(saved(IMAGE, kind, **turned(n)) for kind in ("JPEG", "PNG", "TIFF", "WEBP") for n in (3, 6)),
        saved(Image.fromarray(np.dstack([PIXELS, PIXELS[..., 0]]))),
        saved(IMAGE.convert("P"), "GIF", transparency=int(np.array(IMAGE.convert("P"))[0, 0])),
        saved(IMAGE.convert("CMYK"), "JPEG"),
        saved(IMAGE.convert("1")),
        saved(Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)),
    ],
    ids=len,
)
def test_a_pil_image_gives_the_pixels_that_its_file_does(file):
    image = Image.open(io.BytesIO(file))
    for _ in ("only opened", "loaded"):
        assert np.array_equal(to_tensor(items("image", image)[0].raw), decode(media(file)))


@pytest.mark.parametrize(
    "value",
    [
        PIXELS,
        PIXELS / 255,
        PIXELS[::-1].copy()[::-1],
        np.asarray(IMAGE),
        CHW,
        CHW.numpy(),
        (CHW / 255).half(),
        CHW[None],
    ],
)
def test_arrays_and_tensors_have_channels_first_or_last(value):
    (item,) = items("image", value)
    assert np.array_equal(to_tensor(item.raw), PIXELS)


def test_grey_is_widened_and_alpha_is_laid_on_white():
    grey, first, clear = items("image", [PIXELS[..., 0], CHW[:1], np.zeros((6, 10, 4), np.uint8)])
    assert grey.raw == first.raw
    assert np.array_equal(to_tensor(grey.raw), PIXELS[..., [0, 0, 0]])
    assert to_tensor(clear.raw).min() == 255


def test_a_list_is_one_videos_frames_or_several_videos():
    stacked = np.stack([PIXELS] * 2)
    for value in ([IMAGE, IMAGE], (IMAGE, IMAGE), stacked, [CHW, CHW], torch.stack([CHW, CHW]) / 255, [stacked]):
        (item,) = items("video", value)
        assert np.array_equal(to_tensor(item.raw), stacked)
        assert item.header == Header(frame_times=(0, 1), duration=2, sampled=True)
    for value in ([stacked, stacked], [[IMAGE], (stacked, {"fps": 5})], np.stack([stacked] * 2)):
        assert len(items("video", value)) == 2


def test_metadata_gives_the_times_and_says_whether_to_sample():
    def header(metadata):
        return items("video", ([IMAGE, IMAGE], metadata))[0].header

    assert header({"fps": 4, "do_sample_frames": True}) == Header(frame_times=(0, 0.25), duration=0.5)
    assert header({"timestamps": [1, 7], "duration": 9}) == Header(frame_times=(1, 7), duration=9, sampled=True)
    assert header(VideoMetadata(99, fps=10, frames_indices=[5, 30])).frame_times == (0.5, 3)
    assert header({}).frame_times == (0, 1)


def test_a_start_and_an_end_go_with_frames_a_file_or_a_uuid():
    videos = items("video", [(video, {"start": np.float32(1), "end": 2}) for video in ([IMAGE], b"file", None)])
    assert [item.options for item in videos] == [{"start": 1, "end": 2}] * 3
    assert [(bool(item.raw), item.file) for item in videos] == [(True, None), (False, b"file"), (False, None)]


def test_a_sound_becomes_one_channel_of_floats():
    stereo = np.stack([np.full(20, 2**14, np.int16), np.zeros(20, np.int16)])
    for item in items("audio", [(stereo, 8000), (stereo.T, np.int64(8000)), ([0.25] * 20, 8000.0)]):
        assert (to_tensor(item.raw).tolist(), item.header.sample_rate) == ([0.25] * 20, 8000)


def test_a_dicts_other_arrays_are_extras():
    first, second = items("audio", [{"audio": (np.zeros(9), 8000), "speaker": [n, 2]} for n in (0, 1)])
    assert [to_tensor(item.extras["speaker"]).tolist() for item in (first, second)] == [[0, 2], [1, 2]]


@pytest.mark.parametrize(
    ("value", "embedding_shape", "shapes"),
    [
        (ROWS[0], (1, 48), [(5, 1, 48)]),
        (ROWS, (1, 48), [(5, 1, 48)] * 2),
        ([ROWS, ROWS[0].bfloat16()], (1, 48), [(10, 1, 48), (5, 1, 48)]),
        (ROWS[0], (3, 16), [(5, 3, 16)]),
        (ROWS[0].view(5, 3, 16), (3, 16), [(5, 3, 16)]),
        ({"image_embeds": ROWS.abs()}, (1, 48), [(5, 1, 48)] * 2),
        ({"image_embeds": ROWS, "image_size": (9, 9)}, (1, 48), [(10, 1, 48)]),
        ({"image_embeds": ROWS[0], "image_grid_thw": [[1, 2, 4], [1, 2, 6]]}, (1, 48), [(2, 1, 48), (3, 1, 48)]),
    ],
)
def test_embeddings_are_told_apart_and_split_into_items(value, embedding_shape, shapes):
    assert [item.embeddings.shape for item in items("image", value, embedding_shape)] == shapes


@pytest.mark.parametrize(
    ("word", "value", "message"),
    [
        ("image", np.zeros((3, 9, 3), np.uint8), "first or last. Give a PIL"),
        ("image", np.zeros((9, 9, 9), np.uint8), "1, 3 or 4 channels"),
        ("image", np.zeros((0, 9, 3), np.uint8), "has the shape"),
        ("image", PIXELS.astype(float), "outside 0 to 1"),
        ("image", PIXELS * np.nan, "outside 0 to 1"),
        ("image", PIXELS.astype(int), "white is unknown"),
        ("image", np.array([[None]]), "array of numbers"),
        ("image", torch.zeros(3, 9, 48), "pixels or embeddings"),
        ("image", noise(50, 50), "max-image-pixels"),
        ("image", Image.open(io.BytesIO(saved(IMAGE)[:99])), "cannot be decoded"),
        ("image", "cat.png", "pathlib.Path"),
        ("image", {"pixels": PIXELS}, "one of the keys"),
        ("image", {"image_embeds": ROWS[..., :40]}, r"this model's are \[tokens, 48\]"),
        ("image", {"image_embeds": ROWS, "image_size": 5}, r"\(width, height\)"),
        ("image", {"image_embeds": list(ROWS), "image_sizes": [(9, 9)]}, "an entry for each"),
        ("image", {"image_embeds": ROWS[0], "image_grid_thw": [[1, 2, 2]] * 2}, "do not divide"),
        ("video", IMAGE, "list of images"),
        ("video", [IMAGE, noise(9, 9)], "different sizes"),
        ("video", ([IMAGE], {"fps": 0}), "fps above 0"),
        ("video", ([IMAGE], {"rate": 2}), "unknown metadata 'rate'"),
        ("video", ([IMAGE], {"start": "1"}), "numbers of seconds"),
        ("video", (b"file", {"fps": 2}), "only a start and an end"),
        ("audio", np.zeros(99), "their rate"),
        ("audio", (np.zeros((20, 20)), 8000), "has the shape"),
        ("audio", (np.zeros(20, np.uint8), 8000), "int16"),
        ("audio", (np.zeros(20), 0.5), "whole number"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(word, value, message):
    with pytest.raises(BadMedia, match=message):
        items(word, value)
