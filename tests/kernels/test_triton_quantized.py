"""The CUDA back end's quantized products, against dense products with the dequantized weights."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from foveal.kernels.quantization.weight import dense, select_columns
from foveal.kernels.reference import Routing
from support.backends import EXACT, GPU, TOLERANCE, TRITON, assert_close, build, normal
from support.needs import need
from support.weight_formats import FORMATS, random_weight

on_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
SLOW = [] if GPU else [pytest.mark.exhaustive]  # Under the interpreter.
FOR_GEMLITE = ["awq", "gptq with act-order", "q4_1", "int8 by row", "int8"]


@pytest.fixture(params=[*(pytest.param(each, marks=SLOW) for each in TRITON[:-1]), TRITON[-1]], ids=str)
def each_dtype(request):
    kernels = build(*request.param)
    kernels.exact_inputs = True
    return kernels


@pytest.fixture
def kernels():
    return build(*TRITON[-1])


def exact_product(x, weight):
    return EXACT.cast(x) @ EXACT.cast(dense(weight)).T


def relative_error(actual, expected):
    return ((EXACT.cast(actual) - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_multiplied_for_few_tokens_and_for_many(each_dtype, name):
    kernels = each_dtype
    inputs = 288 if name == "q4_k" else 144  # Past one group, and for one format past one super-group.
    weight = random_weight(name, 24, inputs)
    matrix = kernels.pack(weight, None)
    for tokens in (3, 65):
        x = normal(kernels, tokens, 300)[:, :inputs]
        assert_close(kernels.linear(x, matrix), exact_product(x, weight))


def test_codes_stay_packed(kernels):
    for name, bits in (("awq", 4), ("q6_k", 6), ("q3_k", 3), ("fp8 by row", 8)):
        assert kernels.pack(random_weight(name, 64, 256), None).weight.nbytes == 64 * 256 * bits // 8


def test_a_layer_of_several_formats_has_its_bias_activation_and_residual(kernels, monkeypatch):
    monkeypatch.setattr("foveal.kernels.triton.products.DEQUANTIZED_AT_ONCE", 128 * 64)  # Two buffers, the last short.
    parts = [random_weight("awq", 150, 64), random_weight("fp8 by block", 10, 64), normal(kernels, 8, 64).cpu() / 8]
    kernels.exact_inputs = True
    x, bias, residual = normal(kernels, 70, 64), normal(kernels, 168), normal(kernels, 70, 168)
    for weights, width in ((parts[:1], 150), (parts, 168)):
        actual = kernels.linear(x, kernels.pack_parts(weights, bias[:width]), "silu", residual[:, :width])
        exact = EXACT.pack(torch.cat([dense(weight).float() for weight in weights]), bias[:width])
        assert_close(actual, EXACT.linear(EXACT.cast(x), exact, "silu", EXACT.cast(residual[:, :width])))
        assert actual.is_contiguous()


def mixture(kernels, names, tokens=5):
    """A call of four experts, of which the last is never chosen, and its exact result."""

    def weights(outputs, inputs):
        if names == "sharded":  # Each expert's act-order leaves its half with other groups.
            whole = (random_weight("gptq with act-order", outputs, 2 * inputs) for _ in range(4))
            return [select_columns(weight, torch.arange(inputs)) for weight in whole]
        own = (names * 4)[:4]
        return [random_weight(n, outputs, inputs) if n else torch.randn(outputs, inputs).half() / 8 for n in own]

    gate_up, down = weights(64, 80), weights(80, 32)
    x = normal(kernels, tokens, 80)
    ids, shares = kernels.route(normal(kernels, tokens, 3), Routing(torch.ones(3, device=kernels.device), 2, True))
    exact = (EXACT.pack_stack(map(dense, each), 4) for each in (gate_up, down))
    expected = EXACT.experts(EXACT.cast(x), ids.cpu(), shares.cpu(), *exact, "silu")
    stacks = [kernels.pack_stack(iter(each), 4) for each in (gate_up, down)]
    return (x, ids, shares, *stacks, "silu"), expected


@pytest.mark.parametrize(
    "names",
    [["gptq with act-order"], ["q4_k"], ["nvfp4"], ["fp8 by block"], ["rotated"], ["awq", None, "q6_k"], "sharded"],
    ids=str,
)
def test_experts_stay_packed(each_dtype, names):
    arguments, expected = mixture(each_dtype, names)
    assert_close(each_dtype.experts(*arguments), expected)


def test_an_expert_that_is_not_chosen_is_not_read(kernels):
    arguments, expected = mixture(kernels, ["awq"], tokens=20)
    for stack in arguments[3:5]:
        stack.scales[3] = torch.nan
    assert_close(kernels.experts(*arguments), expected)


@pytest.mark.parametrize(("quantization", "bits", "error"), [("int4", 4, 0.1), ("int8", 8, 0.01), ("fp8", 8, 0.04)])
def test_weights_are_quantized_as_they_load(kernels, quantization, bits, error):
    kernels.quantization = quantization
    weight, x = torch.randn(64, 128) / 11, normal(kernels, 4, 128)
    matrix = kernels.pack(kernels.quantize(weight, 4), None)
    assert matrix.weight.nbytes == weight.numel() * bits // 8
    assert error / 10 < relative_error(kernels.linear(x, matrix), exact_product(x, weight)) < error
    assert kernels.pack(weight, None).weight.nbytes == weight.numel()
    assert kernels.pack_stack(iter([weight] * 2), 2).weight.nbytes == 2 * weight.numel()
    assert kernels.pack(weight, None, exact=True).weight.dtype == kernels.dtype


@pytest.fixture
def with_float8(kernels):
    if GPU and kernels.gpu.capability < 89:
        pytest.skip("needs FP8 units")
    if not GPU:  # PyTorch has the same operator for a CPU.
        kernels.gpu = replace(kernels.gpu, capability=89)
    return kernels


@pytest.mark.parametrize("exact_inputs", [False, True])
def test_fp8_rounds_each_tokens_inputs_unless_they_must_be_exact(with_float8, caplog, exact_inputs):
    kernels = with_float8
    kernels.exact_inputs = exact_inputs
    weight = random_weight("fp8 by row", 40, 100)
    x = normal(kernels, 5, 100) * kernels.cast(torch.tensor([1, 0.01, 0, 2, 1]))[:, None]
    x[4, 1:] /= 40_000  # These become subnormal.
    scales = (x.float().abs().amax(1, keepdim=True) / 448).clamp(min=1e-30)
    rounded = (x / scales).to(torch.float8_e4m3fn).float() * scales
    assert_close(kernels.linear(x, kernels.pack(weight, None)), exact_product(x if exact_inputs else rounded, weight))
    assert not caplog.records


def test_inputs_get_the_bits_of_pytorchs_fp8(kernels):
    from foveal.kernels.triton import quantized

    x = kernels.cast(torch.randn(1, 4096) * torch.logspace(-4, 2, 4096)).clamp(-448, 448)
    x[0, 0] = 448
    codes, scale = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(1, dtype=torch.float32)
    quantized.round_to_float8[(1,)](codes, scale, x, 4096, 4096)
    assert torch.equal(codes.view(torch.float8_e4m3fn).float(), (x / scale).to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(lambda y: y * 1.1, "is wrong"), (lambda y: y * torch.nan, "is wrong"), (lambda y: y[99], "out of bounds")],
)
def test_a_library_that_fails_its_check_is_left_out_with_one_warning(with_float8, monkeypatch, caplog, fault, reason):
    kernels, real = with_float8, torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **kwargs: fault(real(*args, **kwargs)))
    for _ in range(2):
        weight, x = random_weight("fp8 by row", 16, 64), normal(kernels, 3, 64)
        assert_close(kernels.linear(x, kernels.pack(weight, None)), exact_product(x, weight))
    (record,) = caplog.records
    assert "torch._scaled_mm is not used" in record.message
    assert reason in record.message


def gemlite_errors(kernels, names, sizes):
    """For each format, whether gemlite passed its check, and then the worst error."""
    found = {}
    for name in names:
        weight = random_weight(name, 256, 256)
        matrix = kernels.pack(weight, None)
        inputs = [normal(kernels, tokens, 256) for tokens in sizes]
        errors = [relative_error(kernels.linear(x, matrix), exact_product(x, weight)) for x in inputs]
        found[name] = [getattr(kernels._library(matrix), "name", None), max(errors)]
    return found


def interpret_gemlite(names):
    """Importing gemlite asks about the GPU and registers an operator, so this has a process of its own."""
    import triton

    from foveal.kernels.triton import libraries

    gpu = SimpleNamespace(name="none", multi_processor_count=2)
    driver = SimpleNamespace(
        get_current_target=lambda: SimpleNamespace(backend="cuda"),
        get_benchmarker=lambda: lambda call, quantiles: (call(), [1.0] * 3)[1],
        utils=SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": 99 * 1024}),
    )
    triton.runtime.driver.set_active(driver)
    libraries._GEMLITE = replace(libraries._GEMLITE, checked_tokens=(4,))
    with patch.multiple(torch.cuda, get_device_properties=lambda _: gpu, get_device_capability=lambda: (8, 0)):
        return gemlite_errors(build("triton", torch.float16), names, (1, 3))


@pytest.mark.parametrize("names", [pytest.param(FOR_GEMLITE, marks=SLOW, id="all")])
def test_gemlites_own_kernels_read_our_layout(kernels, names):
    if GPU and not find_spec("gemlite"):
        pytest.skip("needs gemlite")
    need(find_spec("gemlite"), "gemlite")
    if GPU:
        found = gemlite_errors(kernels, names, (1, 3, 48))
    else:
        env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run([sys.executable, "-P", __file__, *names], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        found = json.loads(done.stdout)
    assert {name: library for name, (library, _) in found.items()} == dict.fromkeys(names, "gemlite"), (
        GPU or done.stderr
    )
    assert all(error < TOLERANCE[kernels.dtype] for _, error in found.values()), found


@on_gpu
@pytest.mark.parametrize("name", ["awq", "gptq with act-order", "q4_k", "nvfp4", "fp8 by row", "rotated"])
def test_a_graph_replays_quantized_products(kernels, name):
    matrix = kernels.pack(random_weight(name, 512, 512), normal(kernels, 512))
    inputs = [normal(kernels, tokens, 512) for tokens in (1, 48, 96)]
    arguments, _ = mixture(kernels, [name, "q6_k"])

    def run():
        return [*(kernels.linear(x, matrix) for x in inputs), kernels.experts(*arguments)]

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = run()
    for x in (*inputs, arguments[0]):
        x.normal_()
    graph.replay()
    for replayed, eager in zip(outputs, run(), strict=True):
        assert_close(replayed, eager.double())


if __name__ == "__main__":
    print(json.dumps(interpret_gemlite(sys.argv[1:])))
