"""From a scheduled batch to the token ids and the metadata of its forward pass."""

from array import array
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from foveal.kernels.layout import BLOCK_SIZE, BlockTables, padded_tables
from foveal.layers.decoder import DecoderConfig
from foveal.services.llm.execution.executor import BatchMetadata
from foveal.services.llm.scheduling.batch import ScheduledBatch
from foveal.services.llm.sequence import Sequence


class StreamInputs:
    """What stays the same about a step's streams from one step to the next. It is kept in `Streams.inputs`."""

    def __init__(self, streams: list[Sequence], windows: tuple[int, ...]) -> None:
        self.tables = [[sequence.block_tables[group] for sequence in streams] for group in range(len(windows))]
        self.adapter_rows = defaultdict[str, list[int]](list)
        for row, sequence in enumerate(streams):
            if sequence.request.adapter:
                self.adapter_rows[sequence.request.adapter].append(row)
        self._offsets = np.array([sequence.shared.decode_offset for sequence in streams], np.int64)
        self._windows = windows
        self._matrices: dict[int, NDArray[np.int32]] = {}  # By group.
        self._last_blocks: NDArray[np.int64] | None = None  # Each stream's, when the matrices were last updated.

    def positions(self, indices: NDArray[np.int64], axes: int) -> NDArray[np.int64]:
        """The rotary positions of the token at an index of each stream: [streams, axes], row-major."""
        return (indices + self._offsets).repeat(axes)

    def matrices(self, indices: NDArray[np.int64]) -> list[BlockTables]:
        """Each group's block tables. Only the rows of streams that have entered a new block are copied again.

        A sliding window also edits the earlier entries of a table, so its group keeps no matrix.
        """
        last_blocks = indices // BLOCK_SIZE
        grown = [] if self._last_blocks is None else (last_blocks != self._last_blocks).nonzero()[0].tolist()
        self._last_blocks = last_blocks
        for group, tables in enumerate(self.tables):
            if self._windows[group]:
                continue
            matrix = self._matrices.get(group)
            if matrix is None or max([len(tables[row]) for row in grown], default=0) > matrix.shape[1]:
                self._matrices[group] = padded_tables(tables)
                continue
            entries = matrix.reshape(-1).data  # A memoryview takes a short slice several times faster than NumPy does.
            width = matrix.shape[1]
            for row in grown:
                entries[row * width : row * width + len(tables[row])] = tables[row]
        return [self._matrices.get(group, tables) for group, tables in enumerate(self.tables)]


def token_ids_of(batch: ScheduledBatch) -> "array[int]":
    token_ids = array("q", [sequence.token_ids[-1] for sequence in batch.streams.sequences])
    for chunk in batch.chunks:
        token_ids += chunk.sequence.token_ids[chunk.start : chunk.end]
        token_ids.extend(chunk.draft)
    return token_ids


def metadata_of(batch: ScheduledBatch, config: DecoderConfig, windows: tuple[int, ...]) -> BatchMetadata:
    """`windows` has each cache group's sliding window.

    Chunks are gathered in Python lists, because on a CPU the pass over the weights has pushed PyTorch's code out of
    the cache, which makes each tensor operation here slow.
    """
    streams = batch.streams
    inputs = streams.inputs = streams.inputs or StreamInputs(streams.sequences, windows)
    indices = np.array(batch.ends, np.int64) - 1
    queries = [1] * len(batch.ends)
    states = _state_slots(batch)
    if not batch.chunks:
        decode = inputs.positions(indices, config.axes), queries, batch.ends, inputs.matrices(indices)
        return BatchMetadata(*decode, None, inputs.adapter_rows, *states, outputs=queries)

    positions = inputs.positions(indices, config.axes).tolist()
    contexts = batch.ends.copy()
    outputs = queries.copy()
    adapter_rows = {name: rows.copy() for name, rows in inputs.adapter_rows.items()}
    bidirectional = False
    for chunk in batch.chunks:
        sequence = chunk.sequence
        end = chunk.end + len(chunk.draft)
        first_row = len(positions) // config.axes
        positions += sequence.positions(chunk.start, end, config.axes)
        queries.append(end - chunk.start)
        contexts.append(end)
        outputs.append(chunk.outputs)
        bidirectional |= bool(sequence.bidirectional_runs) and chunk.start < sequence.bidirectional_runs[-1].end
        if sequence.request.adapter:
            adapter_rows.setdefault(sequence.request.adapter, []).extend(range(first_row, first_row + queries[-1]))
    horizons = run_starts = None
    if bidirectional:
        ranges = [(chunk.sequence, chunk.start, chunk.end + len(chunk.draft)) for chunk in batch.chunks]
        horizons = batch.ends + [each for sequence, *edges in ranges for each in sequence.horizons(*edges)]
        if not config.window_in_runs:
            run_starts = indices.tolist() + [each for s, *edges in ranges for each in s.run_starts(*edges)]
    tables = [own + [c.sequence.block_tables[group] for c in batch.chunks] for group, own in enumerate(inputs.tables)]
    return BatchMetadata(positions, queries, contexts, tables, horizons, adapter_rows, *states, outputs, run_starts)


def _state_slots(batch: ScheduledBatch) -> tuple[list[int], dict[int, int]]:
    """The slots of recurrent state that each sequence reads, and those that each row writes. Most models have none."""
    streams = batch.streams.sequences
    if not (streams[0] if streams else batch.chunks[0].sequence).states:
        return [], {}
    reads = [sequence.states[sequence.computed] for sequence in streams]
    writes = {row: sequence.states[sequence.computed + 1] for row, sequence in enumerate(streams)}
    first_row = len(streams)
    for chunk in batch.chunks:
        end = chunk.end + len(chunk.draft)
        reads.append(chunk.sequence.states[chunk.start] if chunk.start else -1)
        for position, slot in chunk.sequence.states.items():
            if chunk.start < position <= end:
                writes[first_row + position - chunk.start - 1] = slot
        first_row += end - chunk.start
    return reads, writes
