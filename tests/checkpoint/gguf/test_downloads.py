"""Which GGUF files and base models are downloaded, from a small hub on loopback."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from support.hub import serving
from support.tiny_gguf import BASE, CONFIG, WORDS, tiny_gguf

FIND_EACH = """
import json, sys
from foveal.checkpoint import Checkpoint, import_transformers_without_torch
from foveal.errors import StartupError
import_transformers_without_torch()
results = {}
for label, (name, options) in json.loads(sys.argv[1]).items():
    try:
        found = Checkpoint.find(name, **options)
        files = [header.name for header in found.gguf_headers]
        results[label] = [files, found.chat_template, found.generation, found.has_weights, len(found.tensors)]
    except StartupError as error:
        results[label] = str(error)
assert "torch" not in sys.modules
print(json.dumps(results))
"""
REFUSED = {
    "architecture": "has the GGUF architecture 'mamba', which is not supported",
    "blocks": "has tensors in IQ2_XXS",
    "wrong-base": "Tried maker/wide: Its hidden_size is 64.*Tried maker/absent: .*no such model.*in --tokenizer",
    "field": "partial_rotary_factor = 0.5",
    "no-base": "Neither the file nor a README.md beside it names that model",
}
SPLIT = [f"Q6_K/tiny-Q6_K-0000{i}-of-00002.gguf" for i in (1, 2)]
SERVED = {  # What is typed, and the files that are downloaded.
    "maker/default": ["tiny-Q4_K_M.gguf"],
    "maker/tagged:q8_0": ["tiny-Q8_0.gguf"],
    "maker/split:Q6_K": SPLIT,
    "maker/metadata": ["tiny-Q8_0.gguf"],
    "maker/only-config": ["tiny-Q8_0.gguf"],
    "maker/beside": ["tiny-Q8_0.gguf"],
    "maker/long-header": ["tiny-Q8_0.gguf"],
}


def card(*names):
    return {"README.md": f"---\nbase_model: {json.dumps([f'maker/{name}' for name in names])}\n---\n".encode()}


def repositories(folder):
    def model(metadata=(), **options):
        return {"tiny-Q8_0.gguf": tiny_gguf(folder / "model.gguf", metadata, **options).read_bytes()}

    def naming(base):
        return {"general.base_model.0.repo_url": f"https://huggingface.co/maker/{base}"}

    tiny_gguf(folder / "Q6_K/tiny-Q6_K.gguf", split_max_tensors=6)
    several = card("tiny") | model() | {"tiny-Q4_K_M.gguf": model()["tiny-Q8_0.gguf"], "mmproj-F16.gguf": b"Unused."}
    several |= {name: (folder / name).read_bytes() for name in SPLIT}
    chat = {"tokenizer.chat_template": "the file's template", "tokenizer.ggml.eos_token_id": 7}
    iq2 = {"output.weight": (gguf.GGMLQuantizationType.IQ2_XXS, np.zeros((1, 66), np.uint8))}
    weights = {"model.safetensors": b"Nothing here reads the weights."}
    files = {
        "tiny": BASE | weights,
        "parent": BASE | weights,
        "wide": BASE | weights | {"config.json": CONFIG | {"hidden_size": 64}},
        **dict.fromkeys(("default", "tagged", "split", "outline"), several),
        "metadata": model(naming("tiny") | chat),
        "ancestor": model(naming("parent") | chat),
        "card-and-metadata": card("tiny") | model(naming("parent") | chat),
        "only-config": {"config.json": CONFIG} | card("tiny") | model(),
        "beside": BASE | model(),
        "long-header": card("tiny") | model({"tokenizer.ggml.merges": [WORDS[0] * 200] * 2000}),
        "flag": model(),
        "architecture": card("tiny") | model(architecture="mamba"),
        "blocks": card("tiny") | model(extra=iq2),
        "wrong-base": card("wide", "absent") | model(),
        "field": BASE | {"config.json": CONFIG | {"partial_rotary_factor": 0.5}} | model(),
        "no-base": model(),
    }
    return {name: {"main": each} for name, each in files.items()}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """The calls run in other processes, since the hub's client reads its variables when it is imported."""
    folder = tmp_path_factory.mktemp("gguf")
    calls = {name: (name, {}) for name in SERVED}
    calls |= {name: (f"maker/{name}", {}) for name in (*REFUSED, "ancestor", "card-and-metadata")}
    calls["outline"] = "maker/outline", {"fetch_weights": False}
    calls["flag"] = "maker/flag", {"tokenizer": "maker/tiny"}
    calls["unknown tag"] = "maker/tagged:Q5_0", {}
    calls["no gguf"] = "maker/tiny:Q4_K_M", {}
    with serving(repositories(folder), folder / "hub") as (env, downloads):

        def run(**variables):
            command = [sys.executable, "-c", FIND_EACH, json.dumps(calls)]
            done = subprocess.run(command, env=env | variables, capture_output=True, text=True, timeout=240)
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout), done.stderr

        (online, log), (offline, _) = run(), run(HF_HUB_OFFLINE="1")

    def weights(repository):
        return sorted({x for name, x in downloads if name == repository and x.endswith((".gguf", ".safetensors"))})

    return SimpleNamespace(online=online, offline=offline, log=log, weights=weights)


@pytest.mark.parametrize("name", SERVED)
def test_only_the_chosen_files_are_downloaded_and_the_cache_then_serves_offline(found, name):
    assert found.weights(re.split("[/:]", name)[1]) == SERVED[name]
    files = [file.rpartition("/")[2] for file in SERVED[name]]
    assert found.online[name] == found.offline[name] == [files, "the base's template", {}, True, 11]
    assert found.weights("tiny") == []
    assert "No files matched" not in found.log


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_is_refused_in_one_line_before_its_file_is_downloaded(found, name):
    assert re.search(REFUSED[name], found.online[name])
    assert "\n" not in found.online[name]
    assert found.weights(name) == []


def test_an_unknown_tag_is_refused_with_the_files_that_there_are(found):
    assert re.match(r"maker/tagged has no GGUF file with the tag Q5_0. It has: .*Q4_K_M", found.online["unknown tag"])
    assert found.online["no gguf"].startswith("maker/tiny has no GGUF model")


def test_the_tensors_are_known_without_a_download(found):
    assert found.online["outline"][3:] == [False, 11]
    assert found.weights("outline") == []


def test_the_flag_may_name_a_base_model_on_the_hub(found):
    assert found.online["flag"][1] == "the base's template"


def test_a_base_model_with_another_name_does_not_lend_its_chat_template(found):
    assert found.online["ancestor"][1:3] == ["the file's template", {"eos_token_id": [1, 7]}]
    assert found.log.count("maker/parent supplies the config and the tokenizer, but may be only an ancestor") == 1
    assert found.online["card-and-metadata"][1] == "the base's template"
