"""A mixture of experts: routing, grouping by expert, a grouped GEMM, and the weighted sum of its results.

Each token makes CHOICES choices of an expert, and choice `token * CHOICES + k` is its k-th. The host never learns the
routing: it launches enough programs for the worst case, and those without work return at once.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["stride"])
def route(
    ids: tl.tensor, weights: tl.tensor, logits: tl.tensor, scales: tl.tensor, stride: int,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, CHOICES: tl.constexpr, RENORMALIZE: tl.constexpr, GATED: tl.constexpr,
    TILE_EXPERTS: tl.constexpr, TILE_CHOICES: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (token,). See `Kernels.route`."""
    LOWEST: tl.constexpr = -3e38
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * stride
    expert = tl.arange(0, TILE_EXPERTS)
    x = tl.load(row + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    # NaN and -inf count as LOWEST, so that any row chooses TOP_K different experts.
    scores = tl.where(expert < EXPERTS, tl.where(x > LOWEST, x, LOWEST), float("-inf"))
    choice = tl.arange(0, TILE_CHOICES)
    chosen = EXPERTS + choice - TOP_K  # The ids of the shared experts, which follow the routed choices.
    for k in range(TOP_K):
        best = tl.argmax(scores, 0, tie_break_left=True)
        chosen = tl.where(choice == k, best, chosen)
        scores = tl.where(expert == best, float("-inf"), scores)

    routed = choice < TOP_K
    top = tl.max(x, 0)
    probs = tl.exp(tl.load(row + chosen, routed, float("-inf")).to(tl.float32) - top)
    total = tl.sum(probs, 0) if RENORMALIZE else tl.sum(tl.exp(x - top), 0)
    shared = tl.sigmoid(tl.load(row + EXPERTS).to(tl.float32)) if GATED else 1.0
    weight = tl.where(routed, probs / total * tl.load(scales + chosen, routed, 0.0), shared)
    tl.store(ids + token * CHOICES + choice, chosen, choice < CHOICES)
    tl.store(weights + token * CHOICES + choice, weight, choice < CHOICES)


@triton.jit(do_not_specialize=["tokens"])
def group_choices(
    groups: tl.tensor, counts: tl.tensor, ids: tl.tensor, tokens: int, CHOICES: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Grid: (expert,). List the choices of each expert in its row of `groups`, and count them.

    `groups` is [experts, tokens], which is room enough because a token chooses an expert at most once.
    """
    expert = tl.program_id(0)
    count = 0
    for first in range(0, tokens * CHOICES, TILE):
        choice = first + tl.arange(0, TILE)
        mine = (tl.load(ids + choice, choice < tokens * CHOICES, -1) == expert).to(tl.int32)
        tl.store(groups + expert * tokens + count + tl.cumsum(mine, 0) - 1, choice, mine != 0)
        count += tl.sum(mine, 0)
    tl.store(counts + expert, count)


@triton.jit
def choices_of_tile(
    tile: int, groups: tl.tensor, counts: tl.tensor, tokens: int, EXPERTS: tl.constexpr, TILE_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A tile's expert, the choice in each of its rows, and which rows have one. A spare tile's expert is too high."""
    every_expert = tl.arange(0, TILE_EXPERTS)
    tile_counts = (tl.load(counts + every_expert, every_expert < EXPERTS, 0) + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    place = (tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)) * ROWS + tl.arange(0, ROWS)
    is_real = place < tl.load(counts + expert, expert < EXPERTS, 0)
    return expert, tl.load(groups + expert * tokens + place, is_real, 0).to(tl.int64), is_real


@triton.jit(do_not_specialize=["tokens"])
def grouped_gemm(
    out: tl.tensor, xs: tl.tensor, stack: tl.tensor, groups: tl.tensor, counts: tl.tensor, tokens: int,
    X_STRIDE: tl.constexpr, CHOICES_PER_ROW: tl.constexpr, EXPERT_STRIDE: tl.constexpr, WEIGHT_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    TILE_EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tile of rows * tile of columns,). Multiply each choice's input by its expert's matrix in `stack`.

    A tile of rows holds up to ROWS choices of one expert. `out` has a row for each choice, and `xs` has one for every
    CHOICES_PER_ROW choices.
    """
    COLUMN_TILES: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) // COLUMN_TILES
    expert, choice, is_real = choices_of_tile(tile, groups, counts, tokens, EXPERTS, TILE_EXPERTS, ROWS)
    if expert >= EXPERTS:
        return

    column = tl.program_id(0) % COLUMN_TILES * COLUMNS + tl.arange(0, COLUMNS)
    depth = tl.arange(0, DEPTH)
    inputs = xs + (choice // CHOICES_PER_ROW * X_STRIDE)[:, None] + depth[None, :]
    matrix = stack + expert.to(tl.int64) * EXPERT_STRIDE + column[None, :] * WEIGHT_STRIDE + depth[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        in_bounds = first + depth < INPUTS
        x = tl.load(inputs + first, is_real[:, None] & in_bounds[None, :], 0.0)
        weight = tl.load(matrix + first, in_bounds[:, None] & (column < OUTPUTS)[None, :], 0.0)
        sums = tl.dot(x, weight, sums, input_precision="ieee")
    tl.store(out + choice[:, None] * OUTPUTS + column[None, :], sums, is_real[:, None] & (column < OUTPUTS)[None, :])


@triton.jit
def weighted_sum(
    out: tl.tensor, xs: tl.tensor, weights: tl.tensor, CHOICES: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Grid: (token, tile of columns). The sum of a token's CHOICES rows of `xs`, each times its weight."""
    token = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for k in tl.static_range(CHOICES):
        choice = token * CHOICES + k
        total += tl.load(xs + choice * WIDTH + at, at < WIDTH).to(tl.float32) * tl.load(weights + choice)
    tl.store(out + token * WIDTH + at, total, at < WIDTH)
