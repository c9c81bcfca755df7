"""Which quantization configs are refused from config.json alone, and so before any weight is downloaded."""

import pytest

from foveal.checkpoint import consolidated
from foveal.checkpoint.quantization import Scheme, check
from foveal.errors import StartupError

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "data_type": "int"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}


def compressed(weights=(), **fields):
    weights = {"type": "int", "num_bits": 4, "group_size": 128, "strategy": "group", "symmetric": True} | dict(weights)
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | fields


@pytest.mark.parametrize(
    "fields",
    [
        AWQ | {"version": "GEMM", "modules_to_not_convert": ["visual"]},
        GPTQ | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}, "-:.*mtp.*": True, "+:.*down_proj": {"bits": 8}}},
        GPTQ | {"group_size": -1, "checkpoint_format": "gptq_v2", "pack_dtype": "int32"},
        AUTO_ROUND | {"packing_format": "auto_round:auto_gptq", "extra_config": {"gate": {"bits": 16}}},
        FP8,
        FP8 | {"activation_scheme": "static", "weight_block_size": None},
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "FP8"}}},
        compressed(sparsity_config={}, transform_config={}, kv_cache_scheme={"num_bits": 8}),
        compressed(sparsity_config={"format": "dense", "sparsity_structure": "2:4"}),
        compressed(format="dense", config_groups={}, kv_cache_scheme={"num_bits": 8}),
    ],
)
def test_published_configs_pass_wherever_they_are_declared(fields):
    for config in {"quantization_config": fields}, {"text_config": {"quantization_config": fields}}:
        assert Scheme.of(config).method


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "torchao"}, "torchao"),
        ({"bits": 4}, "no quant_method"),
        (AWQ | {"version": "gemv"}, "AWQ with version = 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 6}, "AWQ with bits = 6"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ with checkpoint_format = 'marlin'"),
        (GPTQ | {"rotation": "hadamard"}, "GPTQ with rotation"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 5}}}, "GPTQ with bits = 5"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype = 'int16'"),
        (GPTQ | {"group_size": 24}, "groups of 1 x 24"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "AutoRound with packing_format = 'auto_round:mlx'"),
        (FP8 | {"fmt": "e5m2"}, "FP8 with fmt = 'e5m2'"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "FP8 with weight_scale_semantics"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt with quant_algo = 'W4A8_AWQ'"),
        (compressed(format="marlin-24"), "format = 'marlin-24'"),
        (compressed(format="dense"), "format = 'dense'"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config with format = 'sparse-24"),
        (compressed(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
        (compressed({"type": "float", "num_bits": 6}), "num_bits = 6"),
        (compressed(config_groups=["W4A16"]), "quantization_config is malformed"),
        ("int4", "quantization_config is malformed"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name(fields, named):
    with pytest.raises(StartupError, match=f"{named}.*Serve the model in FP8"):
        check({"quantization_config": fields})


def test_mlx_and_mistral_declare_theirs_in_other_fields():
    with pytest.raises(StartupError, match="does not read: MLX"):
        check({"quantization": {"group_size": 64, "bits": 4}})
    sizes = dict.fromkeys(("dim", "hidden_dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "norm_eps"), 1)
    blocks = {"qformat_weight": "fp8_e4m3", "block_size_out": 128, "block_size_in": 64}
    assert Scheme.of(consolidated.config_of(sizes | {"quantization": blocks})).blocks == ((128, 64),)
    with pytest.raises(StartupError, match="does not read: fp6"):
        check(consolidated.config_of(sizes | {"quantization": {"qformat_weight": "fp6"}}))
