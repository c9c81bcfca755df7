"""Each format's reader against that format's own dequantization, on real weights."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from foveal.checkpoint import Checkpoint
from foveal.errors import StartupError
from foveal.kernels.quantization.compact import CompactWeight
from foveal.resources.weight_sizes import WeightSizes
from support.batches import weights_of
from support.checkpoints import edited, with_tensors
from support.quantizers import FORMATS, compressed, gptq, quantize

UP, DOWN = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "down"))


@pytest.fixture(scope="module")
def base(smollm, tmp_path_factory):
    """Parts of two of SmolLM2's matrices. 576 inputs end in a short group of 128."""
    folder = tmp_path_factory.mktemp("matrices")
    real = weights_of(smollm)
    save_file({UP: real.stored(UP)[:160], DOWN: real.stored(DOWN)[:64]}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(smollm.declared))
    return Checkpoint(folder)


def assert_read_as_by_the_tool(made):
    weights = weights_of(made.checkpoint)
    outline = weights_of(replace(made.checkpoint, outline=made.checkpoint.tensors))
    expected = load_file(made.dense.folder / "model.safetensors")
    assert weights.sources.keys() == outline.sources.keys() == expected.keys()
    for name, dense in expected.items():
        assert weights.is_quantized(name) == (name in made.names)
        assert weights.shape(name) == outline.shape(name) == dense.shape
        # Only NVFP4 is not exact: the tool divides by a scale, where the kernels multiply.
        torch.testing.assert_close(weights.stored(name), dense, rtol=3e-7, atol=0)
        if name in made.names:
            assert outline.matrix(name).format == weights.matrix(name).format
            assert outline.matrix(name).codes.is_meta


@pytest.mark.parametrize("format", FORMATS)
def test_a_matrix_is_what_its_own_tool_dequantizes_and_is_sized_as_it_is_held(base, tmp_path, format):
    made = quantize(base, tmp_path, {"": FORMATS[format]()})
    assert sorted(made.names) == [DOWN, UP]
    assert_read_as_by_the_tool(made)
    weights = weights_of(made.checkpoint)
    original = weights_of(base).stored(UP).float()
    assert (weights.stored(UP) - original).norm() < 0.6 * original.norm()  # The tool was driven correctly.
    held = []
    for name in made.names:
        CompactWeight.of(weights.matrix(name), torch.device("cpu")).packed.map_rows(lambda x: held.append(x.nbytes))
    assert WeightSizes(made.checkpoint).total(lambda _: 2) == pytest.approx(sum(held), rel=0.04)


def test_config_groups_whose_words_look_alike_are_told_apart(base, tmp_path):
    """4 bits in groups of 64 and 8 bits in groups of 32 both have a scale for every 8 words."""
    four, eight = compressed("W4A16", group_size=64), compressed("W4A16", ["re:.*down_proj"], num_bits=8, group_size=32)
    groups = {"a": four.config["config_groups"]["g"], "b": eight.config["config_groups"]["g"]}
    made = quantize(base, tmp_path, {"down": eight, "up": four}, four.config | {"config_groups": groups})
    assert_read_as_by_the_tool(made)

    groups["b"]["targets"] = ["re:.*another_name"]  # The stored shape still decides.
    renamed = quantize(base, tmp_path / "b", {"down": eight, "up": four}, four.config | {"config_groups": groups})
    assert torch.equal(weights_of(renamed.checkpoint).stored(DOWN), weights_of(made.dense).stored(DOWN))


def test_layers_of_one_checkpoint_may_have_different_formats(base, tmp_path):
    fp4, fp8 = FORMATS["ct-nvfp4"](), FORMATS["ct-fp8-channel"]()
    groups = {"a": fp4.config["config_groups"]["g"], "b": fp8.config["config_groups"]["g"]}
    config = fp4.config | {"config_groups": groups, "format": "mixed-precision"}
    assert_read_as_by_the_tool(quantize(base, tmp_path / "ct", {"up": fp4, "down": fp8}, config))

    config = gptq().config | {"dynamic": {"+:.*down_proj": {"bits": 8, "group_size": 64}}}
    assert_read_as_by_the_tool(quantize(base, tmp_path / "gptq", {"up": gptq(), "down": gptq(8, 64)}, config))
    assert_read_as_by_the_tool(quantize(base, tmp_path / "partly", {"up": gptq()}))


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_zero_point_of_0_survives_gptqs_first_format(base, tmp_path, bits):
    """GPTQModel writes that format by subtracting a 1 in every field from each word of the second."""

    def with_low_zeros(tensors):
        return {name: x & 0x00FFFF00 if "qzeros" in name else x for name, x in tensors.items()}

    def offset(tensors):
        ones = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]
        return {name: x - ones if "qzeros" in name else x for name, x in tensors.items()}

    made = quantize(base, tmp_path, {"": gptq(bits, symmetric=False, version="gptq_v2")})
    second = with_tensors(made.checkpoint, tmp_path / "second", with_low_zeros)
    first = with_tensors(second, tmp_path / "first", offset)
    (first.folder / "config.json").write_text((first.folder / "config.json").read_text().replace("gptq_v2", "gptq"))
    assert (weights_of(second).matrix(UP).zeros == 0).any()
    assert torch.equal(weights_of(first).stored(UP), weights_of(second).stored(UP))


def changing(suffix, change):
    return lambda tensors: {name: change(x) if name.endswith(suffix) else x for name, x in tensors.items()}


def without(suffix):
    return lambda tensors: {name: x for name, x in tensors.items() if not name.endswith(suffix)}


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("fp8-block", without("scale_inv"), "is F8_E4M3, and has no scales"),
        ("fp8-block", changing("scale_inv", lambda x: x[:, 1:].clone()), r"has the shape .* does not fit a weight"),
        ("fp8-block", changing("weight", lambda x: x.to(torch.float8_e5m2)), "quantized in F8_E5M2, which fp8 does"),
        ("fp8-block", changing("weight", lambda x: x.view(torch.int8)), "quantized in I8, which fp8 does not use"),
        ("awq", changing("qweight", lambda x: x.T.contiguous()), "neither GPTQ's shapes nor those of AWQ's gemm"),
        ("gptq", without("qzeros"), "neither GPTQ's shapes"),
        ("gptq-act-order", changing("g_idx", lambda x: x // 2), "does not put 32 inputs in each group"),
        ("ct-w4a16", changing("weight_shape", lambda x: x + 64), "do not hold its 640 inputs"),
        ("modelopt-fp8", lambda x: x | {UP.replace("weight", "pre_quant_scale"): torch.ones(576)}, "pre_quant_scale"),
    ],
)
def test_tensors_that_do_not_fit_their_format_are_refused(base, tmp_path, format, change, message):
    made = quantize(base, tmp_path, {"": FORMATS[format]()})
    with pytest.raises(StartupError, match=message):
        weights_of(with_tensors(made.checkpoint, tmp_path / "changed", change)).stored(UP)


def test_without_a_quantization_config_only_formats_that_describe_themselves_are_read(base, tmp_path):
    """Older ModelOpt checkpoints declare their format only in a file of their own."""
    made = quantize(base, tmp_path / "nvfp4", {"": FORMATS["modelopt-nvfp4"]()})
    bare = edited(made.checkpoint, tmp_path / "bare", "config.json", lambda _: base.declared)
    assert_read_as_by_the_tool(replace(made, checkpoint=bare))
    made = quantize(base, tmp_path / "gptq", {"": gptq()})
    with pytest.raises(StartupError, match=r"config\.json has no quantization_config"):
        weights_of(edited(made.checkpoint, tmp_path / "refused", "config.json", lambda _: base.declared))
