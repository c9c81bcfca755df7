"""Logits from llama.cpp's own arithmetic, on exactly the tokens and image embeddings that Foveal saw.

Its server can neither be led along a given answer nor take embeddings, so this calls its library.
"""

import ctypes
import subprocess
import tempfile
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.client import Failed


class LlamaDecoder:
    def __init__(self, source: Path, file: Path, context: int) -> None:
        """`source` is llama.cpp's folder, with its libraries in build/bin."""
        libraries = source.resolve() / "build/bin"
        flags = [f"-I{source}/include", f"-I{source}/ggml/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
        with tempfile.TemporaryDirectory() as scratch:
            built, code = f"{scratch}/logits.so", Path(__file__).with_suffix(".cpp")
            subprocess.run(["g++", "-shared", "-fPIC", "-w", "-o", built, code, *flags, "-lllama"], check=True)
            self._library = ctypes.CDLL(built)
        self._library.open_model.restype = ctypes.c_void_p
        self._context = ctypes.c_void_p(self._library.open_model(bytes(file), context, torch.get_num_threads()))
        if not self._context:
            raise Failed(f"llama.cpp cannot load {file}")

    def logits(self, prompt: Sequence[int], image: Tensor | None, answer: Sequence[int], vocabulary: int) -> Tensor:
        """The logits that choose each token of `answer`. The rows of `image` go where `prompt` is negative."""
        self._library.start_sequence(self._context)
        for is_image, run in groupby(prompt[:-1], lambda token: token < 0):
            self._append(image if is_image and image is not None else torch.tensor(list(run), dtype=torch.int32))
        logits = torch.empty(len(answer), vocabulary)
        self._append(torch.tensor([prompt[-1], *answer[:-1]], dtype=torch.int32), logits)
        return logits

    def close(self) -> None:
        self._library.close_model(self._context)

    def _append(self, inputs: Tensor, logits: Tensor | None = None) -> None:
        address = ctypes.c_void_p(inputs.data_ptr())
        tokens, embeddings = (None, address) if inputs.is_floating_point() else (address, None)
        output = (None, 0) if logits is None else (ctypes.c_void_p(logits.data_ptr()), logits.shape[1])
        if status := self._library.append(self._context, tokens, embeddings, len(inputs), *output):
            raise Failed(f"llama.cpp could not run the prompt (status {status})")
