"""How the tokens of a batch are laid out, as attention kernels need to know it."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.kernels.transfer import upload

# Tokens in a KV cache block. It is fixed, because the CPU kernels store a block's keys as one 16-column strip.
BLOCK_SIZE = 16

# One cache group's tables: each sequence's blocks, or the matrix that `padded_tables` makes of them.
BlockTables = Sequence[Sequence[int]] | NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's keys and values. Only the back end that allocated them knows their layout."""

    keys: Tensor
    values: Tensor
    heads: int
    group: int = 0  # The cache group whose block tables index it.


@dataclass(frozen=True, slots=True)
class RecurrentState:
    """One layer's recurrent state. Kernels read one slot and write others, and never change a slot in place."""

    tensors: tuple[Tensor, ...]  # Each is float32 [slots, *shape], for a shape of the layer's `RecurrentStateSpec`.
    group: int = 0  # The cache group whose metadata indexes it. See `AttentionMetadata.for_states`.


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Where a batch's sequences sit in the KV cache. A sequence's queries are the last tokens of its context."""

    query_starts: Tensor  # int32 [sequences + 1]
    context_lengths: Tensor  # int32 [sequences]
    block_tables: Tensor  # int32 [sequences, most blocks]
    slots: Tensor  # int64 [tokens]: block * BLOCK_SIZE + offset, or -1 for a row that pads a graph's batch.
    longest_query: int
    # int32 [tokens]: one past the last key that each query attends to, for bidirectional attention. Within a sequence
    # it never decreases and never exceeds the context length. None means causal attention.
    horizons: Tensor | None = None
    # int32 [tokens]: the first position of each query's bidirectional run, or its own position if it is in none. Only
    # a model whose sliding window does not apply within a run has these, and only together with `horizons`.
    run_starts: Tensor | None = None
    # Each sequence's number of queries and its context length, on the host. Both are empty in a CUDA graph's batch.
    host_queries: Sequence[int] = ()
    host_contexts: Sequence[int] = ()

    @classmethod
    def of(
        cls,
        queries: Sequence[int],
        contexts: Sequence[int],
        tables: Sequence[Sequence[int]],
        device: torch.device,
        horizons: Sequence[int] | None = None,
        run_starts: Sequence[int] | None = None,
    ) -> "AttentionMetadata":
        """Build the metadata of a batch that has one cache group."""
        return cls.for_groups(queries, contexts, [tables], device, horizons, run_starts=run_starts)[0]

    @classmethod
    def for_groups(
        cls,
        queries: Sequence[int],
        contexts: Sequence[int],
        group_tables: Sequence[BlockTables],
        device: torch.device,
        horizons: Sequence[int] | None = None,
        null_block: int | None = None,
        scales: Sequence[int] = (),
        run_starts: Sequence[int] | None = None,
    ) -> tuple["AttentionMetadata", ...]:
        """`group_tables` is [groups][sequences][blocks]. A negative block in them is replaced with `null_block`.

        If a group has a scale of n, each block b in its tables stands for the kernels' n blocks from n * b on.
        """
        # NumPy makes an array of a list several times faster than PyTorch does.
        longest = max(queries)
        lengths = np.array(contexts, "i4")
        # Each token's sequence, and its position in that.
        owners = np.arange(len(queries))
        if longest == 1:
            starts = np.arange(len(queries) + 1, dtype="i4")
            positions = lengths - 1
        else:
            starts = np.array([0, *accumulate(queries)], "i4")
            owners = owners.repeat(np.diff(starts))
            positions = np.arange(len(owners), dtype="i4") + (lengths - starts[1:]).take(owners)
        shared = upload(starts, device), upload(lengths, device)
        runs = [None if x is None else upload(np.array(x, "i4"), device) for x in (horizons, run_starts)]
        groups = []
        for tables, scale in zip(group_tables, scales or [1] * len(group_tables), strict=True):
            size = scale * BLOCK_SIZE
            padded = tables if isinstance(tables, np.ndarray) else padded_tables(tables)
            entries, offsets = np.divmod(positions, size)
            slots = np.multiply(padded[owners, entries], size, dtype="i8") + offsets
            if null_block is not None:
                padded[padded < 0] = null_block
            if scale > 1:
                columns = np.arange(-(-max(contexts) // BLOCK_SIZE), dtype=np.int32)
                padded = padded.take(columns // scale, 1) * scale + columns % scale
            arrays = upload(padded, device), upload(slots, device)
            groups.append(cls(*shared, *arrays, longest, runs[0], runs[1], queries, contexts))
        return tuple(groups)

    def for_states(self, read_slots: Sequence[int], write_slots: Mapping[int, int]) -> "AttentionMetadata":
        """The metadata of the same batch for layers with recurrent state.

        `block_tables[s, 0]` is the slot with the state before sequence s's first query, or -1 for a state of zeros.
        `slots[t]` is the slot that takes the state after token t, or -1 if that state is not kept. `write_slots` has
        those by token. Any token may have one: a chunk's last, each speculated one, or one where a snapshot is due.
        """
        slots = np.full(len(self.slots), -1, "i8")
        slots[list(write_slots)] = list(write_slots.values())
        tables = upload(np.array(read_slots, "i4").reshape(-1, 1), self.slots.device)
        return replace(self, block_tables=tables, slots=upload(slots, self.slots.device))


def padded_tables(tables: Sequence[Sequence[int]]) -> NDArray[np.int32]:
    """Block tables as the rows of one matrix, padded with zeros.

    Each is a list or, from the cache manager, an `array("i")`. Then this copies bytes and visits no block in Python.
    """
    rows: list[Any] = list(tables)
    if set(map(type, rows)) != {array}:
        rows = [array("i", table) for table in tables]
    width = max(map(len, rows))
    zeros = bytes(4 * width)
    parts = rows * 2
    parts[::2] = rows
    parts[1::2] = [zeros[4 * len(row) :] for row in rows]
    return np.ndarray((len(rows), width), np.int32, bytearray().join(parts))


@dataclass(frozen=True, slots=True)
class Segments:
    """Runs of packed tokens that each attend only within themselves, such as the tiles in a tower."""

    lengths: tuple[int, ...]
    starts: Tensor  # int32 [segments + 1]

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Segments":
        return cls(tuple(lengths), upload(np.array([0, *accumulate(lengths)], "i4"), device))
