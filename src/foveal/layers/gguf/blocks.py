"""ggml's block types. Each is unpacked to a `QuantizedWeight` with the file's own codes and scales, so nothing is lost.

A function here takes uint8 [rows, blocks, bytes in a block]. Its docstring lists a block's fields, with their bytes.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from foveal.kernels.quantization.weight import FLOAT4_LEVELS, QuantizedWeight

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def unpack(kind: str, data: Tensor) -> QuantizedWeight:
    """`data` is uint8 [rows, bytes in a row], and `kind` ggml's name for its type."""
    block_bytes, read = _TYPES[kind]
    return read(data.unflatten(1, (-1, block_bytes)))


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """[rows, fields]. Each `run` bytes hold `run` fields in their lowest bits, then `run` in the next, and so on."""
    runs = data.unflatten(2, (-1, run))
    fields = data.new_empty(*runs.shape[:3], 8 // bits, run)
    for index in range(8 // bits):
        fields[:, :, :, index] = runs >> index * bits
    return fields.bitwise_and_((1 << bits) - 1).flatten(1)


def _joined(low: Tensor, high: Tensor, low_bits: int) -> Tensor:
    return low.bitwise_or_(high.bitwise_left_shift_(low_bits))


def _half(data: Tensor) -> Tensor:
    return _copied(data).view(torch.float16)


def _copied(data: Tensor) -> Tensor:
    """[rows, bytes], which keeps no other bytes of the blocks alive."""
    return data.clone(memory_format=torch.contiguous_format).flatten(1)


def _signed(x: Tensor, zero: int = 0) -> Tensor:
    return x.view(torch.int8) - zero


def _q4_0(blocks: Tensor) -> QuantizedWeight:
    """The scale (2), and codes (16)."""
    scale, codes = blocks.split([2, 16], 2)
    return QuantizedWeight(_fields(codes, 4, 16), 4, 32, _half(scale), zeros=8)


def _q4_1(blocks: Tensor) -> QuantizedWeight:
    """The scale (2), an offset that is added (2), and codes (16)."""
    scale, offset, codes = blocks.split([2, 2, 16], 2)
    return QuantizedWeight(_fields(codes, 4, 16), 4, 32, _half(scale), mins=-_half(offset))


def _q5_0(blocks: Tensor) -> QuantizedWeight:
    """The scale (2), the codes' top bits (4), and their low bits (16)."""
    scale, high, low = blocks.split([2, 4, 16], 2)
    return QuantizedWeight(_joined(_fields(low, 4, 16), _fields(high, 1, 1), 4), 5, 32, _half(scale), zeros=16)


def _q5_1(blocks: Tensor) -> QuantizedWeight:
    """The scale (2), an offset that is added (2), the codes' top bits (4), and their low bits (16)."""
    scale, offset, high, low = blocks.split([2, 2, 4, 16], 2)
    codes = _joined(_fields(low, 4, 16), _fields(high, 1, 1), 4)
    return QuantizedWeight(codes, 5, 32, _half(scale), mins=-_half(offset))


def _q8_0(blocks: Tensor) -> QuantizedWeight:
    """The scale (2), and signed codes (32)."""
    scale, codes = blocks.split([2, 32], 2)
    return QuantizedWeight((codes ^ 128).flatten(1), 8, 32, _half(scale), zeros=128)


def _q2_k(blocks: Tensor) -> QuantizedWeight:
    """A 4-bit scale and min for each group (16), codes (64), the scales' scale (2), and the mins' (2)."""
    groups, codes, scale, min_scale = blocks.split([16, 64, 2, 2], 2)
    scales, mins = (_signed(x.flatten(1)) for x in (groups & 15, groups >> 4))
    return QuantizedWeight(_fields(codes, 2, 32), 2, 16, scales, 0, mins, _half(scale), _half(min_scale))


def _q3_k(blocks: Tensor) -> QuantizedWeight:
    """The codes' top bits (32) and low bits (64), the scales' low bits (8) and top bits (4), and their scale (2)."""
    high, low, scales_low, scales_high, scale = blocks.split([32, 64, 8, 4, 2], 2)
    codes = _joined(_fields(low, 2, 32), _fields(high, 1, 32), 2)
    scales = _signed(_joined(_fields(scales_low, 4, 8), _fields(scales_high, 2, 4), 4), 32)
    return QuantizedWeight(codes, 3, 16, scales, zeros=4, super_scales=_half(scale))


def _with_6_bit_mins(head: Tensor, codes: Tensor, bits: int) -> QuantizedWeight:
    """`head` has the scales' scale (2), the mins' (2), the first four groups' scales (4) and mins (4), and the low
    bits of the last four groups' (4). Those take their two top bits from the bytes of the first four.
    """
    scale, min_scale, scales, mins, last = head.split([2, 2, 4, 4, 4], 2)
    scales, mins = (
        _signed(torch.cat([first & 63, low | first >> 6 << 4], 2).flatten(1))
        for first, low in ((scales, last & 15), (mins, last >> 4))
    )
    return QuantizedWeight(codes, bits, 32, scales, 0, mins, _half(scale), _half(min_scale))


def _q4_k(blocks: Tensor) -> QuantizedWeight:
    """Scales and mins (16), and codes (128)."""
    head, codes = blocks.split([16, 128], 2)
    return _with_6_bit_mins(head, _fields(codes, 4, 32), 4)


def _q5_k(blocks: Tensor) -> QuantizedWeight:
    """Scales and mins (16), the codes' top bits (32), and their low bits (128)."""
    head, high, low = blocks.split([16, 32, 128], 2)
    return _with_6_bit_mins(head, _joined(_fields(low, 4, 32), _fields(high, 1, 32), 4), 5)


def _q6_k(blocks: Tensor) -> QuantizedWeight:
    """The codes' low bits (128) and top bits (64), signed scales (16), and their scale (2)."""
    low, high, scales, scale = blocks.split([128, 64, 16, 2], 2)
    codes = _joined(_fields(low, 4, 64), _fields(high, 2, 32), 4)
    return QuantizedWeight(codes, 6, 16, _signed(scales.flatten(1)), zeros=32, super_scales=_half(scale))


def _iq4_nl(blocks: Tensor) -> QuantizedWeight:
    """The scale (2), and codes (16)."""
    scale, codes = blocks.split([2, 16], 2)
    return QuantizedWeight(_fields(codes, 4, 16), 4, 32, _half(scale), levels=_IQ4_LEVELS)


def _iq4_xs(blocks: Tensor) -> QuantizedWeight:
    """The scales' scale (2), their top bits (2) and low bits (4), and codes (128)."""
    scale, scales_high, scales_low, codes = blocks.split([2, 2, 4, 128], 2)
    scales = _signed(_joined(_fields(scales_low, 4, 1), _fields(scales_high, 2, 1), 4), 32)
    return QuantizedWeight(_fields(codes, 4, 16), 4, 32, scales, super_scales=_half(scale), levels=_IQ4_LEVELS)


def _mxfp4(blocks: Tensor) -> QuantizedWeight:
    """The scale's exponent plus 127 (1), and codes (16). bfloat16 holds every such power of two exactly."""
    exponent, codes = blocks.split([1, 16], 2)
    scales = torch.exp2(exponent.flatten(1).float() - 128).bfloat16()  # Halved, since the levels are doubled.
    return QuantizedWeight(_fields(codes, 4, 16), 4, 32, scales, levels=FLOAT4_LEVELS)


_TYPES: dict[str, tuple[int, Callable[[Tensor], QuantizedWeight]]] = {
    "Q4_0": (18, _q4_0),
    "Q4_1": (20, _q4_1),
    "Q5_0": (22, _q5_0),
    "Q5_1": (24, _q5_1),
    "Q8_0": (34, _q8_0),
    "Q2_K": (84, _q2_k),
    "Q3_K": (110, _q3_k),
    "Q4_K": (144, _q4_k),
    "Q5_K": (176, _q5_k),
    "Q6_K": (210, _q6_k),
    "IQ4_NL": (18, _iq4_nl),
    "IQ4_XS": (136, _iq4_xs),
    "MXFP4": (17, _mxfp4),
}
