"""Running one batch: from its chunks' tokens and media, through the decoder, to hidden states."""

import torch
from torch import Tensor

from foveal.layers.decoder import Decoder
from foveal.services.llm.execution.executor import ModelExecutor, integers
from foveal.services.llm.execution.inputs import metadata_of, token_ids_of
from foveal.services.llm.execution.tensor_parallel import TensorParallelExecutor
from foveal.services.llm.sampling.device_sampler import next_inputs
from foveal.services.llm.scheduling.batch import Chunk, ScheduledBatch


class ModelRunner:
    def __init__(
        self, decoder: Decoder, executor: ModelExecutor | TensorParallelExecutor, windows: tuple[int, ...]
    ) -> None:
        """`windows` has each cache group's sliding window."""
        self.decoder = decoder
        self.device = decoder.kernels.device
        self._executor = executor
        self._windows = windows
        self.copy_blocks = executor.copy_blocks

    @torch.inference_mode()
    def run(self, batch: ScheduledBatch, sampled: Tensor | None = None) -> Tensor:
        """The hidden states that a head needs: one for each stream, and the last `Chunk.outputs` of each chunk.

        They are taken before the final norm, which the head applies, and are valid until the next call.

        Running a batch again does no harm. In one that was planned a step ahead, a sequence may end in a placeholder,
        which stands for a token in `sampled`.
        """
        metadata = metadata_of(batch, self.decoder.config, self._windows)
        if batch.repeats and sampled is not None:
            x = self.decoder.embed(sampled.clamp(min=0))  # A row that has failed gives token 0.
        else:
            x = self.decoder.embed(next_inputs(token_ids_of(batch), sampled, self.device))
        deep_streams = None
        if any(chunk.sequence.fetches for chunk in batch.chunks):
            deep_streams = self._place_items(x, batch)
        hidden = self._executor(metadata, x, deep_streams)
        if not batch.chunks or sum(metadata.outputs) == len(hidden):
            return hidden
        return hidden[integers(metadata.output_rows(), self.device)]

    def _place_items(self, x: Tensor, batch: ScheduledBatch) -> Tensor | None:
        """Put media embeddings in place of the placeholder tokens' in `x`, and return any DeepStack streams."""
        config = self.decoder.config
        deep_streams = x.new_zeros(config.streams - 1, len(x), config.hidden)
        streams = [x[:, : config.hidden], *deep_streams]
        first = len(batch.ends)
        for chunk in batch.chunks:
            if chunk.sequence.fetches:
                _place_embeddings([stream[first:] for stream in streams], chunk)
            first += chunk.end - chunk.start + len(chunk.draft)
        return deep_streams if len(deep_streams) else None


def _place_embeddings(streams: list[Tensor], chunk: Chunk) -> None:
    for fetch in chunk.sequence.fetches:
        for run in fetch.span.embedded:
            start, end = max(run.offset, chunk.start), min(run.end, chunk.end)
            if start < end:
                first = fetch.span.embeddings_before(start) - fetch.start
                embeddings = fetch.embeddings[first : first + end - start]  # [tokens, streams, hidden]
                for rows, stream in zip(streams, embeddings.unbind(1), strict=True):
                    rows[start - chunk.start : end - chunk.start] = stream
