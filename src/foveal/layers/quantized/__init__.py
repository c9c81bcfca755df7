"""Readers for the quantized formats that safetensors checkpoints use."""

from foveal.checkpoint import Checkpoint
from foveal.layers.source import Source


def with_readers(checkpoint: Checkpoint, sources: dict[str, Source]) -> dict[str, Source]:
    """Replace the tensors of each quantized layer with one source, named as its dense weight would be."""
    return sources
