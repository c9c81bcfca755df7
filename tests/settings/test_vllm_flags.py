"""Command lines as model cards write them for vLLM."""

import shlex

import pytest

from foveal.cli import parse_arguments
from foveal.settings import Settings
from foveal.settings.declarations import as_variables


def parsed(line):
    return parse_arguments(["serve", *shlex.split(line)])[1]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m --trust-remote-code --enable-prefix-caching --enable-chunked-prefill --disable-log-requests", {}),
        ("m --no-enable-prefix-caching --mm-processor-cache-gb 0 --mm-encoder-tp-mode data --async-scheduling", {}),
        ("m --reasoning-parser qwen3 --max-model-len auto -pp 1", {}),
        (
            "m --tokenizer_mode mistral --config_format mistral --load_format=mistral --limit_mm_per_prompt 'image=10'",
            {"tokenizer_mode": "mistral", "limit_mm_per_prompt": {"image": 10}},
        ),
        ("m --limit-mm-per-prompt image=5,video=1", {"limit_mm_per_prompt": {"image": 5, "video": 1}}),
        (
            "--limit-mm-per-prompt.video 0 m --limit-mm-per-prompt.image=2 --mm-processor-kwargs.max_pixels 9",
            {"limit_mm_per_prompt": {"video": 0, "image": 2}, "mm_processor_kwargs": {"max_pixels": 9}},
        ),
        ("--served-model-name a --model m --seed 0 --cpu-offload-gb 0", {"served_model_name": ["a"]}),
        ("--port 1 --model=m --no-enforce-eager", {"port": 1}),
        ("m -tp 2 --dtype half", {"tensor_parallel_size": 2, "dtype": "float16"}),
        ("m --max-model-len 32K --revision v_2", {"max_model_len": 32768, "revision": "v_2"}),
        ("m --kv-cache-dtype fp8 -q fp8", {"kv_cache_dtype": "int8", "quantization": "fp8"}),
        ("m --kv-cache-dtype int8 --quantization awq_marlin", {"kv_cache_dtype": "int8"}),
        ("m --kv-cache-dtype auto --quantization compressed-tensors", {}),
        ("m --quantization gguf --load-format gguf", {}),
        ("m --runner pooling --convert embed", {"runner": "pooling", "convert": "embed"}),
        ("m --task embed --hf-overrides {}", {"task": "embed"}),
        ("m --pooler-config.normalize false", {"pooler_config": {"use_activation": False}}),
        (
            """m --hf_overrides '{"classifier_from_token": ["no", "yes"],"is_original_qwen3_reranker": true}'""",
            {"hf_overrides": {"classifier_from_token": ["no", "yes"], "is_original_qwen3_reranker": True}},
        ),
        ("m --max-model-len 25.6k", {"max_model_len": 25600}),
        ("m --served-model-name a 'b, c'", {"served_model_name": ["a", "b, c"]}),
        ("--served-model-name a m --port 1", {"served_model_name": ["a"], "port": 1}),
        ("""m --allowed-origins '["*"]'""", {"allowed_origins": ("*",)}),
        (
            "m --allowed-origins https://App.example.com:443/,http://localhost:5173",
            {"allowed_origins": ("https://app.example.com", "http://localhost:5173")},
        ),
    ],
)
def test_a_command_means_what_it_does_in_vllm_and_reaches_a_child_whole(line, expected, monkeypatch):
    settings = parsed(line)
    assert settings == Settings("m", **expected)
    for name, value in as_variables(settings).items():
        monkeypatch.setenv(name, value)
    assert parsed("m") == settings


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --kv-cache-dtype int4", "argument --kv-cache-dtype"),
        ("m --quantization bitsandbytes", "argument --quantization: must be int4, int8 or fp8"),
        ("m --load-format dummy", "argument --load-format"),
        ("m -dp 2", "argument --data-parallel-size"),
        ("m --reasoning-parser granite", "argument --reasoning-parser"),
        ("m --allowed-origins app.example.com", "argument --allowed-origins"),
        ("m --limit-mm-per-prompt image=many", "argument --limit-mm-per-prompt"),
        ("m --hf-overrides.rope_theta 5", "argument --hf-overrides: cannot set 'rope_theta'"),
        ("""m --hf-overrides '{"architectures": ["Other"]}'""", "only to a class for sequence classification"),
        ("""m --hf-overrides '{"classifier_from_token": "no"}'""", "classifier_from_token that is two tokens"),
        ("m --pooler-config.pooling_type STEP", "pooling_type that is one of LAST, CLS, MEAN, ALL"),
        ("m --pooler-config.dimensions 0", "dimensions that is a positive integer"),
        ("m --runner draft", "argument --runner"),
        ("--served-model-name a", "required: MODEL"),
        ("--port 1 --model", "required: MODEL"),
        ("m --cpu-offload-gb 4", "argument --cpu-offload-gb"),
        ("--port 1", "required: MODEL"),
    ],
)
def test_what_foveal_does_not_do_is_refused_by_name(line, message, capsys):
    with pytest.raises(SystemExit):
        parsed(line)
    assert message in capsys.readouterr().err


def test_one_name_in_the_variable_may_hold_commas_and_spaces(monkeypatch):
    monkeypatch.setenv("FOVEAL_SERVED_MODEL_NAME", "my model, v2")
    assert parsed("m").names == ["my model, v2"]
