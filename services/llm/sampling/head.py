"""The head that turns hidden states into next tokens. Another kind of output, such as embeddings, is another head."""

import torch
from torch import Tensor

from foveal.layers.decoder import Decoder
from foveal.services.llm.sampling.device_sampler import PendingSample
from foveal.services.llm.sampling.logits import Row
from foveal.services.llm.sampling.sampler import sample
from foveal.services.llm.scheduling.scheduler import Chunk


class SamplingHead:
    """In both methods, `hidden` is what `ModelRunner.run` returned for `chunks`."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    @torch.inference_mode()
    def sample(self, hidden: Tensor, chunks: list[Chunk]) -> list[int]:
        """A token for each chunk that samples, and one more for each token of its draft."""
        return sample(self._decoder.logits(hidden), _rows(chunks))

    @torch.inference_mode()
    def start(self, hidden: Tensor, chunks: list[Chunk]) -> PendingSample:
        """Queue the same work on the device."""
        return PendingSample(self._decoder.logits(hidden), _rows(chunks))


def _rows(chunks: list[Chunk]) -> list[Row]:
    rows: list[Row] = []
    for chunk in chunks:
        if chunk.samples:
            rows.append((chunk.sequence, ()))
            if chunk.draft:
                rows += [(chunk.sequence, chunk.draft[: count + 1]) for count in range(len(chunk.draft))]
    return rows
