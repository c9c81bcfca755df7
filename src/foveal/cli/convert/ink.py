"""What a page's picture says about text that seems to repeat."""

import io
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.cli.convert.pages import Box

_SIDE = 1000  # The picture is looked at as a square of this many pixels.
_EDGE = 20  # The least step in grey level between neighbouring pixels that counts as ink.
_LOWEST_LINE = 3  # In pixels. Nothing legible is lower.
_EDGES_IN_A_LARGE_WORD = 1000
_ALIKE = 0.6  # The correlation from which two lines count as the same text.


class Ink:
    """The picture is decoded only if a question is asked, which few pages need."""

    def __init__(self, png: bytes) -> None:
        self._png = png

    @cached_property
    def _grey(self) -> NDArray[np.uint8]:
        return np.asarray(Image.open(io.BytesIO(self._png)).convert("L").resize((_SIDE, _SIDE), Image.Resampling.BOX))

    @cached_property
    def _edges(self) -> NDArray[np.bool_]:
        return np.abs(np.diff(self._grey.astype(np.int16), axis=1)) >= _EDGE

    @cached_property
    def most_lines(self) -> int:
        """An upper bound on the lines of text, one below another, that the picture has."""
        return int(self._edges.any(axis=1).sum()) // _LOWEST_LINE

    def has_more_than(self, words: int) -> bool:
        """Whether there is clearly more ink than so many words take, with some specks from a scanner."""
        return int(self._edges.sum()) > _EDGES_IN_A_LARGE_WORD * (words + 1)

    def looks_alike(self, first: Box, second: Box) -> bool:
        """Whether both boxes have ink, and it is spread from left to right in the same way."""
        a, b = self._profile(first), self._profile(second)
        scale = float(np.linalg.norm(a) * np.linalg.norm(b))
        return scale > 0 and float(np.correlate(a, b, "full").max()) >= _ALIKE * scale

    def _profile(self, box: Box) -> NDArray[np.float64]:
        """How the darkness changes from each column of the box to the next."""
        left, top, right, bottom = (round(share * _SIDE) for share in box)
        return np.diff(self._grey[top:bottom, left:right].sum(axis=0, dtype=np.float64))
