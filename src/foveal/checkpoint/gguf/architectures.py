"""The models that Foveal reads from GGUF."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class GgufArchitecture:
    decoder: str  # `general.architecture` in the model's file.
    projector: str | None = None  # The projector type in its mmproj file.
    text_type: str | None = None  # The model type of its decoder alone, if Foveal serves that.


# By the base model's `model_type`.
ARCHITECTURES = {
    "llama": GgufArchitecture("llama"),
    "idefics3": GgufArchitecture("llama", "idefics3"),
    "smolvlm": GgufArchitecture("llama", "idefics3"),
    "qwen2": GgufArchitecture("qwen2"),
    "qwen2_vl": GgufArchitecture("qwen2vl", "qwen2vl_merger"),
    "qwen2_5_vl": GgufArchitecture("qwen2vl", "qwen2.5vl_merger"),
    "qwen3": GgufArchitecture("qwen3"),
    "qwen3_moe": GgufArchitecture("qwen3moe"),
    "qwen3_vl": GgufArchitecture("qwen3vl", "qwen3vl_merger"),
    "qwen3_vl_moe": GgufArchitecture("qwen3vlmoe", "qwen3vl_merger"),
    "qwen3_5": GgufArchitecture("qwen35", "qwen3vl_merger", "qwen3_5_text"),
    "qwen3_5_text": GgufArchitecture("qwen35"),
    "qwen3_5_moe": GgufArchitecture("qwen35moe", "qwen3vl_merger", "qwen3_5_moe_text"),
    "qwen3_5_moe_text": GgufArchitecture("qwen35moe"),
    "gemma3": GgufArchitecture("gemma3", "gemma3", "gemma3_text"),
    "gemma3_text": GgufArchitecture("gemma3"),
    "gemma4": GgufArchitecture("gemma4", "gemma4v", "gemma4_text"),
    "gemma4_text": GgufArchitecture("gemma4"),
    "gemma4_unified": GgufArchitecture("gemma4", "gemma4uv", "gemma4_unified_text"),
    "gemma4_unified_text": GgufArchitecture("gemma4"),
}
DECODERS = sorted({architecture.decoder for architecture in ARCHITECTURES.values()})
