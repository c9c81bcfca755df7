"""The GPU memory that a tower needs, measured on PyTorch's meta device, whose tensors have sizes and no values.

The measurement takes no GPU memory and always gives the same result. An encoder and an LLM that share a GPU each make
it, and so agree on the encoder's part without talking to each other, whichever of them starts first.
"""

import copy
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.context import model_context
from foveal.errors import InvalidRequest, StartupError
from foveal.families import Family
from foveal.families.prompter import Prompter
from foveal.families.worst_case import WorstItem, worst_items
from foveal.formats.arrays import to_tensor
from foveal.kernels.layout import Segments
from foveal.kernels.quantization.weight import Weight
from foveal.kernels.reference import Kernels, Matrix
from foveal.layers.tower import Content, Tile, Tower
from foveal.layers.weights import Weights
from foveal.records import Header, Media, Modality
from foveal.resources.memory import PeakMemory
from foveal.settings import Settings

log = logging.getLogger(__name__)

GPU_BATCH_TOKENS = 4096  # The default of --encoder-batch-tokens on a GPU.
PLAN_MISMATCH = "The family's tower does not make the embeddings that its plans say."

# Safety factors on a measured peak. This one covers temporaries inside PyTorch's operations, and fragmentation.
_MARGIN = 2.0
_FUSED_MARGIN = 1.2  # Triton's kernels allocate only their outputs, so this covers just the allocator.


@dataclass(frozen=True, slots=True)
class Cost:
    """The activation memory of a tower's forward pass, per output token and per byte of input.

    Both are needed, because with a resampler a larger tile takes more memory and yields no more tokens.
    """

    per_token: float
    per_byte: float
    margin: float = _MARGIN

    def of(self, tile: Tile) -> int:
        return int(self.margin * max(self.per_token * tile.tokens, self.per_byte * tile.data.nbytes))


@dataclass(frozen=True, slots=True)
class Footprint:
    """The GPU memory that a tower needs, in bytes."""

    weights: int
    activations: int  # For a full batch or the largest tile under the server's options, whichever takes more.
    raised_activations: int  # The same, if a request raises the size with its own `mm_processor_kwargs`.
    costs: dict[Modality, Cost]


class MetaKernels(Kernels):
    """Quantizes and packs weights as another back end does, on the meta device."""

    def __init__(self, real: Kernels) -> None:
        super().__init__(torch.device("meta"), real.dtype)
        self.quantization = real.quantization
        self._packer = copy.copy(real)
        self._packer.device = self.device

    def quantize(self, weight: Tensor, bits: int = 8) -> Weight:
        return self._packer.quantize(weight.to(self.device), bits)

    def pack(self, weight: Weight, bias: Tensor | None, exact: bool = False) -> Matrix:
        weight = weight.to(self.device) if isinstance(weight, Tensor) else weight.map_rows(lambda x: x.to(self.device))
        return self._packer.pack(weight, None if bias is None else bias.to(self.device), exact)

    def pack_stack(self, weights: Iterator[Weight], count: int) -> Matrix:
        """Only the first expert is packed, since a model may have tens of thousands."""
        first = self.pack(next(weights), None)
        size = sum(tensor.nbytes for tensor in {id(each): each for each in _tensors_in(first)}.values())
        stack = torch.empty(count, size, dtype=torch.uint8, device=self.device)
        return Matrix(stack, None, first.inputs, first.outputs)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        for field in fields(value):
            yield from _tensors_in(getattr(value, field.name))
    elif isinstance(value, tuple):
        for part in value:
            yield from _tensors_in(part)


class _ShapeKernels(MetaKernels):
    """Allocates what the Triton kernels allocate, and computes nothing."""

    def linear(
        self, x: Tensor, matrix: Matrix, activation: str | None = None, residual: Tensor | None = None
    ) -> Tensor:
        y = x.new_empty(len(x), matrix.outputs)
        return y.new_empty(y.shape) if activation else y

    def gate(self, x: Tensor, activation: str) -> Tensor:
        return x.new_empty(len(x), x.shape[1] // 2)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x.new_empty(x.shape)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return x.new_empty(x.shape)

    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> None:
        pass

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        pass

    def varlen_attention(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
        return q.new_empty(q.shape)


def measure_footprint(checkpoint: Checkpoint, kernels: Kernels, settings: Settings) -> Footprint | None:
    """Measure the tower. Returns None if it cannot run on the meta device, as when a plugin reads tensors' values."""
    if not Family.of(checkpoint).is_native:  # transformers' modules read their inputs' values.
        return None
    try:
        return _measure(checkpoint, kernels, settings)
    except RuntimeError as error:
        log.warning("The tower cannot run on the meta device, so it gets a fixed share of the GPU: %s", error)
        return None


@torch.inference_mode()
def _measure(checkpoint: Checkpoint, kernels: Kernels, settings: Settings) -> Footprint:
    family = Family.of(checkpoint)
    weights = Weights.of(checkpoint, _ShapeKernels(kernels))
    weights.loaded.update(weights.sources)  # Only the encoder's real load should warn of unread tensors.
    with PeakMemory() as loading:
        tower = family.tower(weights)
    if tower is None:
        return Footprint(0, 0, 0, {})

    prompter = family.prompter()
    context = settings.max_model_len or model_context(checkpoint.text_config)
    batch_tokens = settings.encoder_batch_tokens or GPU_BATCH_TOKENS
    raised_tiles = _raised_tile_tokens(prompter, settings)
    costs: dict[Modality, Cost] = {}
    activations = raised_activations = 0
    for item in worst_items(prompter, settings):
        modality = item.media.modality
        tile = largest_tile(tower, prompter, item.media, first_frames(item.media.header), settings)
        tokens = max(batch_tokens, min(item.tile_tokens, context))
        copies = max(tokens // tile.tokens, 1)
        with PeakMemory() as memory:
            tower.forward([tile] * copies)
        per_tile = memory.peak / copies
        margin = _FUSED_MARGIN if kernels.name == "triton" else _MARGIN
        costs[modality] = Cost(per_tile / tile.tokens, per_tile / tile.data.nbytes, margin)
        token_bytes = -(-costs[modality].of(tile) // tile.tokens) + 1  # Rounded up, so that this tile fits the budget.
        activations = max(activations, tokens * token_bytes)
        raised_activations = max(raised_activations, min(raised_tiles.get(modality, 0), context) * token_bytes)
    return Footprint(loading.alive, activations, max(activations, raised_activations), costs)


def _raised_tile_tokens(prompter: Prompter, settings: Settings) -> dict[Modality, int]:
    """The tokens in each modality's largest tile, when any one option is at its upper bound."""
    items: list[WorstItem] = []
    for name, option in prompter.options.items():
        options = settings.mm_processor_kwargs | {name: option.kind(option.high)}
        with suppress(InvalidRequest, StartupError, OverflowError):  # A request with these options would be refused.
            items += worst_items(prompter, replace(settings, mm_processor_kwargs=options))
    return {item.media.modality: item.tile_tokens for item in sorted(items, key=lambda item: item.tile_tokens)}


def largest_tile(tower: Tower, prompter: Prompter, media: Media, header: Header, settings: Settings) -> Tile:
    """The largest tile of a blank item that is like `media`, with the size in `header`."""
    plan = prompter.plan_item(replace(media, header=header), settings.mm_processor_kwargs)
    picture = torch.zeros(header.height, header.width, 3, dtype=torch.uint8)
    frame = torch.zeros(header.samples) if media.modality is Modality.AUDIO else picture
    extras = {name: to_tensor(array) for name, array in media.extras.items()}
    tiles = tower.tiles(Content(media.modality, header, [frame] * (len(plan.frames) or 1), extras), plan)
    if sum(tile.tokens for tile in tiles) != plan.tokens:
        raise StartupError(PLAN_MISMATCH)
    return max(tiles, key=lambda tile: tile.data.nbytes)


def first_frames(header: Header) -> Header:
    """A video's header, cut to two frames."""
    times = header.frame_times
    return replace(header, frame_times=times[:2], duration=times[2]) if len(times) > 2 else header
