"""The inner loop of all attention: a running softmax of a tile of queries, over chunks of keys."""

import triton
import triton.language as tl

from foveal.kernels import layout

BLOCK_SIZE = tl.constexpr(layout.BLOCK_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def initial_state(ROWS: tl.constexpr, DIM: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The online softmax's state: each row's maximum score, total weight and weighted sum of values.

    The maximum starts finite, so that a fully masked chunk gives no NaN.
    """
    return tl.full([ROWS], -1e30, tl.float32), tl.full([ROWS], 0, tl.float32), tl.full([ROWS, DIM], 0, tl.float32)


@triton.jit
def _blocks(table: tl.tensor, first: int, end: int, CHUNK: tl.constexpr) -> tl.tensor:
    """The block of each key of a chunk."""
    steps = tl.arange(0, CHUNK) // BLOCK_SIZE
    if table is None:
        blocks = first // BLOCK_SIZE + steps
    else:
        blocks = tl.load(table + first // BLOCK_SIZE + steps, steps * BLOCK_SIZE < end - first, 0)
    return blocks


@triton.jit
def attend_keys(
    state: tl.tuple, q: tl.tensor, keys: tl.tensor, values: tl.tensor, table: tl.tensor, scale: float,
    start: int, end: int, gap_start: int, gap: int, key_start: tl.tensor, key_end: tl.tensor,
    KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr, CHUNK: tl.constexpr,
    scales: tl.tensor, SCALE_STRIDE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Fold the keys from `start` to `end` into the softmax state, skipping `gap` keys at `gap_start`.

    All of those but `end` are multiples of CHUNK. Row r attends to the keys in [key_start[r], key_end[r]). If these are
    None, nothing is masked, and `end` must be a multiple of CHUNK too. Without a block `table`, the keys are
    contiguous. With `scales`, keys and values are 8-bit codes, and each slot has a key's scale and then a value's.
    """
    row_max, total, sums = state
    scale *= LOG2_E
    offsets = tl.arange(0, CHUNK)
    dims = tl.arange(0, q.shape[1])[None, :]
    within = (offsets % BLOCK_SIZE).to(tl.int64)[:, None]
    keys, values = keys + (within * KEY_STRIDE + dims), values + (within * VALUE_STRIDE + dims)
    following = tl.where(start == gap_start, start + gap, start)
    blocks = _blocks(table, following, end, CHUNK)
    for _ in range(start, end - gap, CHUNK):
        first = following
        slots = blocks.to(tl.int64)[:, None] * BLOCK_SIZE
        following = tl.where(first + CHUNK == gap_start, first + CHUNK + gap, first + CHUNK)
        # Load the block numbers one chunk ahead, or Triton would spend half of its pipeline stages on the table.
        blocks = _blocks(table, following, end, CHUNK)
        wanted = dims < HEAD_DIM
        if key_end is not None:
            wanted &= (offsets < end - first)[:, None]  # A NaN in an unwritten slot would survive a weight of zero.
        k, v = tl.load(keys + slots * KEY_STRIDE, wanted, 0.0), tl.load(values + slots * VALUE_STRIDE, wanted, 0.0)
        if scales is not None:
            own = scales + (tl.reshape(slots, (CHUNK,)) + offsets % BLOCK_SIZE) * SCALE_STRIDE
            key_scales = tl.load(own, offsets < end - first, 0.0)
            value_scales = tl.load(own + 1, offsets < end - first, 0.0)
            k = k.to(q.dtype)  # This is exact, even in bfloat16.
            # A value's scale goes into its weight, except in float16, where that product would underflow.
            v = (v * value_scales[:, None] if q.dtype == tl.float16 else v).to(q.dtype)

        # "ieee" keeps float32 from being rounded to TF32. It changes nothing for 16-bit inputs.
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if scales is not None:
            scores *= key_scales[None, :]
        if key_end is not None:
            visible = (offsets[None, :] >= (key_start - first)[:, None]) & (
                offsets[None, :] < (key_end - first)[:, None]
            )
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        total = total * rescale + tl.sum(weights, 1)
        if scales is not None and q.dtype != tl.float16:
            weights *= value_scales[None, :]
        sums = tl.dot(weights.to(v.dtype), v, sums * rescale[:, None], input_precision="ieee")
    return row_max, total, sums
