"""A recorded pass against the same pass made call by call, with every option of the decoder."""

import gc

import pytest
import torch
from safetensors.torch import save_file

from foveal.kernels import cpu
from foveal.kernels.cpu.guard import UnrecordedOperation
from foveal.kernels.layout import AttentionMetadata
from foveal.kernels.reference import Kernels
from foveal.layers.decoder import Batch, Decoder, DecoderConfig
from foveal.layers.weights import Source, Weights

CONFIG = DecoderConfig(
    layers=3, hidden=48, heads=4, kv_heads=2, head_dim=12, activation="silu", eps=1e-5, rope={"rope_theta": 1e4},
    context=256, rope_axes=(0, 0, 1, 1, 2, 2), streams=2, residual_scale=0.7,
)  # fmt: skip
LAYER = {
    "input_layernorm": (48,), "post_attention_layernorm": (48,), "self_attn.q_norm": (12,), "self_attn.k_norm": (12,),
    "self_attn.q_proj": (48, 48), "self_attn.k_proj": (24, 48), "self_attn.v_proj": (24, 48),
    "self_attn.o_proj": (48, 48), "mlp.gate_proj": (48, 48), "mlp.up_proj": (48, 48), "mlp.down_proj": (48, 48),
}  # fmt: skip
BACK_ENDS = [(name, dtype, bits) for name in cpu.libraries() for dtype in cpu.DTYPES for bits in (None, "int8")]


@pytest.fixture(params=BACK_ENDS, ids=str)
def decoder(request, tmp_path):
    torch.manual_seed(0)
    shapes = {f"layers.{i}.{name}": shape for i in range(3) for name, shape in LAYER.items()}
    shapes |= {"embed_tokens": (9, 48), "norm": (48,)}
    tensors = {f"{name}.weight": torch.randn(shape) / 3 for name, shape in shapes.items()}
    save_file(tensors, path := tmp_path / "model.safetensors")
    weights = Weights(cpu.CpuKernels(*request.param), {name: Source(path, name) for name in tensors})
    return Decoder(CONFIG, weights, weights / "lm_head")


def test_a_tied_head_shares_the_tables_memory_where_the_kernels_take_it_as_it_is(tmp_path):
    shapes = {f"layers.{i}.{name}": shape for i in range(3) for name, shape in LAYER.items()}
    shapes |= {"embed_tokens": (9, 48), "norm": (48,)}
    tensors = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    save_file(tensors, path := tmp_path / "model.safetensors")
    weights = Weights(Kernels(torch.device("cpu"), torch.float32), {name: Source(path, name) for name in tensors})
    tied = Decoder(CONFIG, weights, weights / "lm_head")
    assert tied.head.matrix.weight.data_ptr() == tied.table.data_ptr()


def new_caches(decoder):
    return [decoder.kernels.allocate_kv(16, 2, 12) for _ in decoder.layers]


def step(decoder, queries, contexts, deep=False):
    x = decoder.kernels.cast(torch.randn(2, sum(queries), 48))
    metadata = AttentionMetadata.of(queries, contexts, [range(0, 16, 2), range(1, 16, 2)][: len(queries)], x.device)
    return x[0], Batch(torch.randint(200, (sum(queries), 3)), (metadata,), x[1:] if deep else None)


def test_a_recorded_pass_is_exactly_the_plain_one(decoder):
    caches, recorded = new_caches(decoder), decoder.recorded(new_caches(decoder), 40)
    gc.collect()  # The recording must own its buffers.
    steps = [
        ([40], [40]),
        ([1, 33], [41, 33]),
        ([1, 1], [42, 34]),
        ([30, 11], [72, 45]),
        ([3], [75], True),
        ([1], [76]),
    ]
    for x, batch in (step(decoder, *shape) for shape in steps):
        assert torch.equal(recorded(x, batch), decoder.forward(x, caches, batch))


def test_a_recording_ignores_the_default_dtype_of_the_program_around_it(decoder):
    x, batch = step(decoder, [9], [9])
    expected = decoder.forward(x, new_caches(decoder), batch)
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(decoder.recorded(new_caches(decoder), 40)(x, batch), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_decode_step_is_one_call(decoder):
    recorded, library, calls = decoder.recorded(new_caches(decoder), 40), decoder.kernels._calls.library, []
    library.run = lambda *arguments, run=library.run: calls.append(run(*arguments))
    recorded(*step(decoder, [1, 1], [1, 1]))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("mul_", lambda x: x.mul_(2)),
        ("add", lambda x: x + 1),
        ("silu", torch.nn.functional.silu),
        ("contiguous", lambda x: x.transpose(0, 1).contiguous()),
        ("__getitem__", lambda x: x[[0] * len(x)]),
        ("__setitem__", lambda x: x.__setitem__(0, 1)),
        ("item", lambda x: x[0, 0].item()),
        ("zero_", lambda x: x.data.zero_()),
    ],
)
@pytest.mark.parametrize("decoder", BACK_ENDS[:1], indirect=True, ids=str)
def test_a_pytorch_operation_between_kernels_cannot_be_recorded(decoder, name, operation):
    layer = decoder.layers[1]
    layer.feed_forward = lambda x, batch, mlp=layer.feed_forward: operation(mlp(x, batch))
    with pytest.raises(UnrecordedOperation, match=name):
        decoder.recorded(new_caches(decoder), 40)
