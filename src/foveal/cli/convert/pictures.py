"""The pictures of a page that the model is shown: the whole of it, and other views for when that goes wrong."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image

from foveal.cli.files import Attachment, reading
from foveal.records import Size

_SMALLER = 0.75


@dataclass(frozen=True, slots=True)
class View:
    """A picture of the band of a page from `top` to `bottom`."""

    png: bytes
    top: float = 0
    bottom: float = 1

    @classmethod
    def of(cls, picture: Image.Image, top: float = 0, bottom: float = 1) -> "View":
        out = io.BytesIO()
        picture.save(out, "PNG", compress_level=1)
        return cls(out.getvalue(), top, bottom)


def draw(page: Attachment, pixels: int) -> View | None:
    """The whole page, `pixels` on its longer side at most. None if it is blank: a model would make up its text."""
    stretch = _pixel_shape(page)

    def fit(width: float, height: float) -> Size:
        height *= stretch
        scale = pixels / max(width, height)
        if page.kind != "pdf":
            scale = min(scale, 1)
        return Size(max(round(width * scale), 1), max(round(height * scale), 1))

    picture = page.picture(fit)
    return View.of(picture) if picture.getcolors(1) is None else None


def _pixel_shape(page: Attachment) -> float:
    """A pixel's height over its width. In a fax of normal resolution it is about 2."""
    with reading(page.path), page.path.open("rb") as file:
        if page.kind == "pdf" or file.read(2) not in (b"II", b"MM"):
            return 1
        with Image.open(file, formats=["TIFF"]) as tiff:
            tiff.seek(max(page.page - 1, 0))
            across, down = map(float, tiff.info.get("dpi", (1, 1)))
            if tiff.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):  # It is stored on its side.
                across, down = down, across
    return across / down if down > 0 and 0.25 <= across / down <= 4 else 1


def smaller(whole: View) -> list[View]:
    """A model with a size of its own enlarges this again. Its pixels then differ, which may avoid a loop."""
    picture = Image.open(io.BytesIO(whole.png))
    width, height = (max(round(side * _SMALLER), 1) for side in picture.size)
    return [View.of(picture.resize((width, height), Image.Resampling.LANCZOS))]


def halves(whole: View) -> list[View]:
    """The top and the bottom, parted near the middle where there is least ink."""
    picture = Image.open(io.BytesIO(whole.png))
    width, height = picture.size
    gap = 7  # Rows that are judged together, so that the cut goes between two lines and not under a dot.
    if height < 10 * gap:
        return [whole]
    start = height * 2 // 5
    middle = np.asarray(picture.convert("L"), np.int16)[start : height - start]
    ink = np.convolve(np.abs(np.diff(middle, axis=1)).sum(axis=1), np.ones(gap), "valid")
    cut = start + gap // 2 + min(range(len(ink)), key=lambda row: (ink[row], abs(row - len(ink) // 2)))
    bands = [(picture.crop((0, top, width, end)), top / height, end / height) for top, end in ((0, cut), (cut, height))]
    return [View.of(*band) for band in bands if band[0].getcolors(1) is None]
