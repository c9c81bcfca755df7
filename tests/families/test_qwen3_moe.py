"""Qwen3 and Qwen3-VL with experts, with random weights, against transformers."""

import json
import re
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import save_file

from foveal.errors import StartupError
from foveal.families import Family
from foveal.layers.shard import Shard, Share
from foveal.layers.weights import Weights
from foveal.resources.weight_sizes import WeightSizes
from foveal.services.llm.engine import Engine
from foveal.settings import Settings
from support.batches import Batches, ids_of, weights_of
from support.checkpoints import TINY_DECODER, TINY_EXPERTS, edited, save_random, with_tensors
from support.decoders import PROMPTS, answers, expected_tokens, request
from support.images import noise, photo
from support.qwen import QwenReference, tiny_qwen
from support.videos import Frames

CHATS = [
    [("user", photo("chelsea", (160, 100)), "Describe this image.")],
    [("user", "Watch this.", Frames([noise(60, 70, seed) for seed in range(4)]), "What happens?")],
]


def tiny(folder, **fields):
    """transformers saves a module for each expert, as the published text models have."""
    fields = TINY_DECODER | TINY_EXPERTS | {"vocab_size": 400, "head_dim": 16} | fields
    return save_random(transformers.Qwen3MoeForCausalLM, transformers.Qwen3MoeConfig(**fields), folder)


def start(checkpoint, **settings):
    defaults = {"device": "cpu", "dtype": "float32", "max_num_batched_tokens": 40, "one_process": True}
    return closing(Engine(checkpoint, Settings("", **defaults | settings), fetch=None))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Layer 0 is dense."""
    return tiny(tmp_path_factory.mktemp("text"), norm_topk_prob=True, num_hidden_layers=3, mlp_only_layers=[0])


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return tiny_qwen(tmp_path_factory.mktemp("vision"), "Qwen3VLMoe")


@pytest.fixture(scope="module")
def vision_expected(vision):
    reference = QwenReference(vision)
    return [reference.answer(chat, 8) for chat in CHATS]


def test_a_dense_layer_among_layers_with_experts_equals_transformers(text):
    with start(text) as engine:
        assert answers(engine, list(map(request, PROMPTS[3:]))) == expected_tokens(text, PROMPTS[3:], 12)


def test_the_fields_for_routing_layers_and_windows_change_the_answers_as_in_transformers(tmp_path):
    fields = {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 20, "attention_bias": True}
    fields |= {"num_hidden_layers": 4, "num_experts_per_tok": 1}  # Renormalizing one weight makes it 1.
    checkpoint = tiny(tmp_path / "plain", **fields, max_window_layers=2)  # This model type ignores max_window_layers.
    renormalized = edited(checkpoint, tmp_path / "other", "config.json", lambda old: old | {"norm_topk_prob": True})
    expected = expected_tokens(checkpoint, PROMPTS[3:], 12)
    with start(checkpoint) as engine, start(renormalized) as other:
        requests = list(map(request, PROMPTS[3:]))
        assert answers(engine, requests) == expected != answers(other, requests)


def test_a_config_with_too_few_experts_is_refused_before_weights_are_read(text, tmp_path):
    checkpoint = edited(text, tmp_path, "config.json", lambda old: old | {"num_experts_per_tok": 7})
    with pytest.raises(StartupError, match="7 experts, and has only 6"):
        Family.of(checkpoint).check()


@pytest.mark.parametrize("module", ["experts.2.up_proj", "gate", "shared_expert.up_proj"])
def test_lora_on_experts_or_their_router_is_refused(text, tmp_path, module):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    name = f"base_model.model.model.layers.1.mlp.{module}.lora_A.weight"
    save_file({name: torch.zeros(2, 48)}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(StartupError, match=f"{re.escape(name)}, and LoRA on experts or their router is not supported"):
        start(text, lora_modules={"mine": str(tmp_path)})


def test_memory_sizing_counts_the_experts_that_other_shards_hold(text):
    def held(share):
        layers = Family.of(text).decoder(replace(weights_of(text), shard=Shard(share))).layers
        matrices = [linear.matrix for layer in layers for linear in layer.linears]
        matrices += [stack for layer in layers[1:] for stack in (layer.feed_forward.gate_up, layer.feed_forward.down)]
        return sum(matrix.weight.numel() for matrix in matrices)

    assert WeightSizes(text).parameters_elsewhere(2) == held(Share()) - held(Share(0, 2))


def test_a_stack_of_experts_is_never_read_whole(vision, monkeypatch):
    read = []
    monkeypatch.setattr(Weights, "stored", lambda *args, stored=Weights.stored: read.append(args[1]) or stored(*args))
    weights = weights_of(vision)
    Family.of(vision).decoder(weights)
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in weights.loaded
    assert not {"gate_up_proj", "down_proj"} & set(read)


def test_answers_about_media_equal_transformers_with_experts_transposed_as_published(vision, vision_expected, tmp_path):
    def transposed(tensors):
        return {name: x.mT.contiguous() if ".experts." in name else x for name, x in tensors.items()}

    ours = Batches(with_tensors(vision, tmp_path, transposed), max_num_batched_tokens=13)
    assert ours.answers(CHATS, 8) == ids_of(vision_expected)
    assert ours.answers(CHATS, 8) == ids_of(vision_expected)
    assert all(ours.cached)
