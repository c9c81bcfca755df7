"""`foveal check` and the memory budgets, against what loading quantized weights leaves in memory."""

import math
from dataclasses import replace

import pytest
import torch

from foveal.checkpoint import Checkpoint
from foveal.cli.check.memory import estimate
from foveal.errors import StartupError
from foveal.families import Family
from foveal.layers.weights import Weights
from foveal.resources import budget
from foveal.resources.footprint import measure_footprint
from foveal.resources.memory import PeakMemory
from foveal.resources.weight_sizes import WeightSizes
from foveal.services.llm.execution.loading import kernels_for
from foveal.settings import Settings
from support.published import CONFIG, MODELS
from support.published_runs import changed, write
from support.quantizers import FORMATS, PROJECTIONS, cut_smollm, quantize


@pytest.fixture(autouse=True)
def _no_huge_pages(monkeypatch):
    monkeypatch.setattr("foveal.kernels.cpu.memory.HUGE_PAGE", math.inf)  # PeakMemory cannot see mapped memory.


def loaded_bytes(checkpoint, settings, part="decoder"):
    with torch.inference_mode(), PeakMemory() as memory:
        _kept = getattr(Family.of(checkpoint), part)(Weights.of(checkpoint, kernels_for(settings)))
    return memory.alive


def checked_bytes(checkpoint, settings):
    """The weights' files are not there, so none can be read."""
    outline = replace(checkpoint, outline=checkpoint.tensors)
    weights = checkpoint.folder / "model.safetensors"
    moved = weights.rename(weights.with_suffix(".away"))
    parts = estimate(outline, settings).parts
    moved.rename(weights)
    return parts["Decoder's weights"], parts["Tower's weights"]


@pytest.mark.parametrize("kernels", ["auto", pytest.param("reference", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("format", ["gptq-act-order", "fp8-block", "ct-nvfp4"])
def test_a_quantized_mixture_and_its_tower_are_checked_at_their_loaded_size(tmp_path, format, kernels):
    fields = {"text_config": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}}
    base = write(changed(MODELS["Qwen3-VL-30B-A3B-Instruct"], {CONFIG: fields}), tmp_path / "base")
    made = quantize(base, tmp_path, {rf"{PROJECTIONS}|attn\.qkv|merger": FORMATS[format]()})
    settings = Settings("", device="cpu", kernels=kernels, max_model_len=1024)
    loaded = [loaded_bytes(made.checkpoint, settings, part) for part in ("decoder", "tower")]
    assert checked_bytes(made.checkpoint, settings) == pytest.approx(loaded, rel=0.01)
    assert loaded[0] < 0.8 * loaded_bytes(base, settings)
    footprint = measure_footprint(made.checkpoint, kernels_for(settings), settings)
    assert footprint.weights == pytest.approx(loaded[1], rel=0.01)


@pytest.mark.parametrize("quantization", ["int4", "int8", pytest.param("fp8", marks=pytest.mark.exhaustive)])
def test_quantizing_at_load_is_checked_and_budgeted_at_its_loaded_size(smollm, tmp_path, quantization):
    checkpoint = cut_smollm(smollm, tmp_path)
    settings = Settings("", device="cpu", quantization=quantization, max_model_len=1024)
    loaded = loaded_bytes(checkpoint, settings)
    assert checked_bytes(checkpoint, settings)[0] == pytest.approx(loaded, rel=0.01)
    assert WeightSizes(checkpoint, quantization).total(lambda _: 2) == pytest.approx(loaded, rel=0.1)


def test_a_model_that_fits_only_when_quantized_passes_the_check_before_loading(smollm, tmp_path, monkeypatch):
    dense = cut_smollm(smollm, tmp_path / "dense")
    packed = quantize(dense, tmp_path / "awq", {PROJECTIONS: FORMATS["awq"]()}).checkpoint
    half = (dense.folder / "model.safetensors").stat().st_size // 2
    monkeypatch.setattr(budget, "device_memory", lambda _: (half, half))
    budget.check_weights_fit(packed, Settings("", device="cpu"))
    budget.check_weights_fit(dense, Settings("", device="cpu", quantization="int4"))
    for quantization in None, "int8":
        with pytest.raises(StartupError, match="need at least"):
            budget.check_weights_fit(dense, Settings("", device="cpu", quantization=quantization))
    whole, first = (WeightSizes(packed).total(lambda _: 0, shards) for shards in (1, 3))
    assert first == pytest.approx(whole / 3, rel=0.01)


def test_ggufs_block_types_count_their_stored_bytes(tmp_path):
    outline = {
        "model.layers.0.mlp.up_proj.weight": {"dtype": "Q4_K", "shape": [8, 256], "data_offsets": [64, 64 + 8 * 144]},
        "model.norm.weight": {"dtype": "F32", "shape": [256], "data_offsets": [2048, 3072]},
    }
    for quantization in None, "int8":
        assert WeightSizes(Checkpoint(tmp_path, outline=outline), quantization).total(lambda _: 4) == 8 * 144 + 1024
