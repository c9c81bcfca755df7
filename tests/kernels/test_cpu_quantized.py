"""Each compiled library's products with quantized weights, against the same arithmetic done plainly in float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from foveal.errors import StartupError
from foveal.kernels import cpu
from foveal.kernels.cpu.packing import KERNELS, STEP_KERNELS
from foveal.kernels.quantization.hadamard import HADAMARD, WIDTH
from foveal.kernels.quantization.rounding import to_rotated_integers
from foveal.kernels.quantization.weight import QuantizedWeight, select_columns
from foveal.kernels.reference import Kernels
from support.quantized_weights import FORMATS, random_weight, values

formats = pytest.mark.parametrize("name", FORMATS)
SHAPES = [(1, 576, 96), (2, 1024, 40), (5, 38, 7), (16, 2100, 130), (301, 64, 81)]


@pytest.fixture(params=[(name, dtype) for name in cpu.libraries() for dtype in cpu.DTYPES], ids=str)
def kernels(request):
    torch.manual_seed(0)
    return cpu.CpuKernels(*request.param)


def rounded(x, matrix):
    """The inputs as the product with `matrix` sees them: reordered or rotated, and rounded to int8 in groups."""
    if not matrix.group:
        return x.double()
    order = torch.arange(x.shape[1]) if matrix.order is None else matrix.order.long()
    columns = F.pad(x.double()[:, order], (0, -len(order) % 256))
    rotation = HADAMARD.double() / WIDTH**0.5 if matrix.rotated else torch.eye(WIDTH).double()
    groups = (columns.view(-1, WIDTH) @ rotation).view(-1, 256 if matrix.has_steps else matrix.group)
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    columns = (((groups / scales).round() * scales).view(-1, WIDTH) @ rotation.T).view(len(x), -1)
    return columns if matrix.rotated else columns[:, order.argsort()]


def relative_error(actual, expected):
    return (actual.double() - expected).norm() / expected.norm()


def assert_product(kernels, matrix, dense, rows):
    x, residual = kernels.cast(torch.randn(rows, matrix.inputs)), kernels.cast(torch.randn(rows, matrix.outputs))
    inputs = rounded(x, matrix)
    expected = F.silu(F.linear(inputs[:, : dense.shape[1]], dense, matrix.bias.double())) + residual
    # In float32, only a value that lies halfway between two steps may round the other way.
    tolerance = 3e-4 if kernels.dtype == torch.float32 else 3e-3
    assert relative_error(kernels.linear(x, matrix, "silu", residual), expected) < tolerance


@formats
def test_the_product_is_that_of_the_rounded_inputs(kernels, name):
    for rows, inputs, outputs in SHAPES:
        weight = random_weight(name, outputs, inputs)
        assert_product(kernels, kernels.pack(weight, torch.randn(outputs)), values(weight), rows)


@pytest.mark.parametrize("bits", [4, 5, 6, 7, 8])
def test_so_is_the_product_of_weights_quantized_at_load(kernels, bits):
    kernels.quantization = "int8" if bits == 8 else "int4"
    for rows, inputs, outputs in SHAPES:
        weight = kernels.quantize(torch.randn(outputs, inputs) / inputs**0.5, bits)
        assert weight.bits == bits
        padded = replace(weight, padding=0).dequantize().double()
        assert_product(kernels, kernels.pack(weight, torch.randn(outputs)), padded, rows)


@pytest.mark.parametrize("bits", [4, 5, 6, 7])
def test_the_compiled_search_finds_scales_as_good_as_the_references(kernels, bits):
    kernels.quantization = "int4"
    weight = torch.randn(37, 700)
    weight[3] = 0
    compiled = kernels.quantize(weight, bits)
    errors = [
        (each.dequantize() - weight).norm() for each in (compiled, to_rotated_integers(weight, bits, compiled.group))
    ]
    assert errors[0].item() == pytest.approx(errors[1].item(), rel=1e-3)
    assert not compiled.dequantize()[3].any()


@formats
@pytest.mark.parametrize("library", cpu.libraries())
def test_with_exact_inputs_the_product_is_that_of_the_dequantized_weight(library, name):
    torch.manual_seed(0)
    kernels = cpu.CpuKernels(library, torch.float32)
    kernels.exact_inputs = True
    for rows, inputs, outputs in SHAPES:
        whole = random_weight(name, outputs, 2 * inputs)
        for columns in torch.arange(2 * inputs).chunk(2):  # A shard's groups may be ragged.
            x = torch.randn(rows, inputs)
            actual = kernels.linear(x, kernels.pack(select_columns(whole, columns), None))
            assert relative_error(actual, x.double() @ values(whole)[:, columns].T) < 2e-6


@pytest.mark.parametrize("rows", [1, 2, 6])
def test_the_largest_products_do_not_overflow(kernels, rows):
    for bits, group, steps in [(*each, False) for each in KERNELS] + [(*each, True) for each in STEP_KERNELS]:
        codes = torch.tensor([[2**bits - 1], [0]], dtype=torch.uint8).expand(2, 256)
        scales = torch.full((2, 256 // group), -128, dtype=torch.int8)
        weight = QuantizedWeight(codes, bits, group, scales, 1, super_scales=torch.ones(2, 1).half() if steps else None)
        matrix = kernels.pack(weight, None)
        assert (matrix.group, matrix.has_steps) == (group, steps)
        x = torch.tensor([1.0, -1] * 3)[:rows, None].repeat(1, 256)  # Every input rounds to 127 or to -127.
        expected = kernels.cast(x @ weight.dequantize().T)
        torch.testing.assert_close(kernels.linear(kernels.cast(x), matrix), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("kind", ["plain", "outliers", "flat"])
def test_int8_is_within_a_hundredth_of_the_exact_product(kernels, kind):
    kernels.quantization = "int8"
    weight, x = torch.randn(64, 1024), torch.randn(8, 1024)
    if kind == "outliers":
        x[:, ::WIDTH] = 100
    x = kernels.cast(x / 100 + 1 if kind == "flat" else x)
    assert relative_error(kernels.linear(x, kernels.pack(weight, None)), x.double() @ weight.double().T) < 0.01


@formats
def test_zeros_stay_zeros_and_a_nan_stays_in_its_row(kernels, name):
    x, matrix = kernels.cast(torch.zeros(2, 96)), kernels.pack(random_weight(name, 20, 96), None)
    x[1, 70] = torch.nan
    zeros, broken = kernels.linear(x, matrix)
    assert not zeros.any()
    assert broken.isnan().all()


@formats
@pytest.mark.parametrize("exact_inputs", [False, True])
def test_a_rows_product_is_the_same_in_any_batch(kernels, name, exact_inputs):
    kernels.exact_inputs = exact_inputs
    matrix, x = kernels.pack(random_weight(name, 100, 700), None), kernels.cast(torch.randn(280, 700))
    together = kernels.linear(x, matrix)
    for rows in range(1, 9):
        assert torch.equal(kernels.linear(x[-rows:], matrix), together[-rows:])


def test_parts_of_different_formats_write_side_by_side(kernels):
    weights = [random_weight(name, 20, 128) for name in ("4 bits", "4 bits in act-order", "8 bits", "FP8 by block")]
    weights.insert(2, torch.randn(3, 128))
    bias = torch.randn(83)
    x, residual = kernels.cast(torch.randn(7, 128)), kernels.cast(torch.randn(7, 83))
    sizes = [len(weight) for weight in weights]
    apart = zip(weights, bias.split(sizes), residual.split(sizes, 1), strict=True)
    expected = torch.cat([kernels.linear(x, kernels.pack(weight, b), "gelu", r) for weight, b, r in apart], 1)
    assert torch.equal(kernels.linear(x, kernels.pack_parts(weights, bias), "gelu", residual), expected)


def random_experts(name):
    """Five experts' two stacks of weights, and 21 tokens with their choices and shares."""
    stacks = [[random_weight(name, *shape) for _ in range(5)] for shape in ((192, 128), (128, 96))]
    return stacks, torch.randn(21, 128), torch.rand(21, 5).argsort()[:, :2].int().contiguous(), torch.rand(21, 2)


@formats
def test_each_expert_multiplies_as_a_linear_layer_does(kernels, name):
    stacks, x, ids, shares = random_experts(name)
    x = kernels.cast(x)
    each = torch.stack(
        [
            kernels.linear(kernels.gate(kernels.linear(x, kernels.pack(up, None)), "silu"), kernels.pack(down, None))
            for up, down in zip(*stacks, strict=True)
        ]
    )
    expected = (each[ids.long(), torch.arange(21)[:, None]].double() * shares[..., None]).sum(1)
    actual = kernels.experts(x, ids, shares, *(kernels.pack_stack(iter(stack), 5) for stack in stacks), "silu")
    torch.testing.assert_close(actual, kernels.cast(expected))


@formats
def test_the_references_quantized_experts_equal_their_dequantized_weights(name):
    kernels = Kernels(torch.device("cpu"), torch.float32)
    stacks, *routed = random_experts(name)
    packed = (kernels.pack_stack(iter(stack), 5) for stack in stacks)
    dense = (kernels.pack_stack(map(values, stack), 5) for stack in stacks)
    torch.testing.assert_close(kernels.experts(*routed, *packed, "silu"), kernels.experts(*routed, *dense, "silu"))


def test_experts_of_different_formats_are_refused(kernels):
    with pytest.raises(StartupError, match="quantized in different ways"):
        kernels.pack_stack((random_weight(name, 16, 64) for name in ("4 bits", "8 bits")), 2)


@pytest.mark.parametrize(
    ("name", "bits"),
    [("4 bits", 4.5), ("4 bits with mins", 4.625), ("4 bits with zero points", 4.1875), ("6 bits", 6.5625)],
)
def test_a_packed_weight_takes_little_more_than_in_its_file(kernels, name, bits):
    assert kernels.pack(random_weight(name, 64, 1024), None).weight.nbytes * 8 / (64 * 1024) == bits


def test_an_exact_weight_is_not_quantized(kernels):
    kernels.quantization = "int8"
    weight = torch.randn(64, 256).bfloat16()
    assert kernels.pack(weight, None).weight.nbytes <= 1.03 * weight.numel()
    assert kernels.pack(weight, None, exact=True).weight.dtype == torch.bfloat16
