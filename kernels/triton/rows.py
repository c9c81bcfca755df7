"""Kernels that make one pass over each token's row. They compute in float32.

Widths and strides are compile-time constants. A model has few of them, and Triton needs to know that they are multiples
of 8 to load 16 bytes at a time.
"""

import triton
import triton.language as tl

from foveal.kernels.reference import int8_kv

MAX_CODE = tl.constexpr(int8_kv.MAX_CODE)


@triton.jit
def norm(
    out: tl.tensor, totals: tl.tensor, xs: tl.tensor, ys: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    scale: float, eps: float, OUT_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr, Y_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (token, tile of heads). An RMS norm or, with a `bias`, a layer norm. With `ys`, of x + y * scale."""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, TILE_WIDTH)[None, :]
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    at = head * WIDTH + dims
    in_bounds = (head < HEADS) & (dims < WIDTH)
    x = tl.load(xs + token * X_STRIDE + at, in_bounds, 0.0).to(tl.float32)
    gain = tl.load(weight + dims, dims < WIDTH).to(tl.float32)
    if ys is not None:
        total = (x + tl.load(ys + token * Y_STRIDE + at, in_bounds, 0.0).to(tl.float32) * scale).to(
            out.dtype.element_ty
        )
        tl.store(totals + token * OUT_STRIDE + at, total, in_bounds)
        x = total.to(tl.float32)
    if bias is not None:
        x = tl.where(in_bounds, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None] * gain
    if bias is not None:
        x += tl.load(bias + dims, dims < WIDTH).to(tl.float32)
    tl.store(out + token * OUT_STRIDE + at, x, in_bounds)


@triton.jit
def activate(
    out: tl.tensor, xs: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr,
    GATED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (token * tile of columns,). If GATED, the result is multiplied by the row's next WIDTH numbers."""
    TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    token = (tl.program_id(0) // TILES).to(tl.int64)
    at = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    x = tl.load(xs + token * STRIDE + at, at < WIDTH).to(tl.float32)
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "quick_gelu":
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION == "gelu_pytorch_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2u).
    else:
        tl.static_assert(ACTIVATION == "gelu")
        x *= 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
    if GATED:
        x *= tl.load(xs + token * STRIDE + WIDTH + at, at < WIDTH).to(tl.float32)
    tl.store(out + token * WIDTH + at, x, at < WIDTH)


@triton.jit
def sigmoid_gate(
    out: tl.tensor, xs: tl.tensor, gates: tl.tensor, X_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, GATE_WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (token, tile of columns). GATE_WIDTH is WIDTH or 1."""
    token = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * TILE + tl.arange(0, TILE)
    x = tl.load(xs + token * X_STRIDE + at, at < WIDTH).to(tl.float32)
    gates += token * GATE_STRIDE
    gate = (tl.load(gates) if GATE_WIDTH == 1 else tl.load(gates + at, at < WIDTH)).to(tl.float32)
    tl.store(out + token * WIDTH + at, x * tl.sigmoid(gate), at < WIDTH)


@triton.jit(do_not_specialize=["slots"])
def rotate(
    xs: tl.tensor, cosines: tl.tensor, sines: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (token, tile of heads). Rotates HEADS heads in place, and caches any keys and values after them."""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, TILE_WIDTH)[None, :]
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    at = xs + token * STRIDE + head * 2 * HALF + dims
    in_bounds = (head < HEADS + 2 * KV_HEADS) & (dims < HALF)
    if KV_HEADS > 0:
        slot = tl.load(slots + token)
    low, high = tl.load(at, in_bounds), tl.load(at + HALF, in_bounds)
    # Without the broadcast, Triton would pass the angles to each head through shared memory.
    angles = tl.broadcast_to(token * HALF + dims, at.shape)
    cos, sin = tl.load(cosines + angles, in_bounds), tl.load(sines + angles, in_bounds)
    new_low, new_high = low * cos - high * sin, high * cos + low * sin
    tl.store(at, new_low, in_bounds & (head < HEADS))
    tl.store(at + HALF, new_high, in_bounds & (head < HEADS))
    if KV_HEADS > 0:
        kv_head = head - HEADS
        place = (slot * KV_HEADS + kv_head) * 2 * HALF + dims
        kept = in_bounds & (slot >= 0) & (kv_head >= 0)
        tl.store(keys + place, new_low, kept & (kv_head < KV_HEADS))
        tl.store(keys + place + HALF, new_high, kept & (kv_head < KV_HEADS))
        place -= KV_HEADS * 2 * HALF
        tl.store(values + place, low, kept & (kv_head >= KV_HEADS))
        tl.store(values + place + HALF, high, kept & (kv_head >= KV_HEADS))


@triton.jit(do_not_specialize=["slots"])
def write_kv(
    keys: tl.tensor, values: tl.tensor, k: tl.tensor, v: tl.tensor, slots: tl.tensor,
    KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (token, tile of columns). WIDTH is kv_heads * head_dim."""
    token = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * TILE + tl.arange(0, TILE)
    slot = tl.load(slots + token)
    kept = (at < WIDTH) & (slot >= 0)
    tl.store(keys + slot * WIDTH + at, tl.load(k + token * KEY_STRIDE + at, at < WIDTH), kept)
    tl.store(values + slot * WIDTH + at, tl.load(v + token * VALUE_STRIDE + at, at < WIDTH), kept)


@triton.jit
def _write_codes(codes: tl.tensor, scales: tl.tensor, xs: tl.tensor, kept: tl.tensor, in_head: tl.tensor) -> None:
    x = tl.load(xs, kept & in_head, 0.0).to(tl.float32)
    scale = tl.max(tl.abs(x), 1)[:, None] / MAX_CODE
    tl.store(codes, tl.floor(x / tl.where(scale > 0, scale, 1.0) + 0.5).to(tl.int8), kept & in_head)
    tl.store(scales, scale, kept)


@triton.jit(do_not_specialize=["slots"])
def write_int8_kv(
    keys: tl.tensor, values: tl.tensor, scales: tl.tensor, k: tl.tensor, v: tl.tensor, slots: tl.tensor,
    KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, SCALE_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (token, tile of heads). SCALE_STRIDE is from one head's scales to the next's."""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, TILE_WIDTH)[None, :]
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    slot = tl.load(slots + token)
    kept = (head < HEADS) & (slot >= 0)
    at = head * HEAD_DIM + dims
    place = slot * HEADS * HEAD_DIM + at
    scales += (slot * HEADS + head) * SCALE_STRIDE
    _write_codes(keys + place, scales, k + token * KEY_STRIDE + at, kept, dims < HEAD_DIM)
    _write_codes(values + place, scales + 1, v + token * VALUE_STRIDE + at, kept, dims < HEAD_DIM)
