"""What a page's picture says about text that seems to repeat."""

import io
import math
from functools import cached_property
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.cli.convert.pages import Box

Mask = NDArray[np.bool_]

_DOWN, _ACROSS = 0, 1  # The axes.
_SIDE = 1000  # The picture is looked at as a square of this many pixels.
_EDGE = 20  # The least step in grey level between neighbouring pixels that counts as ink.
_LOWEST_LINE = 3  # In pixels. Nothing legible is lower.
_EDGES_IN_A_LARGE_WORD = 1000
_STRIP = 60  # Lines are also counted in strips of this width, in which those of a skewed scan stay apart.
_MARGIN = 4  # A model's box may be this much too small on each side.
_GUTTER = 16  # The narrowest gap between columns. Those between words are narrower.
_WIDEST_CHARACTER = 10  # On average, in print whose words are that close.
_TALLEST_LETTER = 24  # A taller upright stroke is a rule.
_ALIKE = 0.6  # The correlation from which two lines count as the same text.


class Ink:
    """The picture is decoded only if a question is asked, which few pages need."""

    def __init__(self, png: bytes) -> None:
        self._png = png
        self._lines: dict[Box, int] = {}
        self._columns: dict[int, list[int]] = {}

    @cached_property
    def _grey(self) -> NDArray[np.uint8]:
        return np.asarray(Image.open(io.BytesIO(self._png)).convert("L").resize((_SIDE, _SIDE), Image.Resampling.BOX))

    @cached_property
    def _edges(self) -> Mask:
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
            self._lines[box] = max(_count_lines(edges), _most_lines_in_a_strip(edges))
        return self._lines[box]

    def rows_like(self, cells: int, characters: int) -> int:
        """How many rows of so many cells and characters the page has room for, in one table or several side by side."""
        width = math.ceil((characters + 2 * cells) / 8) * 8 * _WIDEST_CHARACTER  # Few widths, since each takes 0.2 s.
        if width not in self._columns:
            self._columns[width] = _column_heights(_without_prose(self._edges, width))
        heights = self._columns[width]
        if len(heights) < cells:  # The cells are too close to tell apart, so each column may be a whole table.
            return sum(heights)
        return sum(heights[::cells][: len(heights) // cells])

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


def _without_prose(edges: Mask, width: int) -> Mask:
    """Erase specks, upright rules, and text that runs on for `width` without a gutter."""
    edges = edges & (_count_near(_grown(edges, 1, _ACROSS), 2, _DOWN) > 1)
    edges &= ~_long_runs(_grown(edges, 1, _ACROSS), _TALLEST_LETTER, _DOWN)
    # The dots of a leader are too low to count as text.
    text = _count_near(_grown(edges, 1, _ACROSS), 2, _DOWN) >= _LOWEST_LINE
    text = _grown(_grown(text, 2, _DOWN), _GUTTER // 2, _ACROSS)
    return edges & ~_grown(_grown(_long_runs(text, width, _ACROSS), _GUTTER // 2, _ACROSS), 4, _DOWN)


def _long_runs(mask: Mask, length: int, axis: int) -> Mask:
    return _grown(~_grown(~mask, length // 2, axis), length // 2, axis)


def _grown(mask: Mask, reach: int, axis: int) -> Mask:
    return _count_near(mask, reach, axis) > 0


def _count_near(mask: Mask, reach: int, axis: int) -> NDArray[np.int32]:
    """For each pixel, how many are set within `reach` of it along an axis."""
    totals = np.insert(mask.cumsum(axis, dtype=np.int32), 0, 0, axis)
    at = np.arange(mask.shape[axis])
    return totals.take(np.minimum(at + reach + 1, len(at)), axis) - totals.take(np.maximum(at - reach, 0), axis)


def _column_heights(edges: Mask) -> list[int]:
    """The lines in each column of text or of a table, from the most to the fewest."""
    lines = {left: _count_lines(edges[:, left : left + _GUTTER]) for left in range(0, _SIDE, _GUTTER // 4)}
    fewest = max(lines.values()) / 3
    columns = (list(lefts) for is_column, lefts in groupby(lines, lambda left: lines[left] > fewest) if is_column)
    return sorted((_most_lines_in_a_strip(edges[:, lefts[0] : lefts[-1] + _GUTTER]) for lefts in columns), reverse=True)


def _most_lines_in_a_strip(edges: Mask) -> int:
    lefts = range(0, max(edges.shape[1] - _STRIP // 2, 1), _STRIP // 2)
    return max(_count_lines(edges[:, left : left + _STRIP]) for left in lefts)


def _count_lines(edges: Mask) -> int:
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
