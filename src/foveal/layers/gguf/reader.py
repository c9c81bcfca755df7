"""Follows a `Recipe`, to read one of transformers' tensors from GGUF files."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from foveal.checkpoint.gguf.header import StoredTensor
from foveal.checkpoint.gguf.recipe import Recipe, Swap
from foveal.errors import StartupError
from foveal.kernels.quantization.weight import (
    MIN_GROUP,
    QuantizedWeight,
    Weight,
    dense,
    fuse,
    select_columns,
    select_rows,
)
from foveal.layers.gguf.blocks import unpack

_UNPACKED_AT_ONCE = 2**22  # Values. It bounds the temporary memory, which for token embeddings would be gigabytes.
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_INVERSES: dict[str, Callable[[Tensor], Tensor]] = {
    "x + 1": lambda y: y - 1,
    "-exp(x)": lambda y: (-y).log(),
    "softplus(x)": lambda y: y + (-(-y).expm1()).log(),
}


@dataclass(frozen=True, slots=True)
class GgufTensorReader:
    recipe: Recipe
    has_values: bool = True  # If not, tensors are on the meta device.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.recipe.shape

    @property
    def is_quantized(self) -> bool:
        recipe = self.recipe
        if recipe.stored_as != "x" or recipe.side_by_side:
            return False
        axes = {len(shape) for shape in (recipe.shape, *(part.shape for part in recipe.parts))}
        return axes == {2 + recipe.is_stack} and not any(part.type in _DTYPES for part in recipe.parts)

    def read(self, index: int | None = None) -> Weight:
        recipe = self.recipe
        if not recipe.is_stack:
            whole = self._assembled(recipe.parts, recipe.shape)
            return whole if index is None else dense(whole)[index]
        if index is None:
            return torch.stack([dense(self.read(expert)) for expert in range(recipe.shape[0])])
        parts = tuple(replace(part.rows(index, 1), shape=part.shape[1:]) for part in recipe.parts)
        return self._assembled(parts, recipe.shape[1:])

    def _assembled(self, parts: tuple[StoredTensor, ...], shape: tuple[int, ...]) -> Weight:
        recipe = self.recipe
        matrices = [self._matrix(part, recipe.zero_rows if part is parts[-1] else 0) for part in parts]
        if self.is_quantized:
            weight = _fused(matrices)
        elif len(matrices) == 1:
            weight = dense(matrices[0])
        else:
            weight = torch.cat([dense(matrix) for matrix in matrices], int(recipe.side_by_side))
        if recipe.rows:
            weight = select_rows(weight, _order(recipe.rows, weight.shape[0]))
        if recipe.columns:
            weight = select_columns(weight, _order(recipe.columns, weight.shape[1]))
        if not isinstance(weight, Tensor):
            return weight
        if recipe.stored_as != "x":
            weight = _INVERSES[recipe.stored_as](weight.double()).float()
        return weight.reshape(shape)

    def _matrix(self, part: StoredTensor, zero_rows: int) -> Weight:
        part = replace(part, shape=part.shape or (1,))
        rows = part.shape[0] + zero_rows
        if part.type in _DTYPES:
            return self._bytes(part, 0, rows).view(_DTYPES[part.type])
        step = max(_UNPACKED_AT_ONCE * part.shape[0] // part.elements, 1) if self.has_values else rows
        first = unpack(part.type, self._bytes(part, 0, min(step, rows)))
        if rows <= step:
            return first
        whole = first.map_rows(lambda x: x.new_empty(rows, x.shape[1]))
        for top in range(0, rows, step):
            piece = unpack(part.type, self._bytes(part, top, min(step, rows - top))) if top else first
            for field in fields(piece):
                if isinstance(values := getattr(piece, field.name), Tensor):
                    getattr(whole, field.name)[top : top + step] = values
        return whole

    def _bytes(self, part: StoredTensor, top: int, rows: int) -> Tensor:
        """uint8 [rows, bytes in a row]. Rows past the part's end are zero bytes, which in every type hold zeros."""
        stored = part.rows(top, max(min(rows, part.shape[0] - top), 0))
        # A loader may ask for a scalar's value, which a tensor on the meta device does not have.
        device = "cpu" if self.has_values or part.elements == 1 else "meta"
        data = torch.zeros(rows, part.size // part.shape[0], dtype=torch.uint8, device=device)
        if self.has_values:
            with open(part.path, "rb") as file:  # Not mapped, since the pages would count as resident memory.
                file.seek(stored.offset)
                if file.readinto(data.view(-1)[: stored.size].numpy().data) != stored.size:
                    raise StartupError(f"{part.path} is cut short. Download it again.")
        return data


def _order(swap: Swap, size: int) -> Tensor:
    index = torch.arange(size)
    swapped = index[swap.start :].view(-1, swap.first, swap.second, swap.inner).transpose(1, 2)
    return torch.cat([index[: swap.start], swapped.flatten()])


def _fused(matrices: list[Weight]) -> Weight:
    """One matrix with the rows of all. A file may give an expert's gate and up projections different block types."""
    if len(fused := fuse(matrices)) > 1:
        weights = [weight for weight in fused if isinstance(weight, QuantizedWeight)]
        bits = max(8 if weight.levels else weight.bits for weight in weights)
        fused = fuse([_in_common_format(weight, bits) for weight in weights])
    return fused[0]


def _in_common_format(weight: QuantizedWeight, bits: int) -> QuantizedWeight:
    """The same values in a larger format, which can hold those of every block type."""
    weight = weight.without_super_groups().regrouped(MIN_GROUP)
    codes, zero = weight.codes, weight.zeros
    assert isinstance(zero, int)
    if weight.levels:
        zero = 128
        codes = (torch.tensor(weight.levels, device=codes.device) + zero).byte()[codes.int()]
    scales = weight.scales.float()
    mins = torch.zeros_like(scales) if weight.mins is None else weight.mins.float()
    return QuantizedWeight(codes, bits, MIN_GROUP, scales, torch.full_like(scales, zero, dtype=torch.uint8), mins)
