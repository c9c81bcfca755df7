"""What only the Triton back end has: splits, tiles for each GPU, FlashAttention, 64-bit offsets and graphs."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from foveal.kernels.layout import BLOCK_SIZE, AttentionMetadata, Segments
from foveal.kernels.reference import ACTIVATIONS
from support.backends import EXACT, GPU, TRITON, Sequences, assert_close, build, normal, plain_attention

on_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.fixture
def kernels():
    """The dtype that is served, or the nearest that the interpreter has."""
    return build(*TRITON[-1])


@pytest.fixture
def flash_calls(kernels, monkeypatch):
    """PyTorch's operator has no CPU version, so there its definition stands in."""
    if GPU and not kernels.flash:
        pytest.skip("needs FlashAttention")
    real, calls, kernels.flash = torch.ops.aten._flash_attention_forward, [], True

    def operator(*args, **kwargs):
        calls.append(args)
        if GPU:
            return real(*args, **kwargs)
        meta = [x.to("meta") if torch.is_tensor(x) else x for x in args]
        out = plain_flash(*args, **kwargs)
        assert real(*meta, **kwargs)[0].shape == out.shape  # The signature is PyTorch's own.
        return [out]

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", operator)
    return calls


def plain_flash(q, k, v, query_starts, key_starts, most_queries, most_keys, is_causal, scale, seqused_k=None, **_):
    assert scale == q.shape[-1] ** -0.5
    if query_starts is None:
        return torch.stack([plain_attention(*x) for x in zip(q, k, v, strict=True)]).to(q.dtype)
    assert query_starts.dtype == key_starts.dtype == torch.int32
    counts, outputs = key_starts.diff() if seqused_k is None else seqused_k, []
    for (start, end), first, count in zip(pairwise(query_starts), key_starts[:-1], counts, strict=True):
        assert end - start <= most_queries
        assert count <= most_keys
        visible = torch.ones(end - start, count).tril(count - (end - start)).bool() if is_causal else None
        outputs.append(plain_attention(q[start:end], k[first : first + count], v[first : first + count], visible))
    return torch.cat(outputs).to(q.dtype)


@pytest.mark.parametrize(("queries", "context", "window"), [(1, 4200, 0), (1, 4200, 700), (11, 600, 3)])
def test_one_long_sequence_is_split_over_many_processors(kernels, queries, context, window):
    kernels.gpu = replace(kernels.gpu, processors=132)
    Sequences(kernels, (2, 1, 64), [context]).write().check([queries], window)


def test_a_group_may_have_more_heads_than_a_split_has_rows(kernels):
    Sequences(kernels, (18, 1, 16), [200, 9]).write().check([1, 9])


@pytest.mark.parametrize("seed", range(60 if GPU else 6))
def test_random_batches_with_each_gpus_tiles(kernels, seed):
    rng = random.Random(seed)
    if not GPU:
        kernels.gpu = replace(kernels.gpu, capability=(80, 90)[seed % 2])
    contexts = [rng.randint(1, 3000 if GPU else 400) for _ in range(rng.randint(2, 12 if GPU else 3))]
    queries = [min(rng.choice([1, 1, 4, 30, 64, 700 if GPU else 70]), context) for context in contexts]
    runs = [[sorted(rng.randint(c - q, c) for _ in range(2))] for q, c in zip(queries, contexts, strict=True)]
    shape = [(2, 1, 64), (7, 1, 128), (2, 1, 256)][seed % 3]
    Sequences(kernels, shape, contexts, rng.choice([None, runs])).write().check(queries, rng.choice([0, 50, 256]))


def test_a_tile_finds_its_sequence_among_hundreds(kernels):
    """`_sequence_of` searches 256 sequences at a time."""
    lengths = [0] * 255 + [70, 0, 3]
    kernels.flash, fused = False, normal(kernels, 73, 3, 1, 16)
    actual = kernels.varlen_attention(*fused.unbind(1), Segments.of(lengths, kernels.device), 0.25)
    assert_close(actual, torch.cat([plain_attention(*x.unbind(1)) for x in fused.split([70, 3])]))


def test_long_causal_chunks_go_to_flash_attention(kernels, flash_calls):
    batch = Sequences(kernels, (4, 2, 64), [300, 531, 40]).write()
    batch.check([300, 260, 1])
    batch.check([300, 260, 1], window=4096)
    assert len(flash_calls) == 2


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_a_mixed_batchs_long_chunks_do_too(kernels, flash_calls, kv_cache_dtype):
    kernels.kv_cache_dtype = kv_cache_dtype
    queries = [1, 1, 256, 270, 40, 1, 300]
    Sequences(kernels, (2, 1, 16), [700, 9, 256, 600, 50, 33, 310]).write().check(queries, window=600)
    assert sorted(call[3].diff().tolist() for call in flash_calls) == [[256, 270], [300]]


def test_no_call_copies_more_than_eight_slots_for_each_query(kernels):
    from foveal.kernels.triton import flash

    def runs(queries, contexts):
        tables = [range(-(-context // BLOCK_SIZE)) for context in contexts]
        return flash.long_chunks(AttentionMetadata.of(queries, contexts, tables, kernels.device), 0)

    assert runs([256, 256, 256], [3000, 3000, 3000]) == [range(2), range(2, 3)]
    # Triton tells its sequences by their lengths, so it keeps any that is no longer than one that it must keep.
    assert runs([300, 256, 400], [9000, 256, 400]) == [range(2, 3)]


@pytest.mark.parametrize(
    ("head_dim", "queries", "contexts", "runs", "window"),
    [
        pytest.param(16, [256], [256], None, 255, id="window"),
        pytest.param(16, [256], [256], [[(5, 90)]], 0, id="runs"),
        pytest.param(16, [255, 1, 1], [256, 9, 9], None, 0, id="short chunk"),
        pytest.param(16, [256], [2100], None, 0, id="large copy"),
        pytest.param(12, [256], [256], None, 0, id="unaligned"),
    ],
)
def test_other_batches_do_not(kernels, flash_calls, head_dim, queries, contexts, runs, window):
    Sequences(kernels, (1, 1, head_dim), contexts, runs).write().check(queries, window)
    assert not flash_calls


@pytest.mark.parametrize("lengths", [[300], [64] * 5, [64, 16, 1, 200]], ids=str)
@pytest.mark.parametrize("head_dim", [64, 72, 80])
def test_towers_go_to_flash_attention(kernels, flash_calls, head_dim, lengths):
    fused = normal(kernels, sum(lengths), 3, 2, head_dim)
    actual = kernels.varlen_attention(*fused.unbind(1), Segments.of(lengths, kernels.device), head_dim**-0.5)
    assert_close(actual, torch.cat([plain_attention(*x.unbind(1)) for x in fused.split(lengths)]))
    assert actual.is_contiguous()
    assert len(flash_calls) == 1


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 96), (588, 77)])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_linear_hides_its_padding(kernels, activation, inputs, outputs):
    weight, bias = normal(kernels, outputs, inputs) / inputs**0.5, normal(kernels, outputs)
    x, residual = normal(kernels, 5, inputs), normal(kernels, 5, outputs)
    for shift, added in ((bias, residual), (None, None)):
        actual = kernels.linear(x, kernels.pack(weight, shift), activation, added)
        exact = EXACT.pack(weight, shift), activation, None if added is None else EXACT.cast(added)
        assert_close(actual, EXACT.linear(EXACT.cast(x), *exact))
        assert actual.is_contiguous()


def test_one_gate_may_serve_a_whole_row(kernels):
    x, gate = normal(kernels, 3, 40), normal(kernels, 3, 9)[:, 8:]
    assert_close(kernels.sigmoid_gate(x, gate), EXACT.cast(x) * EXACT.cast(gate).sigmoid())


def test_a_kernel_is_never_given_a_tensor_that_it_would_misread(kernels):
    with pytest.raises(ValueError, match="Expected contiguous"):
        kernels.gate(normal(kernels, 8, 8).T, "silu")
    with pytest.raises(ValueError, match="Expected float32 cosines"):
        kernels.rotate(normal(kernels, 3, 2, 8), *torch.ones(2, 2, 4, device=kernels.device))


def test_a_cache_may_pass_2_to_the_31_numbers(kernels):
    """On a CPU, memory that is never touched is never taken."""
    batch, skipped = Sequences(kernels, (2, 1, 64), [140, 20]), 2**31 // (BLOCK_SIZE * 64)
    keys = torch.empty((skipped + 24) * BLOCK_SIZE, 1, 64, dtype=kernels.dtype, device=kernels.device)
    batch.cache = replace(batch.cache, keys=keys[: -12 * BLOCK_SIZE], values=keys[12 * BLOCK_SIZE :])
    batch.tables = [[skipped + block for block in table] for table in batch.tables]
    first, second = (
        AttentionMetadata.of([c], [c], [t], kernels.device) for c, t in zip([140, 20], batch.tables, strict=True)
    )
    kernels.write_kv(*batch.fused[0][:, 2:].chunk(2, 1), batch.cache, first)
    still = torch.zeros(20, 32, device=kernels.device)
    kernels.rotate_and_write(batch.fused[1].clone(), still.cos(), still.sin(), batch.cache, second)
    kernels.gpu = replace(kernels.gpu, processors=2)
    batch.check([40, 1])


def test_rows_may_pass_2_to_the_31_numbers(kernels):
    near, weight = normal(kernels, 3, 2, 64), normal(kernels, 64)
    far = near.new_empty(2**31 + 128).as_strided(near.shape, (2**30, 64, 1)).copy_(near)
    angles, kernels.flash = torch.randn(3, 32, device=kernels.device), False
    batch, results = Sequences(kernels, (2, 1, 64), [5, 9]).write(), []
    for x in (near, far):
        kernels.norm_heads(x, weight, 1e-5)
        kernels.rotate(x, angles.cos(), angles.sin())
        outputs = [
            kernels.gate(x[:, 0], "silu"),
            *kernels.add_rms_norm(x[:, 0], x[:, 1], 1, weight, 1e-5),
            kernels.varlen_attention(x, x, x, Segments.of([2, 1], kernels.device), 0.125),
            kernels.varlen_attention(x, x, x, Segments.of([3], kernels.device), 0.125),
            kernels.paged_attention(x, batch.cache, batch.metadata([2, 1]), 0.125),
        ]
        results.append(torch.cat([output.flatten() for output in outputs]))
    assert_close(results[1], results[0].double())


@on_gpu
@pytest.mark.parametrize("flash", [False, True])
def test_attention_at_a_7b_models_size(kernels, flash):
    kernels.flash &= flash
    Sequences(kernels, (28, 4, 128), [4096] * 15 + [3000]).write().check([1] * 15 + [1500])
    Sequences(kernels, (28, 4, 128), [2500]).write().check([2048])
    lengths = [64] * 100 + [48, 3000]
    fused = normal(kernels, sum(lengths), 3, 16, 80)
    actual = kernels.varlen_attention(*fused.unbind(1), Segments.of(lengths, kernels.device), 80**-0.5)
    assert_close(actual, torch.cat([plain_attention(*x.unbind(1)) for x in fused.split(lengths)]))


@on_gpu
def test_a_graph_captured_on_padding_replays_any_lengths(kernels):
    batch = Sequences(kernels, (28, 4, 128), [5000, 1, 300]).write()
    q, real = batch.queries([1, 1, 1]), batch.metadata([1, 1, 1])
    static = AttentionMetadata.of([1] * 3, [1] * 3, [[0] * 2048] * 3, kernels.device)
    kernels.paged_attention(q, batch.cache, static, 128**-0.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernels.paged_attention(q, batch.cache, static, 128**-0.5)
    static.context_lengths.copy_(real.context_lengths)
    static.block_tables[:, : real.block_tables.shape[1]] = real.block_tables
    graph.replay()
    assert_close(out, batch.expected([1, 1, 1]))
