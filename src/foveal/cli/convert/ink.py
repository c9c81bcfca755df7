"""What a page's picture says about text that seems to repeat."""

import io
import math
from functools import cached_property
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from foveal.cli.convert.alike import SAMPLES, AlikeLines, Run
from foveal.cli.convert.masks import ACROSS, DOWN, Mask, count_near, count_runs, grown, long_runs
from foveal.cli.convert.pages import Box

PAGE: Box = (0, 0, 1, 1)

_SIDE = 1000  # The picture is looked at as a square of this many pixels.
_EDGE = 20  # The least step in grey level between neighbouring pixels that counts as ink.
_LOWEST_LINE = 3  # In pixels. Nothing legible is lower.
_EDGES_IN_A_LARGE_WORD = 1000
_STRIP = 60  # Lines are also counted in strips of this width, in which those of a skewed scan stay apart.
_MARGIN = 4  # A model's box may be this much too small on each side.
_GUTTER = 16  # The narrowest gap between columns. Those between words are narrower.
_WIDEST_CHARACTER = 10  # On average, in print whose words are that close.
_TALLEST_LETTER = 24  # A taller upright stroke is a rule.
_SHORTEST_RULE = 60
_MOST_COPIES_ACROSS = 3  # As on a form with a copy for each party.
_FEWEST_IN_A_COLUMN = 5  # Rows. A shorter table does not go on in a second column.
_CELL_GAP = 6  # The narrowest gap between the cells of a row that has dozens.
_ALIKE = 0.6  # The correlation from which two boxes count as the same text.
_EQUAL_LINES, _ALIKE_LINES = 0.85, 0.7  # The same for lines that are sought, without and with numbers that change.


class Ink:
    """The picture is decoded only if a question is asked, which few pages need."""

    def __init__(self, png: bytes) -> None:
        self._png = png
        self._lines: dict[Box, int] = {}
        self._columns: dict[int, list[int]] = {}
        self._alike: dict[Box, AlikeLines] = {}
        self._runs: dict[tuple[Box, int, bool], Run] = {}

    @cached_property
    def _picture(self) -> Image.Image:
        return Image.open(io.BytesIO(self._png)).convert("L")

    @cached_property
    def _grey(self) -> NDArray[np.uint8]:
        return np.asarray(self._picture.resize((_SIDE, _SIDE), Image.Resampling.BOX))

    @cached_property
    def _edges(self) -> Mask:
        return np.abs(np.diff(self._grey.astype(np.int16), axis=1)) >= _EDGE

    @cached_property
    def _print(self) -> Mask:
        """The edges without those of specks and upright rules."""
        edges = self._edges & (count_near(grown(self._edges, 1, ACROSS), 2, DOWN) > 1)
        return edges & ~long_runs(grown(edges, 1, ACROSS), _TALLEST_LETTER, DOWN)

    @cached_property
    def _text(self) -> Mask:
        """The print without the dots of leaders, which are too low to count as text."""
        return count_near(grown(self._print, 1, ACROSS), 2, DOWN) >= _LOWEST_LINE

    @cached_property
    def _near_text(self) -> Mask:
        return grown(grown(self._text, 2, DOWN), 2, ACROSS)

    @cached_property
    def _slopes(self) -> NDArray[np.float32]:
        """How the grey level changes from left to right, near text."""
        wide = self._picture.resize((_SIDE * SAMPLES, _SIDE), Image.Resampling.BICUBIC)
        slopes = np.diff(np.asarray(wide.filter(ImageFilter.GaussianBlur((1, 0))), np.float32), axis=1)
        is_near = self._near_text.repeat(SAMPLES, axis=1)
        return slopes[:, : is_near.shape[1]] * is_near

    @cached_property
    def _rules(self) -> Mask:
        """Level rules, solid, dashed or closely dotted, and the borders of shaded rows."""
        smooth = np.asarray(Image.fromarray(self._grey[:, 1:]).filter(ImageFilter.BoxBlur((2, 0))), np.int16)
        steps = np.abs(np.diff(smooth, axis=0, prepend=smooth[:1])) >= _EDGE // 2
        steps &= ~grown(self._near_text, _GUTTER // 2, ACROSS)
        return long_runs(grown(grown(steps, 1, DOWN), 4, ACROSS), _SHORTEST_RULE, ACROSS)

    @cached_property
    def most_cells(self) -> int:
        """The most cells, filled or only ruled, in any line. Cells that nearly touch count as one."""
        return int(count_runs(grown(grown(self._edges, 3, DOWN), _CELL_GAP // 2, ACROSS), ACROSS).max())

    @cached_property
    def most_lines(self) -> int:
        """An upper bound on the lines of text, one below another, that the picture has."""
        return int(self._edges.any(axis=1).sum()) // _LOWEST_LINE

    def lines_in(self, box: Box) -> int:
        """The lines of text in a box, one below another. Specks make it more."""
        if box not in self._lines:
            edges = self._edges[_area(box)]
            self._lines[box] = max(_count_lines(edges), _most_lines_in_a_strip(edges))
        return self._lines[box]

    def rules_in(self, box: Box) -> int:
        """The level rules in a box, one below another."""
        return int(count_runs(self._rules[_area(box)], DOWN).max(initial=0))

    def run_in(self, box: Box, width: int, is_exact: bool) -> Run:
        """The most times that a box has the same text of at least this width, judging by lines that look alike."""
        if box not in self._alike:
            rows, columns = _area(box)
            slopes = self._slopes[rows, columns.start * SAMPLES : columns.stop * SAMPLES]
            self._alike[box] = AlikeLines((self._print & self._text)[rows, columns], slopes)
        if (key := (box, width, is_exact)) not in self._runs:
            self._runs[key] = self._alike[box].longest_run(width, _EQUAL_LINES if is_exact else _ALIKE_LINES)
        return self._runs[key]

    def side_by_side(self, run: Run, cells: int) -> int:
        """In how many of the page's columns a run may be, if each of its rows has so many cells."""
        if run.times == 1:
            heights = self._heights(_SIDE)
            return sum(height >= 0.9 * heights[0] for height in heights[:_MOST_COPIES_ACROSS]) or 1
        near = self._print[max(run.top - 2 * _MARGIN, 0) : run.bottom + 2 * _MARGIN]
        (parts,) = count_runs(grown(near.max(axis=0, keepdims=True), _GUTTER // 2, ACROSS), ACROSS)
        # Each part may be a whole row, of cells too close to tell apart, if there are enough rows to fill a column.
        return int(parts if parts < cells and run.times >= _FEWEST_IN_A_COLUMN else math.ceil(parts / cells))

    def rows_like(self, cells: int, characters: int) -> int:
        """How many rows of so many cells and characters the page has room for, in one table or several side by side."""
        width = math.ceil((characters + 2 * cells) / 8) * 8 * _WIDEST_CHARACTER  # Few widths, since each takes 0.2 s.
        heights = self._heights(width)
        if len(heights) < cells:  # The cells are too close to tell apart, so each column may be a whole table.
            return sum(heights)
        return sum(heights[::cells][: len(heights) // cells])

    def _heights(self, width: int) -> list[int]:
        """The lines in each column whose text is narrower than `width`."""
        if (width := min(width, _SIDE)) not in self._columns:
            self._columns[width] = _column_heights(_without_prose(self._print, self._text, width))
        return self._columns[width]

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


def _area(box: Box) -> tuple[slice, slice]:
    left, top, right, bottom = (round(share * _SIDE) for share in box)
    return slice(max(top - _MARGIN, 0), bottom + _MARGIN), slice(max(left - _MARGIN, 0), right + _MARGIN)


def _without_prose(edges: Mask, text: Mask, width: int) -> Mask:
    """Erase text that runs on for `width` without a gutter."""
    text = grown(grown(text, 2, DOWN), _GUTTER // 2, ACROSS)
    return edges & ~grown(grown(long_runs(text, width, ACROSS), _GUTTER // 2, ACROSS), 4, DOWN)


def _column_heights(edges: Mask) -> list[int]:
    """The lines in each column of text or of a table, from the most to the fewest."""
    lines = {left: _count_lines(edges[:, left : left + _GUTTER]) for left in range(0, _SIDE, _GUTTER // 4)}
    fewest = max(lines.values()) / 3
    columns = (list(lefts) for is_column, lefts in groupby(lines, lambda left: lines[left] > fewest) if is_column)
    # In a skewed scan, a column's first and last lines stand out to the sides.
    spans = (slice(max(lefts[0] - _GUTTER // 2, 0), lefts[-1] + 3 * _GUTTER // 2) for lefts in columns)
    return sorted((_most_lines_in_a_strip(edges[:, span]) for span in spans), reverse=True)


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
