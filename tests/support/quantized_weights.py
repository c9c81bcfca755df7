"""Random `QuantizedWeight`s in the shapes that file formats give them, and their values computed one by one."""

import torch

from foveal.kernels.quantization.weight import QuantizedWeight

LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
F16, BF16, F32, F8, I8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int8
# bits, group (None for a whole row), the scales' dtype, and what else the format has.
FORMATS = {
    "2 bits with mins": (2, 16, I8, {"super", "mins"}),
    "3 bits": (3, 16, I8, {"super"}),
    "4 bits": (4, 32, F16, set()),
    "4 bits with mins": (4, 32, I8, {"super", "mins"}),
    "4 bits with zero points": (4, 128, BF16, {"zeros"}),
    "4 bits in groups of 96": (4, 96, F16, {"zeros"}),
    "4 bits in act-order": (4, 64, F16, {"zeros", "order"}),
    "4 bits with levels": (4, 32, F16, {"levels"}),
    "4 bits with levels and super-groups": (4, 32, I8, {"levels", "super"}),
    "5 bits with super-groups": (5, 32, I8, {"super", "mins"}),
    "4 bits with FP8 scales": (4, 16, F8, {"levels", "super"}),
    "5 bits": (5, 32, F16, {"mins"}),
    "5 bits in groups of 16": (5, 16, F16, set()),
    "6 bits": (6, 16, I8, {"super"}),
    "8 bits": (8, 32, F16, set()),
    "8 bits by channel": (8, None, F32, {"zeros"}),
    "FP8 by block": (8, 128, F32, {"float8"}),
    "FP8 by channel": (8, None, BF16, {"float8"}),
}


def random_weight(name, outputs, inputs):
    bits, group, dtype, extras = FORMATS[name]
    group = group or inputs
    groups = outputs, -(-inputs // group)
    spread = 100 if extras & {"float8", "levels"} else 2**bits
    size = 2 / (spread * inputs**0.5)

    def factors():
        if "super" not in extras:
            return ((torch.rand(groups) + 0.5) * size).to(dtype), None
        supers = (torch.rand(outputs, -(-inputs // 256)) + 0.5) * size / 32
        return torch.randint(-63, 64, groups).to(dtype), supers.to(F32 if dtype is F8 else F16)

    scales, super_scales = factors()
    mins, super_mins = factors() if "mins" in extras else (None, None)
    codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
    zeros = 0 if extras & {"float8", "levels"} or extras >= {"mins", "super"} else 2 ** (bits - 1)
    if "zeros" in extras:
        zeros = torch.randint(2**bits, groups, dtype=torch.uint8)
    if "float8" in extras:
        codes = codes.masked_fill(codes & 127 == 127, 0).view(F8)  # Every code but NaN.
    levels = LEVELS if "levels" in extras else None
    order = torch.randperm(inputs) if "order" in extras else None
    return QuantizedWeight(codes, bits, group, scales, zeros, mins, super_scales, super_mins, levels, order)


def values(weight):
    """The float64 matrix that the class's docstring defines, for a weight with no padding or rotation."""
    columns = torch.arange(weight.codes.shape[1])

    def at(tensor, size, absent):
        return absent if tensor is None else tensor.double()[:, columns // size]

    levels = torch.tensor(weight.levels)[weight.codes.long()] if weight.levels else weight.codes.double()
    zeros = weight.zeros if isinstance(weight.zeros, int) else at(weight.zeros, weight.group, 0)
    stored = at(weight.scales, weight.group, 1) * at(weight.super_scales, 256, 1) * (levels - zeros)
    stored = stored - at(weight.mins, weight.group, 0) * at(weight.super_mins, 256, 1)
    return stored if weight.order is None else torch.empty_like(stored).index_copy_(1, weight.order, stored)
