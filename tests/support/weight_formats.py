"""Random quantized weights, with the fields that each published format fills."""

import torch

from foveal.kernels.quantization.weight import SUPER_GROUP, QuantizedWeight

_FLOAT8 = torch.float8_e4m3fn
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# The bits, the group (0 for a whole row), the dtype of the scales, and the other fields.
FORMATS = {
    "awq": (4, 128, torch.float16, {"zeros"}),
    "gptq with act-order": (4, 32, torch.float16, {"zeros", "order"}),
    "gptq in 2 bits": (2, 48, torch.bfloat16, {"zeros"}),
    "int8 by row": (8, 0, torch.float16, set()),
    "int8": (8, 64, torch.float32, set()),
    "q4_1": (4, 32, torch.float16, {"mins"}),
    "q3_k": (3, 16, torch.int8, {"supers"}),
    "q4_k": (4, 32, torch.int8, {"mins", "supers"}),
    "q6_k": (6, 16, torch.int8, {"supers"}),
    "nvfp4": (4, 16, _FLOAT8, {"levels", "supers"}),
    "fp8 by row": (8, 0, torch.float32, {"float8"}),
    "fp8 by block": (8, 128, torch.float32, {"float8"}),
    "rotated": (7, 64, torch.int8, {"supers", "rotated"}),
}


def random_weight(name, outputs, inputs):
    """Its product with normal inputs is at most about as large as they are."""
    bits, group, dtype, has = FORMATS[name]
    padding = -inputs % 64 if "rotated" in has else 0
    columns = inputs + padding
    group = group or columns
    shape = outputs, -(-columns // group)
    size = 2 / 2**bits / inputs**0.5 / (8 if "rotated" in has else 1)
    codes = torch.randint(2**bits, (outputs, columns), dtype=torch.uint8)
    fields = {"zeros": 0 if has & {"mins", "levels", "float8"} else 2 ** (bits - 1)}
    if "float8" in has:
        codes = (torch.randn(outputs, columns) ** 3 * 15).clamp(-448, 448).to(_FLOAT8)
    if "supers" in has:
        scales = torch.randint(0 if "mins" in has else -32, 32, shape).to(dtype)
        fields["super_scales"] = (torch.rand(outputs, -(-columns // SUPER_GROUP)) + 0.5) * size / 32
    else:
        scales = ((torch.rand(shape) + 0.5) * size).to(dtype)
    if has >= {"mins", "supers"}:
        fields |= {"mins": torch.randint(32, shape).to(dtype), "super_mins": (fields["super_scales"] * 7).half()}
    elif "mins" in has:
        fields["mins"] = scales * 7
    if "zeros" in has:
        fields["zeros"] = torch.randint(2**bits // 4, 2**bits * 3 // 4, shape, dtype=torch.uint8)
    if "order" in has:
        fields["order"] = torch.randperm(columns)
    if "levels" in has:
        fields["levels"] = _E2M1
    return QuantizedWeight(codes, bits, group, scales, padding=padding, rotated="rotated" in has, **fields)
