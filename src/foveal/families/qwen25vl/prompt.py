"""Qwen2-VL's prompts, but a video's grids are as far apart on the time axis as they are in seconds."""

from collections.abc import Sequence

import numpy as np

from foveal.families.clips import clip
from foveal.families.qwen2vl import prompt
from foveal.records import Media, Plan

_MAX_TIME_POSITION = 2**24  # Beyond this position, float32 cannot tell consecutive positions apart.
# Seconds by which frame intervals may vary in a constant-rate video, whose file may round times to hundredths.
_JITTER = 0.011


class Prompter(prompt.Prompter):
    def times(self, media: Media, plan: Plan, groups: int) -> Sequence[int]:
        rate = self.steps_per_second
        shown = np.array(media.header.frame_times)
        if plan.frames:
            part = clip(media)[0].header
            seconds = (max(part.duration, part.frame_times[-1]) - part.frame_times[0]) * self.group / len(plan.frames)
        else:
            (seconds,) = prompt.read_numbers(media, "second_per_grid_ts", 1) or [self.group / prompt.FPS]
        if groups * seconds * rate > _MAX_TIME_POSITION:
            raise media.refuse(f"lasts longer than the {_MAX_TIME_POSITION // rate} seconds that this model can count.")
        if len(plan.frames) > 2 and np.ptp(np.diff(shown)) > _JITTER:
            return ((shown[list(plan.frames[:: self.group])] - shown[plan.frames[0]]) * rate).astype(int).tolist()
        return self.steady_times(groups, np.float32(seconds))

    @property
    def steps_per_second(self) -> int:
        return self.checkpoint.config["vision_config"]["tokens_per_second"]

    def steady_times(self, groups: int, seconds: np.float32) -> Sequence[int]:
        """Time positions for a constant-rate video.

        They are computed in float32 and in transformers' order, since a product just short of a whole number is rounded
        down.
        """
        step = seconds * np.float32(self.steps_per_second)
        return (np.arange(groups, dtype=np.float32) * step).astype(int).tolist()
