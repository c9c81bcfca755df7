"""The memory of `foveal serve`, from loading the model on the meta device and running the services' own sizing."""

import logging
import math
from dataclasses import dataclass, replace

import torch

from foveal.checkpoint import Checkpoint
from foveal.errors import StartupError
from foveal.families import Family
from foveal.families.worst_case import worst_items
from foveal.kernels.reference import Kernels
from foveal.launcher.placement import place
from foveal.layers.decoder import Decoder
from foveal.layers.shard import Share
from foveal.layers.weights import Weights
from foveal.resources import budget
from foveal.resources.footprint import Footprint, MetaKernels, measure_footprint
from foveal.resources.memory import PeakMemory
from foveal.resources.weight_sizes import WeightSizes
from foveal.services.llm.execution.loading import kernels_for, load_decoder
from foveal.services.llm.sizing import engine_bytes, size_engine
from foveal.settings import MIB, Settings

log = logging.getLogger(__name__)

# What processes hold besides the model, as measured on Linux. docs/cli.md gives the method.
_FRONT_BYTES = 650 * MIB  # The launcher, the gateway, the renderer, the grammars' process, and shared libraries.
_WORKER_BYTES = 360 * MIB  # An encoder or an LLM, with torch loaded.


@dataclass(frozen=True, slots=True)
class Estimate:
    """The memory on the first LLM's device, in bytes, for all the replicas that share that device."""

    device: str
    context: int
    parts: dict[str, int]
    free: int
    total: int
    refusal: str | None  # Why the LLM would not start. The parts are then those that one whole context needs.


@torch.inference_mode()
def estimate(checkpoint: Checkpoint, settings: Settings) -> Estimate:
    """`checkpoint` has an outline. What the loaders refuse is raised, and a lack of memory is in the result."""
    _, settings = place(settings)[0]
    kernels = kernels_for(settings)
    on_cpu = kernels.device.type == "cpu"
    free, total = budget.device_memory(kernels.device)
    encoders = settings.share_device.get("encoder", 0)
    llms = settings.share_device["llm"] * (settings.tensor_parallel_size if on_cpu else 1)
    decoder, decoder_bytes = _load_decoder(checkpoint, kernels, settings)
    tower = _measure_tower(checkpoint, kernels, settings)
    processes = encoders + llms
    parts = {
        "Decoder's weights": llms * decoder_bytes,
        "Tower's weights": encoders * tower.weights,
        "Processes": _FRONT_BYTES + processes * _WORKER_BYTES if on_cpu else processes * budget.CONTEXT_BYTES,
    }
    loaded = sum(parts.values())
    left = max(free - loaded, 0)

    # As in the services, a tower that could not be measured gets a fixed share of a GPU.
    measured = tower if tower.costs or not tower.weights else None
    worst = worst_items(Family.of(checkpoint).sizing_prompter(), settings)
    limits = refusal = None
    context = min(settings.max_model_len or decoder.config.context, decoder.config.context)
    try:
        if not left:
            raise StartupError(_too_large(checkpoint, loaded, parts["Processes"], free, kernels))
        budget.check_weights_fit(checkpoint, settings)
        for_llm = budget.memory_budget("llm", checkpoint, kernels, settings, measured, (left, total))
        limits, context = size_engine(decoder, worst, for_llm, settings, left)
    except StartupError as error:
        refusal = str(error)
    cache, state, step = engine_bytes(decoder, limits, context, settings)
    parts |= {"KV cache": llms * cache, "Recurrent state": llms * state, "Activations of the largest step": llms * step}
    if encoders and tower.weights:
        activations = tower.activations
        if not refusal:
            room = budget.memory_budget("encoder", checkpoint, kernels, settings, measured, (left, total))
            if activations > room:
                log.warning("The largest items may not fit the tower. --mm-processor-kwargs can lower their sizes.")
            activations = min(activations, room)
        parts["Activations of the tower's largest pass"] = encoders * activations
        parts["Cache of embeddings"] = encoders * settings.encoder_cache_mb * MIB * on_cpu
    if on_cpu and not refusal and sum(parts.values()) > free:
        log.warning(
            "With full caches and the largest items, the server could need more memory than is free. Lower "
            "--kv-cache-mb or --encoder-cache-mb, or the sizes in --mm-processor-kwargs."
        )
    precision = f"{kernels.dtype_name}{f' with {kernels.quantization} weights' if kernels.quantization else ''}"
    return Estimate(f"{kernels.device}, {precision}, {kernels.name} kernels", context, parts, free, total, refusal)


def _too_large(checkpoint: Checkpoint, needed: int, processes: int, free: int, kernels: Kernels) -> str:
    remedies = ["Free some memory"]
    if kernels.device.type == "cuda":
        remedies.append("split the decoder among more GPUs with --tensor-parallel-size")
    now = WeightSizes(checkpoint, kernels.quantization).total(lambda _: 2)
    for quantization in "int8", "int4":
        share = WeightSizes(checkpoint, quantization).total(lambda _: 2) / now
        if share < 1 and (needed - processes) * share + processes < free:
            remedies.append(f"shrink the weights with --quantization {quantization}")
            break
    return (
        f"The weights and the processes need {needed // MIB:,} MiB, and {free // MIB:,} are free. "
        f"{', '.join(remedies)}, or serve a smaller model."
    )


def _load_decoder(checkpoint: Checkpoint, kernels: Kernels, settings: Settings) -> tuple[Decoder, int]:
    """The first rank's decoder, and the bytes of its weights."""
    with PeakMemory() as memory:
        decoder = load_decoder(checkpoint, MetaKernels(kernels), settings, Share(0, settings.tensor_parallel_size))
    decoder.kernels = kernels  # Sizing asks them for the device, and for the cache's layout.
    return decoder, memory.alive


def _measure_tower(checkpoint: Checkpoint, kernels: Kernels, settings: Settings) -> Footprint:
    family = Family.of(checkpoint)
    weights = Weights.of(checkpoint, MetaKernels(kernels))
    if not family.is_native:
        from foveal.families.generic.model import tower_tensors  # Imported late, because that takes seconds.

        log.warning(
            "The encoder verifies transformers' vision modules once it has their weights, and may refuse the model "
            "then. Their activations are not in the estimate."
        )
        parameters = sum(math.prod(weights.shape(name)) for name in tower_tensors(checkpoint, weights))
        return Footprint(parameters * kernels.dtype.itemsize, 0, 0, {})
    with PeakMemory() as memory:
        tower = family.tower(weights)
    if tower is None:
        return Footprint(0, 0, 0, {})
    if kernels.device.type == "cpu":  # A CPU's default batch is smaller than nearly any tile.
        settings = replace(settings, encoder_batch_tokens=settings.encoder_batch_tokens or 1)
    footprint = measure_footprint(checkpoint, kernels, settings) or Footprint(0, 0, 0, {})
    return replace(footprint, weights=memory.alive)
