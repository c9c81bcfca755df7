"""The AMX back end. On a CPU without AMX, the same calls reach oneDNN's other bfloat16 kernels."""

import pytest
import torch
import torch.nn.functional as F

from foveal.kernels import cpu
from foveal.kernels.choice import choose_kernels
from foveal.kernels.cpu import amx

pytestmark = pytest.mark.skipif(not cpu.libraries(), reason="the CPU kernels were not built")


@pytest.fixture
def kernels(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(amx, "LIBRARY", next(iter(cpu.libraries())))
    monkeypatch.setattr(amx, "is_available", lambda: True)
    monkeypatch.setattr(amx, "_COPIED_AT_ONCE", 32 * 64)
    return choose_kernels("cpu", "bfloat16")


@pytest.mark.parametrize(("rows", "calls"), [(amx.MIN_ROWS - 1, 0), (amx.MIN_ROWS, 3)])
def test_onednn_takes_the_products_of_many_rows_even_in_a_recorded_pass(kernels, monkeypatch, rows, calls):
    weight, bias, x = (torch.randn(shape).bfloat16() for shape in ((70, 64), 70, (rows, 64)))
    residual = torch.randn(rows, 70).bfloat16()
    expected = F.silu(F.linear(x.double(), weight.double(), bias.double())) + residual
    matrix = kernels.pack(weight, bias)
    forward = kernels.record(
        lambda _, x, y: kernels.linear(x, matrix, "silu", y), 0, x.new_empty(200, 64), x.new_empty(200, 70)
    )
    seen = []
    linear = F.linear
    monkeypatch.setattr(F, "linear", lambda *arguments: seen.append(1) or linear(*arguments))
    assert (forward((), x, residual) - expected).norm() < 0.004 * expected.norm()
    assert len(seen) == calls


def test_amx_is_the_default_except_in_float32(kernels):
    assert kernels.name == choose_kernels("cpu").name == "amx"
    assert choose_kernels("cpu", "float32").name == amx.LIBRARY
