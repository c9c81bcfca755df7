"""The 8-bit KV cache. Each token's key, and its value, has one scale for each head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from foveal.kernels.layout import KVCache

MAX_CODE = 127
SCALE_BYTES = torch.float32.itemsize


@dataclass(frozen=True, slots=True, kw_only=True)
class Int8KVCache(KVCache):
    """`keys` and `values` are int8 codes, and a number is its code times its scale."""

    # float32. In the reference's layout, [slots, heads, 2]: the key's and then the value's. A view with heads of n
    # times the allocated size uses every n-th pair, so that a block's scales are at the same place in all views.
    scales: Tensor


def tensors_of(cache: KVCache) -> tuple[Tensor, ...]:
    """The tensors that have a part of each block."""
    return (cache.keys, cache.values, cache.scales) if isinstance(cache, Int8KVCache) else (cache.keys, cache.values)


def write(cache: Int8KVCache, slots: Tensor, k: Tensor, v: Tensor) -> None:
    for index, (codes, x) in enumerate(((cache.keys, k.float()), (cache.values, v.float()))):
        scales = x.abs().amax(2, keepdim=True) / MAX_CODE
        codes[slots] = (x / scales.where(scales > 0, 1)).round().to(torch.int8)
        cache.scales[slots, :, index] = scales[..., 0]


def dequantize(keys: Tensor, values: Tensor, scales: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The numbers of some slots, from those slots' part of each tensor."""
    k, v = (keys.new_empty(keys.shape, dtype=dtype) for _ in range(2))
    return torch.mul(keys, scales[..., :1], out=k), torch.mul(values, scales[..., 1:], out=v)
