"""A tower that runs transformers' modules, and the decoder's weights under the names that transformers gives them."""

import logging
from dataclasses import replace
from importlib import import_module

import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from foveal.checkpoint import Checkpoint
from foveal.errors import BadMedia
from foveal.families.generic.processor import ImageProcessor, refusing_on_failure
from foveal.families.generic.prompt import refusal, text_model
from foveal.families.generic.recording import RecordingModel, Skeleton
from foveal.families.generic.verification import Verifier
from foveal.layers.decoder import Decoder
from foveal.layers.tower import Content, Tile
from foveal.layers.weights import Weights
from foveal.records import Media, Modality, Plan

log = logging.getLogger(__name__)

_BODY = "model.language_model."  # Every family's `load_decoder` finds its weights under these two.
_HEAD = "lm_head."


class TransformersTower:
    """An image is one tile, which holds the processor's output for a prompt that has only that image."""

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        log.warning(
            "%s runs its processor and vision modules through transformers. This path is slower than a family of "
            "Foveal's own, and takes no video or audio.",
            checkpoint.model_type,
        )
        self.checkpoint = checkpoint
        self.processor = ImageProcessor(checkpoint)
        skeleton = Skeleton.of(checkpoint)
        names = weights.sources.keys() - _decoder_names(checkpoint, skeleton, weights).keys()
        self.model = RecordingModel(checkpoint, skeleton, weights.kernels, _dequantized(checkpoint, weights, names))
        weights.ignore(names)  # Fingerprinted.
        log.info("Verifying the model on sample images. On a CPU this can take minutes")
        verifier = Verifier(self.processor, self.model)
        try:
            with refusing_on_failure(checkpoint, "it fails on a prompt with an image"):
                if reason := verifier.verify():
                    log.warning("This model takes one image in a prompt, because with two, %s.", reason)
        except BadMedia as error:
            raise refusal(checkpoint, f"an ordinary image {error.reason}") from None
        has_deepstack = text_model(checkpoint).family == "qwen3vl"
        streams = 1 + (len(checkpoint.config["vision_config"]["deepstack_visual_indexes"]) if has_deepstack else 0)
        if verifier.streams != streams:
            raise refusal(checkpoint, "it gives its text model other DeepStack features than its config lists.")
        self.embedding_shape = (streams, checkpoint.text_config["hidden_size"])
        # Everything besides the checkpoint that decides an image's embeddings.
        self.implementation = f"{transformers.__version__} {type(self.processor.processor.image_processor).__name__}"

    def tiles(self, content: Content, plan: Plan) -> list[Tile]:
        image = Image.fromarray(content.whole.numpy())
        size = (plan.sizes[0].width, plan.sizes[0].height) if plan.sizes else (0, 0)
        if not (0 < size[0] <= image.width and 0 < size[1] <= image.height):
            raise Media(content.modality).refuse("does not match its plan.")
        resized = image.resize(size, Image.Resampling.BICUBIC)  # Only a low-detail image changes.
        processed = self.processor.process(resized, bool(plan.options.get("among_others")))
        if processed.expansion.plan != plan:
            raise Media(content.modality).refuse("does not match its plan.")
        # The encoder estimates memory from the size of a tile's data, so the largest input is there too.
        pixels = max(processed.inputs.values(), key=lambda tensor: tensor.nbytes)
        return [Tile(pixels, plan.tokens, extras=processed.inputs)]

    def forward(self, tiles: list[Tile]) -> Tensor:
        return torch.cat([self._encode(tile) for tile in tiles])

    def _encode(self, tile: Tile) -> Tensor:
        recording = self.model.run(tile.extras)
        is_slot = torch.isin(tile.extras["input_ids"][0], torch.tensor(sorted(self.processor.conventions.slots or ())))
        if not recording.is_embedded.cpu().equal(is_slot):
            raise Media(Modality.IMAGE).refuse("cannot be used: the model embeds other tokens for it than at start-up.")
        return recording.image_streams()[: tile.tokens]


def _dequantized(checkpoint: Checkpoint, weights: Weights, names: set[str]) -> dict[str, Tensor] | None:
    """The dense tensors that transformers' modules need of a quantized checkpoint. None if it can read the files."""
    if not any(source.reader for source in weights.sources.values()):
        return None
    dtype = weights.kernels.dtype
    stored = ((name, weights.matrix(name)) for name in names if checkpoint.is_served(name))
    return {name: each if isinstance(each, Tensor) else each.dequantize(dtype) for name, each in stored}


def load_tower(checkpoint: Checkpoint, weights: Weights) -> TransformersTower:
    return TransformersTower(checkpoint, weights)


def tower_tensors(checkpoint: Checkpoint, weights: Weights) -> set[str]:
    """The names of all tensors but those of the text model and the LM head."""
    return weights.sources.keys() - _decoder_names(checkpoint, Skeleton.of(checkpoint), weights).keys()


def load_decoder(checkpoint: Checkpoint, weights: Weights) -> Decoder:
    family = import_module(f"foveal.families.{text_model(checkpoint).family}.model")
    skeleton = Skeleton.of(checkpoint)
    names = _decoder_names(checkpoint, skeleton, weights)
    renamed = replace(weights, sources={new: weights.sources[old] for old, new in names.items()}, loaded=set())
    decoder: Decoder = family.load_decoder(checkpoint, renamed)
    used = [_BODY + name for name in skeleton.model.get_submodule(skeleton.decoder).state_dict()]
    used += [_HEAD + name for name in skeleton.model.get_submodule(skeleton.head).state_dict()]
    # The other tensor-parallel ranks read neither the embeddings nor the head.
    if weights.shard.share.index == 0 and (unread := (renamed.sources.keys() & used) - renamed.loaded):
        raise refusal(checkpoint, f"its text model has {min(unread)}, for which Foveal's decoder has no place.")
    return decoder


def _decoder_names(checkpoint: Checkpoint, skeleton: Skeleton, weights: Weights) -> dict[str, str]:
    """The checkpoint's names for the tensors of the text model and the LM head, each with its name for a family."""
    model = skeleton.model
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    state = model.state_dict()
    names = {}
    for stored in weights.sources:
        name, converted = rename_source_key(stored, renamings, converters, model.base_model_prefix, state)
        if converted and ".experts." in stored:  # transformers stacks the experts, and Foveal's layers read both forms.
            name = name.partition(".experts.")[0] + ".experts." + stored.partition(".experts.")[2]
        elif name not in state and stored in state:  # As in transformers, a name that is already right is kept.
            name, converted = stored, None
        for path, prefix in (skeleton.decoder, _BODY), (skeleton.head, _HEAD):
            if name.startswith(f"{path}."):
                if converted and ".experts." not in stored:
                    raise refusal(checkpoint, f"transformers rearranges the decoder's tensor {stored} as it loads.")
                names[stored] = prefix + name.removeprefix(f"{path}.")
    return names
