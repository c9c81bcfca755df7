"""GGUF files on disk: finding their base model, and refusing what does not fit."""

import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.gguf import parsing
from foveal.checkpoint.gguf.locate import GgufModel
from foveal.checkpoint.gguf.store import GgufStore
from foveal.errors import StartupError
from support.batches import weights_of
from support.tiny_gguf import BASE, CONFIG, WORDS, tiny_gguf


def write_base(folder, files=BASE):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return str(folder)


@pytest.fixture
def file(tmp_path):
    """A model with its base model's files beside it."""
    write_base(tmp_path)
    return tiny_gguf(tmp_path / "tiny-Q8_0.gguf")


def values(checkpoint):
    weights = weights_of(checkpoint)
    return {name: weights.stored(name) for name in weights.sources}


def test_a_file_a_folder_and_a_tag_name_one_model_whose_folder_services_can_open(file):
    found = [Checkpoint.find(name) for name in (str(file), str(file.parent), f"{file.parent}:q8_0")]
    assert {checkpoint.folder for checkpoint in found} == {found[0].folder}
    reopened = Checkpoint.find(str(found[0].folder), tokenizer="ignored/here")
    assert (reopened.weight_files, reopened.fingerprint) == ([file], found[0].fingerprint)
    entry = reopened.tensors["model.layers.0.mlp.up_proj.weight"]
    (stored,) = (x for x in gguf.GGUFReader(file).tensors if x.name == "blk.0.ffn_up.weight")
    span = [stored.data_offset, stored.data_offset + stored.n_bytes]
    assert entry == {"dtype": "Q8_0", "shape": [64, 32], "data_offsets": span}


def test_a_header_is_parsed_once_even_by_services_that_start_together(file, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        (folder,) = {found.folder for found in pool.map(Checkpoint.find, [str(file)] * 4)}
    monkeypatch.setattr(parsing, "parse", None)
    (folder / "config.json").unlink()  # As a cleaner of old files might.
    assert Checkpoint.find(str(file)).declared == CONFIG


def test_the_first_start_imports_no_torch_and_the_second_no_library_at_all(file):
    script = (
        "import sys; from foveal.checkpoint import Checkpoint; Checkpoint.find(sys.argv[1]).fingerprint; "
        "print(*sorted(sys.modules.keys() & {'gguf', 'torch', 'transformers'}))"
    )
    imported = [subprocess.check_output([sys.executable, "-c", script, file], text=True).split() for _ in range(2)]
    assert imported == [["gguf", "transformers"], []]


def test_a_cache_that_cannot_be_made_does_not_stop_a_start(file):
    assert Checkpoint.find(str(file), cache_dir=str(file / "below-a-file")).weight_files == [file]


def test_a_full_cache_gives_one_warning_and_a_temporary_folder(file, tmp_path, monkeypatch, caplog):
    write = Path.write_bytes

    def write_elsewhere(path, content):
        if path.is_relative_to(tmp_path / "cache"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_elsewhere)
    (folder,) = {Checkpoint.find(str(file), cache_dir=str(tmp_path / "cache")).folder for _ in range(2)}
    assert Checkpoint.find(str(folder)).weight_files == [file]
    assert caplog.text.count("No space left on device") == 1
    assert not list(tmp_path.glob("cache/gguf/*.partial"))


def test_old_entries_are_removed_unless_a_running_process_uses_them(file, tmp_path):
    cache = tmp_path / "cache"
    script = "import sys; from foveal.checkpoint.gguf.store import GgufStore as S; S(sys.argv[1]).folder({}, id)"
    subprocess.run([sys.executable, "-c", script, cache], check=True)
    ended = set(cache.glob("gguf/*"))
    running = Checkpoint.find(str(file), cache_dir=str(cache)).folder
    (own := cache / "gguf/mine.gguf").touch()
    for path in cache.glob("gguf/*"):
        os.utime(path, (0, 0))
    GgufStore(str(cache)).folder({"another": b""}, id)
    assert len(ended) == 2
    assert not any(path.exists() for path in (*ended, *cache.glob("gguf/*header*")))
    assert own.exists()
    assert Checkpoint(running).weight_files == [file]


def test_an_index_counts_only_in_the_folder_that_the_store_made(file, tmp_path):
    folder = Checkpoint.find(str(file), cache_dir=str(tmp_path / "cache")).folder
    copy = shutil.copytree(folder.parent, tmp_path / "download/gguf") / folder.name
    with pytest.raises(StartupError, match=r"lacks model\.safetensors"):
        _ = Checkpoint.find(str(copy)).weight_files
    beside = tiny_gguf(copy / "other.gguf")
    assert Checkpoint.find(str(copy)).weight_files == [beside]


def test_a_safetensors_index_cannot_name_a_file_elsewhere_either(file, tmp_path):
    for name in str(file), f"../{file.name}":
        folder = write_base(tmp_path / "model", BASE | {"model.safetensors.index.json": {"weight_map": {"a": name}}})
        with pytest.raises(StartupError, match="which is outside that folder"):
            Checkpoint.find(folder)


@pytest.mark.parametrize(("name", "warns"), [("-VL-4B-Instruct", True), ("-VL-4B-Thinking", False), ("", False)])
def test_another_models_mmproj_file_gives_a_warning(tmp_path, caplog, name, warns):
    projector = tiny_gguf(tmp_path / f"mmproj{name}-F16.gguf", architecture="clip")
    model = GgufModel.named(str(tiny_gguf(tmp_path / "VL-4B-Thinking-Q8_0.gguf")), None)
    assert model._projector(GgufStore(None)).name == projector.name
    assert ("is named after another model" in caplog.text) == warns


@pytest.mark.parametrize(("kind", "factor"), [(None, None), ("yarn", 2.0), ("linear", 4.0), ("yarn", 4.0)])
def test_rope_scaling_that_the_base_model_lacks_gives_a_warning_at_every_start(file, caplog, kind, factor):
    tiny_gguf(file, {"qwen2.rope.scaling.type": "yarn", "qwen2.rope.scaling.factor": 4.0})
    if kind:
        write_base(file.parent, {"config.json": CONFIG | {"rope_scaling": {"rope_type": kind, "factor": factor}}})
    for _ in range(2):
        Checkpoint.find(str(file))
    assert caplog.text.count("has yarn RoPE scaling by 4, which is not") == (0 if (kind, factor) == ("yarn", 4) else 2)


def test_a_long_vocabulary_is_sampled_and_what_follows_it_is_read(tmp_path):
    words = [f"wörd{number}" for number in range(6400)]
    lists = {"tokenizer.ggml.tokens": words, "tokenizer.ggml.scores": [0.5] * 6400, "tokenizer.ggml.merges": words}
    path = tiny_gguf(tmp_path / "a.gguf", lists | {"after": [1, 2]})
    header = parsing.parse(path, path, path.stat().st_size)
    assert header.sampled_tokens == {words[number]: number for number in range(0, 6400, 100)}
    assert header.metadata["after"] == [1, 2]
    assert not header.metadata.keys() & lists.keys()


def test_a_split_model_has_the_tensors_of_the_whole_and_needs_every_part(file, tmp_path):
    tiny_gguf(tmp_path / "Q4_0/tiny-Q4_0.gguf", split_max_tensors=4, small_first_shard=True)
    parts = sorted((tmp_path / "Q4_0").iterdir())
    split = Checkpoint.find(f"{tmp_path}:Q4_0")
    assert split.weight_files == parts
    assert len(parts) == 4
    assert Checkpoint.find(str(parts[1])).folder == split.folder
    torch.testing.assert_close(values(split), values(Checkpoint.find(str(file))), atol=0, rtol=0)
    parts[2].unlink()
    with pytest.raises(StartupError, match=r"lacks Q4_0/tiny-Q4_0-00003-of-00004\.gguf"):
        Checkpoint.find(f"{tmp_path}:Q4_0")
    with pytest.raises(StartupError, match="is one of 4 files"):
        Checkpoint.find(str(parts[0].rename(tmp_path / "renamed.gguf")))


def test_the_fingerprint_follows_the_weights_and_not_their_path(file, tmp_path):
    first = Checkpoint.find(str(file))
    fingerprint = first.fingerprint
    assert Checkpoint.find(str(tiny_gguf(tmp_path / "copy.gguf"))).fingerprint == fingerprint
    tiny_gguf(file, seed=1)
    assert Checkpoint(first.folder).fingerprint == Checkpoint.find(str(file)).fingerprint != fingerprint


def test_a_file_that_is_replaced_or_removed_is_not_read_at_its_old_offsets(file):
    folder = Checkpoint.find(str(file)).folder
    tiny_gguf(file, {"general.name": "A longer header. " * 9})
    with pytest.raises(StartupError, match="has changed since its header was read"):
        weights_of(Checkpoint(folder))
    file.unlink()
    with pytest.raises(StartupError, match="has been moved or removed"):
        weights_of(Checkpoint(folder))


def test_layers_for_multi_token_prediction_are_skipped(file):
    names = Checkpoint.find(str(file)).tensors.keys()
    extra = {"blk.1.nextn.enorm.weight": np.ones(32, np.float32)}
    assert Checkpoint.find(str(tiny_gguf(file, {"qwen2.nextn_predict_layers": 1}, extra=extra))).tensors.keys() == names


def test_safetensors_win_over_gguf_files_in_the_same_folder(file):
    (file.parent / "model.safetensors").touch()
    assert not Checkpoint.find(str(file.parent)).is_gguf
    with pytest.raises(StartupError, match="--tokenizer is supported only with a GGUF model"):
        Checkpoint.find(str(file.parent), tokenizer="maker/other")


def test_an_mmproj_file_that_the_base_model_has_no_use_for_is_named(file, caplog):
    (file.parent / "mmproj-F16.gguf").touch()
    assert Checkpoint.find(str(file)).weight_files == [file]
    assert "mmproj-F16.gguf is not used" in caplog.text


def test_transformers_modules_cannot_be_asked_for(file):
    with pytest.raises(StartupError, match="--model-impl transformers cannot read a GGUF model"):
        Checkpoint.find(str(file), model_impl="transformers")


def test_the_flag_wins_over_the_files_beside_the_model(file, tmp_path):
    other = write_base(tmp_path / "other", BASE | {"chat_template.jinja": b"another"})
    assert Checkpoint.find(str(file), tokenizer=other).chat_template == "another"


def test_a_quantized_base_model_lends_its_files_but_not_its_scheme(file):
    write_base(file.parent, {"config.json": CONFIG | {"quantization_config": {"quant_method": "unheard-of"}}})
    assert Checkpoint.find(str(file)).declared == CONFIG


def test_with_no_base_model_the_refusal_says_what_to_give(tmp_path):
    with pytest.raises(StartupError, match=r"names that model\. Give that model's hub id or folder in --tokenizer"):
        Checkpoint.find(str(tiny_gguf(tmp_path / "a.gguf")))


def test_token_ids_alone_need_no_tokenizer(file):
    (file.parent / "tokenizer.json").unlink()
    assert Checkpoint.find(str(file), needs_tokenizer=False).is_gguf
    with pytest.raises(StartupError, match=r"It has no tokenizer\.json"):
        Checkpoint.find(str(file))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 64}, "Its hidden_size is 64, and that of tiny-Q8_0.gguf is 32"),
        ({"num_hidden_layers": 2}, "Its num_hidden_layers is 2, and that of tiny-Q8_0.gguf is 1"),
        ({"num_attention_heads": 4}, "Its num_attention_heads is 4"),
        ({"intermediate_size": 32}, "Its intermediate_size is 32"),
        ({"vocab_size": 48}, "Its vocab_size is 48"),
        ({"rope_theta": 1e6}, "Its rope_theta is 1000000.0, and that of tiny-Q8_0.gguf is 5000"),
        ({"model_type": "llama"}, "It is a llama model, and tiny-Q8_0.gguf holds a qwen2 model"),
        ({"model_type": "internvl"}, "The model type 'internvl' is not supported in GGUF"),
    ],
)
def test_a_base_model_with_another_config_is_refused(file, change, message):
    write_base(file.parent, {"config.json": CONFIG | change})
    with pytest.raises(StartupError, match=message):
        Checkpoint.find(str(file))


def test_a_base_model_with_another_tokenizer_is_refused(file):
    vocabulary = {word: number for number, word in enumerate(reversed(WORDS))}
    write_base(file.parent, {"tokenizer.json": {"model": {"vocab": vocabulary}}})
    with pytest.raises(StartupError, match=r"Its tokenizer is not that of tiny-Q8_0\.gguf, whose token 0 is 'word0'"):
        Checkpoint.find(str(file))


IQ2 = gguf.GGMLQuantizationType.IQ2_XXS, np.zeros((1, 66), np.uint8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "mamba"}, "has the GGUF architecture 'mamba', which is not supported"),
        ({"architecture": "clip"}, "is an mmproj file"),
        ({"metadata": {"general.type": "adapter"}}, "holds a LoRA adapter"),
        ({"metadata": {"general.type": "imatrix"}}, "holds an importance matrix"),
        ({"metadata": {"any.hadamard.block_size": 128}}, "has Hadamard-rotated weights"),
        ({"extra": {"output.weight": IQ2}}, "has tensors in IQ2_XXS, which Foveal does not read"),
        ({"extra": {"blk.0.attn_q.scale": np.ones(1, np.float32)}}, "at the tensor 'blk.0.attn_q.scale'"),
        ({"endianess": gguf.GGUFEndian.BIG}, "is no valid GGUF file: it is big-endian"),
    ],
)
def test_a_file_that_cannot_be_served_is_refused_by_name(file, options, message):
    with pytest.raises(StartupError, match=message):
        Checkpoint.find(str(tiny_gguf(file, **options)))


def test_a_damaged_or_missing_file_is_refused(file):
    for size in (file.stat().st_size - 100, *range(1300, -1, -13)):
        os.truncate(file, size)
        with pytest.raises(StartupError, match="is no valid GGUF file"):
            Checkpoint.find(str(file))
    file.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(StartupError, match="is no valid GGUF file"):
        Checkpoint.find(str(file))
    with pytest.raises(StartupError, match=r"absent\.gguf is not a file"):
        Checkpoint.find(str(file.parent / "absent.gguf"))
