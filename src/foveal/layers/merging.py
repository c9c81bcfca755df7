"""Merging a checkpoint's own LoRA adapter into its base model's weights, one matrix at a time as they are read."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open
from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.adapter import Adapter, scale
from foveal.errors import StartupError
from foveal.layers.source import Source

if TYPE_CHECKING:
    from foveal.layers.weights import Weights

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
# PEFT names a module as transformers held it in memory, and these levels differ between versions and from the file's.
_WRAPPERS = {"base_model", "model", "vlm", "language_model", "text_model"}


@dataclass(frozen=True, slots=True)
class _MergedReader:
    shape: tuple[int, ...]
    base: Callable[[], Tensor]
    path: Path
    module: str
    scale: float
    is_quantized: bool = False

    def read(self, index: int | None = None) -> Tensor:
        """In float32, so that the sum is rounded only once, to --dtype."""
        with safe_open(self.path, "pt") as file:
            down, up = (file.get_tensor(f"{self.module}.lora_{side}.weight").float() for side in "AB")
            return self.base().float().addmm(up, down, alpha=self.scale)


def merged_sources(checkpoint: Checkpoint, adapter: Adapter, base: "Weights") -> dict[str, Source]:
    """Every tensor of the adapter must find its place, since one that is dropped would spoil the vectors unnoticed."""
    path = Path(adapter.weights_file)
    names = {_bare(name): name for name in base.sources}
    sources = dict(base.sources)
    factors: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for key, entry in checkpoint.tensors_in(path).items():
        if found := _FACTOR.fullmatch(key):
            factors[found["module"]][found["side"]] = entry["shape"]
        elif (name := names.get(_bare(key))) and base.shape(name) == tuple(entry["shape"]):  # modules_to_save
            sources[name] = Source(path, key)
        else:
            raise _misfit(adapter, key)
    for module, shapes in factors.items():
        name = names.get(_bare(f"{module}.weight"))
        if not name or len(shape := base.shape(name)) != 2:
            raise _misfit(adapter, module)
        rank = shapes.get("A", [0])[0]
        if shapes != {"A": [rank, shape[1]], "B": [shape[0], rank]}:
            raise _misfit(adapter, module)
        reader = _MergedReader(shape, partial(base.stored, name), path, module, scale(adapter.config, module, rank))
        sources[name] = replace(sources[name], reader=reader)
    return sources


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _misfit(adapter: Adapter, name: str) -> StartupError:
    return StartupError(
        f"The adapter has {name}, which fits no layer of {adapter.base_name}. Check base_model_name_or_path in "
        "its adapter_config.json, or merge it with PEFT and serve the result."
    )
