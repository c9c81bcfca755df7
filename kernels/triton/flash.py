"""Attention by PyTorch's FlashAttention, for the cases that it covers.

This calls the operator under both `scaled_dot_product_attention` and `varlen_attn`. Those may choose cuDNN instead,
which makes a plan for each new shape, and PyTorch 2.11's `varlen_attn` has no `seqused_k`.
"""

import torch
from torch import Tensor

from foveal.kernels.layout import BLOCK_SIZE, AttentionMetadata, KVCache, Segments
from foveal.kernels.reference import int8_kv
from foveal.kernels.triton.tiles import cdiv

_MIN_QUERIES = 256  # With fewer queries, FlashAttention's tiles (128 tokens of one head) leave much of a GPU idle.
# The most KV slots copied at once for each query of the batch, so that the copy is about as small as an MLP's
# activations.
_MAX_SLOTS_PER_QUERY = 8


def takes(*tensors: Tensor) -> bool:
    """Whether FlashAttention can read these tensors. It loads 16 bytes at a time, and does not check alignment."""
    return all(
        x.element_size() == 2 and x.shape[2] <= 256 and not (x.shape[2] % 8 or x.stride(0) % 8 or x.data_ptr() % 16)
        for x in tensors
    )


def long_chunks(metadata: AttentionMetadata, window: int) -> list[range]:
    """The sequences to give to FlashAttention, as runs that share a call. All others have fewer queries than these.

    They are the long causal chunks, with few enough keys that copying them out costs little.
    """
    if metadata.horizons is not None or metadata.longest_query < _MIN_QUERIES:
        return []
    queries, contexts = metadata.host_queries, metadata.host_contexts
    max_slots = _MAX_SLOTS_PER_QUERY * len(metadata.slots)
    max_context = min(window or max_slots, max_slots)
    long = [index for index, count in enumerate(queries) if count >= _MIN_QUERIES]
    longest_unfit = max((queries[index] for index in long if contexts[index] > max_context), default=0)
    runs: list[range] = []
    for index in long:
        if queries[index] <= longest_unfit:
            continue
        first = runs[-1].start if runs and runs[-1].stop == index else index
        if first < index and (index + 1 - first) * max(contexts[first : index + 1]) <= max_slots:
            runs[-1] = range(first, index + 1)
        else:
            runs.append(range(index, index + 1))
    return runs


def paged_attention(q: Tensor, cache: KVCache, metadata: AttentionMetadata, run: range, scale: float) -> Tensor:
    """Copy the KV blocks of a run of sequences to contiguous memory, and attend over the copy. `q` has their queries.

    FlashAttention's own paging needs blocks of 256 tokens. Its causal mask is aligned to the last key.
    """
    own = slice(run.start, run.stop)
    width = cdiv(max(metadata.host_contexts[own]), BLOCK_SIZE)
    blocks = metadata.block_tables[own, :width].flatten()
    k, v, *scales = (
        x.unflatten(0, (-1, BLOCK_SIZE)).index_select(0, blocks).flatten(0, 1) for x in int8_kv.tensors_of(cache)
    )
    if scales:
        k, v = int8_kv.dequantize(k, v, scales[0], q.dtype)
    query_starts = metadata.query_starts[run.start : run.stop + 1] - sum(metadata.host_queries[: run.start])
    key_starts = torch.arange(0, len(k) + 1, width * BLOCK_SIZE, dtype=torch.int32, device=q.device)
    return torch.ops.aten._flash_attention_forward(
        q, k, v, query_starts, key_starts, max(metadata.host_queries[own]), width * BLOCK_SIZE, dropout_p=0.0,
        is_causal=True, return_debug_mask=False, scale=scale, seqused_k=metadata.context_lengths[own],
    )[0]  # fmt: skip


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
    shape = q.shape
    longest = max(segments.lengths)
    starts = None if longest * len(segments.lengths) == shape[0] else segments.starts
    if starts is None:  # Segments of equal length run as a dense batch, whose kernel has fewer bounds checks.
        q, k, v = (x.unflatten(0, (-1, longest)) for x in (q, k, v))
    return torch.ops.aten._flash_attention_forward(
        q, k, v, starts, starts, longest, longest, dropout_p=0.0, is_causal=False, return_debug_mask=False, scale=scale
    )[0].reshape(shape)
