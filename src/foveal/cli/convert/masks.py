"""Morphology on pictures of one bit a pixel."""

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]

DOWN, ACROSS = 0, 1  # The axes.


def long_runs(mask: Mask, length: int, axis: int) -> Mask:
    return grown(~grown(~mask, length // 2, axis), length // 2, axis)


def grown(mask: Mask, reach: int, axis: int) -> Mask:
    return count_near(mask, reach, axis) > 0


def count_near(mask: Mask, reach: int, axis: int) -> NDArray[np.int32]:
    """For each pixel, how many are set within `reach` of it along an axis."""
    totals = np.insert(mask.cumsum(axis, dtype=np.int32), 0, 0, axis)
    at = np.arange(mask.shape[axis])
    return totals.take(np.minimum(at + reach + 1, len(at)), axis) - totals.take(np.maximum(at - reach, 0), axis)


def count_runs(mask: Mask, axis: int) -> NDArray[np.intp]:
    """The runs of set pixels in each column or row."""
    starts: NDArray[np.intp] = (np.diff(mask.astype(np.int8), axis=axis, prepend=0) == 1).sum(axis)
    return starts
