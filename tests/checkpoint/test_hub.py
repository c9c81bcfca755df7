"""What is downloaded, and in what order, from a small hub on loopback."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from support.hub import serving

WEIGHTS = b"Nothing here reads the weights."
LLAMA = {"model_type": "llama", "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
PARAMS = {"dim": 32, "hidden_dim": 8, "n_layers": 1, "n_heads": 2, "n_kv_heads": 2, "norm_eps": 1e-5, "vocab_size": 9}
PLAIN = {"config.json": LLAMA, "tokenizer.json": {}, "model.safetensors": WEIGHTS}
SHARDS = {
    "model.safetensors.index.json": {"weight_map": {"a": "model-1.safetensors", "b": "part[2].safetensors"}},
    "model-1.safetensors": WEIGHTS,
    "part[2].safetensors": WEIGHTS,
    "model-stale.safetensors": WEIGHTS,
}
MISTRAL = {"params.json": PARAMS, "tekken.json": {}, "consolidated.safetensors": WEIGHTS}


def without(files, name):
    return {key: value for key, value in files.items() if key != name}


def configured(**fields):
    return PLAIN | {"config.json": LLAMA | fields}


REFUSED = {
    "type": (configured(model_type="mamba"), "model type 'mamba' is not supported"),
    "decoder": (
        PLAIN | {"config.json": {"model_type": "mistral3", "text_config": {"model_type": "granite"}}},
        "'granite' decoder is not supported",
    ),
    "field": (configured(partial_rotary_factor=0.5), "partial_rotary_factor = 0.5"),
    "rope": (configured(rope_scaling={"rope_type": "unheard_of"}), "rope_type 'unheard_of' is not supported"),
    "invalid": (configured(hidden_size="wide"), "transformers cannot read .*config.json"),
    "quantized": (configured(quantization_config={"quant_method": "bitsandbytes"}), "does not read: bitsandbytes"),
    "processor": (PLAIN | {"config.json": {"model_type": "idefics3"}}, "has no preprocessor_config.json"),
    "tokenizer": (without(PLAIN, "tokenizer.json"), "has no tokenizer.json"),
    "adapter": (
        {"adapter_config.json": {"base_model_name_or_path": "maker/base"}, "adapter_model.safetensors": WEIGHTS},
        "foveal serve maker/base --lora-modules",
    ),
    "experts": (MISTRAL | {"params.json": PARAMS | {"moe": {"num_experts": 8}}}, "'moe', which is not supported"),
}
SERVED = {
    "single": (PLAIN, ["model.safetensors"]),
    "stale-shards": (PLAIN | SHARDS, ["model.safetensors"]),
    "shards": (without(PLAIN, "model.safetensors") | SHARDS, ["model-1.safetensors", "part[2].safetensors"]),
    "mistral": (MISTRAL, ["consolidated.safetensors"]),
    "mistral-with-config": (MISTRAL | {"config.json": LLAMA}, ["consolidated.safetensors"]),
    "both-layouts": (MISTRAL | PLAIN, ["model.safetensors"]),
}
REPOSITORIES = {name: {"main": files} for name, (files, _) in (REFUSED | SERVED).items()} | {
    "tagged": {"main": configured(model_type="mamba"), "v1": PLAIN},
    "token-ids": {"main": without(PLAIN, "tokenizer.json")},
    "plugin": {"main": configured(model_type="new")},
}
CALLS = {name: (name, {}) for name in REFUSED | SERVED} | {
    "plugin": ("plugin", {"check_family": False}),
    "tag": ("tagged", {"revision": "v1"}),
    "unknown tag": ("tagged", {"revision": "v2"}),
    "unknown commit": ("tagged", {"revision": "f" * 40}),
    "token ids": ("token-ids", {"needs_tokenizer": False}),
}
FIND_EACH = """
import json, sys
from foveal.checkpoint import Checkpoint, import_transformers_without_torch
from foveal.errors import StartupError
import_transformers_without_torch()
results = {}
for label, (name, options) in json.loads(sys.argv[1]).items():
    try:
        results[label] = [path.name for path in Checkpoint.find(f"maker/{name}", **options).weight_files]
    except StartupError as error:
        results[label] = str(error)
assert "torch" not in sys.modules
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """The calls run in other processes, since the hub's client reads its variables when it is imported."""
    with serving(REPOSITORIES, tmp_path_factory.mktemp("hub")) as (env, downloads):

        def run(**variables):
            command = [sys.executable, "-c", FIND_EACH, json.dumps(CALLS)]
            done = subprocess.run(command, env=env | variables, capture_output=True, text=True, timeout=120)
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)

        online, offline = run(), run(HF_HUB_OFFLINE="1")
    requested = {name: sorted({path for each, path in downloads if each == name}) for name in REPOSITORIES}
    weights = {name: [path for path in paths if path.endswith(".safetensors")] for name, paths in requested.items()}
    return SimpleNamespace(online=online, offline=offline, requested=requested, weights=weights)


@pytest.mark.parametrize("name", REFUSED)
def test_an_unsupported_model_is_refused_in_one_line_before_any_weight_is_requested(found, name):
    assert re.search(REFUSED[name][1], found.online[name])
    assert "\n" not in found.online[name]
    assert found.requested[name]
    assert found.weights[name] == []


@pytest.mark.parametrize("name", SERVED)
def test_only_the_weights_that_are_read_are_requested_and_the_cache_then_serves_offline(found, name):
    assert found.weights[name] == found.online[name] == found.offline[name] == SERVED[name][1]


def test_a_revision_picks_the_files_and_an_unknown_one_is_named(found):
    assert found.online["tag"] == found.offline["tag"] == ["model.safetensors"]
    assert found.online["unknown tag"].startswith("maker/tagged has no revision 'v2'. Give --revision")
    assert found.online["unknown commit"].startswith(f"maker/tagged has no revision '{'f' * 40}'")
    assert "at revision 'v2'" in found.offline["unknown tag"]


def test_a_caller_may_do_without_a_tokenizer_or_a_family(found):
    assert found.online["token ids"] == found.online["plugin"] == ["model.safetensors"]
