"""The facts in support/published.py against the published files, and loading each published config at full size."""

import json
import re
from dataclasses import replace

import pytest
import torch
import transformers

from foveal.checkpoint import Checkpoint
from foveal.families import Family
from foveal.kernels.reference import Kernels
from foveal.layers.weights import Weights
from foveal.resources.footprint import MetaKernels
from support.published import CONFIG, MODELS, Published
from support.published_runs import published_shapes, write_files
from support.templates import PUBLISHED as SHARED

FOLDERS = sorted(path.parent.name for path in SHARED.glob(f"*/{CONFIG}"))
META = torch.device("meta")

pytestmark = pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/checkpoints")

# Depth, width and what follows from them, and then fields that have no effect on logits.
SHRUNK = re.compile(
    r"(hidden|intermediate|vocab)_size|_heads$|_layers$|^depth|_indexes|layer_types|^(embed|output|encoder_ffn)_dim"
    r"|d_model|_token_(id|index)$|per_layer_config|insert_layer_id|^(num|n_routed)_experts$|output_proj_dims|^mlp_dim"
    r"|^(output|downsample)_channels|^scale$"
)
INERT = re.compile(
    r"dtype|architectures|_name_or_path|transformers_version|initializer_range|init_std|auto_map|quantization_config"
    r"|talker|token2wav|enable_audio_output|projection_dim|ignore_index|_attn_implementation|use_cache"
    # LightOnOCR's file names Pixtral's processor, though its authors load it with LightOnOcrProcessor.
    r"|processor_class"
)
# The tensors that a published checkpoint has and no forward pass of transformers uses.
UNUSED = re.compile(r"vision_model\.(post_layernorm|encoder\.layers\.23)\.|audio_bos_eos_token")


def flat(fields, prefix=""):
    """Nested fields by their dotted names, without those that are shrunk or inert."""
    result = {}
    for name, value in fields.items():
        if not (SHRUNK.search(str(name)) or INERT.search(str(name))):
            result |= flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return result


@pytest.mark.parametrize("name", [name for name in MODELS if name in FOLDERS])
def test_the_stated_fields_are_the_published_ones(tmp_path, name):
    stated, published = write_files(MODELS[name], tmp_path), Checkpoint(SHARED / name)
    for file in MODELS[name].files:
        if fields := flat(published.json(file)):
            ours = flat(stated.json(file))
            assert ours == {key: fields.get(key, "absent") for key in ours}
    # No field is left out whose published value differs from the default.
    ours, theirs = flat(stated.config), flat(published.config)
    assert ours == {key: theirs.get(key, "absent") for key in ours}
    if published.processor() and published.model_type != "minicpmv":
        ours, theirs = (transformers.AutoImageProcessor.from_pretrained(each.folder) for each in (stated, published))
        for key in ("size", "crop_size", "resample", "do_resize", "do_rescale", "rescale_factor", "do_normalize"):
            assert getattr(ours, key) == getattr(theirs, key)


def stated_like(checkpoint):
    """The stated model of a checkpoint's name, or else the first of its type."""
    same_type = (model for model in MODELS.values() if model.files[CONFIG]["model_type"] == checkpoint.model_type)
    return MODELS.get(checkpoint.folder.name) or next(same_type)


def shapes_of(checkpoint):
    if checkpoint.model_type == "minicpmv":  # transformers has no class for it.
        version = checkpoint.config.get("version", "2.0")
        shapes = {}
        for name, shape in json.loads((SHARED.parent / f"minicpmv/v{version}/weights.json").read_text()).items():
            last = re.search(r"\{0\.\.(\d+)\}", name)
            shapes |= {name.replace(last[0], str(n)): shape for n in range(int(last[1]) + 1)} if last else {name: shape}
        return shapes
    return published_shapes(stated_like(checkpoint), checkpoint)


@pytest.mark.parametrize("index", sorted(SHARED.glob("*/*index.json")), ids=lambda path: path.parent.name)
def test_the_stated_weight_names_are_the_published_ones(index):
    """Decoder layers' numbers are left out, since Qwen2.5-Omni's index and config are of different sizes.

    So are the layers for multi-token prediction, which transformers does not have either.
    """

    def kinds(names):
        names = (re.sub(r"experts\.\d+\.(gate|up)_proj\.weight", "experts.gate_up_proj", name) for name in names)
        names = (re.sub(r"experts\.\d+\.down_proj\.weight", "experts.down_proj", name) for name in names)
        return {re.sub(r"model\.layers\.\d+", "model.layers.N", name).removeprefix("thinker.") for name in names}

    checkpoint = Checkpoint(index.parent)
    published = (name for name in json.loads(index.read_text())["weight_map"] if not name.startswith("mtp."))
    assert kinds(shapes_of(checkpoint)) == kinds(published)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_published_config_loads_every_tensor_at_full_size(tmp_path, name):
    """On the meta device, which holds no values. A quantized copy stands for the model that it was made from."""
    checkpoint = Checkpoint(SHARED / name)
    if "vision_config" in checkpoint.declared and not checkpoint.processor():  # The copy is of the config alone.
        files = stated_like(checkpoint).files | {CONFIG: checkpoint.declared}
        checkpoint = write_files(Published(files), tmp_path / name)
    shapes = shapes_of(checkpoint)
    checkpoint = replace(
        checkpoint, outline={name: {"dtype": "BF16", "shape": shape} for name, shape in shapes.items()}
    )
    family, weights = Family.of(checkpoint), Weights.of(checkpoint, MetaKernels(Kernels(META, torch.bfloat16)))
    prompter, tower, decoder = family.prompter(), family.tower(weights), family.decoder(weights)
    assert not [tensor for tensor in shapes.keys() - weights.loaded if not UNUSED.search(tensor)]
    assert bool(prompter.placeholders) == bool(tower)
    assert not tower or tower.embedding_shape == (decoder.config.streams, decoder.config.hidden)
