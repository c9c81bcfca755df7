"""Profiles the tower's memory at startup to size its batches, and warms it up.

On a CPU, a scaled-down copy of each worst-case item is measured. On a GPU, `foveal.resources.footprint` measures the
item at full size. No attention kernel materializes a score for every pair of patches, so a forward pass takes memory in
proportion to its input.

A CPU has nothing to warm up, so its later starts take the measurements from the start-up cache and run no pass.
"""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from foveal.checkpoint.context import model_context
from foveal.errors import StartupError
from foveal.families.prompter import Prompter
from foveal.families.worst_case import worst_items
from foveal.kernels.reference import Kernels
from foveal.layers.tower import Tile, Tower
from foveal.records import Header, Media, Modality, digest
from foveal.resources import startup_cache
from foveal.resources.budget import memory_budget
from foveal.resources.footprint import (
    GPU_BATCH_TOKENS,
    PLAN_MISMATCH,
    Cost,
    first_frames,
    largest_tile,
    measure_footprint,
)
from foveal.resources.memory import PeakMemory
from foveal.settings import MIB, Settings

log = logging.getLogger(__name__)

_SAMPLE_TOKENS = 128
# The default batch size on a CPU, for each thread. A larger batch is slower, because it outgrows the CPU's cache and
# needs freshly mapped pages.
_TOKENS_PER_THREAD = 32


@dataclass(frozen=True, slots=True)
class TowerLimits:
    """The result of profiling: a batch's token budget, the tower's memory in bytes, and each modality's cost."""

    batch_tokens: int
    memory: int
    costs: dict[Modality, Cost]

    def check(self, media: Media, tiles: list[Tile]) -> None:
        """Refuse an item that has a tile too large for the tower's memory."""
        # A modality that --limit-mm-per-prompt rules out was not measured, but a direct caller may still send it.
        costs = [self.costs[media.modality]] if media.modality in self.costs else self.costs.values()
        if (needed := max((cost.of(tile) for cost in costs for tile in tiles), default=0)) > self.memory:
            raise media.refuse(
                f"needs {needed / MIB:.1f} MiB in the tower, which has {self.memory / MIB:.1f}. "
                "Send a smaller or squarer one, or lower its size with mm_processor_kwargs."
            )


def profile_tower(
    tower: Tower, prompter: Prompter, kernels: Kernels, settings: Settings, identity: bytes
) -> TowerLimits:
    """Measure the tower's limits and warm it up. Must be called on the tower's thread.

    `identity` is a hash of the tower's weights and code.
    """
    on_cpu = kernels.device.type == "cpu"
    footprint = None if on_cpu else measure_footprint(prompter.checkpoint, kernels, settings)
    memory = memory_budget("encoder", prompter.checkpoint, kernels, settings, footprint)
    costs: dict[Modality, Cost] = {}
    default_tokens = _TOKENS_PER_THREAD * torch.get_num_threads() if on_cpu else GPU_BATCH_TOKENS
    batch_tokens = settings.encoder_batch_tokens or default_tokens
    context = settings.max_model_len or model_context(prompter.checkpoint.text_config)
    for item in worst_items(prompter, settings):
        measure = partial(_measure, tower, prompter, item.media, settings, warm_up=kernels.queued)
        if on_cpu and not kernels.queued and startup_cache.is_enabled():
            key = _profile_key(prompter, kernels, settings, identity, item.media)
            measure = partial(startup_cache.get, key, measure)
        per_token, per_byte, tile_tokens, tile_bytes = measure()
        tile = Tile(torch.empty(tile_bytes, dtype=torch.uint8, device="meta"), tile_tokens)
        costs[item.media.modality] = footprint.costs[item.media.modality] if footprint else Cost(per_token, per_byte)
        token_bytes = costs[item.media.modality].of(tile) / tile.tokens
        # A forward pass always takes at least one tile.
        batch_tokens = max(min(batch_tokens, int(memory / token_bytes)), 1)
        if (needed := min(item.tile_tokens, context) * token_bytes) > memory:
            log.warning(
                "The largest %s needs %.1f MiB in the tower, which has %.1f, so it will be refused. "
                "--mm-processor-kwargs can lower items' sizes.",
                *(item.media.modality.word, needed / MIB, memory / MIB),
            )
    log.info("The tower runs up to %d tokens in a pass, within %d MiB", batch_tokens, memory // MIB)
    return TowerLimits(batch_tokens, memory, costs)


def _profile_key(prompter: Prompter, kernels: Kernels, settings: Settings, identity: bytes, worst: Media) -> bytes:
    checkpoint = prompter.checkpoint
    model = checkpoint.fingerprint, checkpoint.config
    arithmetic = kernels.packing, kernels.exact_inputs, torch.get_num_threads(), torch.__version__
    item = worst.modality, worst.header, prompter.plan_item(worst, settings.mm_processor_kwargs)
    inputs = ascii((model, arithmetic, item, settings.mm_processor_kwargs)).encode()
    return digest(b"tower", inputs, identity, Path(__file__).read_bytes())


@torch.inference_mode()
def _measure(
    tower: Tower, prompter: Prompter, worst: Media, settings: Settings, warm_up: bool
) -> tuple[float, float, int, int]:
    """The `Cost` of a scaled-down copy of `worst`, and the tokens and bytes of its largest tile at full size."""
    header = small = first_frames(worst.header)
    while prompter.plan_item(replace(worst, header=small), settings.mm_processor_kwargs).tokens > _SAMPLE_TOKENS:
        if small == (small := _halved(small)):
            break
    sample = largest_tile(tower, prompter, worst, small, settings)
    real = largest_tile(tower, prompter, worst, header, settings)
    with PeakMemory() as memory:
        if tower.forward([sample]).shape != (sample.tokens, *tower.embedding_shape):
            raise StartupError(PLAN_MISMATCH)
    if warm_up:  # FlashAttention uses another kernel when a batch's tiles differ in size, so warm that up too.
        other = largest_tile(tower, prompter, worst, _another_size(small), settings)
        tower.forward([sample, other])
    return memory.peak / sample.tokens, memory.peak / sample.data.nbytes, real.tokens, real.data.nbytes


def _another_size(header: Header) -> Header:
    """The header of a small item that differs in both shape and length from the scaled-down worst case."""
    width, height = (200, 150) if header.width else (0, 0)
    return replace(header, width=width, height=height, samples=min(header.samples, header.sample_rate * 3 // 4))


def _halved(header: Header) -> Header:
    def half(size: int, minimum: int) -> int:
        return max(size // 2, min(size, minimum))

    samples = half(header.samples, header.sample_rate)
    return replace(header, width=half(header.width, 64), height=half(header.height, 64), samples=samples)
