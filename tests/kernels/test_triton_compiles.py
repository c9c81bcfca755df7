"""The interpreter accepts code that the compiler would not, so compile for real GPUs too. That needs none.

A process of its own, without the interpreter, calls the back end as models do. Triton specialises each launch as it
would on that GPU, and stops short of running it. The tensors are meta tensors, so any wait for a value would fail.
"""

import json
import os
import pkgutil
import re
import subprocess
import sys
from dataclasses import fields, replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from foveal.kernels.layout import AttentionMetadata, Segments
from foveal.kernels.reference import ACTIVATIONS, Matrix, Routing
from support.needs import need
from support.weight_formats import FORMATS, random_weight

CPU, META = torch.device("cpu"), torch.device("meta")
# An A100 has 163 KB, but shares its tiles with sm_86 and sm_89.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}
# Heads, KV heads and their size, in SmolLM2, Qwen2.5-7B and Gemma 3 4B. Other sizes are padded to these.
DECODERS = [(9, 3, 64), (28, 4, 128), (8, 4, 256)]
TOWER_HEADS = [64, 72, 80, 128]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# Queries and contexts, with sizes on both sides of all that Triton specialises on.
BATCHES = [([600, 1], [900, 40]), ([1], [1]), ([1] * 16, [256] * 16), ([1] * 65, [4096] * 65), ([5, 16], [9, 33])]


def on_meta(record, offset=0):
    """With an `offset`, each tensor is a view into a larger buffer, as a graph's may be."""
    tensors = {f.name: x for f in fields(record) if torch.is_tensor(x := getattr(record, f.name))}
    views = {name: x.new_empty(x.numel() + offset, device=META)[offset:].view(x.shape) for name, x in tensors.items()}
    return replace(record, **views)


def run_attention(kernels, shape, queries, contexts, window=0):
    (heads, kv_heads, head_dim), tokens = shape, sum(queries)
    tables = [range(-(-context // 16)) for context in contexts]
    metadata = on_meta(
        AttentionMetadata.of(queries, contexts, tables, CPU, [1] * tokens if window else None), int(window > 0)
    )
    qkv = torch.empty(tokens, heads + 2 * kv_heads, head_dim, dtype=kernels.dtype, device=META)
    cache, cos = kernels.allocate_kv(256, kv_heads, head_dim), torch.empty(tokens, head_dim // 2, device=META)
    kernels.rotate_and_write(qkv, cos, cos, cache, metadata)
    kernels.paged_attention(qkv[:, :heads], cache, metadata, 0.1, window)
    return qkv, cache, metadata


def run_tower(kernels, head_dim, lengths):
    qkv = torch.empty(sum(lengths), 48, head_dim, dtype=kernels.dtype, device=META)
    cos = torch.empty(len(qkv), head_dim // 2, device=META)
    kernels.rotate(qkv[:, :32], cos, cos)
    kernels.varlen_attention(*qkv.chunk(3, 1), on_meta(Segments.of(lengths, CPU)), 0.1)


def run_rows(kernels, qkv, cache, metadata):
    x = qkv.new_empty(len(qkv), 3584)
    weight = x.new_empty(3584)
    kernels.write_kv(*qkv[:, -2 * cache.heads :].chunk(2, 1), cache, metadata)
    kernels.norm_heads(qkv[:, : -2 * cache.heads], weight[: qkv.shape[2]], 1e-6)
    kernels.rms_norm(x, weight, 1e-6)
    kernels.add_rms_norm(x, x, 1, weight, 1e-6)
    kernels.layer_norm(x, weight, weight, 1e-6)
    kernels.sigmoid_gate(x, x)
    for activation in ACTIVATIONS:
        kernels.gate(x, activation)
        kernels.linear(x, kernels.pack(x.new_empty(4304, 3584), None), activation)


def run_experts(kernels, tokens):
    """A layer of Qwen3.5-35B-A3B: 8 of 256 experts, and a shared one with a gate."""
    x = torch.empty(tokens, 2048, dtype=kernels.dtype, device=META)
    gate_up = Matrix(x.new_empty(257, 1024, 2048), None, 2048, 1024)
    down = Matrix(x.new_empty(257, 2048, 512), None, 512, 2048)
    logits = kernels.linear(x, kernels.pack(x.new_empty(257, 2048), None))
    ids, weights = kernels.route(logits, Routing(torch.empty(256, device=META), 8, renormalize=True, shared=1))
    kernels.experts(x, ids, weights, gate_up, down, "silu")


@cache
def packed(kernels, name):
    """A matrix in this format, and a stack of it for each of the experts' products."""
    weights = random_weight(name, 512, 512), random_weight(name, 512, 256)
    return kernels.pack(weights[0], None), *(kernels.pack_stack(iter([weight] * 8), 8) for weight in weights)


def run_quantized(kernels, name, tokens, with_experts):
    matrix, gate_up, down = packed(kernels, name)
    x = torch.empty(tokens, 512, dtype=kernels.dtype, device=META)
    kernels.linear(x, matrix)
    if with_experts:
        ids = x.new_empty(tokens, 9, dtype=torch.int32)
        kernels.experts(x, ids, ids.float(), gate_up, down, "silu")


def run_deltanet(kernels, queries, offset):
    """In the shapes of Qwen3.5-4B. With an `offset`, the tables are wide and unaligned, as a graph's may be."""
    plain = AttentionMetadata.of(queries, queries, [range(length + 15 * offset) for length in queries], CPU)
    metadata = on_meta(plain, offset)
    x = torch.empty(sum(queries), 12352, dtype=kernels.dtype, device=META)
    qkv, z, gates = x.split([8192, 4096, 64], 1)
    shapes = (4, 8192), (9, 3, 8192), (2, 32), (9, 32, 128, 128)
    weight, windows, decay, states = (torch.empty(shape, device=META) for shape in shapes)
    mixed = kernels.gated_delta_rule(
        kernels.causal_conv(qkv, weight, windows, metadata), gates, decay, states, metadata
    )
    kernels.norm_and_gate_heads(mixed, z, x.new_empty(128), 1e-6)


def serve(kernels, queries, contexts, window=0):
    for shape in DECODERS:
        inputs = run_attention(kernels, shape, queries, contexts, window)
    run_rows(kernels, *inputs)
    if kernels.dtype is not torch.float16:  # Its tiles are those of bfloat16.
        run_experts(kernels, sum(queries))
    if kernels.dtype == torch.bfloat16:  # These kernels are slow to compile, and their models are served in bfloat16.
        run_deltanet(kernels, queries, int(window > 0))
        run_attention(kernels, (8, 1, 512), queries, contexts, window)  # Gemma 4's full-attention layers.
        for name in ("q4_k", "nvfp4", "fp8 by row"):  # Between them, nearly every branch.
            run_quantized(kernels, name, sum(queries), with_experts=name == "q4_k")
        kernels.kv_cache_dtype = "int8"
        run_attention(kernels, DECODERS[1], queries, contexts, window)
        kernels.kv_cache_dtype = "auto"
    for head_dim in TOWER_HEADS:
        run_tower(kernels, head_dim, contexts)


def serve_quantized(kernels, queries, contexts, window=0):
    for name in FORMATS if kernels.dtype == torch.bfloat16 else ["q4_k"]:
        run_quantized(kernels, name, sum(queries), with_experts=True)
    kernels.kv_cache_dtype = "int8"
    for shape in [*DECODERS, (8, 1, 512)] if kernels.dtype == torch.bfloat16 else DECODERS[1:2]:
        run_attention(kernels, shape, queries, contexts, window)


def compile_all(capability, serve):
    import triton
    from triton.backends.compiler import GPUTarget

    import foveal.kernels.triton as package
    from foveal.kernels.triton import libraries, quantized
    from foveal.kernels.triton.tiles import Gpu

    target, launch, compiled = GPUTarget("cuda", capability, 32), triton.JITFunction.run, {}
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )

    def compile_only(function, *args, warmup, **kwargs):
        kernel = launch(function, *args, warmup=True, **kwargs)
        compiled[kernel] = kernels.dtype_name

    triton.JITFunction.run, late = compile_only, 0
    libraries.find_spec = lambda name: None  # gemlite cannot be imported without a GPU.
    for dtype in DTYPES:
        kernels = package.TritonKernels(META, dtype)
        kernels.gpu = Gpu(capability, processors=132)
        serve(kernels, *BATCHES[0])
        x = torch.empty(1, 512, dtype=dtype, device=META)  # sm_80 has no use for this kernel, and yet compiles it.
        quantized.round_to_float8[(1,)](x.byte(), x.float(), x, 512, 512)
        before = len(compiled)
        for batch in BATCHES:
            for window in (0, 1, 1024):
                serve(kernels, *batch, window)
        late += len(compiled) - before

    modules = [import_module(f"{package.__name__}.{found.name}") for found in pkgutil.iter_modules(package.__path__)]
    sources = {x.__name__: x.src for module in modules for x in vars(module).values() if type(x) is triton.JITFunction}
    return {"kernels": [describe(*entry) for entry in compiled.items()], "late": late, "sources": sources}


def describe(kernel, dtype):
    instructions = sorted(set(re.findall(r"cp\.async\.cg|wgmma|mma\.sync", kernel.asm["ptx"])))
    sizes = {"shared": kernel.metadata.shared, "binary": len(kernel.asm["cubin"])}
    return {"name": kernel.name, "dtype": dtype, "instructions": instructions, **sizes}


def build(capability, workload):
    need(find_spec("triton"), "Triton")
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", __file__, str(capability), workload.__name__]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(capability=capability, **json.loads(done.stdout))


@pytest.fixture(scope="module", params=SHARED_MEMORY, ids="sm_{}".format)
def built(request):
    return build(request.param, serve)


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", SHARED_MEMORY, ids="sm_{}".format)
def test_every_quantized_format_and_8_bit_cache_compiles_once_within_shared_memory(capability):
    built = build(capability, serve_quantized)
    assert not [kernel for kernel in built.kernels if kernel["shared"] > SHARED_MEMORY[capability]]
    assert built.late == 0


def test_every_kernel_compiles_within_shared_memory(built):
    assert all(kernel["binary"] for kernel in built.kernels)
    assert not [kernel for kernel in built.kernels if kernel["shared"] > SHARED_MEMORY[built.capability]]
    bodies = "".join(source.partition("(")[2] for source in built.sources.values())
    inlined = {name for name in built.sources if re.search(rf"\b{name}\(", bodies)}
    assert {kernel["name"] for kernel in built.kernels} == built.sources.keys() - inlined


def test_nothing_compiles_after_one_mixed_batch(built):
    assert built.late == 0


def test_attention_and_experts_are_pipelined_16_bytes_at_a_time_on_the_matrix_units(built):
    for kernel in built.kernels:
        if kernel["name"].endswith(("attention", "gemm")) and kernel["dtype"] != "float32":
            product = "wgmma" if built.capability == 90 and kernel["name"] != "split_attention" else "mma.sync"
            assert {"cp.async.cg", product} <= set(kernel["instructions"]), kernel


if __name__ == "__main__":
    print(json.dumps(compile_all(int(sys.argv[1]), globals()[sys.argv[2]])))
