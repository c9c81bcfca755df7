"""Quantized checkpoints against transformers on their dequantized weights, in float32."""

import json
import logging
import re
from contextlib import closing
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from auto_round import AutoRound
from safetensors.torch import load_file, save_file

from foveal import LLM, SamplingParams
from foveal.checkpoint import Checkpoint
from foveal.services.llm.engine import Engine
from foveal.settings import Settings
from support.batches import weights_of
from support.chats import for_openai
from support.checkpoints import edited, with_tensors
from support.decoders import PROMPTS, answers, expected_tokens, request, responses, tiny_qwen3
from support.images import photo
from support.mistral import in_mistral_layout, tiny_pixtral
from support.published import CONFIG, MODELS
from support.published_runs import changed, our_answer, their_answer, write
from support.quantizers import FORMATS, PROJECTIONS, cut_smollm, fp8, quantize
from support.reference import Reference

EXPERTS = r"\.experts\."


def some(cases, *quick):
    """All of `cases`, of which only `quick` run by default."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.exhaustive) for case in cases]


def start(checkpoint, **settings):
    defaults = {"device": "cpu", "dtype": "float32", "one_process": True, "kv_cache_mb": 4, "max_model_len": 256}
    return closing(Engine(checkpoint, Settings("", **defaults | settings), fetch=None))


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_answers_as(checkpoint, model):
    """A model cut short may repeat one token, so the log probabilities are compared too."""
    options = {"do_sample": False, "max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(torch.tensor([PROMPTS[2]]), **options)
    logprobs = torch.cat(expected.logits).log_softmax(1).amax(1).tolist()
    for kernels in "auto", "reference":
        with start(checkpoint, kernels=kernels) as engine:
            (outputs,) = responses(engine, [request(PROMPTS[2], max_tokens=6, logprobs=0)])
        assert [token for each in outputs for token in each.token_ids] == expected.sequences[0, -6:].tolist()
        ours = [entry.chosen.logprob for each in outputs for entry in each.logprobs]
        assert ours == pytest.approx(logprobs, abs=2e-4)


@pytest.fixture(autouse=True)
def _every_tensor_is_read(caplog):
    yield
    warnings = [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.WARNING]
    assert not [message for message in warnings if "nothing reads" in message]


@pytest.fixture(scope="module")
def real(smollm, tmp_path_factory):
    return cut_smollm(smollm, tmp_path_factory.mktemp("smollm"))


@pytest.mark.parametrize("format", some(FORMATS, "fp8-short-blocks", "awq"))
def test_real_weights_give_transformers_tokens_on_both_kinds_of_kernels(real, tmp_path, format):
    made = quantize(real, tmp_path, {f"{PROJECTIONS}|lm_head": FORMATS[format]()})
    assert len(made.names) == 15
    assert_answers_as(made.checkpoint, load(made.dense.folder))


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["auto_round", "auto_round:gptqmodel", "auto_gptq", "auto_awq"])
def test_what_auto_round_exports_gives_the_tokens_of_its_rounded_weights(real, smollm, tmp_path, format):
    """The tool writes the whole checkpoint here, with its config. One kind of layer stays dense."""

    def export(format):
        options = {"bits": 4, "group_size": 64, "sym": symmetric, "iters": 0, "disable_opt_rtn": True, "amp": False}
        tool = AutoRound(load(real.folder), smollm.tokenizer, ignore_layers="o_proj", device_map="cpu", **options)
        tool.quantize_and_save(str(tmp_path / format), format=format)
        return next((tmp_path / format).rglob("config.json")).parent

    symmetric = format in ("auto_round", "auto_gptq")
    checkpoint = Checkpoint(export(format))
    weights = weights_of(checkpoint)
    assert sum(map(weights.is_quantized, weights.sources)) == 12
    rounded = load(real.folder)
    rounded.load_state_dict(load_file(export("fake") / "model.safetensors"))
    assert_answers_as(checkpoint, rounded)


@pytest.mark.parametrize("format", ["awq", "gptq-act-order"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_commonest_downloads_start_with_default_flags(tmp_path, format, dtype):
    """AutoGPTQ also saves a bias of zeros for each layer that has none."""

    def as_published(tensors):
        tensors = {name: x.to(getattr(torch, dtype)) if x.is_floating_point() else x for name, x in tensors.items()}
        scales = {name: x for name, x in tensors.items() if ".mlp." in name and name.endswith("scales")}
        return tensors | {name.replace("scales", "bias"): torch.zeros_like(x[0]) for name, x in scales.items()}

    base = tiny_qwen3(tmp_path / "base", hidden_size=64, intermediate_size=96, initializer_range=0.05)
    made = quantize(base, tmp_path, {PROJECTIONS: FORMATS[format]()})
    checkpoint = with_tensors(made.checkpoint, tmp_path / "half", as_published)
    checkpoint = edited(checkpoint, tmp_path / "published", "config.json", lambda config: config | {"dtype": dtype})
    model = load(made.dense.folder)
    expected = model(torch.tensor([PROMPTS[2]])).logits[0, -1].log_softmax(0)
    with start(checkpoint, dtype="auto") as engine:
        ((output,),) = responses(engine, [request(PROMPTS[2], max_tokens=1, logprobs=20)])
    errors = torch.tensor([each.logprob - expected[each.token_id].item() for each in output.logprobs[0].top])
    assert errors.abs().mean() < 0.05 * expected.std()


def test_two_shards_with_act_order_and_an_adapter_give_pefts_tokens(tmp_path):
    base = tiny_qwen3(tmp_path / "base", hidden_size=64, intermediate_size=160)
    made = quantize(base, tmp_path, {PROJECTIONS: FORMATS["gptq-act-order"]()})
    assert len(made.names) == 14
    expected = expected_tokens(made.dense, PROMPTS[1:3], 12)
    lora = peft.LoraConfig(target_modules="all-linear", r=3, init_lora_weights=False)
    adapted = peft.get_peft_model(load(made.dense.folder), lora)
    adapted.save_pretrained(tmp_path / "mine")
    expected.append(adapted.generate(torch.tensor([PROMPTS[2]]), do_sample=False, max_new_tokens=12)[0, -12:].tolist())
    assert expected[2] != expected[1]
    requests = [*map(request, PROMPTS[1:3]), request(PROMPTS[2], "mine")]
    with start(made.checkpoint, tensor_parallel_size=2, lora_modules={"mine": str(tmp_path / "mine")}) as engine:
        assert answers(engine, requests) == expected


def with_few_experts(name):
    model = MODELS[name]
    text = model.files[CONFIG].get("text_config")
    fields = {"num_experts": 4, "num_experts_per_tok": 2, "top_k_experts": 2, "moe_intermediate_size": 64}
    fields = {key: value for key, value in fields.items() if key in (text or model.files[CONFIG])}
    return changed(model, {CONFIG: {"text_config": fields} if text else fields})


def assert_logits_equal(model, made):
    ours, theirs = our_answer(model, made.checkpoint), their_answer(model, made.dense)
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1], theirs[1], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", some(MODELS, "gemma-4-E2B-it"))
def test_every_family_runs_with_all_of_its_matrices_quantized(tmp_path, name):
    """The towers, the routers, the embeddings and the head too. A scale for each row suits any shape."""
    model = with_few_experts(name)
    made = quantize(write(model, tmp_path / "base"), tmp_path, {"": FORMATS["ct-w4a16-channel"]()})
    assert any("embed_tokens" in name for name in made.names)
    assert_logits_equal(model, made)


# How published checkpoints quantize their experts: a model, the formats by tensor, and the layout of stacks.
MIXTURES = {
    "GPTQ, with a dense shared expert": ("Qwen3.5-35B-A3B, text only", {EXPERTS: "gptq"}, None),
    "FP8 for each expert": ("Qwen3.5-35B-A3B", {"in_proj_[ab]": None, PROJECTIONS: "fp8-block"}, None),
    "FP8 in transposed stacks": ("Qwen3-VL-30B-A3B-Instruct", {PROJECTIONS: "fp8-block"}, "transposed"),
    "FP8 channels in transposed stacks": ("Qwen3-VL-30B-A3B-Instruct", {EXPERTS: "ct-fp8-channel"}, "transposed"),
    "FP8 tensors in stacks": ("Qwen3-30B-A3B", {PROJECTIONS: "fp8-tensor"}, "kept"),
    "AWQ": ("Qwen3-VL-30B-A3B-Instruct", {PROJECTIONS: "awq"}, None),
    "act-order": ("Qwen3-30B-A3B", {PROJECTIONS: "gptq-act-order"}, None),
    "W4A16 in stacks": ("gemma-4-26B-A4B-it", {PROJECTIONS: "ct-w4a16-asymmetric"}, "kept"),
    "NVFP4": ("gemma-4-26B-A4B-it", {EXPERTS: "ct-nvfp4"}, None),
    "W8A8, with a quantized shared expert": ("Qwen3.5-35B-A3B, text only", {PROJECTIONS: "ct-w8a8"}, None),
}


@pytest.mark.parametrize("case", some(MIXTURES, "GPTQ, with a dense shared expert", "FP8 in transposed stacks"))
def test_experts_stay_quantized_in_each_published_layout(tmp_path, case):
    name, formats, stacks = MIXTURES[case]
    model = with_few_experts(name)
    formats = {pattern: format and FORMATS[format]() for pattern, format in formats.items()}
    made = quantize(write(model, tmp_path / "base"), tmp_path, formats, stacks=stacks)
    weights = weights_of(made.checkpoint)
    experts = [name for name in weights.sources if ".experts." in name]
    assert experts
    for name in experts:
        assert not isinstance(matrix := weights.matrix(name, 0 if stacks else None), torch.Tensor)
        assert matrix.shape[name.endswith(("down_proj", "down_proj.weight"))] in (64, 128)  # Not transposed.
    assert_logits_equal(model, made)


@pytest.mark.exhaustive
def test_gemma_4s_experts_are_found_under_moe(tmp_path):
    model = with_few_experts("gemma-4-26B-A4B-it")
    made = quantize(write(model, tmp_path / "base"), tmp_path, {EXPERTS: FORMATS["modelopt-nvfp4"]()})
    moved = with_tensors(
        made.checkpoint,
        tmp_path / "moved",
        lambda tensors: {name.replace(".experts.", ".moe.experts."): x for name, x in tensors.items()},
    )
    assert_logits_equal(model, replace(made, checkpoint=moved))


@pytest.mark.parametrize("format", ["fp8", "compressed-tensors"])
def test_mistrals_layout_is_read_with_its_own_row_order(tmp_path, tmp_path_factory, format):
    base = tiny_pixtral(tmp_path, merge=2)
    theirs = tmp_path_factory.mktemp("mistral")
    in_mistral_layout(base, theirs)
    quantizer = fp8(None, ("qscale_weight", "qscale_act")) if format == "fp8" else FORMATS["ct-w4a16-channel"]()
    tensors, dense = {}, {}
    for name, tensor in load_file(theirs / "consolidated.safetensors").items():
        state, dense[name] = quantizer.quantize(tensor) if re.match(r"layers.*\.w\w\.", name) else ({}, tensor)
        tensors |= {name.removesuffix("weight") + key: x.contiguous() for key, x in state.items()} or {name: tensor}
    tensors["layers.0.attention.kv_fake_quantizer.qscale_act"] = torch.ones(())
    save_file({name: x.contiguous() for name, x in dense.items()}, theirs / "consolidated.safetensors")
    weights = weights_of(Checkpoint(theirs))
    expected = {name: weights.stored(name) for name in weights.sources}

    save_file(tensors, theirs / "consolidated.safetensors")
    own = {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}
    params = Checkpoint(theirs).json("params.json") | (
        own if format == "fp8" else {"quantization_config": quantizer.config}
    )
    (theirs / "params.json").write_text(json.dumps(params))
    weights = weights_of(Checkpoint.find(str(theirs)))
    assert weights.sources.keys() == expected.keys()
    assert sum(map(weights.is_quantized, expected)) == 14
    assert all(torch.equal(weights.stored(name), tensor) for name, tensor in expected.items())


def test_the_transformers_path_takes_a_quantized_tower_and_decoder(tiny_vlm, tmp_path):
    made = quantize(tiny_vlm, tmp_path, {r"layers\.\d|connector": FORMATS["ct-w4a16-channel"]()})
    chat = [("user", photo("chelsea", (100, 70)), "Describe this image.")]
    with LLM(made.checkpoint.folder, model_impl="transformers", dtype="float32", max_model_len=1024) as llm:
        (result,) = llm.chat(for_openai(chat), SamplingParams(temperature=0, max_tokens=6), use_tqdm=False)
    assert list(result.outputs[0].token_ids) == Reference(made.dense).answer(chat, 6).token_ids
