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
_STRIP = 60  # Lines are also counted in strips of this width, in which those of a skewed scan stay apart.
_MARGIN = 4  # A model's box may be this much too small on each side.
_ALIKE = 0.6  # The correlation from which two lines count as the same text.


class Ink:
    """The picture is decoded only if a question is asked, which few pages need."""

    def __init__(self, png: bytes) -> None:
        self._png = png
        self._lines: dict[Box, int] = {}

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

    def lines_in(self, box: Box) -> int:
        """The lines of text in a box, one below another. Specks make it more."""
        if box not in self._lines:
            left, top, right, bottom = (round(share * _SIDE) for share in box)
            edges = self._edges[max(top - _MARGIN, 0) : bottom + _MARGIN, max(left - _MARGIN, 0) : right + _MARGIN]
            strips = (edges[:, start : start + _STRIP] for start in range(0, edges.shape[1], _STRIP // 2))
            self._lines[box] = max(map(_count_lines, (edges, *strips)))
        return self._lines[box]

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


def _count_lines(edges: NDArray[np.bool_]) -> int:
    """Count the bands of rows that have more ink than the gaps do, which a table's upright rules run through."""
    if not edges.size:
        return 0
    ink = edges.sum(axis=1)
    gap, line = np.percentile(ink, (5, 95))
    count, in_line = 0, False
    for row in ink:  # With two thresholds, so that the thin middle of a line does not split it.
        if not in_line and row > gap + 0.45 * (line - gap):
            count, in_line = count + 1, True
        elif row <= gap + 0.2 * (line - gap):
            in_line = False
    return count
