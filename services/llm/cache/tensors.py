"""The tensors of the KV cache and of recurrent state, as a `CacheLayout` arranges them."""

import math
from dataclasses import replace

import torch

from foveal.kernels.layout import BLOCK_SIZE, KVCache, RecurrentState
from foveal.kernels.reference import Kernels
from foveal.layers.cache_spec import RecurrentStateSpec
from foveal.services.llm.cache.layout import CacheLayout, LayerPlacement

LayerCache = KVCache | RecurrentState | None


def block_bytes(layout: CacheLayout, kernels: Kernels) -> int:
    """The memory that one block of the pool takes."""
    return BLOCK_SIZE * sum(2 * heads * kernels.kv_bytes(head_dim) for heads, head_dim in _shapes(layout, kernels))


def _shapes(layout: CacheLayout, kernels: Kernels) -> list[tuple[int, int]]:
    """The heads and head size with which each tensor is allocated.

    With views, the size divides that of every layer in the tensor, so that an 8-bit cache has scales for all of them.
    """
    if not layout.has_views:
        return list(layout.tensors)
    shapes = []
    for index, (heads, head_dim) in enumerate(layout.tensors):
        layers = (x for x in layout.layers if isinstance(x, LayerPlacement) and x.tensor == index)
        size = math.gcd(*(kernels.kv_width(layer.shape[1]) for layer in layers))
        shapes.append((heads * kernels.kv_width(head_dim) // size, size))
    return shapes


def slot_bytes(layout: CacheLayout) -> int:
    """The memory that one sequence's recurrent state takes, in all layers."""
    return sum(math.prod(shape) for spec in layout.states for shape in spec.shapes) * torch.float32.itemsize


def allocate_tensors(layout: CacheLayout, kernels: Kernels, blocks: int) -> list[KVCache]:
    """The memory of a pool of so many blocks.

    Attention kernels read whole tiles of keys, so they may read a little behind a window, where the blocks have been
    released. Those reads are masked, but a NaN would survive a weight of zero. They therefore go to the null block,
    which comes after the pool's blocks and always holds zeros.
    """
    shapes = _shapes(layout, kernels)
    tensors = [kernels.allocate_kv(blocks + layout.null_blocks, *shape) for shape in shapes]
    if layout.has_views:  # Views agree with each other on where a block is, but may not with a plain tensor.
        tensors = [kernels.view_kv(tensor, *shape) for tensor, shape in zip(tensors, shapes, strict=True)]
    if layout.null_blocks:
        for tensor in tensors:
            kernels.clear_block(tensor, blocks)
    return tensors


def layer_caches(layout: CacheLayout, kernels: Kernels, tensors: list[KVCache], slots: int = 0) -> list[LayerCache]:
    """Each layer's cache: one of `tensors`, or so many new slots of recurrent state."""

    def cache_of(layer: LayerPlacement | RecurrentStateSpec | None) -> LayerCache:
        if isinstance(layer, RecurrentStateSpec):
            states = [torch.empty(slots, *shape, dtype=torch.float32, device=kernels.device) for shape in layer.shapes]
            return RecurrentState(tuple(states), group=len(layout.windows))
        if layer is None:
            return None
        tensor = tensors[layer.tensor]
        return replace(kernels.view_kv(tensor, *layer.shape) if layout.has_views else tensor, group=layer.group)

    return list(map(cache_of, layout.layers))
