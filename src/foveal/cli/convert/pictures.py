"""The pictures of a page that the model is shown: the first, and other views for when that goes wrong."""

import io
import math
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image

from foveal.cli.convert.pages import WHOLE, Box
from foveal.cli.files import Attachment, reading
from foveal.records import Size

_SMALLER = 0.75
_FAINTEST_INK = 12  # In grey levels, against the paper.
_KEPT_MARGIN = 0.015  # On each side of the ink, as a share of the page's width.
_NARROWEST_LETTERS = 0.9  # As a share of their width in the whole page's tiles.


@dataclass(frozen=True, slots=True)
class View:
    """A picture of an area of a page."""

    png: bytes
    area: Box = WHOLE

    @classmethod
    def of(cls, picture: Image.Image, area: Box = WHOLE) -> "View":
        out = io.BytesIO()
        picture.save(out, "PNG", compress_level=1)
        return cls(out.getvalue(), area)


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


def without_margins(whole: View, rows: int) -> View:
    """The page without blank side margins, if that saves a column of tiles.

    It is for a model that gives an upright page so many rows of tiles, and stretches its width to whole columns.
    Letters reach the tower at about the same size either way.
    """
    picture = Image.open(io.BytesIO(whole.png))
    width, height = picture.size
    columns = math.ceil(width * rows / height)
    if not 3 <= columns <= rows:
        return whole
    grey = np.asarray(picture.convert("L"), np.int16)
    (inked,) = (np.abs(grey - grey[0, 0]) >= _FAINTEST_INK).any(axis=0).nonzero()
    if not len(inked):
        return whole
    share = (columns - 1) / columns
    kept = math.ceil(max(inked[-1] + 1 - inked[0] + 2 * _KEPT_MARGIN * width, share * width))
    if share * width < _NARROWEST_LETTERS * kept:
        return whole
    left = min(max(int(inked[0] + inked[-1] + 1 - kept) // 2, 0), width - kept)
    size = min(kept, height * (columns - 1) // rows), height
    cropped = picture.crop((left, 0, left + kept, height)).resize(size, Image.Resampling.LANCZOS)
    return View.of(cropped, (left / width, 0, (left + kept) / width, 1))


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
    bands = [(top, end, picture.crop((0, top, width, end))) for top, end in ((0, cut), (cut, height))]
    return [View.of(band, (0, top / height, 1, end / height)) for top, end, band in bands if band.getcolors(1) is None]
