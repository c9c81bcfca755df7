"""Tiny GGUF models that need no converter, for the tests of finding a model's files."""

import gguf
import numpy as np

from support.llama_cpp import write

WORDS = [f"word{number}" for number in range(40)]
CONFIG = {"model_type": "qwen2", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 40}
CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 1, "rope_theta": 5000.0, "eos_token_id": 1}
TOKENIZER = {"model": {"type": "BPE", "vocab": {word: number for number, word in enumerate(WORDS)}, "merges": []}}
BASE = {"config.json": CONFIG, "tokenizer.json": TOKENIZER, "chat_template.jinja": b"the base's template"}
_SHAPES = {"token_embd": (40, 32), "output_norm": (32,), "blk.0.attn_norm": (32,), "blk.0.ffn_norm": (32,)}
_SHAPES |= {"blk.0.attn_q": (32, 32), "blk.0.attn_k": (16, 32), "blk.0.attn_v": (16, 32), "blk.0.attn_output": (32, 32)}
_SHAPES |= {"blk.0.ffn_gate": (64, 32), "blk.0.ffn_up": (64, 32), "blk.0.ffn_down": (32, 64)}


def tiny_gguf(path, metadata=(), architecture="qwen2", seed=0, extra=(), **options):
    """A Qwen2 with CONFIG's sizes and Q8_0 matrices."""
    random = np.random.default_rng(seed)
    tensors = {}
    for name, shape in _SHAPES.items():
        values = random.standard_normal(shape, np.float32)
        kind = gguf.GGMLQuantizationType.Q8_0
        tensors[f"{name}.weight"] = (kind, gguf.quants.quantize(values, kind)) if len(shape) == 2 else values
    sizes = {"embedding_length": 32, "feed_forward_length": 64, "attention.head_count": 2, "rope.freq_base": 5000.0}
    known = {f"{architecture}.{key}": value for key, value in sizes.items()} | {"tokenizer.ggml.tokens": WORDS}
    path.parent.mkdir(parents=True, exist_ok=True)
    write(path, architecture, tensors | dict(extra), known | dict(metadata), **options)
    return path
