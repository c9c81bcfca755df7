"""No request is the first to launch a kernel.

Triton's own binder says how each launch would be specialized on a GPU. The launch is recorded, and not run.
"""

import random
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from families.test_on_a_device import CHECKPOINTS, HEADERS
from torch.utils._python_dispatch import TorchDispatchMode

from foveal.families import Family
from foveal.kernels.layout import BLOCK_SIZE
from foveal.kernels.reference import Kernels
from foveal.layers.linear import Linear
from foveal.layers.weights import Weights
from foveal.records import Media
from foveal.resources.footprint import largest_tile, measure_footprint
from foveal.services.encoder import profile
from foveal.services.llm.cache.layout import CacheLayout
from foveal.services.llm.engine import Engine
from foveal.services.llm.execution.executor import BatchMetadata, ExecutorConfig, ModelExecutor
from foveal.services.llm.sampling import device_sampler
from foveal.settings import Settings
from support.decoders import request, tiny_qwen3
from support.needs import need

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


@pytest.fixture
def launches(monkeypatch):
    need(find_spec("triton"), "Triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction, create_function_from_signature

    from foveal.kernels.triton import flash

    seen = set()

    @cache
    def binder(function):
        compiled = JITFunction(function.fn, **function.kwargs)
        return create_function_from_signature(
            compiled.signature, compiled.params, make_backend(GPUTarget("cuda", 90, 32))
        )

    def launch(function, *args, grid, warmup, **kwargs):
        _, specialization, options = binder(function)(*args, **kwargs)
        seen.add((function.fn.__name__, str(specialization), str(options)))

    def flash_paged(q, *_):
        seen.add(("flash_paged",))
        return q.new_empty(q.shape)

    def flash_varlen(q, k, v, segments, scale):
        seen.add(("flash_varlen", len(set(segments.lengths)) > 1))
        return q.new_empty(q.shape)

    monkeypatch.setattr(InterpretedFunction, "run", launch)
    monkeypatch.setattr(flash, "paged_attention", flash_paged)
    monkeypatch.setattr(flash, "varlen_attention", flash_varlen)
    monkeypatch.setattr(Kernels, "queued", True)
    return seen


def gpu_kernels(has_flash):
    from foveal.kernels.triton import TritonKernels
    from foveal.kernels.triton.tiles import Gpu

    kernels = TritonKernels(torch.device("meta"), torch.bfloat16)
    kernels.gpu = Gpu(90, processors=132)
    kernels.flash = has_flash
    return kernels


@pytest.mark.parametrize("has_flash", [True, False])
@pytest.mark.parametrize("window", [True, False])
def test_no_batch_launches_a_kernel_that_the_warm_up_did_not(launches, tmp_path, has_flash, window):
    checkpoint = tiny_qwen3(tmp_path, use_sliding_window=window, intermediate_size=100)
    kernels = gpu_kernels(has_flash)
    decoder = Family.of(checkpoint).decoder(Weights.of(checkpoint, kernels))
    decoder.config = replace(decoder.config, streams=2)
    for linear in decoder.layers[0].linears:
        down, up = torch.zeros(6, linear.matrix.inputs), torch.zeros(linear.matrix.outputs, 6)
        linear.adapters["mine"] = (Linear(kernels, down), Linear(kernels, up))
    layout = CacheLayout.of(decoder.cache_specs, decoder.config.context)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "foveal.services.llm.execution.warmup.PendingSample", lambda *_: None
        )  # Meta tensors cannot be downloaded.
        passes = ModelExecutor(decoder, ExecutorConfig(layout, 512, 2048, warm_up=True))
    warmed = set(launches)
    launches.clear()

    rng = random.Random(0)
    for _ in range(60):
        queries = rng.choices([2, 5, 16, 17, 64, 255, 256, 600], k=rng.randrange(3))
        queries += [1] * rng.choice([0, 0, 1, 15, 16, 200] if queries else [1, 2, 16, 200])
        contexts = [length + rng.choice([0, 0, 15, 700]) for length in queries]
        tables = [list(range(-(-context // BLOCK_SIZE))) for context in contexts]
        tokens = sum(queries)
        horizons = [1] * tokens if rng.random() < 0.3 else None
        adapter_rows = {"mine": list(range(rng.randint(1, tokens)))} if rng.random() < 0.3 else {}
        streams = decoder.norm.new_zeros(2, tokens, decoder.config.hidden)
        shape = BatchMetadata([0] * tokens, queries, contexts, [tables] * len(layout.windows), horizons, adapter_rows)
        hidden = passes(shape, streams[0], streams[1:] if rng.random() < 0.3 else None)
        decoder.logits(hidden[: len(queries)])
    assert not launches - warmed
    attention = {"tiled_attention", "split_attention", "merge_splits", *["flash_paged"] * has_flash}
    assert attention <= {name for name, *_ in launches}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_no_tile_launches_a_kernel_that_the_warm_up_did_not(launches, monkeypatch, request, tmp_path, name):
    make = CHECKPOINTS[name]
    family = Family.of(make(tmp_path) if make else request.getfixturevalue("tiny_vlm"))
    prompter = family.prompter()
    settings = Settings("", encoder_batch_tokens=64)
    kernels = gpu_kernels(has_flash=True)
    tower = family.tower(Weights.of(family.checkpoint, kernels))
    footprint = measure_footprint(family.checkpoint, kernels, settings)
    assert footprint.costs.keys() == prompter.placeholders.keys()
    monkeypatch.setattr(profile, "measure_footprint", lambda *_: footprint)
    monkeypatch.setattr(profile, "memory_budget", lambda *_: footprint.activations)
    limits = profile.profile_tower(tower, prompter, kernels, settings, b"")
    assert limits.batch_tokens == 64
    warmed = set(launches)
    launches.clear()

    tiles = []
    for modality in prompter.placeholders:
        for header in HEADERS[modality]:
            tiles.append(largest_tile(tower, prompter, Media(modality), header, settings))
            limits.check(Media(modality), tiles[-1:])
            tower.forward(tiles[-1:])
    tower.forward(tiles * 3)
    assert launches
    assert not launches - warmed


class Operations(TorchDispatchMode):
    """Records PyTorch's kernels, of which there is one for each operation and dtype."""

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.seen.add((func, *(arg.dtype for arg in args if torch.is_tensor(arg))))
        return func(*args, **kwargs or {})


def test_no_sampling_option_launches_a_kernel_that_the_warm_up_did_not(monkeypatch, tmp_path):
    seen = set()

    def recorded(*arguments, start=device_sampler.PendingSample.__init__):
        with Operations(seen):
            return start(*arguments)

    monkeypatch.setattr(device_sampler.PendingSample, "__init__", recorded)
    monkeypatch.setattr(Kernels, "queued", True)
    engine = Engine(tiny_qwen3(tmp_path, vocab_size=2000), Settings("", dtype="bfloat16", kv_cache_mb=1), fetch=None)
    warmed = set(seen)
    seen.clear()

    class EvenTokens:
        complete = False
        consume = id

        def allowed(self, *_):
            return np.arange(2000) % 2 == 0

    options = [
        {}, {"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.2}, {"repetition_penalty": 1.2}, {"presence_penalty": 1},
        {"frequency_penalty": 1}, {"logit_bias": {3: 2}}, {"logit_bias": dict.fromkeys(range(1500), 1)},
        {"logprobs": 0}, {"logprobs": 20}, {"min_tokens": 3, "stop_token_ids": (1, 2)}, {"n": 3}, None,
        {"top_k": 1500},
    ]  # fmt: skip
    for temperature in (0, 0.7):
        for together in (*([each] for each in options), options):
            for each in together:
                sequence = engine.prepare(request((1, 2, 3), temperature=temperature, max_tokens=3, **each or {}))
                sequence.matcher = EvenTokens() if each is None else None
                engine.scheduler.add(sequence)
            while (outputs := engine.step()) is not None:
                assert not any(isinstance(output, Exception) for _, output in outputs)
    assert len(seen) > 20
    assert not seen - warmed
