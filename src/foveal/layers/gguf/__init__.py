"""Reading a GGUF model's tensors."""

from pathlib import Path

from foveal.checkpoint import Checkpoint
from foveal.layers.gguf.reader import GgufTensorReader
from foveal.layers.source import Source


def gguf_sources(checkpoint: Checkpoint) -> dict[str, Source]:
    """Each tensor, by its name in transformers. With an outline, tensors are on the meta device and no file is read."""
    has_values = checkpoint.outline is None
    if has_values and checkpoint.weight_files:
        for header in checkpoint.gguf_headers:
            header.check_size()
    return {
        name: Source(Path(recipe.parts[0].path), name, reader=GgufTensorReader(recipe, has_values))
        for name, recipe in checkpoint.gguf_recipes.items()
    }
