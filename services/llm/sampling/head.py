"""The head that turns hidden states into next tokens. `pooling_head.py` turns them into vectors or scores."""

import torch
from torch import Tensor

from foveal.layers.decoder import Decoder
from foveal.services.llm.sampling.device_sampler import PendingSample, SamplingPlan
from foveal.services.llm.sampling.logits import Row
from foveal.services.llm.sampling.sampler import sample
from foveal.services.llm.scheduling.batch import ScheduledBatch


class SamplingHead:
    """In both methods, `hidden` is what `ModelRunner.run` returned for `batch`."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    @torch.inference_mode()
    def sample(self, hidden: Tensor, batch: ScheduledBatch) -> list[int]:
        """A token for each sequence that samples, and one more for each token of its draft."""
        return sample(self._decoder.logits(hidden), _rows(batch))

    @torch.inference_mode()
    def start(self, hidden: Tensor, batch: ScheduledBatch) -> PendingSample:
        """Queue the same work on the device."""
        logits = self._decoder.logits(hidden)
        if batch.chunks:
            return PendingSample(logits, _rows(batch))
        batch.streams.sampling = batch.streams.sampling or SamplingPlan(logits, _rows(batch))
        return PendingSample(logits, batch.streams.sampling)


def _rows(batch: ScheduledBatch) -> list[Row]:
    streams: list[Row] = [(sequence, ()) for sequence in batch.streams.sequences]
    return streams + [(c.sequence, c.draft[:n]) for c in batch.chunks if c.samples for n in range(len(c.draft) + 1)]
