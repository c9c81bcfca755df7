"""Foveal: a server for vision-language models."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "LLM",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "LoRARequest",
    "PoolingParams",
    "PoolingRequestOutput",
    "RepetitionDetectionParams",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
]

if TYPE_CHECKING:
    from foveal.offline.adapters import LoRARequest
    from foveal.offline.llm import LLM
    from foveal.offline.outputs import CompletionOutput, RequestOutput
    from foveal.offline.pooling_outputs import EmbeddingRequestOutput, PoolingRequestOutput, ScoringRequestOutput
    from foveal.offline.pooling_params import PoolingParams
    from foveal.offline.sampling import RepetitionDetectionParams, SamplingParams
    from foveal.offline.structured import StructuredOutputsParams
else:
    _MODULES = {
        "LLM": "llm",
        "CompletionOutput": "outputs",
        "EmbeddingRequestOutput": "pooling_outputs",
        "LoRARequest": "adapters",
        "PoolingParams": "pooling_params",
        "PoolingRequestOutput": "pooling_outputs",
        "RepetitionDetectionParams": "sampling",
        "RequestOutput": "outputs",
        "SamplingParams": "sampling",
        "ScoringRequestOutput": "pooling_outputs",
        "StructuredOutputsParams": "structured",
    }

    def __getattr__(name):
        """These load on first use, since the gateway and the renderer import this package and must not load torch."""
        if module := _MODULES.get(name):
            return getattr(import_module(f"foveal.offline.{module}"), name)
        raise AttributeError(f"module 'foveal' has no attribute {name!r}")
