"""A decoded frame as a small JPEG."""

import io
from fractions import Fraction

import av
from av.video.reformatter import ColorPrimaries, ColorTrc
from PIL import Image


def to_jpeg(frame: av.VideoFrame, aspect: Fraction, longest: int) -> bytes:
    """Upright, in square pixels, and at most `longest` pixels on a side. `aspect` is a pixel's width over height."""
    width = float(frame.width * aspect)
    scale = min(1, longest / max(width, frame.height))
    is_hdr = frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # It would look washed out.
    small = frame.reformat(
        max(round(width * scale), 1),
        max(round(frame.height * scale), 1),
        "rgb24",
        interpolation="BICUBIC",
        dst_color_trc=ColorTrc.BT709 if is_hdr else None,
        dst_color_primaries=ColorPrimaries.BT709 if is_hdr else None,
        threads=1,
    )
    image = Image.fromarray(small.to_ndarray()).rotate(frame.rotation, expand=True)
    image.save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return jpeg.getvalue()
