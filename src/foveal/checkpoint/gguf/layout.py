"""A GGUF model's tensors, as transformers would name and shape them."""

from typing import Any

from foveal.checkpoint.gguf.architectures import ARCHITECTURES
from foveal.checkpoint.gguf.decoder_layout import decoder_recipes
from foveal.checkpoint.gguf.header import GgufHeader, tensors_of
from foveal.checkpoint.gguf.recipe import Recipe
from foveal.checkpoint.gguf.tower_layout import tower_recipes
from foveal.errors import StartupError


def recipes(headers: list[GgufHeader], config: dict[str, Any]) -> dict[str, Recipe]:
    """`headers` are those of the model's files and then of any mmproj file. `config` has transformers' defaults."""
    model_type = config["model_type"]
    architecture = ARCHITECTURES[model_type]
    body = "model."
    result = {}
    files = headers
    try:
        if architecture.projector:
            *headers, projector = headers
            files = [projector]
            result = tower_recipes(projector.tensors, model_type, config["vision_config"])
            body += "text_model." if architecture.projector == "idefics3" else "language_model."
        files = headers
        text = config.get("text_config", config)
        return result | decoder_recipes(tensors_of(headers), architecture.decoder, text, body)
    except KeyError as error:
        raise StartupError(f"{files[0].name} does not fit a {model_type} model, at the tensor {error}.") from None
    except (ValueError, IndexError):
        raise StartupError(f"{files[0].name} has a tensor with other axes than a {model_type} model's.") from None
