"""What a checkpoint's config says of its quantization. The tensors themselves say which layers are quantized."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NoReturn

from foveal.errors import StartupError

GROUP_MULTIPLE = 16  # The kernels need a group's columns to be a multiple of this, unless it is a whole row.
GPTQ_BITS = (2, 3, 4, 8)
REMEDY = "Serve the model in FP8, compressed-tensors, AWQ, GPTQ or GGUF, or its unquantized weights."

_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_MODELOPT_ALGORITHMS = ("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4", "mixed_precision")
# Whether each of AutoRound's packings stores a zero point less one, as GPTQ's first format does.
_AUTO_ROUND_OFFSETS = {
    "auto_round:auto_gptq": True,
    "auto_round:gptq": True,
    "auto_round": False,
    "auto_round:gptqmodel": False,
    "auto_round:auto_awq": False,
    "auto_round:awq": False,
}


@dataclass(frozen=True, slots=True)
class IntegerGroup:
    """One of compressed-tensors' `config_groups` whose weights are integers."""

    bits: int
    group_size: int | None  # None if a scale covers whole rows.
    targets: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Scheme:
    """What the shapes of a quantized layer's tensors leave open."""

    method: str = ""  # Empty if the config declares no quantization.
    blocks: tuple[tuple[int, int], ...] = ()  # The rows and columns that one scale may cover.
    integer_groups: tuple[IntegerGroup, ...] = ()
    offsets_zeros: bool = False  # Whether `qzeros` holds each zero point less one.
    symmetric: bool = False  # Whether any stored zero points should all be the middle code.
    act_order: bool = False  # Whether `g_idx` should scatter each group's columns.

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Scheme":
        """`config` is config.json as written. Raises StartupError for a scheme that Foveal cannot read."""
        if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
            _refuse("MLX")
        parts = config, config.get("text_config") or {}, config.get("thinker_config") or {}
        declared = (part.get(name) for part in parts for name in ("quantization_config", "compression_config"))
        if not (fields := next(filter(None, declared), None)):
            return cls()
        try:
            method = _method(fields)
            if method not in _METHODS:
                _refuse(method or "a quantization_config that has no quant_method")
            return _METHODS[method](fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise StartupError(f"The model's quantization_config is malformed ({error!r}). {REMEDY}") from None


def check(config: dict[str, Any]) -> None:
    """Refuse a scheme that Foveal cannot read. `config` is config.json as written."""
    Scheme.of(config)


def _method(fields: dict[str, Any]) -> str:
    if method := fields.get("quant_method"):
        return method.lower()
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in fields else ""


def _fp8(fields: dict[str, Any]) -> Scheme:
    _require("FP8", fields, "fmt", ("e4m3",))
    _require("FP8", fields, "expert_dtype", ("fp8",))
    _forbid("FP8", fields, "weight_scale_semantics")  # GPTQModel's FP8 divides by its `weight_scale_inv`.
    block = fields.get("weight_block_size", (128, 128))
    return Scheme("fp8", _blocks("FP8", [block] if block else []))


def _modelopt(fields: dict[str, Any]) -> Scheme:
    fields = fields.get("quantization") or fields
    for each in fields, *(fields.get("quantized_layers") or {}).values():
        _require("ModelOpt", each, "quant_algo", _MODELOPT_ALGORITHMS)
    return Scheme("modelopt")


def _compressed_tensors(fields: dict[str, Any]) -> Scheme:
    name = "compressed-tensors"
    _forbid(name, fields, "moe_sparsity_config")
    if (fields.get("transform_config") or {}).get("config_groups"):
        _refuse(f"{name} and a transform_config, as SpinQuant and QuIP have")
    _require(f"{name} and a sparsity_config", fields.get("sparsity_config") or {}, "format", ("dense",))
    blocks = []
    integer_groups = []
    symmetric = True
    act_order = False
    for group in (fields.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):  # It quantizes only activations.
            continue
        _require(name, group if group.get("format") else fields, "format", _COMPRESSED_FORMATS)
        _require(name, weights, "type", ("int", "float"))
        size = weights.get("group_size") if (weights.get("group_size") or 0) > 0 else None
        if weights.get("type", "int") == "int":
            _require(name, weights, "num_bits", range(2, 9))
            integer_groups.append(IntegerGroup(weights.get("num_bits", 8), size, tuple(group.get("targets", ()))))
        else:
            _require(f"{name} in floating point", weights, "num_bits", (4, 8))
            _require(f"{name} in floating point", weights, "symmetric", (True,))
        if block := weights.get("block_structure") or (size and (1, size)):
            blocks.append(block.split("x") if isinstance(block, str) else block)
        symmetric &= weights.get("symmetric") is not False
        act_order |= weights.get("actorder") in (True, "group", "dynamic")
    return Scheme(name, _blocks(name, blocks), tuple(integer_groups), symmetric=symmetric, act_order=act_order)


def _awq(fields: dict[str, Any]) -> Scheme:
    for key in "version", "format":
        _require("AWQ", fields, key, ("gemm",))
    if fields.get("backend") == "llm-awq":
        _refuse("AWQ with backend = 'llm-awq'")
    blocks = _packed_groups("AWQ", fields, "dynamic", bits=(4,))
    return Scheme("awq", blocks, symmetric=not fields.get("zero_point", True))


def _gptq(fields: dict[str, Any]) -> Scheme:
    key = "checkpoint_format" if fields.get("checkpoint_format") else "format"
    _require("GPTQ", fields, key, ("gptq", "gptq_v2"))
    _forbid("GPTQ", fields, "is_marlin_format")
    return Scheme(
        "gptq",
        _packed_groups("GPTQ", fields, "dynamic", GPTQ_BITS),
        offsets_zeros=(fields.get(key) or "gptq").lower() == "gptq",
        symmetric=fields.get("sym", True),
        act_order=bool(fields.get("desc_act")),
    )


def _auto_round(fields: dict[str, Any]) -> Scheme:
    _require("AutoRound", fields, "packing_format", _AUTO_ROUND_OFFSETS)
    _require("AutoRound", fields, "data_type", ("int", "int_sym", "int_asym"))
    return Scheme(
        "auto-round",
        _packed_groups("AutoRound", fields, "extra_config", GPTQ_BITS),
        offsets_zeros=_AUTO_ROUND_OFFSETS[(fields.get("packing_format") or "auto_round:auto_gptq").lower()],
        symmetric=fields.get("sym", True),
    )


_METHODS: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "compressed_tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
}


def _packed_groups(
    name: str, fields: dict[str, Any], overrides: str, bits: tuple[int, ...]
) -> tuple[tuple[int, int], ...]:
    """Check a config of GPTQ's kind, and list its group sizes as blocks. `overrides` has the fields of some layers."""
    for key in "rotation", "rotation_config", "hadamard_config", "spinquant_config", "adapter":
        _forbid(name, fields, key)
    _require(name, fields, "pack_dtype", ("int32", "torch.int32"))
    layers = [fields, *(each for each in (fields.get(overrides) or {}).values() if isinstance(each, dict))]
    quantized = [each for each in layers if each.get("bits") not in (16, 32)]
    for each in quantized:
        _require(name, each, "bits", bits)
    return _blocks(name, [(1, each["group_size"]) for each in quantized if (each.get("group_size") or 0) > 0])


def _blocks(name: str, blocks: list[Any]) -> tuple[tuple[int, int], ...]:
    sizes = tuple(dict.fromkeys((int(rows), int(columns)) for rows, columns in blocks))
    for rows, columns in sizes:
        if min(rows, columns) < 1 or columns % GROUP_MULTIPLE:
            _refuse(f"{name} in groups of {rows} x {columns}, whose columns are not a multiple of {GROUP_MULTIPLE}")
    return sizes


def _require(name: str, fields: dict[str, Any], key: str, allowed: Collection[Any]) -> None:
    """Refuse a field that is given, and is not one of `allowed` in any case of letters."""
    value = fields.get(key)
    if value is not None and (value.lower() if isinstance(value, str) else value) not in allowed:
        _refuse(f"{name} with {key} = {value!r}")


def _forbid(name: str, fields: dict[str, Any], key: str) -> None:
    if fields.get(key):
        _refuse(f"{name} with {key}")


def _refuse(scheme: str) -> NoReturn:
    raise StartupError(f"This checkpoint is quantized in a way that Foveal does not read: {scheme}. {REMEDY}")
