from dataclasses import replace

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.random_models import MODELS, hub_bpe, write_qwen, write_smolvlm
from benchmarks.work import work_of
from benchmarks.workloads import new_picture
from foveal import LLM, SamplingParams
from foveal.checkpoint import Checkpoint

DENSE, EXPERTS, SMOL = MODELS.values()
SIZE = (256, 256)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory, smolvlm):
    """The expert model with few heads and small matrices."""
    text = {"vocab_size": 50000, "hidden_size": 128, "num_attention_heads": 2, "num_experts": 32}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    text |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 32}
    vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2}
    folder = tmp_path_factory.mktemp("random")
    write_qwen(replace(EXPERTS, text=EXPERTS.text | text, vision=vision), folder, hub_bpe(str(smolvlm.folder)))
    return Checkpoint(folder)


@pytest.fixture(scope="module")
def reference(narrow):
    model = transformers.AutoModelForImageTextToText
    return model.from_pretrained(narrow.folder, dtype=torch.float32, attn_implementation="eager").requires_grad_(False)


@pytest.fixture(scope="module")
def pixels(narrow):
    images = transformers.Qwen2VLImageProcessor.from_pretrained(narrow.folder)
    return images(new_picture().resize(SIZE), return_tensors="pt")


def test_the_dense_model_has_as_many_parameters_as_the_published_one():
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(DENSE.config())
    assert model.model.language_model.num_parameters() == 752_393_024
    assert model.lm_head.weight is model.model.language_model.embed_tokens.weight


def test_a_random_smolvlm_has_the_published_tiles_and_loads_in_transformers(tmp_path, smolvlm):
    text = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    write_smolvlm(replace(SMOL, text=SMOL.text | text, vision=SMOL.vision | vision), tmp_path, smolvlm.folder)
    inputs = transformers.AutoProcessor.from_pretrained(tmp_path)(new_picture(), "<image>", return_tensors="pt")
    model, info = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert inputs["pixel_values"].shape == (1, 13, 3, 384, 384)
    assert (inputs["input_ids"] == model.config.image_token_id).sum() == 13 * 81
    work = work_of(Checkpoint(tmp_path), (1024, 768))
    assert (work.tiles, work.tower.patches) == (13, 27**2)


def test_a_random_model_is_served_and_answers_in_words(narrow):
    question = [{"type": "image_pil", "image_pil": new_picture().resize(SIZE)}, {"type": "text", "text": "Why?"}]
    with LLM(str(narrow.folder), max_model_len=256) as llm:
        greedy = SamplingParams(temperature=0, max_tokens=32)
        (result,) = llm.chat([{"role": "user", "content": question}], greedy, use_tqdm=False)
        assert len(llm.get_tokenizer()) == 50000
    assert result.prompt_token_ids.count(narrow.config["image_token_id"]) == 64
    assert len(set(result.outputs[0].token_ids)) > 24
    assert result.outputs[0].text.replace(" ", "").isalnum()


def test_a_step_counts_every_matrix_but_only_the_experts_that_a_token_uses(narrow, reference):
    layers = reference.model.language_model.layers.named_parameters()
    used = sum(
        weight[:8].numel() if ".experts." in name else weight.numel() for name, weight in layers if weight.dim() > 1
    )
    assert work_of(narrow, SIZE).step_bytes == 2 * (used + reference.lm_head.weight.numel())


def test_the_towers_flops_are_those_that_pytorch_counts(narrow, reference, pixels):
    with FlopCounterMode(display=False) as counter:
        reference.model.visual(pixels["pixel_values"], pixels["image_grid_thw"])
    assert work_of(narrow, SIZE).tower.tile_flops == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_the_routers_spread_text_and_images_over_the_experts(reference, pixels):
    decoder = reference.model.language_model
    image = reference.model.visual(pixels["pixel_values"], pixels["image_grid_thw"]).pooler_output
    for embeddings in (image, decoder.embed_tokens.weight[1000:1064]):
        for logits in decoder(inputs_embeds=embeddings[None], output_router_logits=True).router_logits:
            loads = logits.topk(8).indices.flatten().bincount(minlength=32)  # An even load is 16 of the 64 tokens.
            assert 0 < loads.min() <= loads.max() < 40
