"""Sizing the KV cache, the context and a step, so that the costliest legal request still fits in memory."""

import logging
from bisect import bisect_right
from collections.abc import Sequence

import torch

from foveal.errors import StartupError
from foveal.families.worst_case import WorstItem
from foveal.kernels.layout import BLOCK_SIZE
from foveal.layers.decoder import Decoder
from foveal.resources.budget import device_memory
from foveal.services.llm.cache.layout import CacheLayout
from foveal.services.llm.cache.manager import peak_blocks
from foveal.services.llm.cache.states import SLOTS_PER_SEQUENCE
from foveal.services.llm.cache.tensors import block_bytes, slot_bytes
from foveal.services.llm.execution.graphs import sizes
from foveal.services.llm.sampling.device_sampler import bytes_per_vocabulary_entry
from foveal.services.llm.sampling.sampler import ROWS_AT_ONCE
from foveal.services.llm.scheduling.limits import SchedulerLimits
from foveal.services.llm.speculation.selection import LONGEST_DRAFT
from foveal.settings import MIB, Settings

log = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 512 * MIB
_CPU_STATE_BYTES = 2048 * MIB
# On a CPU, a model gets this many slots even if they exceed `_CPU_STATE_BYTES`, provided that memory allows. On any
# device, it is also the number of slots that the default adds for snapshots.
_CPU_STATE_SLOTS = 48
_SNAPSHOT_SLOTS = 48  # Beyond those that --max-num-seqs calls for.
_EMBEDDING_BYTES = 256 * MIB
_LARGE_GPU_BYTES = 70 * 1024 * MIB  # From this size on, a GPU gets the larger default step, as in vLLM.
_GRAPH_BYTES = 4 * MIB  # An allowance for the driver's own copy of one graph.
# Reading the weights takes as long as multiplying this many tokens by them. Too low a figure only shortens drafts.
_STEP_OVERHEAD = {"cpu": 6, "cuda": 64}
_LATE_ROW_COST = 1.7  # Measured with AVX2.
# Where steps overlap, one with a draft gives up that and its CUDA graph. This is an allowance, and not a measurement.
_DRAFT_SLOWDOWN = 2


def cache_layout(decoder: Decoder, settings: Settings) -> CacheLayout:
    return CacheLayout.of(
        decoder.cache_specs, settings.max_model_len or decoder.config.context, decoder.kernels.kv_width
    )


def size_engine(
    decoder: Decoder, worst: Sequence[WorstItem], budget: int, settings: Settings, free: int | None = None
) -> tuple[SchedulerLimits, int]:
    """The scheduler's limits, and the context's length. One whole context always fits the cache.

    An estimate, which has loaded no weights, passes in `free` the device's memory that they would leave.
    """
    config = decoder.config
    device = decoder.kernels.device
    width = decoder.kernels.dtype.itemsize
    on_cpu = device.type == "cpu"
    context = settings.max_model_len or config.context
    if context > config.context:
        raise StartupError(f"--max-model-len is {context}, but the model's context is {config.context} tokens.")
    step_tokens = _step_tokens(device, settings)

    embedding_bytes = config.streams * config.hidden * width
    worst_embeddings = min(context, sum(item.tokens * item.count for item in worst))
    embeddings = min(_EMBEDDING_BYTES // embedding_bytes, worst_embeddings * settings.max_num_seqs)
    # One prompt may exceed the scheduler's budget for embeddings, and small prompts have a spare budget besides.
    in_flight = max(embeddings, worst_embeddings) + _spare_embeddings(embeddings, settings)
    layout = cache_layout(decoder, settings)
    bytes_per_block = block_bytes(layout, decoder.kernels)
    # The bytes that a token takes in the full-attention groups. Each embedding in flight has that much of the cache
    # reserved, so a small cache also bounds the embeddings' memory.
    full_scales = [scale for window, scale in zip(layout.windows, layout.scales, strict=True) if not window]
    token_bytes = sum(bytes_per_block // (scale * BLOCK_SIZE) for scale in full_scales)
    # A bidirectional run is computed whole, even if it is longer than a step.
    chunk = max([step_tokens, *(item.tokens for item in worst)])

    def blocks_for(tokens: int) -> int:
        return peak_blocks(layout.windows, tokens, chunk, BLOCK_SIZE, layout.scales)

    def room_for_cache(memory: int) -> int:
        memory -= _step_bytes(decoder, step_tokens, settings) + _graph_bytes(decoder, context, settings)
        room = max(memory - in_flight * embedding_bytes, memory * token_bytes // (token_bytes + embedding_bytes), 0)
        if decoder.pooler and on_cpu and token_bytes:  # Each cached token may have a vector, which is on the host.
            return room * token_bytes // (token_bytes + 4 * decoder.pooler.pooling.width)
        return room

    # Sizes that the operator gives may use all free memory, and not only the LLM's share.
    memory = budget
    if settings.kv_cache_mb or settings.state_cache_mb:
        memory = device_memory(device)[0] if free is None else free
    state_slots, sequences = _size_states(layout, room_for_cache(memory), on_cpu, settings)
    state_bytes = state_slots * slot_bytes(layout)
    if settings.kv_cache_mb:
        cache_bytes = settings.kv_cache_mb * MIB
        if cache_bytes > (room := room_for_cache(memory - state_bytes)):
            raise StartupError(f"--kv-cache-mb is too large: memory has room for {room // MIB}. Lower it, or omit it.")
    else:
        cache_bytes = room_for_cache(budget - state_bytes)
        if on_cpu:  # Leave the machine's memory to other programs, beyond one context or a small default.
            cache_bytes = min(
                cache_bytes, max(_CPU_CACHE_BYTES, (blocks_for(context) + layout.null_blocks) * bytes_per_block)
            )
    blocks = max(cache_bytes // bytes_per_block - layout.null_blocks, 0)
    # The longest sequence that the cache can hold.
    capacity = (
        bisect_right(range(max(blocks * BLOCK_SIZE * max(layout.scales), context) + 1), blocks, key=blocks_for) - 1
    )
    if capacity < context:
        shortfall = f"A KV cache of {cache_bytes // MIB} MiB holds {capacity} tokens, not a context of {context}."
        if not (capacity or settings.kv_cache_mb):
            more = "Free some" if on_cpu else "Raise --gpu-memory-utilization"
            raise StartupError(
                f"The weights and a step leave no memory for a KV cache. {more}, "
                "lower --max-num-batched-tokens and --max-num-seqs, or serve a smaller model."
            )
        if settings.max_model_len or not capacity:
            raise StartupError(f"{shortfall} Raise --kv-cache-mb or lower --max-model-len.")
        log.warning("%s The context is cut to fit. --kv-cache-mb changes that.", shortfall)
        context = capacity
    log.info("The KV cache holds %d tokens in %d MiB", capacity, cache_bytes // MIB)
    _warn_of_items_past_the_context(worst, context, settings)

    # At most half the cache is held by sequences that wait for the encoder, so that text requests find room.
    half_the_cache = layout.tokens_in(blocks, BLOCK_SIZE) // 2
    embeddings = min(embeddings, half_the_cache)
    limits = SchedulerLimits(
        blocks=blocks,
        sequences=sequences,
        step_tokens=step_tokens,
        prefill_beside_streams=64 if on_cpu else step_tokens,
        # While the tower runs it has half of the cores, and bounds prefill. In float32, short steps waste little.
        prefill_beside_items=16 if on_cpu and width == 4 else 0,
        item_lead_tokens=_STEP_OVERHEAD[device.type],
        embeddings=embeddings,
        awaited_pages=half_the_cache,
        spare_embeddings=_spare_embeddings(embeddings, settings),
        windows=layout.windows,
        scales=layout.scales,
        state_slots=state_slots,
        draft_tokens=_draft_tokens(decoder, settings),
        late_row_cost=_LATE_ROW_COST,
        sampled_rows=_sampled_rows(decoder, settings),
        ngram_drafts=bool(settings.speculative),
        draft_slowdown=_DRAFT_SLOWDOWN if _drafts_sparingly(decoder, settings) else 1,
        draft_streams=_draft_streams(decoder, settings),
        step_overhead=_STEP_OVERHEAD[device.type],
        saturating=8 * _STEP_OVERHEAD[device.type],
    )
    return limits, context


def engine_bytes(
    decoder: Decoder, limits: SchedulerLimits | None, context: int, settings: Settings
) -> tuple[int, int, int]:
    """The most that the KV cache, recurrent state and a step take. With no `limits`, for one sequence of `context`."""
    layout = cache_layout(decoder, settings)
    tokens = _step_tokens(decoder.kernels.device, settings)
    blocks = limits.blocks if limits else peak_blocks(layout.windows, context, tokens, BLOCK_SIZE, layout.scales)
    slots = limits.state_slots if limits else SLOTS_PER_SEQUENCE + 1
    return (
        (blocks + layout.null_blocks) * block_bytes(layout, decoder.kernels),
        slots * slot_bytes(layout),
        _step_bytes(decoder, tokens, settings) + _graph_bytes(decoder, context, settings),
    )


def _size_states(layout: CacheLayout, room: int, on_cpu: bool, settings: Settings) -> tuple[int, int]:
    """The slots of recurrent state, and how many sequences may run. `room` is for these slots and the KV cache.

    A third of the slots are never needed by running sequences. They hold snapshots, and the states of speculated steps.
    """
    if not (each := slot_bytes(layout)):
        return 0, settings.max_num_seqs
    per_sequence = SLOTS_PER_SEQUENCE + 1
    if settings.state_cache_mb:
        if settings.state_cache_mb * MIB > room:
            raise StartupError(f"--state-cache-mb is too large: memory has room for {room // MIB}, with no KV cache.")
        slots = settings.state_cache_mb * MIB // each
    else:
        share = min(room // 2, room - (settings.kv_cache_mb or 0) * MIB)
        slots = min(share // each, per_sequence * settings.max_num_seqs + _SNAPSHOT_SLOTS)
        if on_cpu:
            slots = min(slots, max(_CPU_STATE_BYTES // each, _CPU_STATE_SLOTS))
    if slots < per_sequence:
        remedy = "Raise --state-cache-mb" if settings.state_cache_mb else "Free some memory, or serve a smaller model"
        raise StartupError(f"One sequence's recurrent state needs {-(-per_sequence * each // MIB)} MiB. {remedy}.")
    sequences = min(slots // per_sequence, settings.max_num_seqs)
    log.info("Recurrent state has %d slots in %d MiB, for %d sequences at once", slots, slots * each // MIB, sequences)
    return slots, sequences


def _spare_embeddings(embeddings: int, settings: Settings) -> int:
    return embeddings // 2 if settings.max_num_seqs > 1 else 0


def _step_tokens(device: torch.device, settings: Settings) -> int:
    """A smaller GPU is busy with a smaller step, and has more use for the memory as KV cache."""
    if settings.max_num_batched_tokens or device.type == "cpu":
        return settings.max_num_batched_tokens or 512
    _, total = device_memory(device)
    return 8192 if total >= _LARGE_GPU_BYTES else min(max(2048, settings.max_num_seqs), 8192)


def _draft_tokens(decoder: Decoder, settings: Settings) -> int:
    """The most draft tokens in a step. With more, it is compute-bound, and speculation gains little."""
    return min(4 * _STEP_OVERHEAD[decoder.kernels.device.type], LONGEST_DRAFT * _draft_streams(decoder, settings))


def _sampled_rows(decoder: Decoder, settings: Settings) -> int:
    """Without --speculative, drafts take the rows of the sequences that are not running, and so seldom more memory."""
    drafts = _draft_tokens(decoder, settings)
    return settings.max_num_seqs + drafts if settings.speculative else max(settings.max_num_seqs, drafts + 1)


def _drafts_sparingly(decoder: Decoder, settings: Settings) -> bool:
    """Whether drafts must make up for the overlap of steps. Under --speculative, any that is likely is taken."""
    return decoder.kernels.queued and not settings.speculative


def _draft_streams(decoder: Decoder, settings: Settings) -> int:
    overhead = _STEP_OVERHEAD[decoder.kernels.device.type]
    return min(16 if _drafts_sparingly(decoder, settings) else 4 * overhead, settings.max_num_seqs)


def _step_bytes(decoder: Decoder, tokens: int, settings: Settings) -> int:
    """An upper bound on the tensors of the largest step: its pass, and its logits and their softmax or its vectors."""
    if not decoder.pooler:
        return _sampling_step_bytes(decoder, tokens, settings)
    # Every row may be pooled. The norm, each projection and the activation make float32 copies.
    pooling = decoder.pooler.pooling
    widest = max([decoder.config.hidden, *(projection.outputs for projection in pooling.projections)])
    pooled = _pass_bytes(decoder, tokens) + tokens * 4 * (2 * decoder.config.hidden + 3 * widest)
    return max(pooled, _sampling_step_bytes(decoder, tokens, settings) if pooling.generates else 0)


def _sampling_step_bytes(decoder: Decoder, tokens: int, settings: Settings) -> int:
    width = decoder.kernels.dtype.itemsize
    rows = min(tokens, _sampled_rows(decoder, settings))
    if decoder.kernels.queued:  # Of the pass's tensors, only the hidden states are still alive during sampling.
        hidden = tokens * (decoder.config.streams + 1) * decoder.config.hidden * width
        return max(
            _pass_bytes(decoder, tokens),
            hidden + (rows * width + bytes_per_vocabulary_entry(rows)) * decoder.vocabulary,
        )
    per_entry = rows * (width + 4) + min(rows, ROWS_AT_ONCE) * (width + 8)
    return _pass_bytes(decoder, tokens) + per_entry * decoder.vocabulary


def _pass_bytes(decoder: Decoder, tokens: int) -> int:
    """An upper bound on a forward pass's activations: three times the tensors of its widest layer."""
    config = decoder.config
    per_token = decoder.activation_width + config.streams * config.hidden
    return 3 * tokens * per_token * decoder.kernels.dtype.itemsize


def graph_rows(decoder: Decoder, sequences: int, settings: Settings) -> int:
    """The rows of the largest CUDA graph. Only decode steps are captured, and a model that pools has none."""
    return sequences if decoder.kernels.queued and not (settings.enforce_eager or decoder.pooler) else 0


def _graph_bytes(decoder: Decoder, context: int, settings: Settings) -> int:
    """What CUDA graphs hold for good: their shared memory pool, their block tables, and the graphs themselves."""
    if not (rows := graph_rows(decoder, settings.max_num_seqs, settings)):
        return 0
    tables = cache_layout(decoder, settings).groups * rows * -(-context // BLOCK_SIZE) * torch.int32.itemsize
    return _pass_bytes(decoder, rows) + tables + len(sizes(rows)) * _GRAPH_BYTES


def _warn_of_items_past_the_context(worst: Sequence[WorstItem], context: int, settings: Settings) -> None:
    """Warn if the counts in --limit-mm-per-prompt, or else one item of any kind, can overflow the context."""
    promised = [(item.count, item) for item in worst if item.media.modality.word in settings.limit_mm_per_prompt]
    for prompt in (promised, *([(1, item)] for item in worst)):
        if (tokens := sum(count * item.tokens for count, item in prompt)) >= context:
            log.warning(
                "At their largest, %s take %d tokens, and the context is %d, so such a prompt will be refused. "
                "Raise --max-model-len, or lower --limit-mm-per-prompt or the sizes in --mm-processor-kwargs.",
                " and ".join(f"{count} {item.media.modality.word}(s)" for count, item in prompt),
                tokens,
                context,
            )
            return
