"""Quantizing a dense weight, with no calibration data."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.kernels.quantization import hadamard
from foveal.kernels.quantization.weight import SUPER_GROUP, QuantizedWeight, Weight, fuse

_TINY = 1e-30
_FLOAT8_MAX = torch.finfo(torch.float8_e4m3fn).max
_ROUNDED_AT_ONCE = {"cpu": 2**18, "meta": 2**40}  # On a CPU, few enough weights to stay in its cache.
# The levels that a group's largest weight may land on, counted outwards from the last level. Past it, that weight is
# clipped, which gives all the others finer steps.
CANDIDATES = tuple(step / 6 for step in range(-7, 9))


def to_integers(weight: Tensor, bits: int, group: int) -> QuantizedWeight:
    """Symmetric codes with a float32 scale for each group, which may be negative."""

    def round_rows(rows: Tensor) -> QuantizedWeight:
        groups = _grouped(rows.float(), group)
        scales = best_scales(groups, bits)
        return QuantizedWeight(_codes(groups, scales, bits)[:, : rows.shape[1]], bits, group, scales, 1 << bits - 1)

    return _join([round_rows(rows) for rows in _split(weight)])


def to_rotated_integers(
    weight: Tensor, bits: int, group: int, search: Callable[[Tensor, int], Tensor] | None = None
) -> QuantizedWeight:
    """Symmetric codes of the weight's Hadamard rotation. A scale is an int8 multiple of its super-group's.

    `search` is a back end's faster `best_scales`.
    """
    padding = -weight.shape[1] % hadamard.WIDTH
    per_super = SUPER_GROUP // group

    def round_rows(rows: Tensor) -> QuantizedWeight:
        groups = _grouped(hadamard.rotate(F.pad(rows, (0, padding))), group)
        wanted = _grouped((search or best_scales)(groups, bits), per_super)
        supers = (wanted.abs().amax(2) / 126).clamp_(min=_TINY).bfloat16()
        # Rounding a scale down would clip its group, which costs more than a slightly coarser step.
        steps = (wanted.abs() / supers[..., None]).add_(0.75).floor_().clamp_(1, 127).copysign_(wanted)
        scales, exact = (x.flatten(1)[:, : groups.shape[1]] for x in (steps, steps * supers[..., None]))
        return QuantizedWeight(
            _codes(groups, exact, bits), bits, group, scales.to(torch.int8), 1 << bits - 1, super_scales=supers,
            padding=padding, rotated=True,
        )  # fmt: skip

    return _join([round_rows(rows) for rows in _split(weight)])


def to_float8(weight: Tensor) -> QuantizedWeight:
    """FP8 (E4M3) with a float32 scale for each output."""

    def round_rows(rows: Tensor) -> QuantizedWeight:
        scales = (rows.abs().amax(1, keepdim=True).float() / _FLOAT8_MAX).clamp_(min=_TINY)
        codes = (rows / scales).clamp_(-_FLOAT8_MAX, _FLOAT8_MAX).to(torch.float8_e4m3fn)
        return QuantizedWeight(codes, 8, rows.shape[1], scales)

    return _join([round_rows(rows) for rows in _split(weight)])


def best_scales(groups: Tensor, bits: int) -> Tensor:
    """From [rows, groups, size] to the scale of each group that gives the least squared error among `CANDIDATES`.

    There is one more negative level than positive ones. The scale's sign puts the largest weight on that side.
    """
    half = 1 << bits - 1
    values = groups.flatten(0, 1).T.contiguous()  # Sums over the first dimension are several times faster.
    low, high = values.amin(0), values.amax(0)
    largest = torch.where(high > -low, high, low)
    largest = largest.abs().clamp_(min=_TINY).copysign_(largest)
    values /= -largest
    best_gain = torch.zeros_like(largest)
    best = torch.full_like(largest, 1 / half)
    for beyond in CANDIDATES:
        levels = (values * (half + beyond)).round_().clamp_(-half, half - 1)
        dot = (levels * values).sum(0)
        scale = dot / levels.square_().sum(0)  # Least squares, for these levels.
        gain = dot * scale  # The squared error is the group's squared length less this. It is NaN for a group of zeros.
        best, best_gain = scale.where(gain > best_gain, best), gain.fmax(best_gain)
    return (best * -largest).view(groups.shape[:2])


def _codes(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    half = 1 << bits - 1
    return (groups / scales[..., None]).round_().clamp_(-half, half - 1).add_(half).byte().flatten(1)


def _grouped(x: Tensor, size: int) -> Tensor:
    return F.pad(x, (0, -x.shape[1] % size)).unflatten(1, (-1, size))


def _split(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(_ROUNDED_AT_ONCE.get(weight.device.type, 2**26) // weight.shape[1], 1))


def _join(parts: list[Weight]) -> QuantizedWeight:
    (weight,) = fuse(parts)
    assert isinstance(weight, QuantizedWeight)
    return weight
