import base64
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

from foveal.checkpoint import Checkpoint
from foveal.errors import BadMedia, InvalidRequest
from foveal.families import Family
from foveal.records import EncodeRequest, Header, Media, Modality
from foveal.services.encoder.decoding.content import content_of
from foveal.services.encoder.encoder import Encoder
from foveal.services.renderer.renderer import Renderer
from foveal.settings import Settings
from support.chats import for_renderer
from support.images import image_part, media, noise, photo, text_part
from support.reference import Reference, greedy
from support.stack import Stack, token_ids
from support.videos import Frames, probed, video_file
from support.web import web_server

QUESTION = "What animal is shown, and what comes after it?"
PHOTOS = [photo(name, (160, 120)) for name in ("chelsea", "coffee", "rocket")]


@pytest.fixture(scope="module")
def checkpoint():
    return Checkpoint.find("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")


@pytest.fixture(scope="module")
def processor(checkpoint):
    return transformers.AutoProcessor.from_pretrained(checkpoint.folder)


@pytest.fixture(scope="module")
def renderer(checkpoint):
    return Renderer(checkpoint)


def reference_inputs(processor, parts, **options):
    def content(part):
        if isinstance(part, Frames):
            return {"type": "video", "video": np.stack(part.images)}
        return text_part(part) if isinstance(part, str) else {"type": "image", "image": part}

    if videos := [part for part in parts if isinstance(part, Frames)]:
        options["do_sample_frames"] = False
        options["video_metadata"] = [
            VideoMetadata(n, video.fps, duration=n / video.fps, frames_indices=list(range(n)))
            for video in videos
            for n in [len(video.images)]
        ]
    messages = [{"role": "user", "content": [content(part) for part in parts]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, (str, Frames))]
    arrays = [np.stack(video.images) for video in videos]
    return processor(text=text, images=images or None, videos=arrays or None, return_tensors="pt", **options)


def still(count, fps):
    return Frames([noise(8, 6)] * count, fps)


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        ((still(1, 30), QUESTION), {}),
        (("Before ", still(21, 0.005), "1 after"), {}),
        ((still(2, 0.4), "and", still(2, 3), QUESTION), {}),
        ((noise(90, 40), QUESTION), {}),
        ((noise(90, 40), QUESTION), {"do_image_splitting": False}),
        ((noise(40, 90), QUESTION), {"longest_edge": 1100}),
        ((noise(50, 50), QUESTION), {"longest_edge": 3072}),
    ],
)
def test_token_ids_equal_transformers(renderer, processor, parts, options):
    theirs = {"size": options} if "longest_edge" in options else options
    if isinstance(parts[0], (str, Frames)):
        theirs = {"do_resize": False}  # Resizing takes seconds, and changes none of a video's token ids.
    prompt = renderer.render(for_renderer([("user", *parts)], processor_options=options)).prompt
    assert list(prompt.token_ids) == reference_inputs(processor, parts, **theirs)["input_ids"][0].tolist()


def test_a_video_tag_that_is_typed_is_text(renderer, processor):
    parts = ("What does <video> mean in HTML?",)
    prompt = renderer.render(for_renderer([("user", *parts)])).prompt
    assert processor.tokenizer.decode(prompt.token_ids).count(parts[0]) == 1


@pytest.mark.parametrize(("count", "fps"), [(1, 30), (10, 30), (100, 25), (317, 29.97), (1500, 24)])
def test_the_frames_of_a_short_video_are_those_that_transformers_takes(renderer, processor, count, fps):
    header = Header(8, 8, tuple(index / fps for index in range(count)), count / fps)
    expected = processor.video_processor.sample_frames(VideoMetadata(count, fps, duration=count / fps))
    assert renderer.prompter.plan_item(Media(Modality.VIDEO, header=header), {}).frames == tuple(expected)


def test_low_detail_takes_few_frames(renderer):
    video = Media(Modality.VIDEO, header=Header(8, 8, tuple(range(500)), 500))
    plans = [renderer.prompter.plan_item(replace(video, low_detail=low), {}) for low in (False, True)]
    assert [plan.tokens for plan in plans] == [64 * 64, 8 * 64]


@pytest.mark.parametrize("options", [{"longest_edge": 3073}, {"longest_edge": 511}, {"fps": 0}, {"num_frames": 0}])
def test_options_have_bounds(renderer, options):
    with pytest.raises(InvalidRequest, match=f"{next(iter(options))} must be"):
        renderer.prompter.plan_item(media(PHOTOS[0]), options)


def test_the_first_smolvlm_takes_no_video(smolvlm):
    assert list(Family.of(smolvlm).prompter().placeholders) == [Modality.IMAGE]


@pytest.mark.parametrize("options", [{}, {"longest_edge": 1100, "fps": 0.3}, {"num_frames": 100}])
def test_no_image_or_file_costs_more_than_the_worst_case(renderer, options):
    prompter, sides = renderer.prompter, (1, 500, 513, 2047, 9000)
    headers = {
        Modality.IMAGE: [Header(width, height) for width in sides for height in sides],
        Modality.VIDEO: [Header(8, 8, tuple(range(count)), count) for count in sides],
    }
    for modality, some in headers.items():
        worst = prompter.worst_case(modality, options).header
        tokens = [prompter.plan_item(Media(modality, header=header), options).tokens for header in (worst, *some)]
        assert tokens[0] == max(tokens[1:])


def test_embeddings_need_a_size_only_where_their_count_leaves_the_grid_open(renderer):
    def plan(tiles, modality=Modality.IMAGE, **fields):
        return renderer.prompter.plan_item(Media(modality, header=Header(embeddings=64 * tiles, **fields)), {})

    assert [plan(1).rows, plan(17).rows, plan(13, width=400, height=300).rows] == [0, 4, 3]
    assert plan(2, Modality.VIDEO, frame_times=(0, 5), duration=9, sampled=True).frames == (0, 1)
    with pytest.raises(BadMedia, match="needs the size"):
        plan(13)
    with pytest.raises(BadMedia, match="needs the times"):
        plan(2, Modality.VIDEO)


def test_a_videos_pixels_equal_transformers(checkpoint, renderer, processor):
    tower = Encoder(checkpoint, Settings("", dtype="float32")).tower
    video = Frames([noise(77, 130, seed) for seed in range(2)])
    request = EncodeRequest(video.media(), renderer.prompter.plan_item(video.media(), {}))
    pixels = torch.stack([tile.data for tile in tower.tiles(content_of(request), request.plan)]).permute(0, 3, 1, 2)
    expected = reference_inputs(processor, [video])["pixel_values"][0]
    assert torch.equal(pixels, (expected * 127.5 + 127.5).round().byte())


def test_a_video_is_answered_as_transformers_answers_it(checkpoint, processor):
    """The file holds the listed frames without loss, at their times, among others that must be passed over."""
    video, other = Frames(PHOTOS, fps=0.5), noise(160, 120)
    shown = [PHOTOS[0], other, other, PHOTOS[1], other, PHOTOS[2]]
    file = video_file(shown, "mov", "png", fps=Fraction(1, 2), times=[0, 0.2, 1.9, 2, 3, 4])
    assert probed(file).header.duration == 6
    inputs = reference_inputs(processor, [video, QUESTION])
    expected = greedy(Reference(checkpoint).model, processor.tokenizer, inputs, 24)
    assert "cat" in expected.text

    flags = ("--dtype", "float32", "--allowed-media-domains", "127.0.0.1")
    with Stack(checkpoint.folder, *flags) as stack, web_server({"/clip.mov": file}) as port:
        assert token_ids(stack.chat_over_grpc(for_renderer([("user", video, QUESTION)]), max_tokens=24)) == (
            expected.token_ids
        )
        inline = "data:video/quicktime;base64," + base64.b64encode(file).decode()
        for part, options in [
            ({"type": "video", "video": [image_part(image)["image_url"]["url"] for image in PHOTOS], "fps": 0.5}, {}),
            ({"type": "video_url", "video_url": {"url": f"http://127.0.0.1:{port}/clip.mov"}}, {"fps": 0.5}),
            ({"type": "video_url", "video_url": {"url": inline}}, {"num_frames": 3}),
        ]:
            messages = [{"role": "user", "content": [part, text_part(QUESTION)]}]
            answer = stack.chat(messages, max_tokens=24, extra_body={"mm_processor_kwargs": options})
            assert answer.usage.prompt_tokens == len(expected.prompt_ids)
            assert answer.choices[0].message.content.strip() == expected.text.strip()
        counters = stack.counters("encoder")
        assert (counters["tiles_encoded"], counters["items_probed"]) == (3, 1)  # So each form gave the same pixels.

        part = {"type": "video_url", "video_url": {"url": inline, "start": 2, "end": 5, "num_frames": 2}}
        messages = [{"role": "user", "content": [part, text_part(QUESTION)]}]
        answer = stack.chat(messages, max_tokens=1, extra_body={"return_details": True})
        (item,) = answer.choices[0].details["media"]
        assert (item["frame_times"], item["encoded_tiles"]) == ([2, 4], [])
