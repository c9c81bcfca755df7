from dataclasses import replace

import pytest

from foveal.errors import BadMedia
from foveal.families import Family
from foveal.families.clips import clip
from foveal.records import Header, Media, Modality
from support.published import MODELS
from support.published_runs import write_files

FPS = 10


def video(seconds, **options):
    times = tuple(frame / FPS for frame in range(seconds * FPS))
    return Media(Modality.VIDEO, header=Header(160, 120, times, seconds), options=options)


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if "video" in model.placeholders])
def test_a_part_of_a_video_is_sampled_as_a_video_of_that_length_is(name, tmp_path):
    prompter = Family.of(write_files(MODELS[name], tmp_path)).prompter()
    part, short = video(100, start=64, end=72, num_frames=4), video(8, num_frames=4)
    plan, expected = prompter.plan_item(part, {}), prompter.plan_item(short, {})
    assert plan == replace(expected, frames=tuple(64 * FPS + frame for frame in expected.frames))
    if hasattr(prompter, "steps_per_second"):
        assert prompter.times(part, plan, 2) == prompter.times(short, expected, 2)


@pytest.mark.parametrize(
    ("options", "first", "times", "duration"),
    [
        ({"start": 0.7}, 7, (0.7, 0.8, 0.9), 1),
        ({"end": 0.2}, 0, (0, 0.1), 0.2),
        ({"start": 0.1 + 0.2, "end": 0.45}, 3, (0.3, 0.4), 0.45),
        ({"start": 0.52, "end": 0.53}, 5, (0.52,), 0.53),
        ({"start": 0.9, "end": 500}, 9, (0.9,), 1),
    ],
)
def test_a_part_has_the_frames_that_are_on_screen_in_it(options, first, times, duration):
    part, index = clip(video(1, fps=2, **options))
    assert (index, part.header.duration, part.options) == (first, duration, {"fps": 2})
    assert part.header.frame_times == pytest.approx(times)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"start": 1}, "lasts 1 seconds"),
        *((each, "end after the start") for each in ({"start": -1}, {"end": 0}, {"start": "0:01"}, {"end": True})),
        ({"start": float("nan")}, "end after the start"),
    ],
)
def test_a_part_that_the_video_lacks_is_refused(options, words):
    with pytest.raises(BadMedia, match=words):
        clip(video(1, **options))
