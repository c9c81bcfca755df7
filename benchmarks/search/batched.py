"""Embeds pictures with `transformers`, in batches: python -m benchmarks.search.batched MODEL DTYPE OUTPUT PICTURE...

The first picture only warms it up. OUTPUT gets the seconds for the others, and their last tokens' vectors, as JSON.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

from benchmarks.search import TEXT

_BATCH = 4


@torch.inference_mode()
def _embed(model: Any, processor: Any, paths: list[str]) -> list[list[float]]:
    content = [{"type": "image"}, {"type": "text", "text": TEXT}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}])
    pictures = [[Image.open(path)] for path in paths]
    inputs = processor(text=[prompt] * len(paths), images=pictures, padding=True, return_tensors="pt").to(model.dtype)
    last = model(**inputs, use_cache=False).last_hidden_state[:, -1]
    return torch.nn.functional.normalize(last.float()).tolist()


def main() -> None:
    folder, dtype, output, first, *paths = sys.argv[1:]
    model = AutoModel.from_pretrained(folder, dtype=dtype)
    processor = AutoProcessor.from_pretrained(folder, padding_side="left")
    _embed(model, processor, [first])
    start = time.perf_counter()
    batches = [_embed(model, processor, paths[at : at + _BATCH]) for at in range(0, len(paths), _BATCH)]
    seconds = time.perf_counter() - start
    Path(output).write_text(json.dumps([seconds, [vector for batch in batches for vector in batch]]))


if __name__ == "__main__":
    main()
