"""Running the decoder's layers over their cache. Under tensor parallelism, every rank runs the same batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, compress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.kernels.layout import BLOCK_SIZE, AttentionMetadata, BlockTables
from foveal.kernels.transfer import upload
from foveal.layers.decoder import Batch, Decoder
from foveal.services.llm.cache.layout import CacheLayout
from foveal.services.llm.cache.tensors import allocate_tensors, layer_caches
from foveal.services.llm.execution.graphs import GraphRunner
from foveal.services.llm.execution.warmup import warm_up


@dataclass(frozen=True, slots=True)
class ExecutorConfig:
    layout: CacheLayout
    blocks: int
    step_tokens: int
    graph_rows: int = 0  # The sequences in the largest decode step that is captured as a CUDA graph.
    context: int = 0  # The longest sequence that such a graph can hold.
    warm_up: bool = False  # Whether to run every path once, so that no request waits for kernels to compile.
    state_slots: int = 0
    samples: bool = True  # False for a model that is pooled, whose sampler needs no warming up.


@dataclass(frozen=True, slots=True)
class BatchMetadata:
    """A batch on the host, which can be sent to another process. `Batch` and `AttentionMetadata` explain it."""

    positions: list[int] | NDArray[np.int64]
    queries: list[int]
    contexts: list[int]
    tables: Sequence[BlockTables]  # For each cache group.
    horizons: list[int] | None = None
    adapter_rows: dict[str, list[int]] = field(default_factory=dict)
    state_reads: Sequence[int] = ()  # With recurrent layers, as in `AttentionMetadata.for_states`.
    state_writes: dict[int, int] = field(default_factory=dict)
    outputs: Sequence[int] = ()  # For each sequence, how many of its last hidden states are needed. Empty means all.
    run_starts: list[int] | None = None

    def output_rows(self) -> list[int]:
        """The rows whose hidden states are needed."""
        ends = zip(accumulate(self.queries), self.outputs, strict=True)
        return [row for end, count in ends for row in range(end - count, end)]

    def of_outputs(self, axes: int) -> tuple[list[int], "BatchMetadata"]:
        """`output_rows`, and a batch of those alone, for layers that write nothing."""
        rows = self.output_rows()
        new_rows = {row: index for index, row in enumerate(rows)}
        adapters = {name: [new_rows[x] for x in own if x in new_rows] for name, own in self.adapter_rows.items()}
        return rows, BatchMetadata(
            [position for row in rows for position in self.positions[row * axes : (row + 1) * axes]],
            list(filter(None, self.outputs)),
            list(compress(self.contexts, self.outputs)),
            [list(compress(tables, self.outputs)) for tables in self.tables],
            self.horizons and [self.horizons[row] for row in rows],
            {name: own for name, own in adapters.items() if own},
            run_starts=self.run_starts and [self.run_starts[row] for row in rows],
        )


class ModelExecutor:
    """Owns the cache's tensors, and the recorded pass or the CUDA graphs over them."""

    @torch.inference_mode()
    def __init__(self, decoder: Decoder, config: ExecutorConfig) -> None:
        self._device = decoder.kernels.device
        self._axes = decoder.config.axes
        self._skips_rows = decoder.skips_rows
        self._null_block = config.blocks if config.layout.null_blocks else None
        self._kernels = decoder.kernels
        groups = config.layout.groups
        self._scales = config.layout.scales
        self._tensors = allocate_tensors(config.layout, decoder.kernels, config.blocks)
        caches = layer_caches(config.layout, decoder.kernels, self._tensors, config.state_slots)
        self._forward = decoder.recorded(caches, config.step_tokens, groups)
        if config.warm_up:
            warm_up(decoder, caches, config.layout, config.step_tokens, config.samples)
        if config.graph_rows:
            table_width = -(-config.context // BLOCK_SIZE)
            self._forward = GraphRunner(self._forward, decoder, config.graph_rows, groups, table_width)

    def __call__(self, metadata: BatchMetadata, x: Tensor, deep_streams: Tensor | None) -> Tensor:
        """From embeddings to hidden states, which are valid until the next call.

        The result has a row for every token, or only the rows that `metadata.outputs` asks for.
        """
        batch = self._batch(metadata, deep_streams)
        if self._skips_rows and metadata.outputs and sum(metadata.outputs) < len(x):
            rows, outputs = metadata.of_outputs(self._axes)
            batch = replace(batch, outputs=(integers(rows, self._device), self._batch(outputs) if rows else batch))
        return self._forward(x, batch)

    def _batch(self, metadata: BatchMetadata, deep_streams: Tensor | None = None) -> Batch:
        attention = AttentionMetadata.for_groups(
            metadata.queries, metadata.contexts, metadata.tables, self._device, metadata.horizons, self._null_block,
            self._scales, metadata.run_starts,
        )  # fmt: skip
        if metadata.state_reads:
            attention += (attention[0].for_states(metadata.state_reads, metadata.state_writes),)
        adapter_rows = {name: integers(rows, self._device) for name, rows in metadata.adapter_rows.items()}
        positions = integers(metadata.positions, self._device, self._axes)
        return Batch(positions, attention, deep_streams, adapter_rows)

    @torch.inference_mode()
    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        """Copy each (source, target) block, whichever group it belongs to."""
        for source, target in copies:
            for tensor in self._tensors:
                self._kernels.copy_block(tensor, source, target)


def integers(values: Sequence[int] | NDArray[np.int64], device: torch.device, *columns: int) -> Tensor:
    return upload(np.asarray(values, np.int64).reshape(-1, *columns), device)
