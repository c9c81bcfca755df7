"""Finds a safetensors checkpoint's quantized layers, and their geometry, from the tensors' names, dtypes and shapes.

Tools name a layer's tensors after its dense weight, such as `up_proj.weight` or a stack `experts.down_proj`:

    FP8, W8A8              the weight itself, and `_scale`, `_scale_inv` or Mistral's `qscale_weight`
    compressed-tensors     `_packed` and `_scale`, with any `_zero_point`, `_g_idx`, `_shape` and `_global_scale`
    ModelOpt's NVFP4       the weight itself, `_scale` and `_scale_2`
    GPTQ, AWQ              the module's `qweight`, `qzeros`, `scales` and any `g_idx`
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NoReturn

from foveal.checkpoint.quantization import GPTQ_BITS, GROUP_MULTIPLE, REMEDY, IntegerGroup, Scheme
from foveal.checkpoint.safetensors_header import TensorEntry
from foveal.errors import StartupError

# The suffix of each of a layer's tensors on its dense weight's name, and the tensor's role.
_SUFFIXES = {
    "_scale": "scales",
    "_scale_inv": "scales",  # Despite its name, it multiplies the codes.
    "_zero_point": "zeros",
    "_g_idx": "g_idx",
    "_shape": "shape",
    "_global_scale": "divisor",
    "_scale_2": "factor",
}
# The same for the tensors that are named after the module.
_MODULE_TENSORS = {"qscale_weight": "scales", "scales": "scales", "qzeros": "zeros", "g_idx": "g_idx"}
# Scales for rounding activations and the KV cache. Foveal rounds neither by a checkpoint's scales.
_ACTIVATION_SCALE = re.compile(
    r"((input|output|activation)_(global_)?|(?<=\.)(q|k|v|kv|prob)_)(scale(_ub)?|zero_point)$|\.qscale_act$"
)
_SCALE_DTYPES = ("F32", "F16", "BF16", "F8_E4M3", "F8_E8M0", "U8")  # The last two are powers of two.


class Packing(Enum):
    FLOAT8 = auto()  # [outputs, inputs] of E4M3.
    INT8 = auto()  # [outputs, inputs], signed.
    FLOAT4 = auto()  # [outputs, inputs / 2] of E2M1, with the first of two in a byte's low half.
    ROW_WORDS = auto()  # compressed-tensors: int32 [outputs, words], with each row as one stream of bits.
    COLUMN_WORDS = auto()  # GPTQ: int32 [words, outputs], with each column as one stream of bits.
    AWQ = auto()  # int32 [inputs, outputs / 8], with the even outputs in a word's low half.


@dataclass(frozen=True, slots=True)
class QuantizedLayer:
    """A quantized matrix, or a stack of experts' matrices."""

    packing: Packing
    tensors: dict[str, str]  # The names of its tensors, by role: "codes", "scales" and so on.
    stack: tuple[int, ...]  # The number of experts, or nothing for one matrix.
    outputs: int
    inputs: int
    bits: int
    block: tuple[int, int] = (0, 0)  # The outputs and the inputs that share a scale.
    transposed: bool = False  # Whether a stack is stored as [experts, inputs, outputs], as Qwen3-VL's are.

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.stack, self.outputs, self.inputs

    @property
    def groups(self) -> int:
        """The scales in a row."""
        return _parts(self.inputs, self.block[1])


def is_activation_scale(name: str) -> bool:
    return name.endswith(("scale", "scale_ub", "zero_point", "qscale_act")) and bool(_ACTIVATION_SCALE.search(name))


def find_layers(tensors: Mapping[str, TensorEntry], scheme: Scheme) -> dict[str, QuantizedLayer]:
    """The quantized layers, by the names that their dense weights would have."""
    layers = {}
    for name, entry in tensors.items():
        if name.endswith(".qweight"):
            weight = name.removesuffix("qweight") + "weight"
        elif name.endswith("_packed") and f"{name.removesuffix('_packed')}_scale" in tensors:
            weight = name.removesuffix("_packed")
        elif entry["dtype"].startswith(("F8", "I8", "U8")) and name.endswith((".weight", "_proj")):
            weight = name
        else:
            continue
        module = weight.removesuffix("weight")
        roles = {role: weight + suffix for suffix, role in _SUFFIXES.items() if weight + suffix in tensors}
        roles |= {role: module + part for part, role in _MODULE_TENSORS.items() if module + part in tensors}
        if f"{module}pre_quant_scale" in tensors:
            _refuse(name, "has a pre_quant_scale, as ModelOpt's AWQ and SmoothQuant do")
        if "scales" in roles:
            layers[weight] = _layer(weight, roles | {"codes": name}, tensors, scheme)
        elif scheme.method or not entry["dtype"].startswith("F8"):  # Undeclared FP8 with no scale is just a dtype.
            _refuse(name, f"is {entry['dtype']}, and has no scales")
    return layers


def with_inputs(
    layer: QuantizedLayer, inputs: int, tensors: Mapping[str, TensorEntry], scheme: Scheme
) -> QuantizedLayer:
    """A layer of compressed-tensors, once its stored shape has told how many inputs its words hold."""
    words = tensors[layer.tensors["codes"]]["shape"][-1]
    widths = (layer.bits, *(group.bits for group in scheme.integer_groups))
    if not (bits := next((bits for bits in widths if _parts(inputs * bits, 32) == words), None)):
        _refuse(layer.tensors["codes"], f"has {words} words in a row, which do not hold its {inputs} inputs")
    return _with_block(replace(layer, inputs=inputs, bits=bits), tensors, scheme)


def _layer(weight: str, roles: dict[str, str], tensors: Mapping[str, TensorEntry], scheme: Scheme) -> QuantizedLayer:
    name = roles["codes"]
    dtype = tensors[name]["dtype"]
    if len(tensors[name]["shape"]) not in ((2, 3) if weight.endswith("_proj") else (2,)):
        _refuse(name, "is quantized, and is neither a matrix nor a stack of experts")
    if tensors[roles["scales"]]["dtype"] not in _SCALE_DTYPES:
        _refuse(name, f"has scales in {tensors[roles['scales']]['dtype']}")
    *experts, rows, columns = tensors[name]["shape"]
    stack = tuple(experts)
    if name.endswith(".qweight") and dtype == "I32" and scheme.method in ("gptq", "awq", "auto-round"):
        layer = _gptq_or_awq(roles, tensors)
    elif name != weight and dtype == "I32" and scheme.integer_groups:
        groups = (tensors[roles["scales"]]["shape"] or [1])[-1]
        layer = QuantizedLayer(Packing.ROW_WORDS, roles, stack, rows, *_words(weight, columns, groups, scheme))
    elif dtype == "U8" and not name.endswith(".qweight") and (name != weight or "factor" in roles):
        layer = QuantizedLayer(Packing.FLOAT4, roles, stack, rows, 2 * columns, 4)
    elif dtype == "F8_E4M3" or (dtype == "I8" and scheme.integer_groups):
        layer = QuantizedLayer(Packing.INT8 if dtype == "I8" else Packing.FLOAT8, roles, stack, rows, columns, 8)
        if stack and _is_transposed(name, tensors):
            layer = replace(layer, outputs=columns, inputs=rows, transposed=True)
    else:
        declared = f"{scheme.method} does not use" if scheme.method else "config.json has no quantization_config for"
        _refuse(name, f"is quantized in {dtype}, which {declared}")
    return _with_block(layer, tensors, scheme)


def _gptq_or_awq(roles: dict[str, str], tensors: Mapping[str, TensorEntry]) -> QuantizedLayer:
    """A config may give each layer its own bits, and the width of `qzeros` tells them."""
    rows, columns = tensors[roles["codes"]]["shape"]
    scales = tensors[roles["scales"]]["shape"]
    zeros = tensors[roles["zeros"]] if "zeros" in roles else None
    if len(scales) == 2 and zeros and zeros["dtype"] == "I32":
        groups, outputs = scales
        if outputs == 8 * columns and zeros["shape"] == [groups, columns]:
            return QuantizedLayer(Packing.AWQ, roles, (), outputs, rows, 4)
        for bits in GPTQ_BITS:
            inputs = math.prod(tensors[roles["g_idx"]]["shape"]) if "g_idx" in roles else 32 * rows // bits
            expected = _parts(inputs * bits, 32), outputs, [groups, _parts(outputs * bits, 32)]
            if (rows, columns, zeros["shape"]) == expected:
                return QuantizedLayer(Packing.COLUMN_WORDS, roles, (), outputs, inputs, bits)
    raise StartupError(
        f"The checkpoint's {roles['codes']} and its qzeros and scales have neither GPTQ's shapes nor those of AWQ's "
        f"gemm. {REMEDY}"
    )


def _words(weight: str, words: int, groups: int, scheme: Scheme) -> tuple[int, int]:
    """The inputs and the bits of a row of words. Where several config groups fit it, their targets decide."""
    module = weight.removesuffix(".weight")

    def inputs(group: IntegerGroup) -> int:
        return min(32 * words // group.bits, groups * (group.group_size or 32 * words))

    def fits(group: IntegerGroup) -> bool:
        count = _parts(inputs(group), group.group_size) if group.group_size else 1
        return count == groups and _parts(inputs(group) * group.bits, 32) == words

    def precedence(group: IntegerGroup) -> tuple[bool, ...]:
        patterns = (target.removeprefix("re:") for target in group.targets if target.startswith("re:"))
        of_class = ("Embedding" if "embed" in module else "Linear") in group.targets
        return module in group.targets, any(re.match(pattern, module) for pattern in patterns), of_class

    fitting = list(filter(fits, scheme.integer_groups)) or scheme.integer_groups
    group = fitting[0] if len(fitting) == 1 else max(fitting, key=precedence)
    return inputs(group), group.bits


def _is_transposed(name: str, tensors: Mapping[str, TensorEntry]) -> bool:
    """Both of a layer's stacks decide together, because one of them may be square."""
    module = name.rpartition(".")[0]
    gate_up, down = (tensors.get(f"{module}.{part}_proj") for part in ("gate_up", "down"))
    return bool(gate_up and down and gate_up["shape"][1:] == [down["shape"][-1], 2 * down["shape"][-2]])


def scale_grid(layer: QuantizedLayer, shape: list[int]) -> tuple[int, int]:
    """The number of scales down the outputs and along the inputs of one matrix, from the shape of the scales."""
    shape = shape[len(layer.stack) :]
    if layer.packing in (Packing.COLUMN_WORDS, Packing.AWQ):
        return shape[1], shape[0]
    if len(shape) != 2 or (1 in shape and layer.outputs in shape and (layer.transposed or shape[1] == 1)):
        return math.prod(shape), 1
    return (shape[1], shape[0]) if layer.transposed else (shape[0], shape[1])


def _with_block(layer: QuantizedLayer, tensors: Mapping[str, TensorEntry], scheme: Scheme) -> QuantizedLayer:
    """The config's block sizes come first, because only they tell where a short last block starts."""
    shape = tensors[layer.tensors["scales"]]["shape"]
    grid = scale_grid(layer, shape)
    declared = [block[::-1] for block in scheme.blocks] if layer.transposed else scheme.blocks

    def side(axis: int, size: int) -> int:
        if grid[axis] <= 1:
            return size * grid[axis]
        sides = (block[axis] for block in declared if _parts(size, block[axis]) == grid[axis])
        return next(sides, 0 if size % grid[axis] else size // grid[axis])

    rows, columns = side(0, layer.outputs), side(1, layer.inputs)
    has_each_expert = not layer.stack or math.prod(shape) == 1 or shape[0] == layer.stack[0]
    if not (rows and columns and has_each_expert) or (grid[1] > 1 and columns % GROUP_MULTIPLE):
        _refuse(layer.tensors["scales"], f"has the shape {tuple(shape)}, which does not fit a weight of {layer.shape}")
    return replace(layer, block=(rows, columns))


def _parts(size: int, part: int) -> int:
    return -(-size // part)


def _refuse(name: str, problem: str) -> NoReturn:
    raise StartupError(f"The checkpoint's {name} {problem}. {REMEDY}")
