"""The table's rows. Each measures Foveal on one model, and the limit that it is held against."""

import asyncio
import gc
import logging
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.models import FIRST_WORD, Model, Scale, load_reference, qwen, smolvlm
from benchmarks.gpu.timing import copy_bandwidth, gemm_peak, kernel_seconds, wall_seconds
from foveal.checkpoint import Checkpoint
from foveal.families import Family
from foveal.kernels.choice import choose_kernels
from foveal.kernels.layout import BLOCK_SIZE, AttentionMetadata, KVCache, Segments
from foveal.kernels.quantization.rounding import to_float8, to_integers
from foveal.kernels.quantization.weight import QuantizedWeight, Weight
from foveal.kernels.reference import Kernels, Matrix, Routing
from foveal.kernels.reference.int8_kv import tensors_of
from foveal.layers.tower import Content, Tile
from foveal.layers.weights import Weights
from foveal.records import GenerateRequest, Header, Media, Modality, Prompt, Sampling
from foveal.services.llm.engine import Engine
from foveal.settings import Settings


@dataclass(frozen=True, slots=True)
class Load:
    scale: Scale = "full"
    device: str = "cuda"
    dtype: str = "bfloat16"
    streams: int = 64
    context: int = 4096  # Tokens in each sequence, in the rows on attention.
    prompt: int = 128
    answer: int = 256
    pass_tokens: int = 4096  # In a pass of the tower, as in the encoder.
    matrix_side: int = 8192
    kv_cache_mb: int = 4096
    deltanet: tuple[int, int, int, int] = (2560, 16, 32, 128)  # Qwen3.5-4B's width, key and value heads, and head size.


_DELTANET_MODEL = "Qwen3.5-4B"
_FORMATS: dict[str, Callable[[Tensor], QuantizedWeight]] = {
    "int4": partial(to_integers, bits=4, group=128),
    "int8": partial(to_integers, bits=8, group=128),
    "fp8": to_float8,
}
_ARRIVALS_FOR_EACH_STREAM = 4
REHEARSAL = Load("tiny", "cpu", "float32", 3, 64, 8, 4, 128, 64, 1, (32, 1, 2, 32))


@dataclass(frozen=True, slots=True)
class Subject:
    make: Callable[[Scale], Model]
    load: Load
    root: Path

    @property
    def model(self) -> Model:
        return self.make(self.load.scale)

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.root / self.make.__name__)

    def kernels(self) -> Kernels:
        return choose_kernels(self.load.device, self.load.dtype)

    def save(self) -> None:
        self.model.save(self.checkpoint.folder, torch.device(self.load.device))


@dataclass(frozen=True, slots=True)
class Figure:
    case: str
    limit: float
    result: float
    model: str = ""  # The model whose shapes were used, if it is not the subject.

    @property
    def share(self) -> float:
        return self.result / self.limit


@torch.inference_mode()
def decode_attention(subject: Subject, kv_cache_dtype: str = "auto") -> Iterator[Figure]:
    load, kernels = subject.load, subject.kernels()
    kernels.kv_cache_dtype = kv_cache_dtype
    attend, kv, _ = _paged(subject.model, kernels, load.streams, 1, load.context)
    rate = sum(tensor.nbytes for tensor in tensors_of(kv)) / kernel_seconds(attend, kernels.device)
    yield Figure("", copy_bandwidth(load.matrix_side, kernels.device) / 1e9, rate / 1e9)


@torch.inference_mode()
def dense_attention(subject: Subject) -> Iterator[Figure]:
    model, load, kernels = subject.model, subject.load, subject.kernels()

    def against_flash(case: str, ours: Callable[[], Tensor], qkv: list[Tensor], causal: bool) -> Figure:
        """Each of `qkv` is [batch, tokens, heads, head_dim]."""
        q, k, v = (x.contiguous().transpose(1, 2) for x in qkv)
        flash = partial(F.scaled_dot_product_attention, q, k, v, is_causal=causal, enable_gqa=q.shape != k.shape)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            expected, seconds = flash().transpose(1, 2).flatten(0, 1), kernel_seconds(flash, kernels.device)
        torch.testing.assert_close(ours(), expected, atol=0.03, rtol=0.03)
        teraflops = (2 if causal else 4) * q.numel() * q.shape[2] / 1e12
        return Figure(case, teraflops / seconds, teraflops / kernel_seconds(ours, kernels.device))

    attend, _, qkv = _paged(model, kernels, 2, load.context, load.context)
    yield against_flash("prefill", attend, qkv, causal=True)

    patches = load.pass_tokens // model.tile_tokens * model.tower_segments[0]
    head_dim = model.config.vision_config.hidden_size // model.tower_heads
    q, k, v = _normal(kernels, patches, 3 * model.tower_heads, head_dim).chunk(3, 1)
    for length in model.tower_segments:
        segments = Segments.of([length] * (patches // length), kernels.device)
        attend = partial(kernels.varlen_attention, q, k, v, segments, head_dim**-0.5)
        batched = [x.unflatten(0, (-1, length)) for x in (q, k, v)]
        yield against_flash(f"tower, runs of {length}", attend, batched, causal=False)


@torch.inference_mode()
def deltanet_decode(subject: Subject) -> Iterator[Figure]:
    load, kernels = subject.load, subject.kernels()
    mix, _, state_bytes = _deltanet(load, kernels, load.streams, 1)
    rate = state_bytes / kernel_seconds(mix, kernels.device)
    yield Figure("", copy_bandwidth(load.matrix_side, kernels.device) / 1e9, rate / 1e9, _DELTANET_MODEL)


@torch.inference_mode()
def deltanet_prefill(subject: Subject) -> Iterator[Figure]:
    load, kernels = subject.load, subject.kernels()
    mix, project, _ = _deltanet(load, kernels, 2, load.context)
    limit, rate = (2 * load.context / kernel_seconds(operation, kernels.device) for operation in (project, mix))
    yield Figure("", limit, rate, _DELTANET_MODEL)


@torch.inference_mode()
def decode_experts(subject: Subject, formats: tuple[str, ...] = ("",)) -> Iterator[Figure]:
    """One layer of Qwen3-30B-A3B's experts. The rate counts only the weights of those that are chosen."""
    load, kernels = subject.load, subject.kernels()
    count, top_k, hidden, width = (128, 8, 2048, 768) if load.scale == "full" else (8, 2, 32, 16)
    routing = Routing(torch.ones(count, device=kernels.device), top_k, renormalize=True)
    ids, weights = kernels.route(_normal(kernels, load.streams, count), routing)
    x, limit = _normal(kernels, load.streams, hidden), copy_bandwidth(load.matrix_side, kernels.device)
    for name in formats:
        pair = _weight(kernels, name, 2 * width, hidden), _weight(kernels, name, hidden, width)
        gate_up, down = (kernels.pack_stack(iter([weight] * count), count) for weight in pair)
        seconds = kernel_seconds(partial(kernels.experts, x, ids, weights, gate_up, down, "silu"), kernels.device)
        yield Figure(name, limit / 1e9, len(ids.unique()) * sum(map(_bytes, pair)) / seconds / 1e9, "Qwen3-30B-A3B")


@torch.inference_mode()
def quantized_decode(subject: Subject) -> Iterator[Figure]:
    load, kernels = subject.load, subject.kernels()
    limit = copy_bandwidth(load.matrix_side, kernels.device)
    for name in _FORMATS:
        weights, matrices, _ = _quantized_mlp(subject.model, kernels, name)
        for tokens in (1, 16):
            rate = sum(map(_bytes, weights)) / _product_seconds(kernels, matrices, tokens)
            yield Figure(f"{name}, batch of {tokens}", limit / 1e9, rate / 1e9)


@torch.inference_mode()
def quantized_prefill(subject: Subject) -> Iterator[Figure]:
    tokens, kernels = subject.load.pass_tokens, subject.kernels()
    for name in _FORMATS:
        _, matrices, dense = _quantized_mlp(subject.model, kernels, name)
        teraflops = 2 * tokens * sum(matrix.inputs * matrix.outputs for matrix in dense) / 1e12
        limit, rate = (teraflops / _product_seconds(kernels, each, tokens) for each in (dense, matrices))
        yield Figure(name, limit, rate)


def one_stream(subject: Subject) -> Iterator[Figure]:
    load, engine = subject.load, _engine(subject)
    step_bytes = subject.model.step_bytes(load.prompt + load.answer // 2, engine.kernels.dtype.itemsize)
    _, *times = (_generate(engine, 1, load) for _ in range(4))
    limit = copy_bandwidth(load.matrix_side, engine.kernels.device) / step_bytes
    yield Figure("", limit, (load.answer - 1) / median(times))


def many_streams(subject: Subject) -> Iterator[Figure]:
    load, engine = subject.load, _engine(subject)
    device, tokens = engine.kernels.device, load.streams * load.answer
    ours = wall_seconds(partial(_generate, engine, load.streams, load), device, warm_ups=1, tries=3)
    reference = load_reference(subject.checkpoint, device, engine.kernels.dtype)
    prompts = torch.tensor(_prompts(engine, load.streams, load), device=device)

    def generate() -> None:
        mask = torch.ones_like(prompts)
        whole = reference.generate(input_ids=prompts, attention_mask=mask, do_sample=False, max_new_tokens=load.answer)
        assert whole.numel() == prompts.numel() + tokens

    yield Figure("", tokens / wall_seconds(generate, device, warm_ups=1, tries=1), tokens / ours)


def steady_arrivals(subject: Subject) -> Iterator[Figure]:
    """The limit is the same work with no services: the tower's passes, and then the engine on a burst of prompts."""
    from benchmarks.gpu import serving

    load, model = subject.load, subject.model
    _engine.cache_clear()
    (alone,) = tower(subject)
    gc.collect()
    torch.cuda.empty_cache()
    seconds = [model.tile_flops / (alone.result * 1e12)]  # For each request.

    def time_a_burst(engine: Engine) -> None:
        burst = partial(_generate, engine, load.streams, replace(load, prompt=1 + model.tile_tokens + load.prompt))
        seconds.append(wall_seconds(burst, engine.kernels.device, warm_ups=0, tries=1) / load.streams)

    stream = serving.image_requests(subject.checkpoint, model.tile_side, load.prompt, load.answer)
    requests = list(islice(stream, _ARRIVALS_FOR_EACH_STREAM * load.streams))
    settings = Settings(
        "", device=load.device, dtype=load.dtype, kv_cache_mb=2 * load.kv_cache_mb, max_num_seqs=load.streams,
        mm_processor_kwargs={"max_pixels": model.tile_side**2}, limit_mm_per_prompt={"image": 1, "video": 0},
        cache_dir=str(subject.root / "cache"), one_process=True,
    )  # fmt: skip
    rate = asyncio.run(serving.serve(subject.checkpoint, settings, requests, time_a_burst))
    yield Figure("", 1 / sum(seconds), rate)


@torch.inference_mode()
def tower(subject: Subject) -> Iterator[Figure]:
    model, load, kernels, family = subject.model, subject.load, subject.kernels(), Family.of(subject.checkpoint)
    loaded = family.tower(Weights.of(subject.checkpoint, kernels))
    assert loaded
    side, count = model.tile_side, load.pass_tokens // model.tile_tokens
    media = Media(Modality.IMAGE, header=Header(side, side))
    plan, tiles = family.prompter().plan_item(media, {}), list[Tile]()
    while len(tiles) < count:
        noise = torch.randint(256, (side, side, 3), dtype=torch.uint8)
        tiles += loaded.tiles(Content(media.modality, media.header, [noise]), plan)[: count - len(tiles)]
    assert {tile.tokens for tile in tiles} == {model.tile_tokens}
    rate = count * model.tile_flops / wall_seconds(partial(loaded.forward, tiles), kernels.device)
    yield Figure("", gemm_peak(load.matrix_side, kernels.device, kernels.dtype) / 1e12, rate / 1e12)


@dataclass(frozen=True, slots=True)
class Row:
    label: str
    measure: Callable[[Subject], Iterator[Figure]]
    unit: str
    limit: str
    target: float  # The target, as a multiple of the limit.
    models: tuple[Callable[[Scale], Model], ...] = (qwen, smolvlm)
    needs: tuple[str, ...] = ()  # Modules that a bare PyTorch image lacks. Without them the row is skipped.

    @property
    def missing(self) -> list[str]:
        return [name for name in self.needs if not find_spec(name)]

    @property
    def is_slow(self) -> bool:
        return self.measure in (one_stream, many_streams, steady_arrivals)

    def figures(self, subject: Subject) -> list[Figure]:
        logging.getLogger("foveal").setLevel(logging.ERROR)  # Its advice on flags does not apply here.
        return list(self.measure(subject))


ROWS = (
    Row("Decode attention, 64 sequences of 4,096 tokens", decode_attention, "GB/s", "copy bandwidth", 0.8),
    Row("Prefill and tower attention", dense_attention, "TFLOP/s", "flash SDPA", 0.9),
    Row("One stream, 7B, bf16", one_stream, "tokens/s", "the memory-bound limit", 0.75, (qwen,)),
    Row("64 streams", many_streams, "tokens/s", "transformers' generate", 5),
    Row("Tower", tower, "TFLOP/s", "GEMM peak", 0.5),
    Row("Gated DeltaNet decode", deltanet_decode, "GB/s", "copy bandwidth", 0.7, (qwen,)),
    Row("Gated DeltaNet prefill", deltanet_prefill, "tokens/s", "its input projection", 0.5, (qwen,)),
    Row("Experts, one step of 64 sequences", decode_experts, "GB/s", "copy bandwidth", 0.7, (qwen,)),
    Row(
        "Decode attention, 8-bit KV cache",
        partial(decode_attention, kv_cache_dtype="int8"),
        "GB/s",
        "copy bandwidth",
        0.7,
    ),
    Row("Quantized products, decode", quantized_decode, "GB/s", "copy bandwidth", 0.6, (qwen,)),
    Row("Quantized products, prefill", quantized_prefill, "TFLOP/s", "the same in bf16", 0.8, (qwen,)),
    Row("Quantized experts", partial(decode_experts, formats=("int4", "fp8")), "GB/s", "copy bandwidth", 0.5, (qwen,)),
    Row(
        "Steady arrivals of images",
        steady_arrivals,
        "requests/s",
        "the tower and a burst alone",
        0.75,
        (qwen,),
        ("av", "cachetools", "llguidance", "pillow_heif"),
    ),
)


def _normal(kernels: Kernels, *shape: int) -> Tensor:
    return torch.randn(shape, device=kernels.device, dtype=kernels.dtype)


def _weight(kernels: Kernels, name: str, outputs: int, inputs: int) -> Weight:
    """A random weight in one of `_FORMATS`, or with no name a dense one."""
    weight = _normal(kernels, outputs, inputs) * inputs**-0.5
    return _FORMATS[name](weight) if name else weight


def _bytes(weight: Weight) -> int:
    if isinstance(weight, Tensor):
        return weight.nbytes
    return weight.codes.numel() * weight.bits // 8 + weight.scales.nbytes


def _quantized_mlp(
    model: Model, kernels: Kernels, name: str
) -> tuple[list[QuantizedWeight], list[Matrix], list[Matrix]]:
    """An MLP's two weights, their matrices, and dense matrices of the same values, whose products must agree."""
    hidden, inner = model.config.text_config.hidden_size, model.config.text_config.intermediate_size
    weights = [_FORMATS[name](_normal(kernels, *shape)) for shape in ((2 * inner, hidden), (hidden, inner))]
    matrices = [kernels.pack(weight, None) for weight in weights]
    dense = [kernels.pack(weight.dequantize(kernels.dtype), None) for weight in weights]
    for pair in zip(matrices, dense, strict=True):
        for tokens in (1, 16, 100):
            x = _normal(kernels, tokens, pair[0].inputs)
            actual, expected = (kernels.linear(x, matrix).float() for matrix in pair)
            assert (actual - expected).norm() < 0.05 * expected.norm(), f"{name} is wrong"  # FP8 inputs cost 0.03.
    return weights, matrices, dense


def _product_seconds(kernels: Kernels, matrices: list[Matrix], tokens: int) -> float:
    products = (partial(kernels.linear, _normal(kernels, tokens, matrix.inputs), matrix) for matrix in matrices)
    return sum(kernel_seconds(product, kernels.device) for product in products)


def _paged(
    model: Model, kernels: Kernels, sequences: int, queries: int, context: int
) -> tuple[Callable[[], Tensor], KVCache, list[Tensor]]:
    """A paged attention call over shuffled blocks, its KV cache, and the same inputs as a dense batch."""
    (heads, kv_heads, head_dim), each = model.head_shape, context // BLOCK_SIZE
    tables = torch.randperm(sequences * each).view(sequences, each).tolist()
    kv = kernels.allocate_kv(sequences * each, kv_heads, head_dim)
    k, v = _normal(kernels, 2, sequences * context, kv_heads, head_dim)
    kernels.write_kv(
        k, v, kv, AttentionMetadata.of([context] * sequences, [context] * sequences, tables, kernels.device)
    )
    q = _normal(kernels, sequences * queries, heads + 2 * kv_heads, head_dim)[:, :heads]
    metadata = AttentionMetadata.of([queries] * sequences, [context] * sequences, tables, kernels.device)
    attend = partial(kernels.paged_attention, q, kv, metadata, head_dim**-0.5)
    return attend, kv, [x.unflatten(0, (sequences, -1)) for x in (q, k, v)]


def _deltanet(
    load: Load, kernels: Kernels, sequences: int, queries: int
) -> tuple[Callable[[], None], Callable[[], Tensor], int]:
    """A Gated DeltaNet layer's three kernels, its input projection, and the bytes of state that it reads and writes."""
    hidden, key_heads, heads, dim = load.deltanet
    widths = [(2 * key_heads + heads) * dim, heads * dim, 2 * heads]
    matrix = kernels.pack(_normal(kernels, sum(widths), hidden) * hidden**-0.5, None)
    project = partial(kernels.linear, _normal(kernels, sequences * queries, hidden), matrix)
    qkv, z, gates = project().split(widths, 1)
    shapes = (4, widths[0]), (2, heads), (2 * sequences, 3, widths[0]), (2 * sequences, heads, dim, dim)
    weight, decay, windows, states = (torch.rand(shape, device=kernels.device) for shape in shapes)
    norm = _normal(kernels, dim)
    lengths = [queries] * sequences
    writes = {(index + 1) * queries - 1: sequences + index for index in range(sequences)}
    metadata = AttentionMetadata.of(lengths, lengths, [range(queries)] * sequences, kernels.device)
    metadata = metadata.for_states(range(sequences), writes)

    def mix() -> None:
        convolved = kernels.causal_conv(qkv, weight, windows, metadata)
        kernels.norm_and_gate_heads(kernels.gated_delta_rule(convolved, gates, decay, states, metadata), z, norm, 1e-6)

    return mix, project, windows.nbytes + states.nbytes


@lru_cache(1)
def _engine(subject: Subject) -> Engine:
    load = subject.load
    settings = Settings("", device=load.device, dtype=load.dtype, kv_cache_mb=load.kv_cache_mb)
    return Engine(subject.checkpoint, settings, lambda *_: None)


def _prompts(engine: Engine, count: int, load: Load) -> list[list[int]]:
    """Fresh prompts on each call, so that none is in the prefix cache."""
    return [random.choices(range(FIRST_WORD, engine.decoder.vocabulary), k=load.prompt) for _ in range(count)]


def _generate(engine: Engine, streams: int, load: Load) -> float:
    """The seconds from the first token to the last."""
    sampling, times, tokens = Sampling(temperature=0, max_tokens=load.answer), [], 0
    for prompt in _prompts(engine, streams, load):
        engine.scheduler.add(engine.prepare(GenerateRequest(Prompt(tuple(prompt)), sampling=sampling)))
    while (outputs := engine.step()) is not None:
        for _, output in outputs:
            if isinstance(output, Exception):
                raise output
            tokens += len(output.token_ids)
        if outputs:
            times.append(time.perf_counter())
    assert tokens == streams * load.answer
    return times[-1] - times[0]
