"""Quantized checkpoints, packed and then dequantized by each format's own tools. Nothing here uses Foveal's readers."""

import json
import re
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from foveal.checkpoint import Checkpoint

PROJECTIONS = r"layers\.\d+\..*_proj\w*(\.weight)?$"
GROUP = 32


@dataclass(frozen=True)
class Format:
    config: dict  # The checkpoint's quantization_config.
    # From a matrix to its module's tensors and their dequantized float32 matrix, or to None if its shape does not suit.
    quantize: Callable


def scattered(inputs):
    """An act-order. Layers with the same inputs get the same one, as they do in calibration."""
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))


def fp8(block, module=("weight_scale_inv", "activation_scale")):
    """transformers' fine-grained FP8. `module` has the names of the weight's scale and the input's."""
    config = FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=config)

    def quantize(weight):
        # Its quantizer takes only whole blocks. Published checkpoints also end in short ones.
        padding = (0, -weight.shape[1] % block[1], 0, -len(weight) % block[0]) if block else ()
        made = Fp8Quantize(quantizer).convert({"x.weight": torch.nn.functional.pad(weight, padding)})
        codes, scales = made["x.weight"], made["x.weight_scale_inv"]
        dense = Fp8Dequantize(quantizer).convert({"weight": codes, "weight_scale_inv": scales})["weight"]
        codes, dense = (x[: len(weight), : weight.shape[1]] for x in (codes, dense))
        return {"weight": codes, module[0]: scales if block else scales[0, 0], module[1]: torch.ones(())}, dense

    return Format(json.loads(config.to_json_string(use_diff=False)), quantize)


def compressed(preset, targets=("Linear",), act_order=False, **weights):
    """One of compressed-tensors' presets, with other fields for its weights."""
    scheme = ct.preset_name_to_scheme(preset, list(targets))
    scheme.weights = args = ct.QuantizationArgs(**scheme.weights.model_dump() | weights)
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    config = ct.QuantizationConfig(config_groups={"g": scheme}, format=scheme.format, quantization_status="compressed")
    config = config.model_dump(mode="json")
    if act_order:  # Releases since 0.15 no longer write this, which many published checkpoints have.
        config["config_groups"]["g"]["weights"]["actorder"] = "group"

    def quantize(weight):
        outputs, inputs = weight.shape
        rows, columns = args.block_structure or (outputs if args.strategy == "tensor" else 1, args.group_size or inputs)
        columns = inputs if columns < 0 else columns
        if outputs % rows or inputs % columns:
            return None
        order = scattered(inputs) if act_order else torch.arange(inputs)
        weight = weight[:, order]
        blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        state = {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        bounds = blocks.amin((1, 3)), blocks.amax((1, 3))
        bounds = [x.flatten() for x in bounds] if args.strategy == "tensor" else bounds
        scale, zero = calculate_qparams(*bounds, args, state.get("weight_global_scale"))
        state = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
        dense = _decompress(compressor, scheme, state)[:, order.argsort()]
        if act_order:
            codes = unpack_from_int32(state["weight_packed"], args.num_bits, weight.shape)[:, order.argsort()]
            state["weight_packed"] = pack_to_int32(codes, args.num_bits)
            state["weight_g_idx"] = (order.argsort() // columns).int()
        if scheme.input_activations and scheme.input_activations.dynamic is not True:
            state["input_global_scale" if args.strategy == "tensor_group" else "input_scale"] = torch.ones(1)
        return state, dense

    return Format(config, quantize)


def _decompress(compressor, scheme, state):
    """The library's dequantization, in float32. Its `decompress` would round to the scales' dtype, or to bfloat16."""
    scale = state["weight_scale"]
    scale = (decompress_mx_scale(scale) if scale.dtype is torch.uint8 else scale).float()
    if scheme.weights.type == "int":
        return compressor.decompress(state | {"weight_scale": scale}, scheme)["weight"]
    codes = state.get("weight")
    if codes is None:
        rows, half = state["weight_packed"].shape
        codes = unpack_fp4_from_uint8(state["weight_packed"], rows, 2 * half, torch.float32)
    return ct.dequantize(codes, scale, args=scheme.weights, global_scale=state.get("weight_global_scale"))


def _rounded(weight, bits, group, symmetric):
    """AutoRound's rounding to the nearest code: a linear layer of the result, its scales and its zero points."""
    values, scales, zeros = (quant_tensor_sym if symmetric else quant_tensor_asym)(weight.float(), bits, group)
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(values, requires_grad=False)
    return linear, scales.view(len(weight), -1), zeros if symmetric else zeros.view(len(weight), -1)


def gptq(bits=4, group=GROUP, symmetric=True, act_order=False, version="gptq"):
    """AutoRound's packers for both of GPTQ's formats."""
    module = qlinear_torch_zp if version == "gptq" else qlinear_torch
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": act_order}

    def quantize(weight):
        outputs, inputs = weight.shape
        if outputs % 32 or inputs % 32:
            return None
        size = inputs if group < 0 else group
        order = scattered(inputs) if act_order else torch.arange(inputs)
        linear, scales, zeros = _rounded(weight[:, order], bits, size, symmetric)
        layer = module.QuantLinear(bits, size, inputs, outputs, bias=False, g_idx=True)
        layer.device = "cpu"
        with warnings.catch_warnings(action="ignore"):  # Its 3-bit packer copies tensors in a deprecated way.
            layer.pack(linear, scales, zeros, device="cpu")
        if act_order:  # The packer takes no g_idx, so it packs the codes again, in the inputs' order and unscaled.
            layer.g_idx = (order.argsort() // size).int()
            offsets = zeros if symmetric else zeros[:, layer.g_idx]
            linear.weight.data = linear.weight[:, order.argsort()] / scales[:, layer.g_idx] + offsets
            codes = module.QuantLinear(bits, size, inputs, outputs, bias=False)
            codes.pack(linear, torch.ones_like(scales), 0, device="cpu")
            layer.qweight = codes.qweight
        return layer.state_dict(), torch.cat([dequantize(layer, top) for top in range(0, outputs, 32)])

    def dequantize(layer, top):
        """32 outputs at a time, because with a g_idx the tool's `forward` takes no more outputs than inputs."""
        part = module.QuantLinear(bits, layer.group_size, layer.infeatures, 32, bias=False, g_idx=True)
        part.g_idx = layer.g_idx
        part.qweight = layer.qweight[:, top : top + 32]
        part.scales = layer.scales[:, top : top + 32].float()
        part.qzeros = layer.qzeros[:, top // 32 * bits :][:, :bits].clone()
        return part(torch.eye(layer.infeatures)).T

    return Format(config | {"checkpoint_format": version}, quantize)


def awq(group=GROUP):
    """AutoRound's copy of AutoAWQ's packer."""

    def quantize(weight):
        if len(weight) % 8 or weight.shape[1] % group:
            return None
        linear, scales, zeros = _rounded(weight, 4, group, symmetric=False)
        layer = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T, device="cpu")
        return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    return Format(config, quantize)


def renamed(format, config, change):
    """The same codes as another tool stores them."""

    def quantize(weight):
        made = format.quantize(weight)
        return made and (change(made[0]), made[1])

    return Format(config, quantize)


def _as_modelopt(state):
    scales = {"weight_scale": state["weight_scale"], "weight_scale_2": 1 / state["weight_global_scale"][0]}
    return scales | {"weight": state["weight_packed"], "input_scale": torch.ones(())}


_G = {"group_size": GROUP}
FORMATS = {
    "fp8-block": partial(fp8, (32, 32)),
    "fp8-short-blocks": partial(fp8, (128, 128)),
    "fp8-tensor": partial(fp8, None),
    "fbgemm": lambda: renamed(compressed("FP8_DYNAMIC"), {"quant_method": "fbgemm_fp8"}, dict),
    "modelopt-fp8": lambda: renamed(compressed("FP8"), {"quant_method": "modelopt", "quant_algo": "FP8"}, dict),
    "modelopt-nvfp4": lambda: renamed(compressed("NVFP4"), {"quant_algo": "NVFP4"}, _as_modelopt),
    "ct-w4a16": partial(compressed, "W4A16", **_G),
    "ct-w4a16-asymmetric": partial(compressed, "W4A16_ASYM", **_G),
    "ct-w4a16-act-order": partial(compressed, "W4A16_ASYM", act_order=True, **_G),
    "ct-w4a16-channel": partial(compressed, "W4A16_ASYM", strategy="channel", group_size=None),
    "ct-w3a16": partial(compressed, "W4A16_ASYM", num_bits=3, **_G),
    "ct-w6a16": partial(compressed, "W4A16", num_bits=6, **_G),
    "ct-w8a16": partial(compressed, "W8A16", strategy="channel", group_size=None),
    "ct-w8a16-asymmetric": partial(compressed, "W4A16_ASYM", num_bits=8, **_G),
    "ct-w8a8": partial(compressed, "W8A8"),
    "ct-w8a8-asymmetric": partial(compressed, "W8A8", symmetric=False),
    "ct-fp8-tensor": partial(compressed, "FP8"),
    "ct-fp8-channel": partial(compressed, "FP8_DYNAMIC"),
    "ct-fp8-block": partial(compressed, "FP8_BLOCK", block_structure=[16, 32]),
    "ct-nvfp4": partial(compressed, "NVFP4"),
    "ct-mxfp4": partial(compressed, "MXFP4A16"),
    "ct-mxfp8": partial(compressed, "MXFP8A16"),
    "awq": awq,
    "gptq": gptq,
    "gptq-2": partial(gptq, 2, symmetric=False),
    "gptq-3": partial(gptq, 3, symmetric=False, act_order=True),
    "gptq-8": partial(gptq, 8),
    "gptq-channel": partial(gptq, group=-1),
    "gptq-act-order": partial(gptq, symmetric=False, act_order=True),
    "gptq-short-group": partial(gptq, group=128, act_order=True),
    "gptq-v2": partial(gptq, symmetric=False, act_order=True, version="gptq_v2"),
    "gptq-v2-3": partial(gptq, 3, version="gptq_v2"),
}


@dataclass(frozen=True)
class Quantized:
    checkpoint: Checkpoint
    dense: Checkpoint  # The same model, dequantized.
    names: list  # The dense checkpoint's names for what is quantized.


def quantize(base, folder, formats, config=None, stacks=None):
    """Quantize each matrix by the first of `formats` whose key, a pattern, its name matches.

    A stack of experts becomes a module for each, unless `stacks` is "kept", or "transposed" as in Qwen3-VL.
    """
    tensors, dense, names = {}, {}, []
    for name, tensor in load_file(base.folder / "model.safetensors").items():
        format = next((format for pattern, format in formats.items() if re.search(pattern, name)), None)
        made = None
        if format and tensor.ndim == 3 and ".experts." in name:
            made = _experts(name, tensor, format, stacks)
        elif format and tensor.ndim == 2 and name.endswith(".weight") and (made := format.quantize(tensor)):
            made = {name.removesuffix("weight") + part: x for part, x in made[0].items()}, made[1]
        stored, dense[name] = made or ({name: tensor}, tensor)
        tensors |= stored
        names += [name] * bool(made)
    config = config or next(filter(None, formats.values())).config
    return Quantized(_save(base, folder / "quantized", tensors, config), _save(base, folder / "dense", dense), names)


def _experts(name, stack, format, layout):
    module, _, projection = name.rpartition(".")
    if layout:
        states, dense = zip(*map(format.quantize, stack), strict=True)
        stacked = {part: torch.stack([state[part] for state in states]) for part in states[0]}
        if layout == "transposed":
            stacked = {part: x.mT if x.ndim == 3 else x for part, x in stacked.items()}
        suffixes = {part: part.removeprefix("weight") if part.startswith("weight") else f"_{part}" for part in stacked}
        return {name + suffixes[part]: x for part, x in stacked.items()}, torch.stack(dense)
    parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
    tensors, dense = {}, []
    for expert, matrix in enumerate(stack):
        for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
            state, values = format.quantize(rows)
            tensors |= {f"{module}.{expert}.{part}.{key}": x for key, x in state.items()}
            dense.append(values)
    return tensors, torch.cat(dense).view(stack.shape)


def _save(base, folder, tensors, quantization=None):
    shutil.copytree(base.folder, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    tensors = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if quantization:
        (folder / "config.json").write_text(json.dumps(base.declared | {"quantization_config": quantization}))
    return Checkpoint(folder)


def cut_smollm(real, folder, layers=2, vocabulary=1024):
    """SmolLM2's first layers and first tokens, with an untied head. Its last layer keeps the answers varied."""
    tensors = load_file(real.folder / "model.safetensors")
    last = real.declared["num_hidden_layers"] - 1
    kept = {"model.norm.weight": tensors["model.norm.weight"]}
    for index, source in enumerate([*range(layers - 1), last]):
        prefix = f"model.layers.{source}."
        kept |= {key.replace(prefix, f"model.layers.{index}."): x for key, x in tensors.items() if prefix in key}
    table = tensors["model.embed_tokens.weight"]
    kept |= {"model.embed_tokens.weight": table[:vocabulary], "lm_head.weight": table[vocabulary : 2 * vocabulary]}
    folder.mkdir(exist_ok=True)
    save_file({name: x.clone() for name, x in kept.items()}, folder / "model.safetensors", {"format": "pt"})
    fields = {"num_hidden_layers": layers, "vocab_size": vocabulary, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(real.declared | fields | {"eos_token_id": None}))
    return Checkpoint(folder)
