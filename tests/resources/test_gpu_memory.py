"""Sizing Qwen2.5-VL-7B for real cards, with its weights on the meta device and a stand-in for the card's memory."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from foveal.families import Family
from foveal.families.qwen2vl.model import Qwen2VlTower
from foveal.families.worst_case import worst_items
from foveal.kernels.layout import BLOCK_SIZE, Segments
from foveal.kernels.reference import Kernels
from foveal.layers import vit
from foveal.layers.tower import Tile
from foveal.layers.weights import Weights
from foveal.records import Modality
from foveal.resources import budget, footprint
from foveal.services.llm import sizing
from foveal.settings import MIB, Settings
from support.published import CONFIG, MODELS
from support.published_runs import changed, published_shapes, write_files

GIB = 1024 * MIB
# About what CUDA reports as each card's total, in GiB. It is less than the size on the box.
CARDS = {"L4": 21.95, "A10G": 22.07, "RTX 4090": 23.52, "A100 40": 39.38, "H100": 79.1}
SIZES = {
    "hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4,
    "num_hidden_layers": 28, "vocab_size": 152064, "tie_word_embeddings": False,
    "vision_config": {
        "depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584,
        "fullatt_block_indexes": [7, 15, 23, 31],
    },
}  # fmt: skip
PAIR = Settings("", share_device={"encoder": 1, "llm": 1})  # As `serve`, Compose and the chart's sharedGpu set it.
LAYOUTS = {
    "serve": PAIR,
    "foveal.LLM": Settings("", one_process=True),
    "two encoders": Settings("", share_device={"encoder": 2, "llm": 1}),
}
LARGEST = Tile(torch.empty(1, 3584, 3584, 3, dtype=torch.uint8, device="meta"), 16384)
TOKEN_BYTES = 28 * 2 * 4 * 128 * 2


class Cuda(Kernels):
    name = "triton"


CUDA = Cuda(torch.device("cuda"), torch.bfloat16)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    published = changed(MODELS["Qwen2.5-VL-7B-Instruct"], {CONFIG: SIZES})
    checkpoint = write_files(published, tmp_path_factory.mktemp("qwen"))
    shapes = published_shapes(published, checkpoint)
    assert sum(shape.numel() for shape in shapes.values()) == 8_292_166_656
    outline = {name: {"dtype": "BF16", "shape": list(shape)} for name, shape in shapes.items()}
    checkpoint = replace(checkpoint, outline=outline)
    family = Family.of(checkpoint)
    decoder = family.decoder(Weights.of(checkpoint, Kernels(torch.device("meta"), torch.bfloat16)))
    decoder.kernels = CUDA
    tower_bytes = 2 * sum(shape.numel() for name, shape in shapes.items() if name.startswith("visual."))
    return SimpleNamespace(
        checkpoint=checkpoint,
        decoder=decoder,
        worst=worst_items(family.prompter(), PAIR),
        weights={"encoder": tower_bytes, "llm": 2 * 8_292_166_656 - tower_bytes},
        tower=cache(lambda: footprint.measure_footprint(checkpoint, CUDA, PAIR)),
    )


@pytest.fixture
def card(monkeypatch):
    state = SimpleNamespace(total=0, used=0)
    for module in (budget, sizing):
        monkeypatch.setattr(module, "device_memory", lambda _: (state.total - state.used, state.total))
    return state


def start(qwen, card, name, roles, settings=PAIR):
    """Each service loads, and then holds all of its budget."""
    card.total = int(CARDS[name] * GIB)
    card.used = budget.CONTEXT_BYTES * settings.one_process
    budgets = {}
    for role in roles:
        card.used += qwen.weights[role] + budget.CONTEXT_BYTES * (not settings.one_process)
        budgets[role] = budget.memory_budget(role, qwen.checkpoint, CUDA, settings, qwen.tower())
        card.used += budgets[role]
    return budgets


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CARDS)
def test_the_services_fill_the_allowed_share_whichever_starts_first(qwen, card, name, layout):
    roles = ["encoder"] * LAYOUTS[layout].share_device.get("encoder", 1) + ["llm"]
    budgets = start(qwen, card, name, roles, LAYOUTS[layout])
    assert budgets == start(qwen, card, name, roles[::-1], LAYOUTS[layout])
    assert card.used / card.total == pytest.approx(0.9, abs=0.001)


@pytest.mark.parametrize(
    ("name", "step", "encoder_gib", "megapixels", "tokens"),
    [
        ("L4", 2048, 1.3, 12.8, 21_600),
        ("A10G", 2048, 1.3, 12.8, 23_400),
        ("RTX 4090", 2048, 1.3, 12.8, 45_100),
        ("A100 40", 2048, 1.5, 12.8, 299_000),
        ("H100", 8192, 1.5, 12.8, 937_000),
    ],
)
def test_each_card_is_divided_as_the_docs_say(qwen, card, name, step, encoder_gib, megapixels, tokens):
    """These are the rows of the table in docs/gpu.md."""
    budgets = start(qwen, card, name, ["llm", "encoder"])
    limits, context = sizing.size_engine(qwen.decoder, qwen.worst, budgets["llm"], PAIR)
    capacity = limits.blocks * BLOCK_SIZE
    assert limits.step_tokens == step
    assert capacity == pytest.approx(tokens, rel=0.02)
    assert capacity * TOKEN_BYTES < budgets["llm"]
    assert context == min(128_000, capacity)
    assert round(budgets["encoder"] / GIB, 1) == encoder_gib
    share_of_largest = min(budgets["encoder"] / qwen.tower().costs[Modality.IMAGE].of(LARGEST), 1)
    assert round(share_of_largest * 3584**2 / 1e6, 1) == megapixels


def test_the_llm_measures_the_tower_as_the_encoder_does(qwen, card):
    expected = start(qwen, card, "L4", ["llm"])["llm"]
    card.used -= expected
    assert budget.memory_budget("llm", qwen.checkpoint, CUDA, PAIR) == expected
    assert qwen.tower().weights == pytest.approx(qwen.weights["encoder"], rel=0.005)


def test_on_too_small_a_share_the_encoder_leaves_most_to_the_cache(qwen, card):
    budgets = start(qwen, card, "L4", ["encoder", "llm"], replace(PAIR, gpu_memory_utilization=0.85))
    assert budgets["encoder"] < qwen.tower().activations
    assert budgets["llm"] / budgets["encoder"] == pytest.approx(1.5)


def test_a_lower_default_size_frees_a_small_card_and_a_large_one_still_takes_larger_requests(qwen, card):
    settings = replace(PAIR, mm_processor_kwargs={"max_pixels": 1280 * 28 * 28})
    tower = footprint.measure_footprint(qwen.checkpoint, CUDA, settings)
    budgets = {}
    for name in ("L4", "H100"):
        card.total = int(CARDS[name] * GIB)
        budgets[name] = budget.memory_budget("encoder", qwen.checkpoint, CUDA, settings, tower)
    assert budgets["L4"] < 0.75 * qwen.tower().activations
    assert tower.costs[Modality.IMAGE].of(LARGEST) <= budgets["H100"]


def test_graphs_take_their_memory_from_the_cache(qwen, card):
    memory = start(qwen, card, "L4", ["llm"])["llm"]
    with_graphs, eager = (
        sizing.size_engine(qwen.decoder, qwen.worst, memory, replace(PAIR, enforce_eager=each))[0].blocks
        for each in (False, True)
    )
    assert 100 * MIB < (eager - with_graphs) * BLOCK_SIZE * TOKEN_BYTES < 200 * MIB


@pytest.mark.parametrize("tokens", [512, 16384])
def test_a_step_beside_streams_takes_what_the_flag_says(qwen, card, tokens):
    memory = start(qwen, card, "A100 40", ["llm"])["llm"]
    limits, _ = sizing.size_engine(qwen.decoder, qwen.worst, memory, replace(PAIR, max_num_batched_tokens=tokens))
    assert limits.step_tokens == limits.prefill_beside_streams == tokens


def test_beside_another_program_a_service_takes_less_and_says_so(qwen, card, caplog):
    card.total = 80 * GIB
    card.used = 60 * GIB
    assert budget.memory_budget("llm", qwen.checkpoint, CUDA, PAIR, qwen.tower()) == 15 * GIB
    assert "--gpu-memory-utilization" in caplog.text


def test_a_lone_encoder_runs_on_a_card_that_could_not_hold_the_decoder(qwen, card):
    card.total = 15 * GIB
    card.used = 2 * GIB
    memory = budget.memory_budget("encoder", qwen.checkpoint, CUDA, Settings(""), qwen.tower())
    assert memory > qwen.tower().activations


def test_a_tower_that_reads_its_tensors_gets_a_fixed_share(qwen, card, monkeypatch, caplog):
    monkeypatch.setattr(Qwen2VlTower, "forward", lambda self, tiles: self.frequencies.sum().item())
    card.total = 80 * GIB
    spare = 72 * GIB - sum(qwen.weights.values()) - 2 * budget.CONTEXT_BYTES
    assert budget.memory_budget("encoder", qwen.checkpoint, CUDA, PAIR) == spare // 4
    assert "fixed share" in caplog.text


def test_a_block_gives_the_same_result_when_its_mlp_runs_in_parts(monkeypatch):
    weights = Weights(Kernels(torch.device("cpu"), torch.float32), {})
    torch.manual_seed(0)
    monkeypatch.setattr(Weights, "matrix", lambda self, name: torch.randn((16,) if "norm" in self.prefix else (16, 16)))
    monkeypatch.setattr(Weights, "shape", lambda self, name: (16, 16))
    monkeypatch.setattr(Weights, "is_quantized", lambda self, name: False)
    block = vit.Block(vit.BlockConfig(2, "gelu", 1e-6), weights)
    x = torch.randn(50, 16)
    segments = Segments.of([20, 30], x.device)
    whole = block(x, segments)
    monkeypatch.setattr(vit, "_MLP_ROWS", 16)
    torch.testing.assert_close(block(x, segments), whole, atol=1e-4, rtol=1e-4)
