"""Hashes an item and reads its header, without decoding it."""

import hashlib
import json
import math
import re
from dataclasses import astuple, replace
from itertools import pairwise

from foveal.media.limits import check_pixels
from foveal.media.opening import open_image, orientation
from foveal.records import Array, Header, Media, Modality, digest

MAX_SAMPLE_RATE = 768_000
_MAX_DIMENSIONS = 8
# PDF readers skip up to 1,024 bytes before the signature. An image's own header has control bytes, and so is no match.
_PDF_START = re.compile(rb"[^\x00-\x08]{0,1024}?%PDF-")
PDF_START_BYTES = 1024 + len("%PDF-")

_ITEM_SIZES = {"bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8}
_ITEM_SIZES |= {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_RAW_LAYOUTS = {
    Modality.IMAGE: "uint8 [height, width, 3]",
    Modality.VIDEO: "uint8 [frames, height, width, 3]",
    Modality.AUDIO: "float32 [samples]",
}


def describe(media: Media, max_pixels: int) -> Media:
    """Validate an item, and fill in its hash and header. A PDF, or an item that `needs_probe`, gets no header.

    From the header that the client sent, only what the payload cannot tell is kept: frame times, a sample rate, and the
    size of the media that precomputed embeddings were made from. Embeddings of shape [tokens, hidden] are taken as one
    stream.
    """
    if sum(payload is not None for payload in (media.file, media.frames or None, media.raw, media.embeddings)) != 1:
        raise media.refuse("must be exactly one of a file, a list of frames, an array and embeddings.")
    if media.is_pdf or (media.modality is Modality.IMAGE and _PDF_START.match(media.file or b"")):
        return _described_pdf(replace(media, is_pdf=True))
    for name, array in media.extras.items():
        _check_array(media, array, f"has an extra {name[:60]!r} that")
    if media.embeddings:
        media = _described_embeddings(media, media.embeddings)
    elif media.raw:
        media = replace(media, header=_raw_header(media, media.raw))
    elif media.frames:
        media = replace(media, header=_frames_header(media, max_pixels))
    elif not media.file:
        raise media.refuse("is empty.")
    else:
        media = replace(media, header=Header() if needs_probe(media) else _file_header(media, media.file, max_pixels))
    check_pixels(media, media.header, max_pixels)
    return replace(media, content_hash=content_hash(media))


def needs_probe(media: Media) -> bool:
    """Whether reading the header takes a pass over the whole file (video or audio), which is left to the encoder."""
    return media.file is not None and media.modality is not Modality.IMAGE


def content_hash(media: Media) -> bytes:
    """A hash of everything that a tower can see.

    A file determines its own header. For other payloads the header partly comes from the client, so it is hashed too.
    """
    if media.file is not None and not media.extras:
        return hashlib.sha256(media.file).digest()
    extras = sorted(media.extras.items())
    arrays = [(name, a) for name, a in (("raw", media.raw), ("embeddings", media.embeddings), *extras) if a]
    header = astuple(media.header) if media.file is None else None
    layout = json.dumps([header, len(extras), [(name, array.dtype, array.shape) for name, array in arrays]])
    # A plain file is hashed with SHA-256. Using another function here means that no crafted file can have this hash.
    parts = digest(layout.encode(), media.file or b"", *media.frames, *(array.data for _, array in arrays))
    return hashlib.blake2s(parts).digest()


def has_pdf_signature(file: bytes) -> bool:
    return b"%PDF-" in file[:PDF_START_BYTES]


def _described_pdf(media: Media) -> Media:
    if media.modality is not Modality.IMAGE or media.file is None or media.extras:
        raise media.refuse("must be the file of an image, with no extra arrays.")
    if not has_pdf_signature(media.file):
        raise media.refuse("is not a PDF. Send a picture as an image, and any other document as text or as a PDF.")
    return replace(media, header=Header(), content_hash=content_hash(media))


def _check_array(media: Media, array: Array, subject: str) -> None:
    if array.dtype not in _ITEM_SIZES:
        raise media.refuse(f"{subject} has the dtype {array.dtype[:20]!r}. These are known: {', '.join(_ITEM_SIZES)}.")
    if len(array.shape) > _MAX_DIMENSIONS or min(array.shape, default=1) < 1:
        raise media.refuse(f"{subject} is empty, or has more than {_MAX_DIMENSIONS} dimensions.")
    if (size := math.prod(array.shape) * _ITEM_SIZES[array.dtype]) != len(array.data):
        raise media.refuse(f"{subject} has {len(array.data)} bytes, but {_dtype_and_shape(array)} takes {size}.")


def _dtype_and_shape(array: Array) -> str:
    return f"{array.dtype} {list(array.shape)}"


def _described_embeddings(media: Media, array: Array) -> Media:
    _check_array(media, array, "is an array that")
    if "float" not in array.dtype or len(array.shape) not in (2, 3):
        raise media.refuse(
            f"must be floats of [tokens, hidden] or [tokens, streams, hidden], not {_dtype_and_shape(array)}."
        )
    if len(array.shape) == 2:
        array = replace(array, shape=(array.shape[0], 1, array.shape[1]))
    source = media.header
    if media.modality is Modality.AUDIO:
        source = _audio_header(media, source.samples) if source.samples else Header()
    elif (source.width or source.height) and min(source.width, source.height) < 1:
        raise media.refuse("needs both the width and the height that its embeddings were made from.")
    elif media.modality is Modality.VIDEO and (source.width or source.frame_times):
        source = _video_header(media, source.width, source.height, len(source.frame_times) or 1)
    else:
        source = Header(source.width, source.height)
    return replace(media, embeddings=array, header=replace(source, embeddings=array.shape[0]))


def _raw_header(media: Media, array: Array) -> Header:
    _check_array(media, array, "is an array that")
    match media.modality, array.dtype, array.shape:
        case Modality.IMAGE, "uint8", (height, width, 3):
            return Header(width, height)
        case Modality.VIDEO, "uint8", (frames, height, width, 3):
            return _video_header(media, width, height, frames)
        case Modality.AUDIO, "float32", (samples,):
            return _audio_header(media, samples)
    raise media.refuse(f"must be {_RAW_LAYOUTS[media.modality]}, not {_dtype_and_shape(array)}.")


def _frames_header(media: Media, max_pixels: int) -> Header:
    """The header of a list of frames. It has the first frame's size, to which the others are fitted when decoded."""
    if media.modality is not Modality.VIDEO:
        raise media.refuse("is a list of frames, which only a video can be.")
    first = _file_header(media, media.frames[0], max_pixels, 0)
    header = _video_header(media, first.width, first.height, len(media.frames))
    for index, file in enumerate(media.frames[1:], 1):
        _file_header(media, file, max_pixels, index)
    return header


def _video_header(media: Media, width: int, height: int, frames: int) -> Header:
    """A video's header, with the times that the client gave."""
    times, duration = tuple(map(float, media.header.frame_times)), float(media.header.duration)
    if len(times) != frames:
        raise media.refuse(f"needs a time for each frame, but has {len(times)} times for {frames} frames.")
    if not (times[0] >= 0 and times[-1] < math.inf and all(a < b for a, b in pairwise(times))):  # NaN fails.
        raise media.refuse("needs finite frame times that rise, from 0 or later.")
    if not duration:  # The last frame lasts as long as the others do on average.
        duration = times[-1] + ((times[-1] - times[0]) / (frames - 1) if frames > 1 else 1)
    if not times[-1] <= duration < math.inf:
        raise media.refuse("needs a duration that is finite, and no less than its last frame's time.")
    return Header(width, height, times, duration, bool(media.header.sampled))


def _audio_header(media: Media, samples: int) -> Header:
    if not 1 <= media.header.sample_rate <= MAX_SAMPLE_RATE:
        raise media.refuse(f"needs a sample rate from 1 to {MAX_SAMPLE_RATE}.")
    return Header(sample_rate=media.header.sample_rate, samples=samples)


def _file_header(media: Media, file: bytes, max_pixels: int, frame: int | None = None) -> Header:
    with open_image(media, file, frame, max_pixels) as image:
        sideways = orientation(image) in (5, 6, 7, 8)
        return Header(image.height, image.width) if sideways else Header(image.width, image.height)
