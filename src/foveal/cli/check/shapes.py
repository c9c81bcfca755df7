"""The tensors that a config calls for, for sizing a folder that has no weights."""

import logging

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.quantization import Scheme
from foveal.checkpoint.safetensors_header import TensorEntry
from foveal.errors import StartupError

log = logging.getLogger(__name__)

_DTYPES = {"float16": "F16", "float32": "F32"}


def shapes_from_config(checkpoint: Checkpoint) -> dict[str, TensorEntry]:
    """Build transformers' model on the meta device, and list what it would save."""
    declared = checkpoint.declared
    if Scheme.of(declared).method:
        log.warning("Only the weight files say which layers are quantized, so the model is sized as if none were.")
    dtype = _DTYPES.get(declared.get("dtype") or declared.get("torch_dtype", ""), "BF16")
    # Some configs spell their class with other capitals than transformers does.
    wanted = {name.lower() for name in declared.get("architectures") or ()}
    name = next((name for name in dir(transformers) if name.lower() in wanted), None)
    if not name:
        raise StartupError("Its memory is unknown without the weights, because transformers has no class for it.")
    model_class = getattr(transformers, name)
    with torch.device("meta"):
        model = model_class._from_config(model_class.config_class.from_dict(declared))
    saved = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    return {
        name: TensorEntry(dtype=dtype, shape=list(tensor.shape), data_offsets=[])
        for name, tensor in revert_weight_conversion(model, saved).items()
    }
