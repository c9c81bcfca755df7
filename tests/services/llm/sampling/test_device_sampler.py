"""Sampling on the device against sampling on the host, which its own tests hold to transformers."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foveal.records import GenerateRequest, Prompt, Sampling
from foveal.services.encoder.profile import PeakMemory
from foveal.services.llm.sampling.device_sampler import FAILED, PendingSample, bytes_per_vocabulary_entry
from foveal.services.llm.sampling.sampler import sample
from foveal.services.llm.sequence import Sequence

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WORDS = 700
CHOICES = {
    "temperature": [0, 0.5, 1, 2],
    "top_k": [0, 0, 1, 20, 5000],
    "top_p": [1, 1, 0, 0.5, 0.95],
    "min_p": [0, 0, 0.05, 1],
    "repetition_penalty": [1, 1, 1.7],
    "presence_penalty": [0, 0, -1.5],
    "frequency_penalty": [0, 0, 0.8],
    "logit_bias": [{}, {}, {3: 5, 699: -100}],
    "min_tokens": [0, 4, 50],
    "logprobs": [None, 0, 5],
}
EVERYTHING = {name: values[-1] for name, values in CHOICES.items()}


def row(seed, **fixed):
    luck = random.Random(seed)
    fields = {name: luck.choice(values) for name, values in CHOICES.items()} | fixed
    sampling = Sampling(seed=seed, stop_token_ids=(*range(0, WORDS, 3), 9999), **fields)
    prompt, answer = luck.choices(range(WORDS), k=200), luck.choices(range(12), k=luck.randint(1, 8))
    sequence = Sequence(GenerateRequest(Prompt(tuple(prompt)), sampling=sampling), 100, 16, choice=seed % 3)
    sequence.token_ids.extend(answer)
    if seed % 5 == 0:
        sequence.matcher = SimpleNamespace(allowed=lambda stops, early: np.arange(9004) % (2 + early) == 1)
    return sequence, ()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_row_gets_the_hosts_token_and_log_probabilities(dtype):
    logits = torch.randn(300, WORDS, generator=torch.Generator().manual_seed(0)) * 2
    logits[:, :12] += 3  # Those that the penalties fall on.
    logits = logits.to(dtype)
    ours, theirs = ([row(seed) for seed in range(300)] for _ in range(2))
    assert PendingSample(logits.to(DEVICE), ours).read() == sample(logits.clone(), theirs)
    for (actual, _), (expected, _) in zip(ours, theirs, strict=True):
        values = [[x.logprob for each in s.logprobs for x in (each.chosen, *each.top)] for s in (actual, expected)]
        assert values[0] == pytest.approx(values[1], abs=1e-5)
        assert [each.rank for each in actual.logprobs] == [each.rank for each in expected.logprobs]


@pytest.mark.parametrize("limit", [{"top_k": 3}, {"top_p": 0.7}])
def test_of_tokens_that_tie_for_the_last_place_the_first_stay(limit):
    requests = [GenerateRequest(Prompt((0,)), sampling=Sampling(seed=seed, **limit)) for seed in range(60)]
    logits = torch.tensor([0.2, 0.2, 0.2, 0.4], device=DEVICE).log().repeat(60, 1)
    assert set(PendingSample(logits, [(Sequence(each, 9, 16), ()) for each in requests]).read()) == {0, 1, 3}


@pytest.mark.parametrize("limit", [{}, {"top_k": 2}, {"top_p": 0.5}, {"min_p": 0.1}])
def test_no_token_is_drawn_from_logits_that_are_not_finite(limit):
    sequence = Sequence(GenerateRequest(Prompt((0,)), sampling=Sampling(logprobs=1, **limit)), 9, 16)
    assert PendingSample(torch.tensor([[1, torch.nan, 2]], device=DEVICE), [(sequence, ())]).read() == [FAILED]


@pytest.mark.parametrize("top_k", [0, 20, 5000])
def test_no_value_is_read_from_the_device_and_more_rows_take_no_more_operations(monkeypatch, top_k):
    """A meta tensor has no values, so whatever would wait for one raises."""

    class Counting(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.operations += 1
            return operation(*args, **kwargs or {})

    monkeypatch.setattr("foveal.services.llm.sampling.device_sampler.Download", lambda *_: None)

    def operations(count):
        rows = [row(seed, **EVERYTHING | {"top_k": top_k}) for seed in range(count)]
        with Counting() as counting:
            assert PendingSample(torch.empty(count, 9000, device="meta"), rows).tokens.shape == (count,)
        return counting.operations

    assert operations(2) == operations(64)


@pytest.mark.parametrize("count", [2, 70, 256])
def test_sampling_stays_within_the_memory_that_is_set_aside(count):
    def peak(**truncation):
        rows = [row(5 * seed + 1, **EVERYTHING | truncation) for seed in range(count)]
        logits = torch.randn(count, words, dtype=torch.bfloat16)
        with PeakMemory() as memory:
            PendingSample(logits, rows)
        return memory.peak / (bytes_per_vocabulary_entry(count) * words)

    words = 2**15 + 1  # Histograms are at their largest beside the vocabulary.
    assert 0.5 < max(peak(), peak(top_k=0), peak(top_k=20), peak(top_k=0, top_p=1)) < 1
