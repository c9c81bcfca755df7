"""Times the engine's Python for each step, with the model stubbed out, so it needs no GPU.

    python -m benchmarks.host --against 37c3a40

Each source tree runs in its own process. They take turns, a few steps at a time, so they share the machine's noise.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import torch
import transformers

from benchmarks.host import stubbed
from benchmarks.host.stubbed import Load, Timing

ROOT = Path(__file__).parents[2]
TARGET = 0.25  # Of release 37c3a40's time for a decode step.
_WIDTH = 16  # Both the hidden size and the vocabulary, so that hidden states can stand in for logits.


def save_model(folder: Path) -> None:
    config = transformers.Qwen3Config.from_dict(
        {
            "vocab_size": _WIDTH,
            "hidden_size": _WIDTH,
            "intermediate_size": _WIDTH,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "head_dim": 16,
        }
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def source_tree(name: str, scratch: Path) -> Path:
    """A folder as it is, or a git revision's files."""
    if Path(name, "src", "foveal").is_dir():
        return Path(name).resolve()
    archive = subprocess.run(["git", "archive", name, "src", "services", "kernels"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        sys.exit(f"--against must be a source tree or a git revision. {archive.stderr.decode().strip()}")
    scratch.mkdir()
    subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
    return scratch


def start(tree: Path, model: Path) -> "subprocess.Popen[str]":
    environment = os.environ | {"PYTHONPATH": str(tree / "src")}
    command = [sys.executable, "-P", stubbed.__file__, str(model)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(engine: "subprocess.Popen[str]", load: Load) -> Timing:
    print(json.dumps(asdict(load)), file=engine.stdin, flush=True)
    if not (line := engine.stdout and engine.stdout.readline()):
        sys.exit("An engine died. Its error is above.")
    return Timing(**json.loads(line))


def report(load: Load, names: list[str], rounds: list[list[Timing]]) -> None:
    """`rounds` has a timing for each of `names`, of which the first is this tree."""
    what = "Steady arrivals" if load.arrivals else "Decode"
    for index, name in enumerate(names):
        own = [timings[index] for timings in rounds]
        ratio = statistics.median(timings[0].seconds / timings[index].seconds for timings in rounds)
        cells = [
            f"{what}, {'sampled' if load.temperature else 'greedy'}",
            name,
            f"{1000 * statistics.median(timing.seconds for timing in own):.2f}",
            f"{statistics.mean(timing.with_chunk for timing in own):.0%}",
            f"{statistics.mean(timing.overlapped for timing in own):.0%}",
            f"{ratio:.2f}" if index else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.host", description=__doc__)
    parser.add_argument("--against", action="append", default=[], help="A git revision or a source tree to time too")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--context", type=int, default=2000, help="Tokens in each prompt")
    parser.add_argument("--rounds", type=int, default=7, help="The median round is reported")
    parser.add_argument("--steps", type=int, default=32, help="Steps in each round")
    options = parser.parse_args(arguments)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        trees = [ROOT, *(source_tree(name, scratch / str(index)) for index, name in enumerate(options.against))]
        save_model(scratch / "model")
        engines = [stack.enter_context(start(tree, scratch / "model")) for tree in trees]
        print(f"{options.streams} streams with prompts of {options.context} tokens.\n")
        print("| Load | Engine | ms a step | Steps with a chunk | Steps overlapped | This tree's share of its time |")
        print("|---|---|---|---|---|---|")
        for arrivals in (False, True):
            for temperature in (0, 1):
                load = Load(options.streams, options.context, temperature, arrivals, options.steps)
                rounds = [[ask(engine, load) for engine in engines] for _ in range(options.rounds)]
                report(load, ["This tree", *options.against], rounds)
    print(f"\nThe target is {TARGET} of release 37c3a40's time for a decode step.")


if __name__ == "__main__":
    main()
