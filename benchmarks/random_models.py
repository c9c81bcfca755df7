"""Write a checkpoint with random weights in a published model's shapes, for timing a model without downloading it."""

import argparse
import json
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foveal.checkpoint import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor

Bpe = tuple[list[str], list[tuple[str, ...]]]  # A byte-level BPE's tokens and merges.

_SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_VISION_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *_VISION_TOKENS.values()]
# It gives the tokens around a question that Qwen3.5's template gives with thinking off.
_TEMPLATE = """{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}
{%- if message.content is string %}{{ message.content }}
{%- else %}{% for part in message.content %}
    {%- if part.type == 'text' %}{{ part.text }}
    {%- else %}<|vision_start|><|{{ 'video' if part.type == 'video' else 'image' }}_pad|><|vision_end|>{% endif %}
{%- endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n\\n</think>\\n\\n' }}{% endif %}"""

_DECODER: dict[str, Any] = {
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
}


@dataclass(frozen=True, slots=True)
class RandomQwen:
    """A Qwen3.5 model, by the fields of its config."""

    architecture: str  # The prefix of its classes' names in transformers.
    text: dict[str, Any]
    vision: dict[str, Any]
    attention_interval: int = 4  # One layer in so many has attention, and the others have Gated DeltaNet.
    tied: bool = False

    def config(self, **token_ids: int) -> Any:
        import transformers

        kinds = ["linear_attention"] * (self.attention_interval - 1) + ["full_attention"]
        layers = {"layer_types": kinds * (self.text["num_hidden_layers"] // len(kinds))}
        layers_and_head = layers | {"full_attention_interval": len(kinds), "tie_word_embeddings": self.tied}
        return getattr(transformers, f"{self.architecture}Config")(
            architectures=[f"{self.architecture}ForConditionalGeneration"],
            text_config=_DECODER | self.text | layers_and_head,
            vision_config=self.vision | {"out_hidden_size": self.text["hidden_size"]},
            tie_word_embeddings=self.tied,
            dtype="bfloat16",
            **token_ids,
        )


@dataclass(frozen=True, slots=True)
class RandomSmolVlm:
    """A SmolVLM model, by the fields in which its config differs from SmolVLM-256M's."""

    text: dict[str, Any]
    vision: dict[str, Any]
    scale_factor: int


MODELS: dict[str, RandomQwen | RandomSmolVlm] = {
    "random/Qwen3.5-0.8B": RandomQwen(
        "Qwen3_5",
        {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584}
        | {"num_attention_heads": 8, "linear_num_value_heads": 16},
        {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12},
        tied=True,
    ),
    # Two of the 40 layers, one of each kind. The tower keeps 2 of its 27 blocks, or it would hide the experts' time.
    "random/Qwen3.5-35B-A3B-cut": RandomQwen(
        "Qwen3_5Moe",
        {"num_hidden_layers": 2, "hidden_size": 2048, "num_attention_heads": 16, "linear_num_value_heads": 32}
        | {"num_experts": 256, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
        {"depth": 2, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16},
        attention_interval=2,
    ),
    "random/SmolVLM-2.2B": RandomSmolVlm(
        {"num_hidden_layers": 24, "hidden_size": 2048, "intermediate_size": 8192}
        | {"num_attention_heads": 32, "num_key_value_heads": 32},
        {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
        | {"patch_size": 14, "image_size": 384},
        scale_factor=3,
    ),
}


def write_qwen(model: RandomQwen, folder: Path, bpe: Bpe) -> None:
    """config.json is written last, so a folder that has it is complete."""
    import transformers

    tokenizer = _padded_tokenizer(bpe, (_DECODER | model.text)["vocab_size"])
    tokenizer.save_pretrained(folder)
    pixels = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    transformers.Qwen2VLImageProcessor(min_pixels=2**16, max_pixels=2**24, **pixels).save_pretrained(folder)
    transformers.Qwen3VLVideoProcessor(**pixels).save_pretrained(folder)
    config = model.config(**{field: tokenizer.convert_tokens_to_ids(token) for field, token in _VISION_TOKENS.items()})
    config.text_config.eos_token_id = tokenizer.eos_token_id
    _write_weights(config, folder, tokenizer)
    config.save_pretrained(folder)


def write_smolvlm(model: RandomSmolVlm, folder: Path, base: Path) -> None:
    """The small files come from SmolVLM-256M in `base`, so that every peer's converter knows the tokenizer."""
    import transformers

    folder.mkdir(parents=True, exist_ok=True)
    for file in (*base.glob("*.json"), *base.glob("*.txt")):
        if file.name != "config.json":
            shutil.copyfile(file, folder / file.name)
    side = model.vision["image_size"]
    sizes = {"size": {"longest_edge": 4 * side}, "max_image_size": {"longest_edge": side}}
    tile_tokens = (side // model.vision["patch_size"] // model.scale_factor) ** 2
    for name, fields in (
        ("preprocessor_config.json", sizes),
        ("processor_config.json", {"image_seq_len": tile_tokens}),
    ):
        (folder / name).write_text(json.dumps(json.loads((base / name).read_text()) | fields))
    config = json.loads((base / "config.json").read_text()) | {"scale_factor": model.scale_factor}
    config["text_config"] |= model.text | {"pixel_shuffle_factor": model.scale_factor}
    config["vision_config"] |= model.vision | sizes
    text = json.dumps(config, indent=1)  # In the published form, which older versions of transformers read too.
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    _write_weights(transformers.Idefics3Config.from_dict(config), folder, tokenizer)
    (folder / "config.json").write_text(text)


def hub_bpe(source: str) -> Bpe:
    import transformers

    bpe = json.loads(transformers.AutoTokenizer.from_pretrained(source).backend_tokenizer.to_str())["model"]
    return sorted(bpe["vocab"], key=bpe["vocab"].get), list(map(tuple, bpe["merges"]))


def _qwen_bpe(llama: Path) -> Bpe:
    """Qwen2's, from llama.cpp's source. Its converter accepts only the tokenizers that it knows, such as this one."""
    sys.path.insert(0, str(llama / "gguf-py"))
    fields = import_module("gguf").GGUFReader(llama / "models/ggml-vocab-qwen2.gguf").fields
    tokens, merges = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "merges"))
    return tokens[: tokens.index("<|endoftext|>")], [tuple(merge.split(" ")) for merge in merges]


def _padded_tokenizer(bpe: Bpe, size: int) -> Any:
    """The BPE and Qwen's control tokens, filled up to `size` with made-up words that no merge leads to."""
    import transformers

    (tokens, merges), tags = bpe, ["<think>", "</think>"]
    added = [token for token in (*_CONTROL_TOKENS, *tags) if token not in tokens]
    words = [*tokens, *(f"Ġword{index}" for index in range(len(tokens), size - len(added)))]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = transformers.Qwen3_5Tokenizer(vocabulary, merges, eos_token="<|im_end|>", chat_template=_TEMPLATE)
    tokenizer.add_special_tokens({"additional_special_tokens": _CONTROL_TOKENS})
    tokenizer.add_tokens(tags)
    return tokenizer


def _write_weights(config: Any, folder: Path, tokenizer: Any) -> None:
    """A file for each layer, so that only one is in memory at a time."""
    import torch
    import transformers
    from safetensors.torch import save_file

    with torch.device("meta"):
        skeleton = transformers.AutoModelForImageTextToText.from_config(config)
    shapes = {name: tensor.shape for name, tensor in skeleton.named_parameters()}  # A tied head is left out.
    head = "model.language_model.embed_tokens.weight" if config.tie_word_embeddings else "lm_head.weight"
    texts = tokenizer.batch_decode([[index] for index in range(len(tokenizer))], skip_special_tokens=True)
    not_words = [index for index, text in enumerate(texts) if not text.strip().isalnum()]
    torch.manual_seed(0)
    files: dict[str, str] = {}
    for index, (_, names) in enumerate(groupby(shapes, lambda name: name.split(".")[:4])):
        tensors = {name: _draw(name, shapes[name], is_head=name == head) for name in names}
        if head in tensors:  # A greedy answer is then all words, and a server streams each token as it comes.
            tensors[head][not_words] /= 4
        save_file(tensors, folder / f"model-{index}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(tensors, f"model-{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _draw(name: str, shape: Sequence[int], is_head: bool) -> "Tensor":
    """Weights under which tokens stay distinct through the layers, so that a random router spreads them evenly.

    Each matrix keeps its input's scale, and embeddings are larger than what a layer adds to them. Otherwise the part
    that all tokens have in common would grow with each layer, and send them all to the same few experts.
    """
    import torch

    values = torch.empty(shape, dtype=torch.bfloat16)
    if name.endswith("A_log"):  # Heads remember for about 3 to 200 tokens.
        return values.uniform_(-5, -1)
    if len(shape) == 1:  # Qwen3.5's decoder stores a norm's weight as its difference from 1, except in Gated DeltaNet.
        return values.fill_(name.endswith("weight") and ("language_model" not in name or "linear_attn" in name))
    if name.endswith(("embed_tokens.weight", "pos_embed.weight")) and not is_head:
        deviation = 3.0
    else:
        deviation = (values[0] if "patch_embed" in name else values.flatten(0, -2)[0]).numel() ** -0.5
    for part in values.view(-1).split(2**20):  # Drawing in float32 is several times as fast.
        part.copy_(torch.randn(len(part)).mul_(deviation))
    if name.endswith("merger.linear_fc2.weight"):  # Rows that sum to zero cancel the mean of the GELU before them.
        values -= values.mean(1, keepdim=True)
        values *= 5
    return values


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.random_models", description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("peers", type=Path, help="the peers' folder, in which the model's name is its path")
    given = parser.parse_args()
    model, folder, llama = MODELS[given.model], given.peers / given.model, given.peers / "llama.cpp"
    if isinstance(model, RandomSmolVlm):
        write_smolvlm(model, folder, Checkpoint.find(_SMOLVLM).folder)
    else:
        write_qwen(model, folder, _qwen_bpe(llama) if llama.exists() else hub_bpe(_SMOLVLM))


if __name__ == "__main__":
    main()
