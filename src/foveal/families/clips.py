"""The part of a video that its options `start` and `end` choose."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import replace

from foveal.records import Media

_NAMES = ("start", "end")
_SLACK = 1e-6  # Seconds, so that rounding does not put a time on the wrong side of the frame that starts then.


def clip(media: Media) -> tuple[Media, int]:
    """The item with only the frames that are on screen from `start` until `end`, and the index of the first.

    Their times stay those of the whole video. An item with neither option is returned as it is.
    """
    header = media.header
    if not header.frame_times or media.options.keys().isdisjoint(_NAMES):
        return media, 0
    start, end = media.options.get("start", 0), media.options.get("end", math.inf)
    if not (type(start) in (int, float) and type(end) in (int, float) and 0 <= start < end):
        raise media.refuse("needs a start and an end in seconds, from 0 on, with the end after the start.")
    times = header.frame_times
    if start >= header.duration and start > times[-1]:
        raise media.refuse(f"lasts {header.duration:g} seconds, so its start is past its end.")
    first = max(bisect_right(times, start + _SLACK) - 1, 0)
    end = min(end, header.duration)
    last = len(times) if end == header.duration else bisect_left(times, end - _SLACK)
    kept = (max(times[first], start), *times[first + 1 : last])
    options = {name: value for name, value in media.options.items() if name not in _NAMES}
    part = replace(header, frame_times=kept, duration=max(end, kept[-1]))
    return replace(media, header=part, options=options), first
