"""Attention kernels. Grids come from shapes alone, and each program finds its work from the lengths on the device.

In the paged kernels a row is one head of one token, so that a group of heads shares each key that is loaded. A sequence
of at most `short` queries is left to `split_attention` and `merge_splits`, and a longer one to `tiled_attention`. One
of more than `longest` is left to FlashAttention. `scales` are those of an 8-bit cache, or None.
"""

import triton
import triton.language as tl

from foveal.kernels.triton.softmax import attend_keys, initial_state

MAX_SPLITS = 32
# The fewest chunks of keys in a split. With fewer, starting and merging the split costs more than it saves.
_MIN_SPLIT_CHUNKS = tl.constexpr(2)

# Arguments that vary by batch. Triton would otherwise recompile whenever one became 1 or a multiple of 16, or changed
# its alignment.
_VARYING = (
    "query_starts", "context_lengths", "block_tables", "horizons", "run_starts", "table_stride", "bidirectional",
    "window", "short", "longest", "sequences", "splits",
)  # fmt: skip


@triton.jit
def _key_range(
    token: tl.tensor, earlier: int, horizons: tl.tensor, run_starts: tl.tensor, bidirectional: int, window: int
) -> tuple[tl.tensor, ...]:
    """The first key that a sequence's query sees, and one past its last.

    `bidirectional` is 0 for a causal batch, 1 for a batch with `horizons`, and 2 for one with `run_starts` too.
    """
    after = earlier + token + 1
    first = tl.where(window > 0, tl.maximum(after - window, 0), 0)
    first = tl.minimum(first, tl.load(run_starts + token, bidirectional == 2, first))
    return first, tl.load(horizons + token, bidirectional != 0, after)


@triton.jit
def sequence_of_tile(
    tile: int, query_starts: tl.tensor, sequences: int, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> int:
    """The sequence that a tile belongs to.

    Sequence s has the tiles from query_starts[s] * GROUP // ROWS + s on, which gives it at most one more tile than it
    needs.
    """
    found = -1
    for first in range(0, sequences, 256):
        index = first + tl.arange(0, 256)
        tiles = tl.load(query_starts + index, index < sequences, 0) * GROUP // ROWS + index
        found += tl.sum(((index < sequences) & (tiles <= tile)).to(tl.int32))
    return found


@triton.jit(do_not_specialize=_VARYING)
def tiled_attention(
    out: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, scales: tl.tensor,
    query_starts: tl.tensor, context_lengths: tl.tensor, block_tables: tl.tensor, horizons: tl.tensor,
    run_starts: tl.tensor, table_stride: int, bidirectional: int, window: int, scale: float, short: int, longest: int,
    sequences: int, QUERY_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    SCALE_STRIDE: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tile of rows * KV head,). It runs backwards, so that the tiles with the most keys start first."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile = program // KV_HEADS
    kv_head = program % KV_HEADS
    sequence = sequence_of_tile(tile, query_starts, sequences, GROUP, ROWS)
    start = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - start
    earlier = tl.load(context_lengths + sequence) - length
    first_row = (tile - sequence - start * GROUP // ROWS) * ROWS
    if (length <= short) | (length > longest) | (first_row >= length * GROUP):
        return
    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    token, head = tl.minimum(rows // GROUP, length - 1), kv_head * GROUP + rows % GROUP
    index = (start + token).to(tl.int64)
    q = tl.load(queries + (index * QUERY_STRIDE + head * HEAD_DIM)[:, None] + dims, dims < HEAD_DIM, 0.0)

    # Neither end of the key range decreases from row to row. So the first and last rows give both the keys that any row
    # attends to, and the keys that all rows attend to, which need no mask.
    horizons, run_starts = horizons + start, run_starts + start
    last = tl.minimum((first_row + ROWS - 1) // GROUP, length - 1)
    low, shared_high = _key_range(first_row // GROUP, earlier, horizons, run_starts, bidirectional, window)
    shared_low, high = _key_range(last, earlier, horizons, run_starts, bidirectional, window)
    inner = (shared_low + CHUNK - 1) // CHUNK * CHUNK
    size = tl.maximum(shared_high - inner, 0) // CHUNK * CHUNK

    keys, values = keys + kv_head * HEAD_DIM, values + kv_head * HEAD_DIM
    table = block_tables + sequence.to(tl.int64) * table_stride
    if scales is not None:
        scales += kv_head * SCALE_STRIDE
    WIDTH: tl.constexpr = KV_HEADS * HEAD_DIM
    state = attend_keys(
        initial_state(ROWS, DIM), q, keys, values, table, scale, inner, inner + size, 0, 0, None, None,
        WIDTH, WIDTH, HEAD_DIM, CHUNK, scales, KV_HEADS * SCALE_STRIDE,
    )  # fmt: skip
    key_start, key_end = _key_range(token, earlier, horizons, run_starts, bidirectional, window)
    _, total, sums = attend_keys(
        state, q, keys, values, table, scale, low // CHUNK * CHUNK, high, inner, size, key_start, key_end,
        WIDTH, WIDTH, HEAD_DIM, CHUNK, scales, KV_HEADS * SCALE_STRIDE,
    )  # fmt: skip
    out += ((index * KV_HEADS * GROUP + head) * HEAD_DIM)[:, None]
    tl.store(out + dims, sums * (1 / total)[:, None], (rows < length * GROUP)[:, None] & (dims < HEAD_DIM))


@triton.jit(do_not_specialize=_VARYING)
def split_attention(
    parts: tl.tensor, log_weights: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, scales: tl.tensor,
    query_starts: tl.tensor, context_lengths: tl.tensor, block_tables: tl.tensor, horizons: tl.tensor,
    run_starts: tl.tensor, table_stride: int, bidirectional: int, window: int, scale: float, short: int,
    QUERY_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    SCALE_STRIDE: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tile of rows * KV head, sequence, split). Each split attends over its share of the keys in view.

    `parts` is [sequences, short, heads, splits, head_dim], and `log_weights` has each part's log2 of its total weight.
    """
    first_row = tl.program_id(0) // KV_HEADS * ROWS
    kv_head = tl.program_id(0) % KV_HEADS
    sequence = tl.program_id(1).to(tl.int64)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    start = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - start
    context = tl.load(context_lengths + sequence)
    if (length > short) | (first_row >= length * GROUP):
        return
    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    token, head = tl.minimum(rows // GROUP, length - 1), kv_head * GROUP + rows % GROUP
    index = (start + token).to(tl.int64)
    q = tl.load(queries + (index * QUERY_STRIDE + head * HEAD_DIM)[:, None] + dims, dims < HEAD_DIM, 0.0)

    horizons, run_starts = horizons + start, run_starts + start
    low, _ = _key_range(0, context - length, horizons, run_starts, bidirectional, window)
    low = low // CHUNK * CHUNK
    share = tl.maximum((context - low - 1) // (splits * CHUNK) + 1, _MIN_SPLIT_CHUNKS) * CHUNK
    low += split * share
    key_start, key_end = _key_range(token, context - length, horizons, run_starts, bidirectional, window)
    if scales is not None:
        scales += kv_head * SCALE_STRIDE
    WIDTH: tl.constexpr = KV_HEADS * HEAD_DIM
    row_max, total, sums = attend_keys(
        initial_state(ROWS, DIM), q, keys + kv_head * HEAD_DIM, values + kv_head * HEAD_DIM,
        block_tables + sequence * table_stride, scale, low, tl.minimum(low + share, context), 0, 0, key_start, key_end,
        WIDTH, WIDTH, HEAD_DIM, CHUNK, scales, KV_HEADS * SCALE_STRIDE,
    )  # fmt: skip

    real = rows < length * GROUP
    used = total != 0
    total = tl.where(used, total, 1)
    part = ((sequence * short + token) * KV_HEADS * GROUP + head) * splits + split
    tl.store(log_weights + part, tl.where(used, row_max + tl.log2(total), float("-inf")), real)
    parts += part[:, None] * HEAD_DIM
    tl.store(parts + dims, sums * (1 / total)[:, None], (real & used)[:, None] & (dims < HEAD_DIM))


@triton.jit(do_not_specialize=_VARYING)
def merge_splits(
    out: tl.tensor, parts: tl.tensor, log_weights: tl.tensor, query_starts: tl.tensor, splits: int,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, DIM: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (head, token of a short sequence, sequence)."""
    head = tl.program_id(0)
    token = tl.program_id(1)
    short = tl.num_programs(1)
    sequence = tl.program_id(2)
    split = tl.arange(0, SPLITS)
    dims = tl.arange(0, DIM)
    part = ((sequence.to(tl.int64) * short + token) * HEADS + head) * splits + split
    logs = tl.load(log_weights + part, split < splits, float("-inf"))
    start = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - start
    if (length > short) | (token >= length):
        return
    written = (logs != float("-inf"))[:, None] & (dims < HEAD_DIM)[None, :]
    values = tl.load(parts + part[:, None] * HEAD_DIM + dims[None, :], written, 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    out += ((start + token).to(tl.int64) * HEADS + head) * HEAD_DIM
    tl.store(out + dims, tl.sum(values * weights[:, None], 0) / tl.sum(weights), dims < HEAD_DIM)


@triton.jit(do_not_specialize=_VARYING)
def varlen_attention(
    out: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, query_starts: tl.tensor,
    scale: float, sequences: int, QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tile of tokens, head)."""
    tile = tl.program_id(0)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    segment = sequence_of_tile(tile, query_starts, sequences, 1, ROWS)
    start = tl.load(query_starts + segment)
    length = tl.load(query_starts + segment + 1) - start
    first_row = (tile - segment - start // ROWS) * ROWS
    if first_row >= length:
        return
    rows = first_row + tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, DIM)[None, :]
    start = start.to(tl.int64)
    real = (rows < length) & (dims < HEAD_DIM)
    q = tl.load(queries + (start + rows) * QUERY_STRIDE + head * HEAD_DIM + dims, real, 0.0)
    keys += start * KEY_STRIDE + head // GROUP * HEAD_DIM
    values += start * VALUE_STRIDE + head // GROUP * HEAD_DIM
    key_start = tl.full([ROWS], 0, tl.int32)
    _, total, sums = attend_keys(
        initial_state(ROWS, DIM), q, keys, values, None, scale, 0, length, 0, 0, key_start, key_start + length,
        KEY_STRIDE, VALUE_STRIDE, HEAD_DIM, CHUNK, None, 0,
    )  # fmt: skip
    tl.store(out + ((start + rows) * heads + head) * HEAD_DIM + dims, sums * (1 / total)[:, None], real)
