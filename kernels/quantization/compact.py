"""A quantized weight with its codes packed into bits, for back ends that dequantize it at each use."""

from dataclasses import dataclass, replace
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.kernels.quantization.weight import QuantizedWeight

_PACKED_AT_ONCE = 2**20  # Codes. A table of embeddings may have billions.


def planes(bits: int) -> list[int]:
    """The widths of the parts of a code, lowest first. Each divides a byte, so 6 bits are stored as 4 and 2."""
    return [width for width in (8, 4, 2, 1) if bits & width]


@dataclass(frozen=True, slots=True)
class CompactWeight:
    """A row of `packed.codes` has each of `planes(bits)` in turn. In a plane, a byte's lowest bits come first."""

    packed: QuantizedWeight
    columns: int

    @classmethod
    def of(cls, weight: QuantizedWeight, device: torch.device) -> "CompactWeight":
        columns = weight.codes.shape[1]
        if weight.bits < 8:
            parts = weight.codes.split(max(_PACKED_AT_ONCE // columns, 1) if weight.codes.is_cpu else len(weight))
            weight = replace(weight, codes=torch.cat([pack_bits(part, weight.bits) for part in parts]))
        order = None if weight.order is None else weight.order.to(device)
        return cls(replace(weight.map_rows(lambda x: x.contiguous().to(device)), order=order), columns)

    def __len__(self) -> int:
        return len(self.packed)

    def dequantize(self, dtype: torch.dtype, rows: Tensor | slice = slice(None)) -> Tensor:
        weight = self.packed.map_rows(lambda x: x[rows])
        if weight.bits < 8:
            widths = planes(weight.bits)
            parts = weight.codes.split([-(-self.columns // 8) * width for width in widths], 1)
            codes = None
            for width, part in reversed(list(zip(widths, parts, strict=True))):
                fields = (part[..., None] >> _shifts(width, part.device) & (1 << width) - 1).flatten(1)
                codes = fields if codes is None else codes << width | fields
            assert codes is not None
            weight = replace(weight, codes=codes[:, : self.columns])
        return weight.dequantize(dtype)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """From one code in a byte to rows of planes, as `CompactWeight` describes them."""
    codes = F.pad(codes, (0, -codes.shape[1] % 8))
    parts = []
    for width in planes(bits):
        fields = (codes & (1 << width) - 1).unflatten(1, (-1, 8 // width)).unbind(2)
        parts.append(reduce(lambda high, low: high << width | low, reversed(fields)))
        codes = codes >> width
    return torch.cat(parts, 1)


def _shifts(width: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=device)
