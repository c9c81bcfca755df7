"""Tiny Gemma 4 checkpoints, and transformers' answers from them."""

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.video_utils import VideoMetadata

from support.images import text_part
from support.published import CONFIG, MODELS, PROCESSOR
from support.published_runs import changed, merged, write
from support.reference import greedy
from support.sounds import Sound
from support.videos import Frames

SMALL, EXPERTS, UNIFIED = "gemma-4-E2B-it", "gemma-4-26B-A4B-it", "gemma-4-12B-it"
VOCABULARY, WINDOW = 272, 44
TEMPLATE = """{% for m in messages %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}
{% for part in ([{'type': 'text', 'text': m.content}] if m.content is string else m.content) %}
{{- part.text | trim if part.type == 'text' else '<|' ~ part.type ~ '|>' }}{% endfor %}<turn|>
{% endfor %}{{ '<|turn>model\\n' if add_generation_prompt }}"""


def tiny_gemma4(folder, name, vocab_size=VOCABULARY, **text):
    """A published model with small heads and patches, a short window, and images of at most 70 tokens."""
    published = MODELS[name].files[CONFIG]["text_config"]
    sizes = {"head_dim": 8, "global_head_dim": 16, "sliding_window": WINDOW, "final_logit_softcapping": 5.0}
    sizes |= {"vocab_size": vocab_size, "max_position_embeddings": 2048, "eos_token_id": None}
    if published.get("hidden_size_per_layer_input"):
        # Two kinds of layer each have two with keys of their own, so that sharing the wrong ones shows.
        sizes |= {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": vocab_size, "num_hidden_layers": 6}
        sizes |= {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_attention_heads": 4}
    if published.get("enable_moe_block"):
        sizes |= {"num_experts": 6, "top_k_experts": 2}
    if name == UNIFIED:  # As in the published model, its full-attention layers' keys are the narrower.
        sizes["num_key_value_heads"] = 4
    pixels = {"patch_size": 2, "max_soft_tokens": 70}
    changes = {
        CONFIG: {"text_config": merged(sizes, text), "vision_config": {"patch_size": 2}},
        PROCESSOR: {"image_processor": pixels, "video_processor": pixels},
    }
    checkpoint = write(changed(MODELS[name], changes), folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.language_model.norm.weight"][::2] *= -1  # Otherwise the tied head would repeat the last token.
    tensors["model.language_model.embed_tokens.weight"] /= 2
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return checkpoint


def kind_of(part):
    return "video" if isinstance(part, Frames) else "audio" if isinstance(part, Sound) else "image"


class Gemma4Reference:
    def __init__(self, checkpoint):
        self.processor = transformers.AutoProcessor.from_pretrained(checkpoint.folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint.folder, dtype=torch.float32)

    def inputs(self, turns, **options):
        """`turns` are (role, part, part, ...) tuples of texts, images, `Frames` and `Sound`s."""
        messages = [
            {"role": role, "content": [text_part(x) if isinstance(x, str) else {"type": kind_of(x)} for x in parts]}
            for role, *parts in turns
        ]
        text = self.processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        items = [x for _, *parts in turns for x in parts if not isinstance(x, str)]
        images, videos, sounds = ([x for x in items if kind_of(x) == kind] for kind in ("image", "video", "audio"))
        if images:
            options["images"] = [images]
        if sounds:
            options["audio"] = [sound.samples for sound in sounds]
        if videos:
            options["videos"] = [np.stack(video.images) for video in videos]
            options["video_metadata"] = [
                VideoMetadata(len(video.images), video.fps, frames_indices=list(range(len(video.images))))
                for video in videos
            ]
            options["do_sample_frames"] = "num_frames" in options
        return self.processor(text=[text], return_tensors="pt", **options)

    def answer(self, turns, max_tokens, **options):
        return greedy(self.model, self.processor.tokenizer, self.inputs(turns, **options), max_tokens)
