"""Top-k and top-p by selection, against a stable sort of the whole vocabulary."""

import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foveal.records import GenerateRequest, Prompt, Sampling
from foveal.services.llm.sampling.device_sampler import PendingSample
from foveal.services.llm.sampling.sampler import sample, shortlist, uniforms
from foveal.services.llm.sampling.truncation import keep_few, keep_top_k, keep_top_p
from foveal.services.llm.sequence import Sequence

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOP_PS = [0, 1e-9, 0.3, 0.95, 1 - 1e-12, 1]


def logits_of(vocabulary):
    """From sharp to flat, with and without ties, and with most tokens ruled out."""
    noise = torch.randn(vocabulary, generator=torch.Generator().manual_seed(0))
    masked = noise.masked_fill(torch.arange(vocabulary) % 400 != 7, -math.inf)
    return torch.stack([30 * noise, 3 * noise, (2 * noise).bfloat16().float(), 0.01 * noise, 0 * noise, masked])


def by_sorting(probs, top_k, top_p):
    descending, order = probs.sort(descending=True, stable=True)
    totals = descending[: top_k or None].cumsum(0, dtype=torch.float64)
    count = len(totals) if top_p == 1 else int((totals < top_p * (totals[-1] if top_k else 1)).sum()) + 1
    kept = order[: min(count, len(totals))]
    return torch.zeros_like(probs).index_copy(0, kept, probs[kept])


def rows_of(count, **sampling):
    requests = (GenerateRequest(Prompt((0,)), sampling=Sampling(seed=seed, **sampling)) for seed in range(count))
    return [(Sequence(request, 9, 16), ()) for request in requests]


@pytest.mark.parametrize("vocabulary", [5000, 40_000])  # Their histograms differ in size.
@pytest.mark.parametrize("top_k", [0, 1, 50, 3000])
def test_both_samplers_keep_and_draw_what_a_sort_would(vocabulary, top_k):
    logits = logits_of(vocabulary)
    probs = logits.softmax(-1)
    for top_p in TOP_PS:
        expected = torch.stack([by_sorting(row, top_k, top_p) for row in probs])
        rows = rows_of(len(probs), top_k=top_k, top_p=top_p)
        totals = expected.cumsum(-1, dtype=torch.float64)
        tokens = (totals <= torch.from_numpy(uniforms(rows))[:, None] * totals[:, -1:]).sum(-1).tolist()
        assert PendingSample(logits.to(DEVICE), rows).read() == sample(logits.clone(), rows) == tokens
        if top_p == 1 - 1e-12:  # There, the order of a sum decides about tokens that are too rare to be drawn.
            continue
        for row, kept in zip(probs.numpy(), expected.numpy(), strict=True):
            if (listed := shortlist(row, Sampling(top_k=top_k, top_p=top_p))) is not None:
                assert np.array_equal(listed, kept.nonzero()[0])
        k, p = (torch.full((len(probs), 1), x, dtype=torch.float64, device=DEVICE) for x in (top_k, top_p))
        if top_k:
            keep_few(actual := probs.to(DEVICE, copy=True), k, p, top_k + 5)
            assert actual.cpu().equal(expected)
        if top_k and top_p == 1:
            keep_top_k(actual := probs.to(DEVICE, copy=True), k)
            assert actual.cpu().equal(expected)
        if not top_k and top_p < 1:
            keep_top_p(actual := probs.to(DEVICE, copy=True), p)
            assert actual.cpu().equal(expected)


@pytest.mark.parametrize("limit", [{"top_k": 50}, {"top_p": 0.95}, {"top_k": 30_000, "top_p": 0.95}])
def test_neither_sampler_sorts_more_than_a_few_tokens_however_flat_they_are(monkeypatch, limit):
    sorted_lengths, sort = [], np.sort

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if "sort" in operation.__name__.replace("searchsorted", "") or "topk" in operation.__name__:
                sorted_lengths.append(result[0].shape[-1])
            return result

    monkeypatch.setattr(np, "sort", lambda values: sorted_lengths.append(len(values)) or sort(values))
    logits = logits_of(40_000)
    rows = rows_of(len(logits), **limit)
    with Watching():
        assert PendingSample(logits.to(DEVICE), rows).read() == sample(logits, rows)
    assert max(sorted_lengths) <= 2048
