"""Checks that a checkpoint has what its family needs, and warnings about what it has that the family does not use.

`family` is the name of a built-in family's package. Nothing here loads torch.
"""

import logging
import re
from typing import TYPE_CHECKING, Literal

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.pooling import LATE_INTERACTION
from foveal.errors import StartupError
from foveal.layers.decoder_config import ARCHITECTURES, DecoderConfig, refuse_unsupported
from foveal.layers.moe_config import MoEConfig

if TYPE_CHECKING:
    from foveal.layers.decoder import Decoder
    from foveal.layers.weights import Weights

log = logging.getLogger(__name__)

# The other families have checkpoints without an image processor config, and fall back on their authors' defaults.
_NEED_IMAGE_PROCESSOR = (
    "deepseekocr2",
    "gemma3",
    "glmocr",
    "internvl",
    "lightonocr",
    "llava",
    "paddleocr",
    "qwen2vl",
    "qwen25vl",
    "qwen25omni",
    "qwen3vl",
    "qwen35",
    "smolvlm",
)
# These families take whichever decoder `text_config` names. The others have one of their own.
_ANY_DECODER = ("internvl", "lightonocr", "llava", "pixtral", "smolvlm", "voxtral")
_PLAIN_DECODERS = ("llama", "ministral", "ministral3", "mistral", "qwen2", "qwen3")

# The LLM service warns of unread tensors with these names, and the encoder service of all others.
_DECODER_TENSOR = re.compile(r"(thinker\.)?(model\.)?((language|text)_model|llm|lm_head|layers|embed_tokens|norm)\.")
# Tensors in published checkpoints that take no part in inference: saved buffers, SigLIP's pooling head, InternViT's
# token for masked training, and an embedding that Qwen2.5-Omni declares and never uses.
_UNUSED = re.compile(
    r".*\.(inv_freq|position_ids|mask_token|audio_bos_eos_token\.weight)|.*\bvision_(model|tower)\.head\..*"
)
# LLaVA takes its features from an earlier CLIP layer, so it reads nothing of the later blocks or the final norm.
_CLIP_MODULE = re.compile(r".*\bvision_tower\..*?(post_layernorm|encoder\.layers\.\d+)\.")
_MAX_NAMES_IN_WARNING = 5


def check_processor_file(checkpoint: Checkpoint, family: str) -> None:
    if family in _NEED_IMAGE_PROCESSOR and not checkpoint.processor() and _has_tower(checkpoint):
        raise StartupError(
            f"{checkpoint.folder} has no preprocessor_config.json, and no image_processor in a processor_config.json. "
            "Copy the processor's files from the base model."
        )


def check_decoder_type(checkpoint: Checkpoint, family: str) -> None:
    """Some configs can name any decoder, and many decoders have Llama's weight names without its arithmetic."""
    known = _PLAIN_DECODERS if family in _ANY_DECODER else tuple(ARCHITECTURES)
    if family != "minicpmv" and (model_type := checkpoint.text_config.get("model_type", "llama")) not in known:
        raise StartupError(f"The model's {model_type!r} decoder is not supported. These are: {', '.join(known)}.")


def check_decoder_config(checkpoint: Checkpoint, family: str) -> None:
    check_decoder_type(checkpoint, family)
    refuse_unsupported(checkpoint.main_config)  # Older configs have the decoder's fields at the top.
    try:
        DecoderConfig.of(checkpoint.text_config)
    except KeyError as error:
        raise StartupError(f"The model's config.json lacks {error}.") from None
    architecture = ARCHITECTURES.get(checkpoint.text_config.get("model_type", ""))
    if architecture and architecture.has_experts:
        MoEConfig.of(checkpoint.text_config)


def warn_of_missing_head(checkpoint: Checkpoint, decoder: "Decoder") -> None:
    # A plugin's subclass of Decoder may not set the attribute.
    if (name := getattr(decoder, "missing_head", None)) and checkpoint.has_untied_head:
        log.warning(
            "The config has tie_word_embeddings: false, but the checkpoint lacks %s. The token embeddings are used "
            "in its place, which gives wrong answers unless the model was trained with the two tied.",
            name,
        )


def warn_of_unread_tensors(
    checkpoint: Checkpoint, family: str, weights: "Weights", part: Literal["decoder", "tower"]
) -> None:
    """Call this once `part` has loaded. Each tensor belongs to one part, so only one service warns of it."""
    has_tower = _has_tower(checkpoint)

    def owner(name: str) -> str:
        return "tower" if has_tower and not _DECODER_TENSOR.match(name) else "decoder"

    def is_expected(name: str) -> bool:
        # AutoGPTQ gives every layer a bias, and fills it with zeros if the model has none.
        if name.endswith(".bias") and f"{name.removesuffix('bias')}qweight" in checkpoint.tensors:
            return True
        if checkpoint.pooling and name.partition(".")[0] in ("score", *LATE_INTERACTION.values()):
            return True  # The pooler reads these, unless a Dense module or a flag takes their place.
        if family == "llava" and (module := _CLIP_MODULE.match(name)):
            return not any(other.startswith(module[0]) for other in weights.loaded)
        return not checkpoint.is_served(name) or bool(_UNUSED.fullmatch(name))

    unread = [name for name in weights.sources.keys() - weights.loaded if owner(name) == part and not is_expected(name)]
    if unread:
        names = sorted(weights.sources[name].name if checkpoint.is_consolidated else name for name in unread)
        rest = f" and {len(names) - _MAX_NAMES_IN_WARNING} more" if len(names) > _MAX_NAMES_IN_WARNING else ""
        log.warning(
            "The checkpoint has tensors that nothing reads: %s%s. If the model needs them, its answers will be wrong.",
            ", ".join(names[:_MAX_NAMES_IN_WARNING]),
            rest,
        )


def _has_tower(checkpoint: Checkpoint) -> bool:
    return any(checkpoint.main_config.get(name) for name in ("vision_config", "audio_config", "vision_encoder"))
