"""Loading PEFT's LoRA adapters onto the decoder's linear layers."""

import re
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.adapter import check_variant, scale
from foveal.errors import StartupError
from foveal.layers.decoder import Decoder
from foveal.layers.linear import Linear

_TENSOR = re.compile(
    r"(?P<module>(?P<path>(?:\w+\.)*)layers\.(?P<layer>\d+)\.(?P<part>\w+\.\w+))\.lora_(?P<side>[AB])\.weight"
)
_EXPERT_TENSOR = re.compile(r"\.(experts|shared_experts?|shared_expert_gate|router|mlp\.gate)\.")
# PEFT names a module as transformers holds it in memory, which is often not as the checkpoint does.
_DECODER_PATH = {"base_model", "model", "language_model", "text_model"}


def load_adapter(decoder: Decoder, name: str, folder: str) -> None:
    try:
        _load(decoder, name, Path(folder))
    except (ValueError, OSError, SafetensorError) as error:
        raise StartupError(f"The adapter {name} cannot be used: {error}") from None


def unload_adapter(decoder: Decoder, name: str) -> None:
    for _, linear in decoder.lora_targets:
        linear.adapters.pop(name, None)


def _load(decoder: Decoder, name: str, folder: Path) -> None:
    config = Checkpoint(folder).json("adapter_config.json")
    if config.get("peft_type") != "LORA":
        raise ValueError(f"{folder} has no adapter_config.json of a LoRA adapter.")
    check_variant(config)

    pairs: dict[tuple[int, str], dict[str, Tensor]] = defaultdict(dict)
    own_path = _DECODER_PATH | set(decoder.prefix.split("."))
    for key, tensor in sorted(load_file(folder / "adapter_model.safetensors").items()):
        if _EXPERT_TENSOR.search(key):
            raise ValueError(f"it has {key}, and LoRA on experts or their router is not supported.")
        found = _TENSOR.fullmatch(key)
        if not found or not own_path.issuperset(found["path"].split(".")[:-1]):
            raise ValueError(f"it has {key}, and only the decoder's attention and MLP projections can be adapted.")
        factor = scale(config, found["module"], rank=tensor.shape[-1]) if found["side"] == "B" else 1
        pairs[int(found["layer"]), found["part"]][found["side"]] = tensor.float() * factor

    for index, linear in decoder.lora_targets:
        _attach(linear, name, {part: pairs.pop((index, part), {}) for part in linear.parts})
    for index, part in pairs:
        raise ValueError(f"it adapts layers.{index}.{part}, which this model lacks.")


def _attach(linear: Linear, name: str, pairs: dict[str, dict[str, Tensor]]) -> None:
    """A fused projection gets one pair of matrices: its parts' A stacked, and their B along a block diagonal."""
    if not any(pairs.values()):
        return
    downs = []
    ups = []
    for path, part in linear.parts.items():
        pair = pairs[path] or {"A": torch.zeros(0, part.inputs), "B": torch.zeros(part.outputs, 0)}
        rank = len(pair.get("A", ()))
        if {side: x.shape for side, x in pair.items()} != {"A": (rank, part.inputs), "B": (part.outputs, rank)}:
            raise ValueError(f"its {path} does not fit this model's, of {part.inputs} by {part.outputs}.")
        downs.append(part.columns.of(pair["A"], 1))
        ups.append(part.rows.of(pair["B"]))
    down, up = torch.cat(downs), torch.block_diag(*ups)
    odd = len(down) % 2  # bfloat16 products take their inputs in pairs.
    linear.adapters[name] = (
        Linear(linear.kernels, F.pad(down, (0, 0, 0, odd)), exact=True),
        Linear(linear.kernels, F.pad(up, (0, odd)), exact=True),
    )
