"""Each block type, against the `gguf` package's own dequantizer."""

import gguf
import numpy as np
import pytest
import torch

from foveal.checkpoint.gguf.header import BLOCK_TYPES, StoredTensor
from foveal.checkpoint.gguf.recipe import Recipe
from foveal.kernels.quantization.weight import QuantizedWeight
from foveal.layers.gguf.reader import GgufTensorReader

COLUMNS = 512


def random_tensor(path, kind, *rows):
    """Random bytes, less the blocks with a scale that is not finite. Returns the stored tensor and its values."""
    ggml_type = gguf.GGMLQuantizationType[kind]
    block, size = gguf.GGML_QUANT_SIZES[ggml_type]
    count = np.prod(rows) * COLUMNS // block
    blocks = np.random.default_rng(list(path.name.encode())).integers(0, 256, (2 * count + 20, size), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.quants.dequantize(blocks, ggml_type)
    kept = np.flatnonzero(np.isfinite(values).all(1))[:count]
    path.write_bytes(b"before" + blocks[kept].tobytes())
    shape = (*rows, COLUMNS)
    return StoredTensor(str(path), kind, shape, 6, int(count * size)), torch.from_numpy(values[kept].reshape(shape))


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_block_type_stays_packed_and_has_exactly_the_packages_values(tmp_path, kind):
    tensor, expected = random_tensor(tmp_path / "data", kind, 24)
    reader = GgufTensorReader(Recipe.of(tensor))
    weight = reader.read()
    assert reader.is_quantized
    assert isinstance(weight, QuantizedWeight)
    assert weight.bits == int(next(filter(str.isdigit, kind)))
    assert int(weight.codes.max()) == 2**weight.bits - 1
    assert torch.equal(weight.dequantize(), expected)

    outline = GgufTensorReader(Recipe.of(tensor), has_values=False).read()
    assert outline.codes.is_meta
    assert (outline.shape, outline.format) == (weight.shape, weight.format)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_large_table_is_read_in_pieces_and_padded_with_zero_rows(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("foveal.layers.gguf.reader._UNPACKED_AT_ONCE", 2 * COLUMNS)
    tensor, expected = random_tensor(tmp_path / "data", kind, 5)
    weight = GgufTensorReader(Recipe((tensor,), (9, COLUMNS), zero_rows=4)).read()
    assert torch.equal(weight.dequantize(), torch.cat([expected, torch.zeros(4, COLUMNS)]))


@pytest.mark.parametrize("kinds", [("Q4_K", "Q4_K"), ("Q4_K", "Q6_K"), ("IQ4_XS", "Q5_1"), ("Q8_0", "F16")])
def test_an_experts_gate_and_up_are_joined_exactly_whatever_their_types(tmp_path, kinds):
    gate, gates = random_tensor(tmp_path / "gate", kinds[0], 3, 4)
    if kinds[1] == "F16":
        ups = torch.randn(3, 4, COLUMNS).half()
        (tmp_path / "up").write_bytes(ups.numpy().tobytes())
        up = StoredTensor(str(tmp_path / "up"), "F16", gate.shape, 0, ups.nbytes)
    else:
        up, ups = random_tensor(tmp_path / "up", kinds[1], 3, 4)
    reader = GgufTensorReader(Recipe((gate, up), (3, 8, COLUMNS), is_stack=True))
    assert isinstance(reader.read(1), QuantizedWeight) == reader.is_quantized == ("F16" not in kinds)
    assert torch.equal(reader.read(), torch.cat([gates, ups], 1))
