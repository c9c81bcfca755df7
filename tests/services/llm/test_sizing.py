from dataclasses import replace
from types import SimpleNamespace as Namespace

import pytest
import torch

from foveal.errors import StartupError
from foveal.families.worst_case import WorstItem
from foveal.kernels.reference import Kernels
from foveal.layers.cache_spec import KVCacheSpec
from foveal.layers.decoder import DecoderConfig
from foveal.records import GenerateRequest, Media, Modality, Prompt, Sampling
from foveal.resources.memory import PeakMemory
from foveal.services.llm import sizing
from foveal.services.llm.engine import Engine
from foveal.services.llm.execution.executor import ExecutorConfig, ModelExecutor
from foveal.services.llm.execution.model_runner import ModelRunner
from foveal.services.llm.scheduling.batch import ScheduledBatch
from foveal.settings import MIB, Settings

WORST_IMAGE = 17 * 16


def start(checkpoint, **settings):
    return Engine(checkpoint, Settings("", device="cpu", dtype="float32", **settings), fetch=None)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({}, None),
        ({"max_model_len": 1000, "limit_mm_per_prompt": {"image": 3}}, None),
        ({"max_model_len": 1000, "limit_mm_per_prompt": {"image": 4}}, f"4 image(s) take {4 * WORST_IMAGE} tokens"),
        ({"max_model_len": 200}, f"1 image(s) take {WORST_IMAGE} tokens"),
        ({"max_model_len": 200, "limit_mm_per_prompt": {"image": 0}}, None),
        ({"max_model_len": 200, "mm_processor_kwargs": {"do_image_splitting": False}}, None),
    ],
)
def test_a_worst_case_past_the_context_is_a_warning_with_the_flags(tiny_vlm, caplog, settings, warning):
    start(tiny_vlm, **settings)
    if warning:
        assert all(text in caplog.text for text in (warning, "--max-model-len", "--limit-mm-per-prompt"))
    else:
        assert "At their largest" not in caplog.text


def test_the_cache_leaves_room_for_the_worst_prompts_embeddings(tiny_vlm, monkeypatch):
    monkeypatch.setattr("foveal.services.llm.engine.memory_budget", lambda *_: 20 * MIB)
    settings = {"max_num_seqs": 1, "kernels": "reference"}
    blocks = [start(tiny_vlm, limit_mm_per_prompt={"image": n}, **settings).scheduler.pool.size for n in (0, 16)]
    embedding_bytes, block_bytes = 48 * 4, 2 * 2 * 2 * 12 * 4 * 16
    assert blocks[0] - blocks[1] == 16 * WORST_IMAGE * embedding_bytes // block_bytes


def test_the_cache_takes_what_was_asked_for_with_its_padding(tiny_vlm):
    engine = start(tiny_vlm, kv_cache_mb=3)
    config = engine.decoder.config
    cache = engine.kernels.allocate_kv(engine.scheduler.pool.size, config.kv_heads, config.head_dim)
    assert config.layers * (cache.keys.nbytes + cache.values.nbytes) == 3 * MIB


@pytest.mark.parametrize("gib", [3, 10, 60])
def test_a_very_long_context_is_cut_so_that_its_cache_and_its_embeddings_both_fit(gib, monkeypatch):
    """In the shape of an 8B model with deep streams, whose whole context would take 36 GiB, and 8 of embeddings."""
    config = DecoderConfig(36, 4096, 32, 8, 128, "silu", 1e-6, {}, 262_144, streams=4)
    layers = {"cache_specs": [KVCacheSpec(8, 128)] * 36, "activation_width": 6144 + 4096 + 24576 + 4096}
    kernels = Kernels(torch.device("cuda"), torch.bfloat16)
    decoder = Namespace(config=config, kernels=kernels, vocabulary=151_936, pooler=None, **layers)
    monkeypatch.setattr(sizing, "device_memory", lambda _: (gib * 2**30, 80 * 2**30))
    worst = [WorstItem(Media(Modality.IMAGE), 16_384, 16_384, 256)]
    limits, context = sizing.size_engine(decoder, worst, gib * 2**30, Settings(""))
    assert context == min(262_144, limits.blocks * 16)
    used = limits.blocks * 16 * 147_456 + context * 32_768 + sizing._step_bytes(decoder, 8192, Settings(""))
    assert 0.99 < used / (gib * 2**30) <= 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_logits_of_drafts_stay_within_what_was_set_aside(tiny_vlm, dtype, monkeypatch):
    settings = Settings("", device="cpu", dtype=dtype, max_num_seqs=1, max_num_batched_tokens=32)
    engine = Engine(tiny_vlm, settings, fetch=None)
    sampling = Sampling(temperature=0.5, repetition_penalty=1.1)
    engine.scheduler.add(engine.prepare(GenerateRequest(Prompt((5,)), sampling=sampling)))
    (chunk,) = engine.scheduler.schedule()
    engine.scheduler.cache.allocate(chunk.sequence, 32)
    with PeakMemory() as memory:
        engine._sample(ScheduledBatch.of([replace(chunk, draft=(5,) * engine.scheduler.limits.draft_tokens)]))
    with_drafts = sizing._step_bytes(engine.decoder, 32, settings)
    monkeypatch.setattr(sizing, "_draft_tokens", lambda *_: 0)
    assert sizing._step_bytes(engine.decoder, 32, settings) < memory.peak < with_drafts


def test_a_cache_larger_than_memory_is_refused(tiny_vlm):
    with pytest.raises(StartupError, match="--kv-cache-mb is too large"):
        start(tiny_vlm, kv_cache_mb=10**9)


def test_the_largest_step_stays_within_what_was_set_aside(tiny_vlm):
    settings = {"max_num_seqs": 8, "max_num_batched_tokens": 4096}
    engine = start(tiny_vlm, **settings)
    for first in range(8):
        prompt = Prompt(tuple(range(first, first + 512)))
        engine.scheduler.add(engine.prepare(GenerateRequest(prompt, sampling=Sampling(temperature=0))))
    with PeakMemory() as memory:
        # It may hold a step's tensors from the start.
        executor = ModelExecutor(engine.decoder, ExecutorConfig(engine.cache_layout, 256, 4096))
        engine.runner = ModelRunner(engine.decoder, executor, engine.cache_layout.windows)
        assert len(engine.step()) == 8
    config = engine.decoder.config
    caches = config.layers * 2 * engine.kernels.allocate_kv(256, config.kv_heads, config.head_dim).keys.nbytes
    set_aside = sizing._step_bytes(engine.decoder, 4096, Settings("", **settings))
    assert set_aside / 4 < memory.peak - caches < set_aside
