"""Readers for the quantized formats that safetensors checkpoints use."""

import re
from dataclasses import replace

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.quantization import Scheme
from foveal.checkpoint.quantized_layers import find_layers, is_activation_scale
from foveal.layers.quantized.files import DTYPES, TensorFiles
from foveal.layers.quantized.readers import DenseReader, LayerReader, OutlineReader
from foveal.layers.source import Source

# Some tools that split Gemma 4's stacks into a module for each expert put those modules under `moe`.
_MOVED_EXPERTS = re.compile(r"(.*\.layers\.\d+\.)moe\.(experts\..*)")


def with_readers(checkpoint: Checkpoint, sources: dict[str, Source]) -> dict[str, Source]:
    """Replace the tensors of each quantized layer with one source, named as its dense weight would be."""
    scheme = Scheme.of(checkpoint.declared)
    plain = {name: source.name for name, source in sources.items() if not source.reader and checkpoint.is_served(name)}
    entries = {name: checkpoint.tensors[stored] for name, stored in plain.items() if stored in checkpoint.tensors}
    layers = find_layers(entries, scheme)
    if not (layers or scheme.method):
        return sources

    files = TensorFiles(sources, entries)
    is_outline = checkpoint.outline is not None
    consumed = {name for layer in layers.values() for name in layer.tensors.values()}
    found = {}
    for name, source in sources.items():
        if name not in consumed and not is_activation_scale(name):
            has_offsets = not is_outline and name in entries and entries[name]["dtype"] in DTYPES
            found[name] = replace(source, reader=DenseReader(name, files)) if has_offsets else source
    for name, layer in layers.items():
        reader = (OutlineReader if is_outline else LayerReader)(layer, files, scheme)
        found[name] = replace(sources[layer.tensors["codes"]], reader=reader)
    return {_usual_name(name, found): source for name, source in found.items()}


def _usual_name(name: str, sources: dict[str, Source]) -> str:
    moved = _MOVED_EXPERTS.fullmatch(name) if ".moe." in name else None
    return moved[1] + moved[2] if moved and f"{moved[1]}router.proj.weight" in sources else name
