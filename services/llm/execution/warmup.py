"""Running every path of a step once at start-up.

Triton compiles a kernel at its first launch, and CUDA loads each of PyTorch's at its first launch. Either would stall
every stream if a request were the first to reach it.
"""

from array import array

import numpy as np
import torch
from numpy.typing import NDArray

from foveal.kernels.layout import BLOCK_SIZE, AttentionMetadata
from foveal.layers.decoder import Batch, Decoder
from foveal.records import GenerateRequest, Prompt, Sampling
from foveal.services.llm.cache.layout import CacheLayout
from foveal.services.llm.cache.tensors import LayerCache
from foveal.services.llm.sampling.device_sampler import PendingSample, next_inputs
from foveal.services.llm.sequence import Sequence

# Each is the query lengths of one batch.
_DECODE = [1]  # The split-KV attention kernel. A tensor of one row may also have strides of its own.
_MIXED = [128] + [1] * 63  # The tiled kernel: too short for FlashAttention, and too large for split-KV alone.
_PREFILL = [256]  # FlashAttention, where the GPU and the dtype have it.
_SAMPLED_ROWS = (1, 20)  # PyTorch ranks and gathers a few rows with other kernels than many.


@torch.inference_mode()
def warm_up(
    decoder: Decoder, caches: list[LayerCache], layout: CacheLayout, step_tokens: int, samples: bool = True
) -> None:
    """Call this before the cache holds anything. Every tensor-parallel rank must call it, to join all-reduces."""
    # cuBLAS picks its kernel by the number of rows.
    ladder = [[tokens] for tokens in (16, 64, 1024, 4096) if tokens < step_tokens]
    for queries in (_DECODE, _MIXED, _PREFILL, *ladder, [step_tokens]):
        _run_pass(decoder, caches, layout, queries, with_extras=False)
    for queries in (_DECODE, _MIXED):
        _run_pass(decoder, caches, layout, queries, with_extras=True)
    if samples and decoder.shard.share.index == 0:  # The other shards have no head.
        for rows in _SAMPLED_ROWS:
            _run_sampler(decoder, rows)


def _run_pass(
    decoder: Decoder, caches: list[LayerCache], layout: CacheLayout, queries: list[int], with_extras: bool
) -> None:
    """The extras are bidirectional attention, DeepStack features and every LoRA adapter."""
    config = decoder.config
    device = decoder.kernels.device
    tokens = sum(queries)
    tables = [[0] * -(-length // BLOCK_SIZE) for length in queries]  # One block, so that any cache is large enough.
    horizons = [length for length in queries for _ in range(length)] if with_extras else None
    attention = AttentionMetadata.for_groups(queries, queries, [tables] * len(layout.windows), device, horizons)
    if layout.states:
        attention += (attention[0].for_states([-1] * len(queries), {tokens - 1: 0}),)
    positions = torch.zeros(tokens, config.axes, dtype=torch.int64, device=device)
    x = decoder.norm.new_zeros(tokens, decoder.input_width)
    batch = Batch(positions, attention)
    if with_extras:
        deep_streams = x.new_zeros(config.streams - 1, tokens, config.hidden) if config.streams > 1 else None
        adapters = {name for _, linear in decoder.lora_targets for name in linear.adapters}
        batch = Batch(positions, attention, deep_streams, dict.fromkeys(adapters, torch.arange(tokens, device=device)))
    decoder.forward(x, caches, batch)


class _AnyToken:
    """Stands in for a grammar's matcher, and allows every token."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary

    def allowed(self, stops: object, early: bool) -> NDArray[np.bool_]:
        return np.ones(self._vocabulary, np.bool_)


def _run_sampler(decoder: Decoder, rows: int) -> None:
    token_ids = torch.zeros(rows, dtype=torch.int64, device=decoder.kernels.device)
    logits = decoder.logits(decoder.embed(token_ids)[token_ids, : decoder.config.hidden])
    every_option = Sampling(
        top_p=0.9,
        top_k=2,
        min_p=0.1,
        presence_penalty=0.1,
        frequency_penalty=0.1,
        repetition_penalty=1.1,
        stop_token_ids=(0,),
        min_tokens=3,
        logit_bias={0: 1},
        logprobs=1,
    )
    large_bias = Sampling(temperature=0, logit_bias=dict.fromkeys(range(min(decoder.vocabulary, 4096)), 1))
    with_grammar = _sequence(Sampling())
    with_grammar.matcher = _AnyToken(decoder.vocabulary)
    plain = _sequence(Sampling(logprobs=0))
    # Each kind of truncation has its own operations, and PyTorch picks its sort for top-k by the size of k.
    truncated = [Sampling(top_p=0.9, top_k=top_k) for top_k in (0, 50, 1000, decoder.vocabulary - 1)]
    for sequence in (*map(_sequence, (every_option, large_bias, *truncated)), with_grammar, plain):
        PendingSample(logits, [(sequence, () if sequence.matcher else (0,))] * rows)
    for other in (Sampling(temperature=0), truncated[0], every_option):  # Rows of several kinds are drawn apart.
        PendingSample(logits, [(_sequence(other if row % 2 else Sampling()), ()) for row in range(rows)])
    next_inputs(array("q", [0, *[~0] * rows]), token_ids, decoder.kernels.device)


def _sequence(sampling: Sampling) -> Sequence:
    return Sequence(GenerateRequest(Prompt((0,)), sampling=sampling), 4, BLOCK_SIZE)
