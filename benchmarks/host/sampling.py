"""Times top-k and top-p in both samplers, on one CPU core: python -m benchmarks.host.sampling.

The device sampler's operations run on the CPU here, so its figures show how much work they are, and not a GPU's time.
"""

import time
from collections.abc import Callable
from functools import partial

import torch

from foveal.records import GenerateRequest, Prompt, Sampling
from foveal.services.llm.sampling.device_sampler import PendingSample
from foveal.services.llm.sampling.logits import Row
from foveal.services.llm.sampling.sampler import sample
from foveal.services.llm.sequence import Sequence

_VOCABULARY = 151_936  # Qwen's.
_ROWS = 8
_SPREADS = {"Sharp": 6, "Flat": 1}  # The standard deviation of the logits.
_SAMPLINGS = {
    "None": Sampling(),
    "top-k 50": Sampling(top_k=50),
    "top-p 0.95": Sampling(top_p=0.95),
    "Both": Sampling(top_k=50, top_p=0.95),
}


def milliseconds_a_row(work: Callable[[], object]) -> str:
    times = []
    for _ in range(3):
        began = time.thread_time()
        work()
        times.append(time.thread_time() - began)
    return f"{1000 * min(times) / _ROWS:.2f}"


def main() -> None:
    torch.set_num_threads(1)
    noise = torch.randn(_ROWS, _VOCABULARY, generator=torch.Generator().manual_seed(0))
    print(f"Milliseconds for a row of {_VOCABULARY} logits.")
    print(f"PyTorch's sort of one takes {milliseconds_a_row(partial(noise.sort, descending=True, stable=True))}.\n")
    print("| Distribution | Truncation | CPU sampler | Device sampler |\n|---|---|---|---|")
    for shape, spread in _SPREADS.items():
        logits = (noise * spread).bfloat16()
        for name, sampling in _SAMPLINGS.items():
            rows: list[Row] = [(Sequence(GenerateRequest(Prompt((0,)), sampling=sampling), 1, 16), ())] * _ROWS
            times = [milliseconds_a_row(partial(sampler, logits, rows)) for sampler in (sample, PendingSample)]
            print(f"| {shape} | {name} | {' | '.join(times)} |")


if __name__ == "__main__":
    main()
