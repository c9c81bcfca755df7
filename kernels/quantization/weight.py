"""A quantized weight while a model loads. Each file format's reader makes one, and each back end packs it its own way.

The functions at the end take a dense or a quantized weight, so that layers shard and fuse both alike.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from math import gcd
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.kernels.quantization.hadamard import unrotate

SUPER_GROUP = 256  # The columns that share one of `super_scales`, as in GGUF's K-quants.
MIN_GROUP = 16  # A group is a multiple of this many columns, unless it is a whole row.
# Twice the value of each FP4 (E2M1) code, which makes them integers. A reader halves the scales to match.
FLOAT4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_ROW_TENSORS = ("codes", "scales", "zeros", "mins", "super_scales", "super_mins")
_DEQUANTIZED_AT_ONCE = 2**22


@dataclass(frozen=True, slots=True)
class QuantizedWeight:
    """An [outputs, inputs] matrix. With `scales`, `zeros` and `mins` taken at each code's group, a value is

        scales * super_scales * (level(code) - zeros) - mins * super_mins

    where an absent factor is 1, and absent `mins` are 0. Tensors keep the file's dtypes, which back ends keep too.
    """

    codes: Tensor  # [outputs, columns], one to a byte: uint8 below 2**bits, or float8_e4m3fn.
    bits: int
    group: int  # The columns that share a scale. A row's last group may be short.
    scales: Tensor  # [outputs, groups]: float32, float16, bfloat16, float8_e4m3fn or int8.
    zeros: Tensor | int = 0  # uint8 [outputs, groups], or one zero point for all.
    mins: Tensor | None = None  # As `scales`.
    super_scales: Tensor | None = None  # 16- or 32-bit floats [outputs, ceil(columns / SUPER_GROUP)]
    super_mins: Tensor | None = None  # As `super_scales`.
    levels: tuple[int, ...] | None = None  # The int8 level of each 4-bit code, if that is not the code itself.
    # int64 [columns]: the input that each column multiplies, as with GPTQ's act-order. None means its own.
    order: Tensor | None = None
    padding: int = 0  # The columns that multiply no input, and only fill a group. Their `order` is -1.
    rotated: bool = False  # Whether the columns multiply the inputs' Hadamard rotation. Padding is then at the end.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] - self.padding

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def is_float8(self) -> bool:
        return self.codes.dtype.is_floating_point

    @property
    def format(self) -> tuple[Any, ...]:
        """All but the values, `order` and the number of rows. Weights of one format can share a kernel call."""
        tensors = (getattr(self, name) for name in _ROW_TENSORS)
        layout = tuple((x.dtype, x.shape[1]) if isinstance(x, Tensor) else x for x in tensors)
        return self.bits, self.group, self.levels, self.padding, self.rotated, self.order is None, layout

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Apply `change` to each tensor that has a row for each output."""
        tensors = {name: getattr(self, name) for name in _ROW_TENSORS}
        changed: dict[str, Any] = {name: change(x) for name, x in tensors.items() if isinstance(x, Tensor)}
        return replace(self, **changed)

    def without_super_groups(self) -> "QuantizedWeight":
        """The same values, with `super_scales` and `super_mins` multiplied into float32 `scales` and `mins`."""

        def whole(fine: Tensor, coarse: Tensor | None) -> Tensor:
            if coarse is None:
                return fine
            return fine.float() * _repeat(coarse.float(), SUPER_GROUP // self.group, fine.shape[1])

        scales = whole(self.scales, self.super_scales)
        mins = None if self.mins is None else whole(self.mins, self.super_mins)
        return replace(self, scales=scales, mins=mins, super_scales=None, super_mins=None)

    def regrouped(self, group: int) -> "QuantizedWeight":
        """The same values in smaller groups. `group` divides the present one, unless that is a whole row."""
        count = -(-self.codes.shape[1] // group)
        return replace(self._map_groups(lambda x: _repeat(x, -(-self.group // group), count)), group=group)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dense matrix, computed in float32 and then rounded to `dtype`."""
        step = max(_DEQUANTIZED_AT_ONCE // self.codes.shape[1], 1) if self.codes.is_cpu else len(self)
        if len(self) <= step:
            return self._dequantize().to(dtype)
        out = self.codes.new_empty(self.shape, dtype=dtype)
        for top in range(0, len(self), step):
            out[top : top + step] = select_rows(self, slice(top, top + step))._dequantize()
        return out

    def _dequantize(self) -> Tensor:
        flat = self.without_super_groups()
        columns = self.codes.shape[1]
        values = self.codes.float()
        if self.levels:
            values = _level_table(self.levels, values.device)[self.codes.int()]
        groups = F.pad(values, (0, -columns % self.group)).unflatten(1, (-1, self.group))
        zeros = flat.zeros.float()[..., None] if isinstance(flat.zeros, Tensor) else flat.zeros
        groups = (groups - zeros) * flat.scales.float()[..., None]
        if flat.mins is not None:
            groups -= flat.mins.float()[..., None]
        values = groups.flatten(1)[:, :columns]
        if self.order is not None:  # Padding sorts first.
            return values[:, self.order.argsort()[self.padding :]]
        return (unrotate(values) if self.rotated else values)[:, : self.shape[1]]

    def _map_groups(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        zeros = change(self.zeros) if isinstance(self.zeros, Tensor) else self.zeros
        return replace(self, scales=change(self.scales), zeros=zeros, mins=_optional(change, self.mins))

    def _select_columns(self, inputs: Tensor) -> "QuantizedWeight":
        # The columns that stay keep their order, and so their groups. Only `order` says what they now multiply.
        renumbered = torch.full((self.shape[1] + 1,), -1).index_put_((inputs,), torch.arange(len(inputs)))
        order = renumbered[:-1] if self.order is None else renumbered[self.order]
        (kept,) = torch.where(order >= 0)
        supers, super_sizes = (kept // SUPER_GROUP).unique_consecutive(return_counts=True)
        if (super_sizes[:-1] == SUPER_GROUP).all() and kept[0] % SUPER_GROUP == 0:
            coarse = (_optional(lambda x: x[:, supers], x) for x in (self.super_scales, self.super_mins))
            weight = replace(self, super_scales=next(coarse), super_mins=next(coarse))
        else:
            weight = self.without_super_groups()

        # What is left of the groups is cut to one size. If no size fits, they are padded to multiples of MIN_GROUP.
        groups, sizes = (kept // self.group).unique_consecutive(return_counts=True)
        group = self.group if len(groups) == 1 else gcd(self.group, *sizes[:-1].tolist())
        if weight.super_scales is not None and group != self.group:
            weight = self.without_super_groups()
        if len(groups) > 1 and group % MIN_GROUP:
            group = MIN_GROUP
            runs = (F.pad(run, (0, -len(run) % group), value=-1) for run in kept.split(sizes.tolist()))
            kept = torch.cat(list(runs))
        order = order[kept].masked_fill_(kept < 0, -1)
        sources = groups.repeat_interleave(-(-sizes // group))
        return replace(
            weight._map_groups(lambda x: x[:, sources]),
            codes=self.codes[:, kept],
            group=min(group, len(kept)) if weight.super_scales is None else group,
            order=None if torch.equal(order, torch.arange(len(order))) else order,
            padding=len(kept) - len(inputs),
        )


Weight = Tensor | QuantizedWeight
_AnyWeight = TypeVar("_AnyWeight", bound=Weight)


def dense(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def select_rows(weight: _AnyWeight, rows: Tensor | slice) -> _AnyWeight:
    """`weight[rows]`"""
    if isinstance(rows, Tensor) and _is_all(rows, len(weight)):
        return weight
    return cast(_AnyWeight, weight[rows] if isinstance(weight, Tensor) else weight.map_rows(lambda x: x[rows]))


def select_columns(weight: Weight, inputs: Tensor) -> Weight:
    """`weight[:, inputs]`, for distinct `inputs`."""
    if _is_all(inputs, weight.shape[1]):
        return weight
    return weight[:, inputs] if isinstance(weight, Tensor) else weight._select_columns(inputs)


def fuse(weights: Sequence[Weight]) -> list[Weight]:
    """Concatenate the rows of each run of weights that are all dense, or have one format and one `order`."""

    def kind(weight: Weight) -> Any:
        if isinstance(weight, Tensor):
            return None
        return weight.format, None if weight.order is None else weight.order.tolist()

    return [_concatenate(list(run)) for _, run in groupby(weights, kind)]


def _concatenate(weights: list[Any]) -> Weight:
    first = weights[0]
    if len(weights) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat(weights)
    names = (name for name in _ROW_TENSORS if isinstance(getattr(first, name), Tensor))
    return replace(first, **{name: torch.cat([getattr(each, name) for each in weights]) for name in names})


def _is_all(index: Tensor, size: int) -> bool:
    return len(index) == size and torch.equal(index, torch.arange(size))


def _repeat(x: Tensor, times: int, width: int) -> Tensor:
    """Each column `times` times, up to `width` columns."""
    return x[:, :, None].expand(-1, -1, times).flatten(1)[:, :width]


def _optional(change: Callable[[Tensor], Tensor], x: Tensor | None) -> Tensor | None:
    return None if x is None else change(x)


@cache  # An upload could not be captured in a CUDA graph.
def _level_table(levels: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(levels, dtype=torch.float32, device=device)
