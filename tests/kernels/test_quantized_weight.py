"""Selecting from, fusing, packing and making quantized weights."""

import pytest
import torch

from foveal.kernels.quantization.compact import CompactWeight
from foveal.kernels.quantization.rounding import to_float8, to_integers, to_rotated_integers
from foveal.kernels.quantization.weight import fuse, select_columns, select_rows
from support.quantized_weights import FORMATS, random_weight, values

formats = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=1e-6, atol=1e-8)


def relative_error(weight, original):
    return ((weight.dequantize() - original).norm() / original.norm()).item()


@formats
def test_a_weight_keeps_its_values_in_packed_bits(name):
    weight = random_weight(name, 9, 601)
    compact = CompactWeight.of(weight, torch.device("cpu"))
    assert compact.packed.codes.shape[1] <= 608 * weight.bits // 8
    assert_same(compact.dequantize(torch.float32), values(weight))
    rows = torch.tensor([8, 0, 8])
    assert_same(compact.dequantize(torch.float32, rows), values(weight)[rows])


@formats
def test_any_selection_of_rows_and_columns_keeps_its_values(name):
    weight = random_weight(name, 6, 768)
    rows = torch.tensor([5, 1, 2])
    shards = [part for count in (2, 3, 5, 8, 48) for part in torch.arange(768).tensor_split(count)[:3]]
    heads_reordered = torch.arange(768).view(2, 3, 128).transpose(0, 1).flatten()
    for columns in (*shards, heads_reordered, torch.randperm(768)[:300]):
        selected = select_columns(select_rows(weight, rows), columns)
        assert_same(selected.dequantize(), values(weight)[rows][:, columns])
        again = torch.arange(len(columns) // 2, len(columns))
        assert_same(select_columns(selected, again).dequantize(), values(weight)[rows][:, columns[again]])


def test_a_shard_of_whole_super_groups_keeps_the_compact_scales():
    shard = select_columns(random_weight("4 bits with mins", 4, 1024), torch.arange(512, 1024))
    assert (shard.scales.dtype, shard.super_scales.shape, shard.order) == (torch.int8, (4, 2), None)


def test_only_neighbours_of_one_format_and_order_are_fused():
    names = ["4 bits", "4 bits", "6 bits", "4 bits in act-order", "4 bits in act-order"]
    weights = [random_weight(name, 3, 256) for name in names]
    fused = fuse([*weights, weights[-1], torch.ones(1, 256), torch.ones(1, 256)])
    assert [len(weight) for weight in fused] == [6, 3, 3, 6, 2]
    assert_same(fused[0].dequantize(), torch.cat([values(weight) for weight in weights[:2]]))


@pytest.mark.parametrize("quantize", [to_integers, to_rotated_integers])
@pytest.mark.parametrize("bits", [4, 5, 6, 7, 8])
def test_rounding_normal_weights_loses_less_than_one_scale_for_all_could(quantize, bits):
    # The least root-mean-square error of any uniform quantizer with one scale for a normal distribution (Max, 1960).
    bound = {4: 0.1074, 5: 0.0591, 6: 0.0323, 7: 0.0174, 8: 0.0094}[bits]
    weight = torch.randn(200, 1000) * 1e-4
    assert relative_error(quantize(weight, bits, 32), weight) < 0.8 * bound


def test_rotation_makes_heavy_tails_harmless():
    weight = torch.distributions.StudentT(3).sample((100, 1024))
    assert relative_error(to_rotated_integers(weight, 4, 32), weight) < 0.087
    assert relative_error(to_integers(weight, 4, 32), weight) > 0.1


@pytest.mark.parametrize(
    "quantize", [to_float8, lambda x: to_integers(x, 4, 32), lambda x: to_rotated_integers(x, 4, 32)]
)
def test_a_row_of_zeros_stays_zeros(quantize):
    weight = torch.randn(3, 100).bfloat16()
    weight[1] = 0
    quantized = quantize(weight)
    assert not quantized.dequantize()[1].any()
    assert relative_error(quantized, weight.float()) < 0.11
