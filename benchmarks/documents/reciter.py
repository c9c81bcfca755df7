"""A stand-in for granite-docling that gives the same answer to every page, at a small part of the cost.

It has the real tokenizer, chat template and image processor. Its layers compute and then add nothing, so each token
alone decides the next, and the LM head is a table that leads from the prompt's last token through the answer.
"""

import json
import shutil
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

_BEFORE, _AFTER = "<|end_of_role|>", "<|end_of_text|>"
_COPIED = ("chat_template.jinja", "generation_config.json", "processor_config.json")
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "patch_size": 32,
}
_CERTAINTY = 8.0  # Times the root of the width, this is the next token's logit. Every other logit is 0.


def write_reciter(real: Path, folder: Path, pieces: Sequence[str], longest_edge: int = 2048, **decoder: Any) -> Path:
    """Each piece of the answer is one token, so no two may be equal. `decoder` replaces fields of the text config."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(real)
    known = tokenizer.get_vocab()
    tokenizer.add_tokens([piece for piece in pieces if piece not in known])
    chain = tokenizer.convert_tokens_to_ids([_BEFORE, *pieces, _AFTER])
    if len(set(chain)) < len(chain):
        raise ValueError("The pieces of the answer must all differ.")

    config = json.loads((real / "config.json").read_text()) | {"scale_factor": 2}  # Still 64 tokens for a tile.
    untied = {"vocab_size": len(tokenizer), "tie_word_embeddings": False}
    config |= untied | {"vision_config": config["vision_config"] | _TOWER}
    config["text_config"] |= untied | decoder
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(transformers.Idefics3Config.from_dict(config))
    with torch.no_grad():
        embeddings, head = model.get_input_embeddings().weight.zero_(), model.lm_head.weight.zero_()
        for layer in model.model.text_model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        for column, (token, following) in enumerate(pairwise(chain)):
            embeddings[token, column] = 1
            head[following, column] = _CERTAINTY
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for name in _COPIED:
        shutil.copyfile(real / name, folder / name)
    pixels = json.loads((real / "preprocessor_config.json").read_text()) | {"size": {"longest_edge": longest_edge}}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    return folder
