"""Converting the values in `multi_modal_data` to `Media` records."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from foveal.errors import InvalidRequest
from foveal.formats.arrays import to_array
from foveal.offline.pictures import as_tensor, could_be_picture, pixels
from foveal.records import Header, Media, Modality

_FPS = 1.0  # The frame rate assumed for frames without timestamps, as over HTTP.
_MAX_CHANNELS = 8
_PCM_SCALES = {torch.int16: 2**15, torch.int32: 2**31}
_METADATA = ("timestamps", "fps", "frames_indices", "duration", "do_sample_frames")
_CLIP = ("start", "end")  # These keys of a video's metadata become its options.
# Keys that vLLM and transformers put in video metadata, which are accepted and ignored.
_IGNORED_METADATA = ("total_num_frames", "video_backend", "width", "height")


@dataclass(frozen=True, slots=True)
class MediaConverter:
    """Converts a caller's images, videos, audio and precomputed embeddings to `Media`.

    Each method fills in a copy of `media`, which so far has the modality, and the origin that errors name.
    """

    embedding_shape: tuple[int, int] | None  # (streams, hidden) of one token, or None for a text-only model.
    max_pixels: int

    def convert_all(self, media: Media, value: Any) -> list[Media]:
        """Convert a value that is one item, or a list or a batched tensor of items."""
        word = media.modality.word
        if isinstance(value, Mapping) and f"{word}_embeds" in value:
            values: Any = self._split_embeddings(media, value)
        elif self._is_embeddings(media, value):
            values = [{f"{word}_embeds": rows} for rows in self._unbatched(media, value)]
        elif isinstance(value, np.ndarray | Tensor):
            values = value if value.ndim == {"image": 4, "video": 5}.get(word) else [value]
        elif isinstance(value, list | tuple) and not _is_pair(media, value) and not self._is_frames(media, value):
            values = value
        else:
            values = [value]
        return [self.convert(replace(media, origin=f"{media.origin}[{i}]"), item) for i, item in enumerate(values)]

    def convert(self, media: Media, value: Any) -> Media:
        if isinstance(value, Mapping):
            return self._with_extras(media, dict(value))
        if media.modality is Modality.VIDEO and _is_pair(media, value):
            return self._with_metadata(media, *value)
        if value is None:  # The item is given only by its uuid.
            return media
        if isinstance(value, bytes | os.PathLike):
            try:
                return replace(media, file=value if isinstance(value, bytes) else Path(value).read_bytes())
            except OSError as error:
                raise media.refuse(f"cannot be read: {error}") from None
        if isinstance(value, str):
            raise media.refuse("is a string. Give a file as a pathlib.Path or as bytes, or a URL in `chat`.")
        if self._is_embeddings(media, value):
            return self._embeddings(media, value)
        if media.modality is Modality.IMAGE:
            return replace(media, raw=to_array(pixels(media, value, self.max_pixels)))
        if media.modality is Modality.VIDEO:
            return self._video(media, value, {})
        if not _is_pair(media, value):
            raise media.refuse("must be a pair of samples and their rate: (array, 16000).")
        return _audio(media, *value)

    def _with_extras(self, media: Media, fields: dict[str, Any]) -> Media:
        """Convert an item that is given as a dict. Its other keys become `extras`, the arrays for the family."""
        word = media.modality.word
        if (word in fields) == (f"{word}_embeds" in fields):
            raise media.refuse(f"is a dict, so it needs one of the keys {word!r} and '{word}_embeds'.")
        if word in fields:
            media = self.convert(media, fields.pop(word))
        else:
            media = self._embeddings(media, fields.pop(f"{word}_embeds"))
            size = as_tensor(media, fields.pop(f"{word}_size", (0, 0)))
            if size.shape != (2,) or size.is_floating_point():
                raise media.refuse(f"needs its {word}_size as (width, height).")
            header = Header(*size.tolist())
            if media.modality is Modality.VIDEO and (metadata := fields.pop("video_metadata", None)):
                header = replace(_video_header(media, metadata), width=header.width, height=header.height)
            media = replace(media, header=header)
        return replace(media, extras={str(name): to_array(as_tensor(media, x)) for name, x in fields.items()})

    # Videos.

    def _is_frames(self, media: Media, values: Any) -> bool:
        """Whether a list is one video's frames, and not several videos."""
        if media.modality is not Modality.VIDEO or not values or self._is_embeddings(media, values[0]):
            return False
        return isinstance(values[0], Image.Image) or getattr(values[0], "ndim", 0) in (2, 3)

    def _with_metadata(self, media: Media, video: Any, metadata: Mapping[str, Any]) -> Media:
        given = {name: value for name, value in metadata.items() if value is not None}
        clip = {name: given.pop(name) for name in _CLIP if name in given}
        if not all(isinstance(seconds, Real) and not isinstance(seconds, bool) for seconds in clip.values()):
            raise media.refuse("needs its start and its end as numbers of seconds.")
        media = replace(media, options={name: float(seconds) for name, seconds in clip.items()})
        if not isinstance(video, bytes | os.PathLike | str | None):
            return self._video(media, video, given)
        if given:
            raise media.refuse("is a file, which has its own times, so its metadata takes only a start and an end.")
        return self.convert(media, video)

    def _video(self, media: Media, frames: Any, metadata: Any) -> Media:
        if not (isinstance(frames, list | tuple) or getattr(frames, "ndim", 0) == 4) or not len(frames):
            raise media.refuse("must be a list of images, or an array of [frames, height, width, channels].")
        header = _video_header(media, metadata, len(frames))
        pictures = [pixels(media, x, self.max_pixels) for x in frames]
        if any(picture.shape != pictures[0].shape for picture in pictures):
            raise media.refuse("has frames of different sizes.")
        return replace(media, header=header, raw=to_array(torch.stack(pictures)))

    # Embeddings.

    def _is_embeddings(self, media: Media, value: Any) -> bool:
        """Whether a value is precomputed embeddings: floats whose last axes match the model's.

        A value that could also be pixels is refused as ambiguous.
        """
        if not isinstance(value, np.ndarray | Tensor) or value.ndim < 2 or not self._fits(value.shape):
            return False
        if not (x := as_tensor(media, value)).is_floating_point():
            return False
        if media.modality is not Modality.AUDIO and could_be_picture(x):
            word = media.modality.word
            raise media.refuse(f"could be pixels or embeddings. Give uint8 pixels, or {{'{word}_embeds': tensor}}.")
        return True

    def _fits(self, shape: tuple[int, ...]) -> bool:
        """Whether a shape ends in [streams, hidden], or in [streams * hidden] as vLLM has it."""
        wanted = self.embedding_shape
        return wanted is not None and (tuple(shape[-2:]) == wanted or tuple(shape[-1:]) == (wanted[0] * wanted[1],))

    def _unbatched(self, media: Media, value: Any) -> list[Tensor]:
        x = as_tensor(media, value)
        return list(x) if x.ndim > (3 if x.shape[-2:] == self.embedding_shape else 2) else [x]

    def _embeddings(self, media: Media, value: Any) -> Media:
        """Convert one item's embeddings. Leading axes, such as an image's tiles, are flattened into the tokens."""
        if self.embedding_shape is None:
            raise media.refuse("cannot be used: this model takes text only.")
        x = as_tensor(media, value)
        (streams, hidden) = self.embedding_shape
        if x.ndim < 2 or not self._fits(x.shape):
            raise media.refuse(f"has embeddings of {list(x.shape)}, but this model's are [tokens, {streams * hidden}].")
        return replace(media, embeddings=to_array(x.reshape(-1, streams, hidden)))

    def _split_embeddings(self, media: Media, fields: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """Split a dict of embeddings into one dict for each item.

        It is a single item if it has one size or one unbatched tensor. Otherwise each of its values has an entry for
        each item.
        """
        word = media.modality.word
        key = f"{word}_embeds"
        grids = as_tensor(media, fields.get(f"{word}_grid_thw", ()))
        if isinstance(fields[key], list | tuple):
            items = list(fields[key])
        elif isinstance(sizes := fields.get(f"{word}_sizes"), list | tuple | Tensor) and len(sizes) == 1:
            items = [fields[key]]
        elif f"{word}_size" in fields:
            return [fields]
        elif len(items := self._unbatched(media, fields[key])) == 1 and grids.ndim == 2:
            # transformers concatenates all items' embeddings. Each item's share is in proportion to its grid.
            patches = grids.long().prod(1)
            rows = items[0]
            if not (patches > 0).all() or (patches * len(rows) % patches.sum()).any():
                raise media.refuse(f"has {len(rows)} embeddings, which do not divide among its {word}_grid_thw.")
            items = list(rows.split((patches * len(rows) // patches.sum()).tolist()))
        elif not items:
            raise media.refuse("has no embeddings.")
        elif items[0].ndim == np.ndim(fields[key]) and f"{word}_sizes" not in fields:
            return [fields]
        columns = {f"{word}_size" if name == f"{word}_sizes" else name: x for name, x in fields.items()} | {key: items}
        for name, column in columns.items():
            if not (isinstance(column, list | tuple) or getattr(column, "shape", None)) or len(column) != len(items):
                raise media.refuse(f"has embeddings of {len(items)} {word}s, so {name} needs an entry for each.")
        return [{name: column[index] for name, column in columns.items()} for index in range(len(items))]


def _is_pair(media: Media, value: Any) -> bool:
    """Whether a value is (samples, rate) or (frames, metadata), and not a list of two items."""
    if not (isinstance(value, list | tuple) and len(value) == 2):
        return False
    if media.modality is Modality.VIDEO:
        return isinstance(value[1], Mapping) and not {"video", "video_embeds"} & set(value[1])
    return media.modality is Modality.AUDIO and isinstance(value[1], Real)


def _video_header(media: Media, metadata: Any, frames: int = 0) -> Header:
    """Build a video's header from its metadata.

    `fps` is the rate of the given frames, or with `frames_indices` the rate of the video that they were sampled from.
    """
    try:
        given = {name: value for name, value in metadata.items() if value is not None and name not in _IGNORED_METADATA}
        if unknown := given.keys() - {*_METADATA}:
            raise media.refuse(f"has the unknown metadata {unknown.pop()!r}. These are known: {', '.join(_METADATA)}.")
        fps = float(given.get("fps", _FPS))
        indices = given.get("frames_indices", range(frames))
        times = tuple(map(float, given["timestamps"] if "timestamps" in given else (i / fps for i in indices)))
        evenly_spaced = not given.keys() & {"timestamps", "frames_indices"}
        duration = float(given.get("duration", frames / fps if evenly_spaced else 0))
    except InvalidRequest:
        raise
    except (AttributeError, TypeError, ValueError, ZeroDivisionError):
        raise media.refuse("needs its metadata as a dict of numbers, with an fps above 0.") from None
    return Header(frame_times=times, duration=duration, sampled=not given.get("do_sample_frames"))


def _audio(media: Media, samples: Any, rate: Any) -> Media:
    x = as_tensor(media, samples)
    if not isinstance(rate, Real) or not float(rate).is_integer():
        raise media.refuse("needs a whole number as its sample rate.")
    if not x.is_floating_point() and x.dtype not in _PCM_SCALES:
        raise media.refuse(f"is {x.dtype}. Give floats from -1 to 1, int16 or int32.")
    x = x.float() / _PCM_SCALES.get(x.dtype, 1)
    if x.ndim == 2 and min(x.shape) <= _MAX_CHANNELS < max(x.shape):
        x = x.mean(0 if x.shape[0] < x.shape[1] else 1)
    if x.ndim != 1:
        raise media.refuse(f"has the shape {list(x.shape)}. Give [samples], with any channels first or last.")
    return replace(media, header=Header(sample_rate=int(float(rate))), raw=to_array(x))
