"""An engine on the path that a GPU takes, with its model stubbed out, in a process of its own.

It reads a `Load` as JSON from each line of its input, runs that many more steps of it, and prints a `Timing`. The same
file times release 37c3a40, so it imports only what that release has too.
"""

import gc
import json
import random
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from foveal.checkpoint import Checkpoint
from foveal.kernels.reference import Kernels
from foveal.layers.decoder import Decoder
from foveal.records import GenerateRequest, Prompt, Sampling
from foveal.services.llm.engine import Engine
from foveal.settings import Settings

_STEP_TOKENS = 8192  # The default on an H100.
_ANSWERS = range(50, 400)  # The lengths of answers under steady arrivals.


@dataclass(frozen=True)
class Load:
    streams: int
    context: int
    temperature: float
    arrivals: bool  # Whether answers end, and new requests take their places.
    steps: int


@dataclass(frozen=True)
class Timing:
    seconds: float  # CPU time for each step.
    with_chunk: float  # The share of steps that hold a chunk of a prompt.
    overlapped: float  # The share of steps that were queued before the step before was read.


class StubbedEngine:
    """The layers and the LM head do nothing. The vocabulary is tiny, so a tensor operation costs only its dispatch."""

    def __init__(self, folder: Path, load: Load) -> None:
        self._load = load
        self._random = random.Random(0)
        self._chunks = 0
        settings = Settings(
            "",
            device="cpu",
            dtype="float32",
            kernels="reference",
            kv_cache_mb=256,
            max_model_len=8192,
            max_num_seqs=load.streams,
            max_num_batched_tokens=_STEP_TOKENS,
        )
        stubs = {
            (Kernels, "queued"): True,
            (Decoder, "forward"): lambda _, x, *__: x,
            (Decoder, "recorded"): lambda *_: self._forward,
            (Decoder, "logits"): lambda _, hidden: hidden,
        }
        for (owner, name), stub in stubs.items():
            setattr(owner, name, stub)
        self._engine = Engine(Checkpoint(folder), settings, lambda *_: None)
        scheduler = self._engine.scheduler
        on_gpu: dict[str, Any] = {
            "prefill_beside_streams": _STEP_TOKENS,
            "prefill_beside_items": 0,
            "saturating": 512,
            "stream_share": 512,
            "attention_context": 0,
            "read_context": 0,
        }
        known = {name: value for name, value in on_gpu.items() if hasattr(scheduler.limits, name)}
        scheduler.limits = replace(scheduler.limits, **known)
        gc.collect()
        gc.freeze()  # As a service does once it has started.
        for _ in range(load.streams):
            scheduler.add(self._engine.prepare(self._request(first=True)))
        prefill_steps = load.streams * load.context // (_STEP_TOKENS - load.streams)
        self.run(prefill_steps + load.steps)

    def run(self, steps: int) -> Timing:
        """Checking a new request and hashing its prompt count too, since they hold the GIL on any thread."""
        engine = self._engine
        seconds = 0.0
        overlapped = self._chunks = 0
        arriving: list[GenerateRequest] = []
        for step in range(steps + 1):
            began = time.thread_time()
            for request in arriving:
                engine.scheduler.add(engine.prepare(request))
            outputs = []
            if step < steps:
                overlapped += engine._ahead is not None
                outputs = engine.step() or []
            seconds += time.thread_time() - began
            arriving = []
            for _, response in outputs:
                if isinstance(response, Exception):
                    raise response
                if response.finish_reason:
                    arriving.append(self._request())
        return Timing(seconds / steps, self._chunks / steps, overlapped / steps)

    def _request(self, first: bool = False) -> GenerateRequest:
        load = self._load
        answer = self._random.choice(_ANSWERS) if load.arrivals else None
        if answer and first:  # In a steady state, answers are at every stage.
            answer = self._random.randint(1, answer) + load.streams * load.context // _STEP_TOKENS
        prompt = self._random.choices(range(self._engine.decoder.vocabulary), k=load.context)
        sampling = Sampling(temperature=load.temperature, seed=self._random.getrandbits(63), max_tokens=answer)
        return GenerateRequest(Prompt(tuple(prompt)), sampling=sampling)

    def _forward(self, x: torch.Tensor, batch: Any) -> torch.Tensor:
        attention = batch.pages if hasattr(batch, "pages") else batch.attention[0]
        self._chunks += attention.longest_query > 1
        return x


def main() -> None:
    torch.set_num_threads(1)
    engine = current = None
    for line in sys.stdin:
        load = Load(**json.loads(line))
        if engine is None or load != current:
            engine = StubbedEngine(Path(sys.argv[1]), load)
            current = load
        print(json.dumps(asdict(engine.run(load.steps))), flush=True)


if __name__ == "__main__":
    main()
