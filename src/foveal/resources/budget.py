"""Dividing a device's memory between the encoder and the LLM.

Where they share a device, each works out the same division from the device's size and the checkpoint, so it does not
matter which starts or restarts first. On a GPU the encoder gets what its tower needs, and the LLM all the rest. On a
CPU each gets a fixed share.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import psutil
import torch

from foveal.checkpoint import Checkpoint
from foveal.errors import StartupError
from foveal.kernels.reference import Kernels
from foveal.resources.footprint import Footprint, measure_footprint
from foveal.resources.weight_sizes import WeightSizes
from foveal.settings import MIB, Settings

log = logging.getLogger(__name__)

Role = Literal["encoder", "llm"]

# An allowance for each process's CUDA context, with its loaded kernels and cuBLAS's workspaces. NCCL gets one more.
CONTEXT_BYTES = 400 * MIB

# Fixed shares of spare memory. On a GPU they apply only where the other service's needs are not known.
_SHARES = {("encoder", "cpu"): 0.25, ("llm", "cpu"): 0.5, ("encoder", "cuda"): 0.25, ("llm", "cuda"): 0.7}
# The encoders' largest share of spare GPU memory. On a small card, the KV cache matters more than the largest images.
_MAX_ENCODER_SHARE = 0.4
# The largest share of currently free memory to take, since other programs may use the device.
_MAX_SHARE_OF_FREE = 0.75
_CONTAINER_LIMITS = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]
_REMEDY = "Free some memory, or serve a smaller model."


def memory_budget(
    role: Role,
    checkpoint: Checkpoint,
    kernels: Kernels,
    settings: Settings,
    tower: Footprint | None = None,
    memory: tuple[int, int] | None = None,
) -> int:
    """The bytes that a service may use for activations or KV cache. Call it after the weights are loaded.

    Pass the tower's footprint if it is already measured. `memory` stands in for `device_memory`, in an estimate.
    """
    free, total = memory or device_memory(kernels.device)
    pair = {"encoder": 1, "llm": 1}
    replicas = settings.share_device or (pair if settings.share_cores or settings.one_process else {})
    if kernels.device.type != "cuda":
        spare = (
            total - _weight_bytes(checkpoint, kernels) * max(replicas.values()) if sum(replicas.values()) > 1 else free
        )
        processes = (replicas.get(role) or 1) * (settings.tensor_parallel_size if role == "llm" else 1)
        return max(int(min(spare * _SHARES[role, "cpu"] / processes, free * _MAX_SHARE_OF_FREE)), 0)

    usable = int(total * settings.gpu_memory_utilization)
    unused = max(usable - (total - free), 0)
    if sum(replicas.values()) == 1:  # This is the only service on the GPU.
        return unused
    tower = tower or measure_footprint(checkpoint, kernels, settings)
    budget = _divide_gpu(usable, replicas or pair, tower, checkpoint, kernels, settings)[role]
    if not replicas:  # The other service may be elsewhere, and its weights may not even fit this GPU.
        budget = max(budget, int(unused * _SHARES[role, "cuda"]))
    if budget > free:
        log.warning(
            "The GPU has %d MiB free, less than the %d that --gpu-memory-utilization leaves for the %s, which takes "
            "less. Lower that flag if other programs use the GPU.",
            *(free // MIB, budget // MIB, "LLM" if role == "llm" else role),
        )
        return int(free * _MAX_SHARE_OF_FREE)
    return budget


def _divide_gpu(
    usable: int,
    replicas: dict[str, int],
    tower: Footprint | None,
    checkpoint: Checkpoint,
    kernels: Kernels,
    settings: Settings,
) -> dict[Role, int]:
    """The budget of one replica of each role. Nothing here depends on what the GPU holds at the moment."""
    encoders = replicas.get("encoder", 0)
    llms = replicas.get("llm", 0)
    model = _weight_bytes(checkpoint, kernels, settings.tensor_parallel_size)
    weights = encoders * tower.weights + llms * (model - tower.weights) if tower else model * max(encoders, llms)
    contexts = (1 if settings.one_process else encoders + llms) + (llms if settings.tensor_parallel_size > 1 else 0)
    spare = max(usable - weights - contexts * CONTEXT_BYTES, 0)

    fixed_share = spare * _SHARES["encoder", "cuda"]
    if not llms:
        for_encoders = float(spare)
    elif tower and encoders:
        # Tiles that only a request's own mm_processor_kwargs can produce are rare, so they get at most the fixed share.
        wanted = max(encoders * tower.activations, min(encoders * tower.raised_activations, fixed_share))
        for_encoders = min(wanted, spare * _MAX_ENCODER_SHARE)
    else:
        for_encoders = fixed_share if encoders else 0
    for_each_llm = (spare - for_encoders) / max(llms, 1) - _adapter_bytes(settings)
    return {"encoder": int(for_encoders / max(encoders, 1)), "llm": max(int(for_each_llm), 0)}


def _adapter_bytes(settings: Settings) -> int:
    """The memory for LoRA adapters: about twice their files, because a fused layer pads its matrices with zeros."""
    files = (path for folder in settings.lora_modules.values() for path in Path(folder).glob("*.safetensors"))
    return 2 * sum(path.stat().st_size for path in files)


def check_weights_fit(checkpoint: Checkpoint, settings: Settings) -> None:
    """Refuse a model that is too large before loading it, because the OOM killer would leave no message.

    The kernels are not chosen yet, so this assumes the smallest size that any back end could store the weights in.
    """
    on_gpu = settings.device != "cpu" and torch.cuda.is_available()
    with suppress(RuntimeError, ValueError):  # A wrong device or a damaged file is explained by the loader.
        free, _ = device_memory(torch.device(settings.device.replace("auto", "cuda") if on_gpu else "cpu"))
        sizes = WeightSizes(checkpoint, settings.quantization)
        if (needed := sizes.total(lambda _: 2, settings.tensor_parallel_size if on_gpu else 1)) > free:
            raise StartupError(
                f"The model's weights need at least {needed // MIB:,} MiB, and the {'GPU' if on_gpu else 'machine'} "
                f"has {free // MIB:,} free. {_REMEDY}{' --tensor-parallel-size splits it among GPUs.' * on_gpu}"
            )


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Turn an out-of-memory error into a `StartupError` that suggests a remedy."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise StartupError(f"Memory ran out. {_REMEDY} A lower --kv-cache-mb needs less too.") from None
        raise


def device_memory(device: torch.device) -> tuple[int, int]:
    """Free and total bytes."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)
    memory = psutil.virtual_memory()
    for path in _CONTAINER_LIMITS:  # psutil reports the host's memory, and ignores a container's limit.
        with suppress(OSError, ValueError):
            limit = int(path.read_text())
            return min(memory.available, limit - psutil.Process().memory_info().rss), min(memory.total, limit)
    return memory.available, memory.total


def _weight_bytes(checkpoint: Checkpoint, kernels: Kernels, shards: int = 1) -> int:
    """The bytes of the tower, and of the first of the decoder's `shards`."""
    narrow = ("BF16", "F16") if kernels.keeps_16_bits else ()
    sizes = WeightSizes(checkpoint, kernels.quantization)
    return sizes.total(lambda dtype: 2 if dtype in narrow else kernels.dtype.itemsize, shards)
