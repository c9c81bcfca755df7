"""A transformers model without its text model's weights, which tells what the text model would have been given.

The model's own `forward` runs its vision modules and places their output. Nothing here knows how it does that.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from foveal.checkpoint import Checkpoint
from foveal.families.generic.processor import refusing_on_failure
from foveal.families.generic.prompt import refusal
from foveal.kernels.reference import Kernels

_FAKE_LOGITS = (-300.0, -1.0, 2.0, 500.0)  # Large enough for any soft cap to change them.


@dataclass(frozen=True, slots=True)
class Skeleton:
    """A model on the meta device, with the paths of its text model and its LM head."""

    model: Any
    decoder: str
    head: str

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Skeleton":
        with refusing_on_failure(checkpoint, "its model cannot be built"), torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
            model = transformers.AutoModelForImageTextToText.from_config(config, trust_remote_code=False)
        text_config = type(config.get_text_config())
        modules = dict(model.named_modules())
        decoders = [path for path, module in modules.items() if _is_text_model(module, text_config)]
        heads = [path for path in modules if path.rpartition(".")[2] == "lm_head"]
        if len(decoders) != 1 or len(heads) != 1:
            raise refusal(checkpoint, "it does not have exactly one text model and one LM head.")
        return cls(model, decoders[0], heads[0])


def _is_text_model(module: Any, text_config: type) -> bool:
    """A class from another package could compute anything from the same config."""
    same_package = type(module).__module__.rpartition(".")[0] == text_config.__module__.rpartition(".")[0]
    has_parts = hasattr(module, "layers") and hasattr(module, "embed_tokens")
    return same_package and has_parts and type(getattr(module, "config", None)) is text_config


@dataclass(frozen=True, slots=True)
class Recording:
    arguments: dict[str, Any]  # Those of the text model.
    embeddings: Tensor  # [tokens, hidden]
    is_embedded: Tensor  # [tokens]: where the model put something else in place of a token's own embedding.
    keeps_logits: bool  # Whether the logits are exactly the LM head's output for the text model's.

    def image_streams(self) -> Tensor:
        """[embedded tokens, streams, hidden]. The streams after the first are DeepStack features."""
        deep = self.arguments.get("deepstack_visual_embeds") or ()
        return torch.stack([self.embeddings[self.is_embedded], *deep], 1)


class _FakeEmbedding(nn.Module):
    """Gives each token a vector that depends on `salt`, without a table."""

    def __init__(self, hidden: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.hidden = hidden
        self.dtype = dtype
        self.salt = 0

    def forward(self, token_ids: Tensor) -> Tensor:
        columns = torch.arange(self.hidden, device=token_ids.device)
        return ((token_ids[..., None] * (columns + 1) + 37 * self.salt) % 251 - 125).to(self.dtype) / 64


class _TextModelRecorder(nn.Module):
    def __init__(self, original: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = original.config
        self.embed_tokens = _FakeEmbedding(original.config.hidden_size, dtype)
        self._names = list(signature(original.forward).parameters)
        self.calls: list[dict[str, Any]] = []

    def get_input_embeddings(self) -> nn.Module:
        return self.embed_tokens

    def forward(self, *positional: Any, **named: Any) -> Any:
        self.calls.append(arguments := dict(zip(self._names, positional, strict=False)) | named)
        return BaseModelOutputWithPast(last_hidden_state=arguments["inputs_embeds"].clone())


class _HeadRecorder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Tensor] = []

    def forward(self, hidden: Tensor) -> Tensor:
        self.calls.append(hidden)
        return hidden.new_tensor(_FAKE_LOGITS).repeat(*hidden.shape[:-1], 1)


class RecordingModel:
    def __init__(
        self, checkpoint: Checkpoint, skeleton: Skeleton, kernels: Kernels, tensors: dict[str, Tensor] | None = None
    ) -> None:
        """`tensors` stand in for the weight files, under the checkpoint's names."""
        self._kernels = kernels
        load = partial(_without_text_model(skeleton, kernels.dtype).from_pretrained, output_loading_info=True)
        with refusing_on_failure(checkpoint, "its vision modules cannot be loaded"), _no_progress_bar():
            if tensors is None:
                model, report = load(checkpoint.folder, dtype=kernels.dtype, use_safetensors=True)
            else:
                model, report = load(
                    None, dtype=kernels.dtype, config=_unquantized_config(checkpoint), state_dict=tensors
                )
        if missing := report["missing_keys"]:  # transformers would fill them with random numbers.
            raise refusal(checkpoint, f"the checkpoint lacks the tensor {min(missing)}.")
        self.model = model.to(kernels.device)
        self._decoder = model.get_submodule(skeleton.decoder)
        self._head = model.get_submodule(skeleton.head)
        for blocks in model.modules():
            if isinstance(blocks, nn.ModuleList | nn.Sequential):
                for block in blocks.children():  # Between blocks, a pass reports progress and can be interrupted.
                    block.register_forward_pre_hook(lambda *_: kernels.pace())

    @torch.inference_mode()
    def run(self, inputs: Mapping[str, Tensor], salt: int = 0) -> Recording:
        """`salt` changes the fake embeddings of text, on which those of an image must not depend."""
        device, dtype = self._kernels.device, self._kernels.dtype
        inputs = {name: x.to(device, dtype if x.is_floating_point() else x.dtype) for name, x in inputs.items()}
        self._decoder.embed_tokens.salt = salt
        try:
            logits = self.model(**inputs, use_cache=False).logits
            (arguments,), (hidden,) = self._decoder.calls, self._head.calls
        finally:
            self._decoder.calls.clear()
            self._head.calls.clear()
        (embeddings,) = arguments["inputs_embeds"]
        is_embedded = (embeddings != self._decoder.embed_tokens(inputs["input_ids"][0])).any(1)
        keeps_logits = torch.equal(hidden[0, -1], embeddings[-1]) and tuple(logits[0, -1].tolist()) == _FAKE_LOGITS
        # Some models hand inputs that they have no use for on to the text model, which has none either.
        unused = {
            name for name, value in arguments.items() if value is inputs.get(name) and name not in self._decoder._names
        }
        return Recording({k: v for k, v in arguments.items() if k not in unused}, embeddings, is_embedded, keeps_logits)


def _unquantized_config(checkpoint: Checkpoint) -> Any:
    """The model's config, without the fields by which transformers would look for a quantization library."""
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    for part in config, config.get_text_config():
        for name in "quantization_config", "compression_config":
            vars(part).pop(name, None)
    return config


def _without_text_model(skeleton: Skeleton, dtype: torch.dtype) -> Any:
    """A subclass of the model's class that drops its text model before any weight is read."""
    base = type(skeleton.model)

    def initialize(self: Any, config: Any) -> None:
        config.tie_word_embeddings = False
        base.__init__(self, config)
        self.set_submodule(skeleton.decoder, _TextModelRecorder(self.get_submodule(skeleton.decoder), dtype))
        self.set_submodule(skeleton.head, _HeadRecorder())
        self.all_tied_weights_keys = {}
        dropped = {re.escape(skeleton.decoder), re.escape(skeleton.head)}
        self._keys_to_ignore_on_load_unexpected = {*(self._keys_to_ignore_on_load_unexpected or ()), *dropped}

    # transformers converts a checkpoint's tensor names only for a class with one of its own names and modules.
    return type(base.__name__, (base,), {"__init__": initialize, "__module__": base.__module__})


@contextmanager
def _no_progress_bar() -> Iterator[None]:
    was_enabled = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers.logging.enable_progress_bar()
