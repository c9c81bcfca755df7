"""The 8-bit KV cache on each back end."""

from itertools import pairwise

import pytest
import torch

from foveal.kernels.layout import BLOCK_SIZE, AttentionMetadata, Segments
from foveal.kernels.reference.int8_kv import tensors_of
from foveal.layers.cache_spec import KVCacheSpec
from foveal.services.llm.cache.layout import CacheLayout
from foveal.services.llm.cache.tensors import allocate_tensors, block_bytes, layer_caches
from support.backends import COMPILED, CPU, GPU, TRITON, Sequences, assert_close, build, normal, plain_attention

# The interpreter is slow, so Triton's other dtypes run by default only on a GPU.
_MORE = [pytest.param(each, marks=[] if GPU else pytest.mark.exhaustive) for each in TRITON[1:]]


@pytest.fixture(params=[("reference", torch.float32), *COMPILED, TRITON[0], *_MORE], ids=str)
def kernels(request):
    kernels = build(*request.param)
    kernels.kv_cache_dtype = "int8"
    return kernels


@pytest.mark.parametrize("shape", [(6, 2, 64), (1, 1, 72)], ids=str)
def test_attention_over_a_mixed_batch(kernels, shape):
    Sequences(kernels, shape, [530, 37, 32]).write().check([1, 21, 2])


def test_windows_and_bidirectional_runs(kernels):
    Sequences(kernels, (2, 1, 64), [70, 530], [[(9, 60)], [(500, 530)]]).write().check([70, 33], window=24)


@pytest.mark.parametrize("head_dim", [12, 64])
def test_each_head_is_rounded_to_the_nearest_of_its_own_steps(kernels, head_dim):
    """A sequence of one token attends to its own value alone. The last row pads a graph's batch."""
    cache = kernels.allocate_kv(4, 3, head_dim)
    for tensor in tensors_of(cache):
        tensor.fill_(1)
    qkv = normal(kernels, 3, 9, head_dim)
    qkv[:, 6:] *= kernels.cast(torch.tensor([0.01, 0, 100]))[:, None]
    metadata = AttentionMetadata.of([1] * 3, [1] * 3, [[2], [0], [3]], kernels.device)
    metadata.slots[2] = -1
    still = torch.zeros(3, head_dim // 2, device=kernels.device)
    kernels.rotate_and_write(qkv.clone(), still.cos(), still.sin(), cache, metadata)
    actual = kernels.paged_attention(qkv[:, :3], cache, metadata, 0.1).double()
    values = qkv[:2, 6:].double()
    bound = values.abs().amax(2, keepdim=True) * (1 / 254 + torch.finfo(kernels.dtype).eps)
    assert ((actual[:2] - values).abs() <= bound).all()
    assert (actual[2] == 1).all()


def test_the_back_ends_own_write_keeps_keys_and_values(kernels):
    batch = Sequences(kernels, (4, 2, 24), [19])
    kernels.write_kv(*batch.fused[0][:, 4:].chunk(2, 1), batch.cache, batch.metadata([19]))
    batch.check([19])


def test_layers_of_different_heads_share_a_pool_whose_bytes_are_counted(kernels):
    """As in Gemma 4: a block holds 16 tokens of the sliding layer, or 32 of the full one, whose heads are larger."""
    layout = CacheLayout.of([KVCacheSpec(2, 48, 64), KVCacheSpec(1, 48), KVCacheSpec(3, 32, 32)], 999, kernels.kv_width)
    (tensor,) = allocate_tensors(layout, kernels, 9)
    assert sum(x.nbytes for x in tensors_of(tensor)) == 10 * block_bytes(layout, kernels)
    assert block_bytes(layout, kernels) == 2 * BLOCK_SIZE * (96 + 6 * 4)
    batches = []
    for cache, head_dim, table in zip(layer_caches(layout, kernels, [tensor]), (48, 48, 32), (0, 2, 4), strict=True):
        scale = layout.scales[cache.group]
        batch = Sequences(kernels, (cache.heads, cache.heads, head_dim), [30 * scale])
        batch.cache = cache
        batch.tables = [list(range(table * scale, (table + 2) * scale))]
        batches.append(batch.write())
    for source, batch in zip((0, 2, 4), batches, strict=True):
        scale = layout.scales[batch.cache.group]
        kernels.copy_block(tensor, source, 6 + source // 2)
        kernels.clear_block(tensor, source)
        batch.tables[0][:scale] = range((6 + source // 2) * scale, (7 + source // 2) * scale)
    for batch in batches:
        batch.check([3])
        null = AttentionMetadata.of([1], [9], [[9 * layout.scales[batch.cache.group]]], kernels.device)
        assert not kernels.paged_attention(batch.queries([1]), batch.cache, null, 1).any()


def test_a_tower_is_not_quantized(kernels):
    fused = normal(kernels, 20, 3, 2, 16)
    actual = kernels.varlen_attention(*fused.unbind(1), Segments.of([20], kernels.device), 0.25)
    assert_close(actual, plain_attention(*fused.unbind(1)))


@pytest.mark.parametrize("window", [0, 300])
def test_a_tokens_attention_is_the_same_in_any_chunk_and_in_a_recorded_pass(compiled, window):
    compiled.kv_cache_dtype = "int8"
    batch = Sequences(compiled, (6, 1, 64), [600])
    fused = normal(compiled, 600, 8, 64)

    def forward(attention, x):
        compiled.write_kv(x[:, 6:7], x[:, 7:], batch.cache, attention[0])
        return compiled.paged_attention(x[:, :6], batch.cache, attention[0], 0.125, window)

    recorded = compiled.record(forward, 1, torch.empty_like(fused))
    parts = [
        recorded([AttentionMetadata.of([end - start], [end], batch.tables, CPU)], fused[start:end]).clone()
        for start, end in pairwise([0, 1, 2, 255, 256, 257, 264, 513, 599, 600])
    ]
    assert torch.equal(torch.cat(parts), forward([batch.metadata([600])], fused))
