"""Finds the lines of a picture that look alike, and so how often its text can truly repeat.

Lines are compared in upright strips, by how their darkness changes from left to right. Each is compared with the line
that is one repeat below it, so a scan may be askew and a photo may be in perspective.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from foveal.cli.convert.masks import ACROSS, Mask, grown

SAMPLES = 2  # How often a line's darkness is sampled in each pixel. With one, equal lines of small print often differ.
# In pixels, of which the page has 1,000 across.
_STRIP, _STEP = 360, 160
_MOST_SHIFT = 48  # A longer number at the start of a line moves the rest.
_FEWEST_EDGES = 12  # A band with fewer has only specks.
_MISSING_LINES = 0.3  # A repeat still counts if this share of its lines has no twin.
_DISTANT_LINES = 0.78  # In a photo, equal lines that are far apart may correlate no better.


@dataclass(frozen=True, slots=True)
class Run:
    """Text that is there several times, one below another."""

    times: int = 1
    top: int = 0  # `top` and `bottom` are those of a line in the middle of the run.
    bottom: int = 0


class AlikeLines:
    """`slopes` has the change in grey level at each of `SAMPLES` places in a pixel of `edges`."""

    def __init__(self, edges: Mask, slopes: NDArray[np.float32]) -> None:
        self._strips = [
            _Strip(edges[:, left : left + _STRIP], slopes[:, left * SAMPLES : (left + _STRIP) * SAMPLES])
            for left in range(0, max(edges.shape[1] - _STRIP + _STEP, 1), _STEP)
        ]

    def longest_run(self, width: int, correlation: float) -> Run:
        """The text that repeats most often, of those whose lines in one strip add up to `width` pixels or more."""
        runs = (run for strip in self._strips for run in strip.runs(width, correlation))
        return max(runs, key=lambda run: run.times, default=Run())


class _Strip:
    def __init__(self, edges: Mask, slopes: NDArray[np.float32]) -> None:
        self._lines = _lines(edges)
        inked = np.array([edges[top:bottom].any(axis=0) for top, bottom in self._lines], ndmin=2)
        self._widths = grown(inked, 2, ACROSS).sum(axis=1)
        profiles = np.array([slopes[top:bottom].sum(axis=0) for top, bottom in self._lines], ndmin=2)
        profiles /= np.linalg.norm(profiles, axis=1, keepdims=True) + 1e-9
        shifts = range(-_MOST_SHIFT * SAMPLES, _MOST_SHIFT * SAMPLES + 1)
        self._correlations = np.max([profiles @ np.roll(profiles, shift, axis=1).T for shift in shifts], axis=0)

    def runs(self, width: int, correlation: float) -> list[Run]:
        """A run for each number of lines that one repeat may have."""
        runs = []
        for period in range(1, len(self._lines)):
            least = correlation if period == 1 else min(correlation, _DISTANT_LINES)
            twins = _densest(self._correlations.diagonal(period) >= least)
            if twins.size and self._widths[twins].mean() * period >= width:
                times = 1 + int(len(twins) / period + _MISSING_LINES)
                runs.append(Run(times, *self._lines[twins[len(twins) // 2]]))
        return runs


def _densest(has_twin: Mask) -> NDArray[np.intp]:
    """The stretch in which lines with a twin most outnumber the others. It spans lines that noise has spoilt."""
    totals = np.cumsum([0, *np.where(has_twin, 1, -1)])
    end = int(np.argmax(totals - np.minimum.accumulate(totals)))
    start = int(np.argmin(totals[: end + 1]))
    return np.arange(start, end)


def _lines(edges: Mask) -> list[tuple[int, int]]:
    """The top and the bottom of each line. Lines part where the ink falls to half of what is above and below."""
    ink = np.convolve(edges.sum(axis=1), np.ones(3), "same")
    cuts, peak, valley = [0], 0.0, None
    for index, row in enumerate(ink):
        if valley is None:
            peak = max(peak, row)
            valley = index if row < peak / 2 else None
        elif row < ink[valley]:
            valley = index
        elif row > 2 * ink[valley]:
            cuts.append(valley)
            peak, valley = row, None
    bands = [(top, top + np.flatnonzero(edges[top:end].any(axis=1))) for top, end in pairwise([*cuts, len(ink)])]
    return [(rows[0], rows[-1] + 1) for _, rows in bands if edges[rows].sum() >= _FEWEST_EDGES]
