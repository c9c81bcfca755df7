"""Running one batch: from its chunks' tokens and media, through the decoder, to hidden states."""

from array import array
from collections import defaultdict
from itertools import accumulate, chain, filterfalse, takewhile
from operator import attrgetter

import torch
from torch import Tensor

from foveal.layers.decoder import Decoder
from foveal.services.llm.execution.executor import BatchMetadata, ModelExecutor, integers
from foveal.services.llm.execution.tensor_parallel import TensorParallelExecutor
from foveal.services.llm.sampling.device_sampler import next_inputs
from foveal.services.llm.scheduling.scheduler import Chunk

_decodes = attrgetter("decodes")


class ModelRunner:
    def __init__(self, decoder: Decoder, executor: ModelExecutor | TensorParallelExecutor) -> None:
        self.decoder = decoder
        self.device = decoder.kernels.device
        self._executor = executor
        self.copy_blocks = executor.copy_blocks

    @torch.inference_mode()
    def run(self, chunks: list[Chunk], sampled: Tensor | None = None) -> Tensor:
        """The hidden states that a head needs: the last of each chunk that samples, and those of its draft.

        They are taken before the final norm, which `Decoder.logits` applies.

        Running a chunk again does no harm. Chunks that were planned a step ahead may end in placeholders, which stand
        for tokens in `sampled`. The inputs are gathered in Python lists, because the pass over the weights has pushed
        PyTorch's code out of the CPU's cache, which makes each tensor operation here slow.
        """
        token_ids, metadata = self._gather(chunks)
        x = self.decoder.embed(next_inputs(token_ids, sampled, self.device))
        deep_streams = None
        if any(chunk.sequence.fetches for chunk in filterfalse(_decodes, chunks)):
            deep_streams = self._place_items(x, chunks, metadata.queries)
        hidden = self._executor(metadata, x, deep_streams)
        if sum(metadata.outputs) == len(hidden):
            return hidden
        return hidden[integers(metadata.output_rows(), self.device)]

    def _gather(self, chunks: list[Chunk]) -> "tuple[array[int], BatchMetadata]":
        """The batch's token ids and its metadata. Most chunks decode, so those at its start take a shorter way."""
        config = self.decoder.config
        streams = [chunk.sequence for chunk in takewhile(_decodes, chunks)]
        token_ids = array("q", [sequence.token_ids[-1] for sequence in streams])
        positions = [sequence.computed + sequence.shared.decode_offset for sequence in streams]
        if config.axes > 1:
            positions = list(chain.from_iterable(zip(*[positions] * config.axes, strict=True)))
        queries = [1] * len(streams)
        contexts = [sequence.computed + 1 for sequence in streams]
        outputs = [1] * len(streams)
        adapter_rows: dict[str, list[int]] = defaultdict(list)
        for row, sequence in enumerate(streams):
            if sequence.request.adapter:
                adapter_rows[sequence.request.adapter].append(row)

        bidirectional = False
        for chunk in chunks[len(streams) :]:
            sequence = chunk.sequence
            end = chunk.end + len(chunk.draft)
            first_row = len(token_ids)
            token_ids += sequence.token_ids[chunk.start : chunk.end]
            token_ids.extend(chunk.draft)
            positions += sequence.positions(chunk.start, end, config.axes)
            queries.append(end - chunk.start)
            contexts.append(end)
            outputs.append(1 + len(chunk.draft) if chunk.samples else 0)
            bidirectional |= bool(sequence.bidirectional_runs) and chunk.start < sequence.bidirectional_runs[-1].end
            if sequence.request.adapter:
                adapter_rows[sequence.request.adapter] += range(first_row, len(token_ids))

        horizons = run_starts = None
        if bidirectional:
            ranges = [(chunk.sequence, chunk.start, end) for chunk, end in zip(chunks, contexts, strict=True)]
            horizons = [horizon for sequence, start, end in ranges for horizon in sequence.horizons(start, end)]
            if not config.window_in_runs:
                run_starts = [first for sequence, start, end in ranges for first in sequence.run_starts(start, end)]
        groups = range(len(chunks[0].sequence.block_tables))
        tables = [[chunk.sequence.block_tables[group] for chunk in chunks] for group in groups]
        states = _state_slots(chunks)
        return token_ids, BatchMetadata(
            positions, queries, contexts, tables, horizons, adapter_rows, *states, outputs, run_starts
        )

    def _place_items(self, x: Tensor, chunks: list[Chunk], lengths: list[int]) -> Tensor | None:
        """Put media embeddings in place of the placeholder tokens' in `x`, and return any DeepStack streams."""
        config = self.decoder.config
        deep_streams = x.new_zeros(config.streams - 1, len(x), config.hidden)
        streams = [x[:, : config.hidden], *deep_streams]
        for chunk, first in zip(chunks, accumulate(lengths, initial=0), strict=False):
            if chunk.sequence.fetches:
                _place_embeddings([stream[first:] for stream in streams], chunk)
        return deep_streams if len(deep_streams) else None


def _state_slots(chunks: list[Chunk]) -> tuple[list[int], dict[int, int]]:
    """The slots of recurrent state that each chunk reads, and those that each row writes. Most models have none."""
    if not chunks[0].sequence.states:
        return [], {}
    writes = {}
    first_row = 0
    for chunk in chunks:
        end = chunk.end + len(chunk.draft)
        for position, slot in chunk.sequence.states.items():
            if chunk.start < position <= end:
                writes[first_row + position - chunk.start - 1] = slot
        first_row += end - chunk.start
    return [chunk.sequence.states[chunk.start] if chunk.start else -1 for chunk in chunks], writes


def _place_embeddings(streams: list[Tensor], chunk: Chunk) -> None:
    for fetch in chunk.sequence.fetches:
        for run in fetch.span.embedded:
            start, end = max(run.offset, chunk.start), min(run.end, chunk.end)
            if start < end:
                first = fetch.span.embeddings_before(start) - fetch.start
                embeddings = fetch.embeddings[first : first + end - start]  # [tokens, streams, hidden]
                for rows, stream in zip(streams, embeddings.unbind(1), strict=True):
                    rows[start - chunk.start : end - chunk.start] = stream
