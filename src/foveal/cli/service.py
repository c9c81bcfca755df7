"""`foveal gateway`, `renderer`, `encoder` and `llm`: one service in this process, with no import that it can avoid."""

import gc
import os
from contextlib import ExitStack, suppress
from importlib import import_module

from foveal.checkpoint import Checkpoint, import_transformers_without_torch
from foveal.checkpoint.config import config_key
from foveal.checkpoint.pooling import PoolingFlags
from foveal.formats.tokenizer_json import tokenizer_key
from foveal.resources import startup_cache
from foveal.resources.cache_dir import CacheDir
from foveal.settings import Settings


def run(name: str, settings: Settings) -> None:
    # By default an OpenMP thread with no work spins for milliseconds, on a core that another service needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    gc.disable()  # Imports make many objects and little garbage.
    startup_cache.enable(CacheDir.at(settings.cache_dir))
    if name == "renderer":
        import_transformers_without_torch()
    import uvloop

    from foveal.rpc.threads import keep_idle_threads

    keep_idle_threads()
    checkpoint = Checkpoint.find(
        settings.model,
        settings.revision,
        needs_tokenizer=name in ("gateway", "renderer") and not settings.skip_tokenizer_init,
        check_family=name != "gateway",
        model_impl=settings.model_impl,
        tokenizer=settings.tokenizer,
        cache_dir=settings.cache_dir,
        pooling_flags=PoolingFlags.of(settings),
    )
    has_weights = name in ("encoder", "llm")
    # Only a model without a family runs transformers' modules. The others start sooner if it does not see torch.
    is_missed = name != "renderer" and _needs_transformers(name, checkpoint)
    if is_missed and (not has_weights or import_module("foveal.families").Family.of(checkpoint).is_native):
        import_transformers_without_torch()
    service = import_module(f"foveal.services.{name}.service")
    gc.freeze()
    gc.enable()
    with ExitStack() as stack:
        if has_weights:
            from foveal.resources.budget import check_weights_fit, explaining_memory

            if name == "llm" and settings.share_cores:
                check_weights_fit(checkpoint, settings)
            stack.enter_context(explaining_memory())
        uvloop.run(service.serve(settings, checkpoint))


def _needs_transformers(name: str, checkpoint: Checkpoint) -> bool:
    """Whether the start-up cache lacks the config or the tokenizer, if this service reads them."""
    with suppress(OSError):  # The service names a file that it cannot read.
        keys = [] if name == "gateway" else [config_key(checkpoint.folder, checkpoint.declared)]
        if name != "encoder":
            keys.append(tokenizer_key(checkpoint))
        return not all(map(startup_cache.has, keys))
    return True
