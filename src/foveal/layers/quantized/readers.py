"""Makes a `QuantizedWeight` of a quantized layer's tensors, or of its outline."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from foveal.checkpoint.quantization import Scheme
from foveal.checkpoint.quantized_layers import Packing, QuantizedLayer, scale_grid, with_inputs
from foveal.errors import StartupError
from foveal.kernels.quantization.weight import FLOAT4_LEVELS, SUPER_GROUP, QuantizedWeight, Weight
from foveal.layers.quantized.files import DTYPES, TensorFiles
from foveal.layers.quantized.unpack import awq_fields, bit_fields, gptq_zeros

_EXPONENT_BIAS = 127  # A scale in a plain byte is a power of two, as in the MX formats.
_GPTQ_KIND = (Packing.COLUMN_WORDS, Packing.AWQ)


class LayerReader:
    is_quantized = True

    def __init__(self, layer: QuantizedLayer, files: TensorFiles, scheme: Scheme) -> None:
        self._found = layer
        self._files = files
        self._scheme = scheme

    @cached_property
    def _layer(self) -> QuantizedLayer:
        """The header alone cannot always tell how many inputs compressed-tensors' words hold."""
        layer = self._found
        if layer.packing is not Packing.ROW_WORDS or "shape" not in layer.tensors:
            return layer
        inputs = int(self._files.read(layer.tensors["shape"]).flatten()[-1])
        return with_inputs(layer, inputs, self._files.entries, self._scheme)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layer.shape

    def read(self, index: int | None = None) -> Weight:
        layer = self._layer
        if layer.stack and index is None:
            return torch.stack([self._matrix(expert).dequantize() for expert in range(*layer.stack)])
        return self._matrix(index)

    def _matrix(self, index: int | None) -> QuantizedWeight:
        layer = self._layer
        codes = self._codes(index)
        order = self._order(index)
        if order is not None and not codes.is_meta:  # NumPy gathers bytes six times as fast as torch does.
            stored = codes.view(torch.uint8).numpy()
            codes = torch.from_numpy(stored.take(order.numpy(), 1)).view(codes.dtype)
        scales = self._scales(index)
        weight = QuantizedWeight(codes, layer.bits, layer.block[1], scales, self._zeros(index), order=order)
        if layer.packing is not Packing.FLOAT4:
            return weight
        weight = replace(weight, levels=FLOAT4_LEVELS)
        if not layer.tensors.keys() & {"divisor", "factor"}:
            return replace(weight, scales=(scales.float() if scales.itemsize == 1 else scales) / 2)
        whole = (
            0.5 / self._tensor("divisor", index) if "divisor" in layer.tensors else self._tensor("factor", index) / 2
        )
        # A fused gate and up projection may have a factor for each half.
        rows = whole.float().reshape(-1, 1).repeat_interleave(layer.outputs // whole.numel(), 0)
        return replace(weight, super_scales=rows.repeat(1, -(-layer.inputs // SUPER_GROUP)))

    def _tensor(self, role: str, index: int | None) -> Tensor:
        name = self._layer.tensors[role]
        is_shared = math.prod(self._files.entries[name]["shape"]) == 1  # One value for all of a stack's experts.
        return self._files.read(name, None if is_shared else index)

    def _codes(self, index: int | None) -> Tensor:
        layer = self._layer
        stored = self._tensor("codes", index)
        if layer.transposed:
            stored = stored.view(torch.uint8).T.contiguous().view(stored.dtype)
        match layer.packing:
            case Packing.FLOAT8:
                return stored
            case Packing.INT8:
                return stored.view(torch.uint8).bitwise_xor_(128)
            case Packing.AWQ:
                return awq_fields(stored)
        return bit_fields(stored.T if layer.packing is Packing.COLUMN_WORDS else stored, layer.bits, layer.inputs)

    def _scales(self, index: int | None) -> Tensor:
        scales = self._tensor("scales", index)
        if scales.dtype is torch.uint8:
            scales = (scales.float() - _EXPONENT_BIAS).exp2().bfloat16()
        return self._for_each_row(scales)

    def _for_each_row(self, values: Tensor) -> Tensor:
        """From a value for each block, as the file lays them out, to [outputs, groups]."""
        layer = self._layer
        grid = scale_grid(layer, self._files.entries[layer.tensors["scales"]]["shape"])
        if values.numel() != math.prod(grid):
            raise StartupError(f"The checkpoint's {layer.tensors['zeros']} has another shape than its scales.")
        is_flipped = layer.transposed or layer.packing in _GPTQ_KIND
        values = values.reshape(grid[::-1]).T if is_flipped else values.reshape(grid)
        return values[torch.arange(layer.outputs) // layer.block[0]].contiguous()

    def _zeros(self, index: int | None) -> Tensor | int:
        layer = self._layer
        if layer.packing in (Packing.FLOAT8, Packing.FLOAT4):
            return 0
        middle = 1 << layer.bits - 1  # compressed-tensors' integers are signed, and this makes them unsigned.
        if "zeros" not in layer.tensors:
            return middle
        stored = self._tensor("zeros", index)
        if layer.packing is Packing.AWQ:
            zeros = awq_fields(stored)
        elif layer.packing is Packing.COLUMN_WORDS:
            zeros = gptq_zeros(stored, layer.bits, layer.outputs, self._scheme.offsets_zeros)
        elif stored.dtype is torch.int32:  # Packed down the outputs.
            zeros = self._for_each_row(bit_fields(stored.T, layer.bits, layer.outputs).T)
        else:
            zeros = self._for_each_row((stored.int() + middle).to(torch.uint8))
        return middle if self._scheme.symmetric and bool((zeros == middle).all()) else zeros

    def _order(self, index: int | None) -> Tensor | None:
        """The inputs sorted by their groups, which act-order scatters. None if they are in order."""
        layer = self._layer
        if "g_idx" not in layer.tensors:
            return None
        groups = self._tensor("g_idx", index).long()
        expected = torch.arange(layer.inputs) // layer.block[1]
        if torch.equal(groups, expected) or bool((groups == -1).all()):  # compressed-tensors fills an unused one so.
            return None
        order = groups.argsort(stable=True)
        if not torch.equal(groups[order], expected):
            raise StartupError(
                f"The checkpoint's {layer.tensors['g_idx']} does not put {layer.block[1]} inputs in each group. "
                "Check the group_size in its quantization_config."
            )
        return order


class OutlineReader(LayerReader):
    """Makes weights of the same format on the meta device, and reads no file."""

    @cached_property
    def _layer(self) -> QuantizedLayer:
        return self._found

    def _tensor(self, role: str, index: int | None) -> Tensor:
        entry = self._files.entries[self._layer.tensors[role]]
        return torch.empty(entry["shape"][index is not None :], dtype=DTYPES[entry["dtype"]], device="meta")

    def _codes(self, index: int | None) -> Tensor:
        dtype = torch.float8_e4m3fn if self._layer.packing is Packing.FLOAT8 else torch.uint8
        return torch.empty(self.shape[-2:], dtype=dtype, device="meta")

    def _zeros(self, index: int | None) -> Tensor | int:
        layer = self._layer
        if layer.packing in (Packing.FLOAT8, Packing.FLOAT4):
            return 0
        if "zeros" not in layer.tensors or self._scheme.symmetric:
            return 1 << layer.bits - 1
        return torch.empty(layer.outputs, layer.groups, dtype=torch.uint8, device="meta")

    def _order(self, index: int | None) -> Tensor | None:
        is_scattered = self._scheme.act_order and "g_idx" in self._layer.tensors
        return torch.arange(self._layer.inputs).flip(0) if is_scattered else None


@dataclass(frozen=True, slots=True)
class DenseReader:
    """Reads an unquantized tensor of a quantized checkpoint, whose headers are too long to parse for each."""

    name: str
    files: TensorFiles

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.files.entries[self.name]["shape"])

    @property
    def is_quantized(self) -> bool:
        return False

    def read(self, index: int | None = None) -> Weight:
        return self.files.read(self.name, index)
