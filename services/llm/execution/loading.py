"""Loading the decoder, or one process's shard of it, with its adapters."""

from dataclasses import replace

from foveal.checkpoint import Checkpoint
from foveal.errors import StartupError
from foveal.families import Family
from foveal.kernels.choice import choose_kernels
from foveal.kernels.reference import Kernels
from foveal.layers.decoder import Decoder
from foveal.layers.shard import Shard, Share
from foveal.layers.weight_cache import WeightCache
from foveal.layers.weights import Weights
from foveal.resources.heap import return_memory
from foveal.services.llm.execution.lora import load_adapter
from foveal.settings import Settings


def kernels_for(settings: Settings) -> Kernels:
    kernels = choose_kernels(settings.device, settings.dtype, settings.kernels, settings.quantization)
    kernels.kv_cache_dtype = settings.kv_cache_dtype
    return kernels


def load_decoder(checkpoint: Checkpoint, kernels: Kernels, settings: Settings, share: Share) -> Decoder:
    family = Family.of(checkpoint)
    weights = Weights.of(checkpoint, kernels)
    cache = WeightCache.of(settings.cache_dir, checkpoint, family.package, "decoder", kernels)
    decoder = family.decoder(replace(weights, shard=Shard(share), cache=cache))
    for name, folder in settings.lora_modules.items():
        if name == settings.name:
            raise StartupError(f"The adapter {name} has the model's own name. Give it another in --lora-modules.")
        load_adapter(decoder, name, folder)
    return_memory()
    return decoder
