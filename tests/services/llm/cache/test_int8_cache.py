"""Whole engines with --kv-cache-dtype int8."""

from functools import partial

import pytest
import torch

from foveal.kernels.quantization.weight import dense
from foveal.kernels.reference import Kernels
from foveal.services.llm.engine import Engine
from foveal.settings import MIB, Settings
from support.backends import GPU, build
from support.decoders import answers, request, responses, tiny_qwen3
from support.gemma4 import UNIFIED, tiny_gemma4

PROMPTS = [tuple(range(60, 60 + length)) for length in (1, 17, 70)]


def start(checkpoint, **settings):
    defaults = {"device": "cpu", "dtype": "float32", "kv_cache_mb": 1, "max_model_len": 256, "max_num_seqs": 4}
    return Engine(checkpoint, Settings("", **defaults | settings), fetch=None)


def logprobs(engine, prompts=PROMPTS, tokens=6):
    """Those of one forced token, so that all engines follow one path."""
    requests = [request(prompt, max_tokens=tokens, logprobs=0, logit_bias={99: 100}) for prompt in prompts]
    outputs = responses(engine, requests)
    return torch.tensor([place.chosen.logprob for each in outputs for output in each for place in output.logprobs])


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("make", [tiny_qwen3, partial(tiny_gemma4, name=UNIFIED)], ids=["qwen3", "gemma4"])
def test_it_holds_more_tokens_in_the_same_memory_and_changes_little(tmp_path, make, kernels):
    checkpoint = make(tmp_path)
    exact, rounded = (start(checkpoint, kernels=kernels, kv_cache_dtype=name) for name in ("auto", "int8"))
    assert rounded.counters()["kv_tokens"] > 2.6 * exact.counters()["kv_tokens"]
    caches = rounded.runner._executor._tensors
    assert 0.99 * MIB < sum(x.nbytes for cache in caches for x in (cache.keys, cache.values, cache.scales)) <= MIB
    assert 0 < (logprobs(rounded) - logprobs(exact)).abs().mean() < 0.05
    requests = [request(prompt) for prompt in PROMPTS]
    assert answers(rounded, requests) == answers(start(checkpoint, kernels=kernels, kv_cache_dtype="int8"), requests)
    assert rounded.counters()["cached_tokens"]


@pytest.mark.parametrize("quantization", [pytest.param("int4", marks=[] if GPU else pytest.mark.exhaustive)])
def test_triton_with_quantized_weights_agrees_with_the_reference(tmp_path, monkeypatch, quantization):
    """The second start takes the weights from the cache on disk."""
    checkpoint = tiny_qwen3(tmp_path / "model")
    triton = build("triton", torch.float32)
    reference = Kernels(torch.device("cpu"), torch.float32)
    reference.quantization = triton.quantization = quantization
    reference.quantize = lambda weight, bits=8: dense(triton.quantize(weight, bits)).cpu()
    found = []
    for kernels, cache_dir in ((reference, None), *[(triton, str(tmp_path / "cache"))] * 2):
        monkeypatch.setattr("foveal.services.llm.execution.loading.choose_kernels", lambda *_, own=kernels: own)
        found.append(logprobs(start(checkpoint, kv_cache_dtype="int8", cache_dir=cache_dir), PROMPTS[1:2], 2))
    assert torch.equal(found[1], found[2])
    torch.testing.assert_close(found[1], found[0], atol=5e-3, rtol=0)  # A key may round the other way.
