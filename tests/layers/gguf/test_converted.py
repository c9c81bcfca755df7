"""Files from llama.cpp's converter and quantizer, for each family.

A file in float32 must give back the checkpoint that it was made from. A quantized one must answer as transformers does
with the values that the `gguf` package dequantizes.
"""

import json
import logging
import re
import shutil
from dataclasses import replace

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from foveal import LLM, SamplingParams
from foveal.checkpoint import Checkpoint
from foveal.checkpoint.gguf.architectures import ARCHITECTURES
from foveal.cli import main
from foveal.errors import StartupError
from foveal.families import Family
from foveal.kernels.quantization.weight import QuantizedWeight
from support import llama_cpp
from support.batches import weights_of
from support.chats import for_openai
from support.checkpoints import SMOLVLM
from support.images import photo
from support.published import CONFIG, MODELS
from support.published_runs import changed, our_answer, their_answer, write
from support.reference import Reference
from support.stack import Stack


def text(**fields):
    return {CONFIG: {"text_config": fields}}


def vision(**fields):
    return {CONFIG: {"vision_config": fields}}


THREE_BLOCKS = vision(depth=3)  # With fewer, the converter has no name for the last layer of Qwen's merger.
# With several key heads, and several value heads to each, the converter reorders the value heads.
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 32}
DELTA_NET |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
FEW_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
# K-quants need rows of whole blocks of 256.
WIDE_EXPERTS = FEW_EXPERTS | {"hidden_size": 256, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
QWEN3_VL = changed(MODELS["Qwen3-VL-Instruct"], vision(deepstack_visual_indexes=[1, 3]))
TINY = {
    "llama": MODELS["Llama-3.2-1B"],
    "qwen2": changed(MODELS["Qwen3-0.6B"], {CONFIG: {"model_type": "qwen2"}}),
    "qwen3": MODELS["Qwen3-0.6B"],
    "qwen3_moe": changed(MODELS["Qwen3-30B-A3B"], {CONFIG: FEW_EXPERTS}),
    "idefics3": MODELS["SmolVLM-256M-Instruct"],
    "smolvlm": MODELS["SmolVLM2-2.2B-Instruct"],
    "qwen2_vl": changed(MODELS["Qwen2-VL"], THREE_BLOCKS),
    "qwen2_5_vl": changed(MODELS["Qwen2.5-VL-7B-Instruct"], THREE_BLOCKS),
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": changed(MODELS["Qwen3-VL-30B-A3B-Instruct"], text(**FEW_EXPERTS)),
    "qwen3_5": changed(changed(MODELS["Qwen3.5-4B"], text(**DELTA_NET)), THREE_BLOCKS),
    "qwen3_5_moe": changed(
        changed(MODELS["Qwen3.5-35B-A3B"], text(**DELTA_NET, **WIDE_EXPERTS)),
        vision(depth=3, out_hidden_size=256),
    ),
    "gemma3": changed(MODELS["gemma-3-4b-it"], text(vocab_size=320)),
    "gemma4": changed(MODELS["gemma-4-E2B-it"], text(vocab_size=320, vocab_size_per_layer_input=320)),
    "gemma4 with experts": changed(MODELS["gemma-4-26B-A4B-it"], text(vocab_size=320, num_experts=4, top_k_experts=2)),
    "gemma4_unified": changed(MODELS["gemma-4-12B-it"], text(vocab_size=320)),
}
FUSING = ("--fuse-qkv", "--fuse-gate-up-exps")
FUSED = ["idefics3", "qwen2", "qwen3_5_moe"]
exhaustive = pytest.mark.exhaustive


def prepared(name, folder):
    """A random checkpoint, with what the converter needs of a published one."""
    checkpoint = write(TINY[name], folder)
    has_tower = "vision_config" in checkpoint.declared
    auto = transformers.models.auto.modeling_auto
    classes = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if has_tower else auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    config = checkpoint.declared | {"architectures": [classes[checkpoint.model_type]]}
    if name in ("idefics3", "smolvlm"):
        config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
    (folder / CONFIG).write_text(json.dumps(config))
    if name == "qwen3_vl_moe":  # Its experts are published transposed.
        tensors = load_file(folder / "model.safetensors")
        save_file(
            {k: x.mT.contiguous() if ".experts." in k else x for k, x in tensors.items()}, folder / "model.safetensors"
        )
    return checkpoint


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder for each model, with the checkpoint in `base`, and its GGUF files in `plain` and perhaps `fused`."""
    llama_cpp.source()
    root = tmp_path_factory.mktemp("converted")
    jobs = []
    for name in TINY:
        (root / name).mkdir()
        base = prepared(name, root / name / "base")
        for variant, options in {"plain": (), **({"fused": FUSING} if name in FUSED else {})}.items():
            (folder := root / name / variant).mkdir()
            options = (*options, "--outtype", "f32")
            jobs.append((base.folder, folder / "tiny-F32.gguf", *options, *["--no-mtp"] * name.startswith("qwen3_5")))
            if "vision_config" in base.declared:
                jobs.append((base.folder, folder / "mmproj-tiny-F32.gguf", *options, "--mmproj"))
    llama_cpp.convert(*jobs)
    return root


def find(path, converted, name):
    return Checkpoint.find(str(path), tokenizer=str(converted / name / "base"))


def values_of(checkpoint):
    """Every tensor, without the prefixes in which versions of transformers differ."""
    weights = weights_of(checkpoint)
    prefixes = re.compile(r"^(model\.|language_model\.)*|(?<=vision_tower\.)vision_model\.")
    return {prefixes.sub("", name): weights.stored(name).float() for name in weights.sources}


def test_every_model_type_is_converted():
    types = {model.files[CONFIG]["model_type"] for model in TINY.values()}
    assert types == {name for name in ARCHITECTURES if not name.endswith("_text")}


@pytest.mark.parametrize(("name", "variant"), [(x, "plain") for x in TINY] + [(x, "fused") for x in FUSED])
def test_a_float32_file_gives_back_the_checkpoint_that_it_was_made_from(converted, name, variant):
    checkpoint = find(converted / name / variant, converted, name)
    expected = values_of(Checkpoint(converted / name / "base"))
    if name == "qwen3_vl_moe":
        expected = {key: x.mT if ".experts." in key else x for key, x in expected.items()}
    stored = {x.name: x for path in checkpoint.weight_files for x in gguf.GGUFReader(path).tensors}
    if name.startswith("gemma"):  # The converter drops the rows that no token has.
        expected["embed_tokens.weight"][len(stored["token_embd.weight"].data) :] = 0
    torch.testing.assert_close(values_of(checkpoint), expected, atol=3e-7, rtol=1e-6)

    weights = weights_of(checkpoint)
    assert all(entry["shape"] == list(weights.stored(key).shape) for key, entry in checkpoint.tensors.items())
    stored.pop("rope_freqs.weight", None)
    spans = (entry["data_offsets"] for entry in checkpoint.tensors.values())
    assert sum(end - start for start, end in spans) == sum(x.n_bytes for x in stored.values())


@pytest.mark.parametrize("name", TINY)
def test_the_family_reads_every_tensor_under_the_name_that_it_is_given(converted, name, caplog):
    checkpoint = find(converted / name / "plain", converted, name)
    family = Family.of(checkpoint)
    with caplog.at_level(logging.WARNING):
        family.decoder(weights_of(checkpoint))
        assert bool(family.tower(weights_of(checkpoint))) == bool(TINY[name].placeholders)
    assert caplog.messages == []


def dequantized(checkpoint, folder):
    """A checkpoint for transformers, with the values that the `gguf` package gives the files' tensors."""
    (folder / "gguf").mkdir(parents=True)
    for path in checkpoint.weight_files:
        llama_cpp.rewrite(path, folder / "gguf" / path.name)
    shutil.copytree(checkpoint.folder, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("gguf.json"))
    weights = weights_of(Checkpoint.find(str(folder / "gguf"), tokenizer=str(folder)))
    assert not any(map(weights.is_quantized, weights.sources))
    tensors = {name: weights.stored(name).contiguous() for name in weights.sources}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return Checkpoint(folder)


QUANTIZED = [("qwen3_5_moe", "Q4_K_M"), ("qwen3_5", "Q4_0"), ("idefics3", "Q5_1"), ("gemma4", "Q8_0")]
MORE_QUANTIZED = [("qwen3_5_moe", kind) for kind in ("Q2_K", "Q3_K_M", "Q5_K_M", "IQ4_XS", "MXFP4_MOE")]
MORE_QUANTIZED += [(name, "Q4_K_M") for name in TINY if name != "qwen3_5_moe"]


@pytest.mark.parametrize(("name", "kind"), [*QUANTIZED, *(pytest.param(*x, marks=exhaustive) for x in MORE_QUANTIZED)])
def test_a_quantized_file_has_transformers_logits_on_the_dequantized_weights(converted, tmp_path, name, kind):
    folder = shutil.copytree(converted / name / "plain", tmp_path / "files")
    llama_cpp.quantize(folder / "tiny-F32.gguf", folder / f"tiny-{kind}.gguf", kind)
    checkpoint = find(f"{folder}:{kind}", converted, name)
    weights = weights_of(checkpoint)
    packed = [key for key, entry in checkpoint.tensors.items() if entry["dtype"] not in ("F32", "F16")]
    assert any("embed_tokens" in key for key in packed)
    assert all(isinstance(weights.matrix(key, 0 if ".experts." in key else None), QuantizedWeight) for key in packed)

    ours = our_answer(TINY[name], checkpoint)
    theirs = their_answer(TINY[name], dequantized(checkpoint, tmp_path / "dequantized"))
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1], theirs[1], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen2_vl"])
def test_an_old_mmproj_file_with_ffn_up_and_ffn_down_swapped_is_read_alike(converted, tmp_path, name):
    def swapped(tensors):
        other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        return {re.sub("ffn_(up|down)", lambda found: other[found[0]], key): x for key, x in tensors.items()}

    folder = shutil.copytree(converted / name / "plain", tmp_path / "files")
    llama_cpp.rewrite(converted / name / "plain/mmproj-tiny-F32.gguf", folder / "mmproj-tiny-F32.gguf", swapped)
    expected = values_of(find(converted / name / "plain", converted, name))
    torch.testing.assert_close(values_of(find(folder, converted, name)), expected, atol=0, rtol=0)


def test_a_gemma_4_mmproj_file_without_the_audio_tower_serves_images(converted, tmp_path, caplog):
    def without_audio(tensors):
        return {key: x for key, x in tensors.items() if not key.startswith(("a.", "mm.a."))}

    folder = shutil.copytree(converted / "gemma4/plain", tmp_path / "files")
    llama_cpp.rewrite(converted / "gemma4/plain/mmproj-tiny-F32.gguf", folder / "mmproj-tiny-F32.gguf", without_audio)
    family = Family.of(find(folder, converted, "gemma4"))
    assert "has no audio tower" in caplog.text
    assert [modality.word for modality in family.prompter().placeholders] == ["image", "video"]
    assert family.tower(weights_of(family.checkpoint))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_unified"])
def test_without_an_mmproj_file_a_model_answers_text_as_it_does_with_one(converted, tmp_path, caplog, name):
    file = shutil.copy(converted / name / "plain/tiny-F32.gguf", tmp_path)
    alone = find(file, converted, name)
    assert "has no mmproj file beside it" in caplog.text
    assert not Family.of(alone).prompter().placeholders
    model = replace(TINY[name], placeholders={}, words=8)
    whole = find(converted / name / "plain", converted, name)
    torch.testing.assert_close(our_answer(model, alone), our_answer(model, whole))


def test_a_model_whose_decoder_is_not_served_alone_asks_for_its_mmproj_file(converted, tmp_path):
    file = shutil.copy(converted / "qwen3_vl/plain/tiny-F32.gguf", tmp_path)
    with pytest.raises(StartupError, match=r"^tiny-F32.gguf has no mmproj file beside it.*Put the model's mmproj"):
        find(file, converted, "qwen3_vl")


@pytest.mark.parametrize(
    ("name", "other", "message"),
    [
        ("qwen3_vl", "gemma3", "mmproj file of the type qwen3vl_merger, and that of mmproj-tiny-F32.gguf is gemma3"),
        ("qwen3_5", "qwen3_5_moe", "decoder's hidden_size is 64, and that of mmproj-tiny-F32.gguf is 256"),
        ("qwen3_5", "qwen3_vl", "tower's depth is 3, and that of mmproj-tiny-F32.gguf is 4"),
    ],
)
def test_another_models_mmproj_file_is_refused(converted, tmp_path, name, other, message):
    shutil.copy(converted / name / "plain/tiny-F32.gguf", tmp_path)
    shutil.copy(converted / other / "plain/mmproj-tiny-F32.gguf", tmp_path)
    with pytest.raises(StartupError, match=message):
        find(tmp_path, converted, name)


@pytest.fixture(scope="module")
def q4_k_m(converted):
    """The folder of a Qwen3.5 with experts in Q4_K_M, with its base model's small files."""
    model = converted / "qwen3_5_moe"
    folder = shutil.copytree(model / "base", model / "Q4", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copy(model / "plain/mmproj-tiny-F32.gguf", folder)
    llama_cpp.quantize(model / "plain/tiny-F32.gguf", folder / "tiny-Q4_K_M.gguf", "Q4_K_M")
    return folder


def test_the_offline_api_gives_transformers_tokens(converted, q4_k_m, tmp_path):
    prompt = list(range(40, 70))
    reference = dequantized(Checkpoint.find(str(q4_k_m)), tmp_path).folder
    model = transformers.AutoModelForImageTextToText.from_pretrained(reference, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)[0, len(prompt) :]
    options = {"dtype": "float32", "max_model_len": 256, "kv_cache_mb": 32, "state_cache_mb": 32}
    llm = LLM(q4_k_m / "tiny-Q4_K_M.gguf", tokenizer=converted / "qwen3_5_moe/base", **options)
    (output,) = llm.generate({"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=12))
    assert list(output.outputs[0].token_ids) == expected.tolist()


def test_check_sizes_the_model_without_reading_a_tensor(q4_k_m, capsys, monkeypatch):
    monkeypatch.setattr("foveal.layers.gguf.reader.open", None, raising=False)
    main(["check", f"{q4_k_m}:Q4_K_M", "--max-model-len", "1024", "--kv-cache-mb", "32"])
    report = capsys.readouterr().out
    assert "Foveal can serve this model" in report
    assert "nothing reads" not in report


@exhaustive
def test_a_server_of_smolvlm_in_q4_k_m_answers_as_transformers_does_on_the_dequantized_weights(smolvlm, tmp_path):
    (folder := tmp_path / "files").mkdir()
    llama_cpp.convert(
        (smolvlm.folder, tmp_path / "F16.gguf", "--outtype", "f16"),
        (smolvlm.folder, folder / "mmproj-SmolVLM-Q8_0.gguf", "--outtype", "q8_0", "--mmproj"),
    )
    llama_cpp.quantize(tmp_path / "F16.gguf", folder / "SmolVLM-Q4_K_M.gguf", "Q4_K_M")
    checkpoint = Checkpoint.find(str(folder), tokenizer=SMOLVLM)
    chat = [("user", photo("chelsea", (451, 300)), "What animal is this?")]
    options = {"do_image_splitting": False}
    expected = Reference(dequantized(checkpoint, tmp_path / "dequantized")).answer(chat, 16, **options)
    assert "cat" in expected.text.lower()
    with Stack(f"{folder}:Q4_K_M", "--tokenizer", SMOLVLM, "--dtype", "float32", "--kv-cache-mb", 512) as stack:
        reply = stack.chat(for_openai(chat), extra_body={"mm_processor_kwargs": options})
    assert (reply.model, reply.choices[0].message.content) == (f"{folder}:Q4_K_M", expected.text)
