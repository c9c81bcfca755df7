"""Test the CUDA path, and time it against its targets: python -m benchmarks.gpu."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.gpu import report
from benchmarks.gpu.models import qwen, smolvlm
from benchmarks.gpu.rows import REHEARSAL, ROWS, Figure, Load, Subject
from benchmarks.gpu.suites import start_suites
from benchmarks.gpu.worker import Failure, Worker

_TEST_SECONDS, _ROW_SECONDS, _ALL_SECONDS = 200, 130, 540  # The last leaves time to start and end within 10 minutes.


def check(load: Load, device: str, folder: Path, tests: bool) -> bool:
    start, subjects = time.monotonic(), [Subject(make, load, folder) for make in (qwen, smolvlm)]
    outcomes: report.Outcomes = {row: [] for row in ROWS}
    with ExitStack() as stack:
        worker = stack.enter_context(closing(Worker(start + _ALL_SECONDS)))
        suites = start_suites(min(10, os.cpu_count() or 1) if load.device == "cuda" else 1) if tests else []
        for suite in suites:
            stack.callback(suite.stop)
        for subject in subjects:  # Prepare the models while the tests run. Nothing is timed until the tests end.
            try:
                worker.run(subject.save, _TEST_SECONDS)
            except Failure as failure:
                print(f"{subject.model.name} was not written: {failure}", flush=True)
        tested = {suite.name: suite.finish(start + _TEST_SECONDS) for suite in suites}

        jobs = [
            (row, subject) for subject in subjects for row in ROWS if subject.make in row.models and not row.missing
        ]
        for row, subject in sorted(jobs, key=lambda job: job[0].is_slow):
            found: Sequence[Figure | str]
            try:
                found = worker.run(partial(row.figures, subject), _ROW_SECONDS)
            except Failure as failure:
                found = [str(failure)]
            for outcome in found:
                outcomes[row].append((subject.model.name, outcome))
                cells = row.label, *report.cells(row, *outcomes[row][-1])
                print(f"{time.monotonic() - start:3.0f} s", *cells, sep=" | ", flush=True)

    print(f"\n{report.table(device, outcomes)}\n")
    for name, (passed, summary) in tested.items():
        print(f"{name}: {'pass' if passed else 'FAIL'} ({summary})")
    measured = all(report.passes(row, outcomes) for row in ROWS if not row.missing)
    return measured and all(passed for passed, _ in tested.values())


def main() -> None:
    parser = argparse.ArgumentParser("make gpu-check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at tiny sizes, to try the check itself")
    parser.add_argument("--skip-tests", action="store_true", help="only measure")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        sys.exit("PyTorch finds no GPU, so nothing was checked. ARGS=--rehearse tries the check itself on the CPU.")
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    load, device = (REHEARSAL, "a CPU, at tiny sizes") if arguments.rehearse else (Load(), torch.cuda.get_device_name())
    print(f"On {device}, with torch {version('torch')} and transformers {version('transformers')}", flush=True)
    with tempfile.TemporaryDirectory(prefix="foveal-") as folder:
        sys.exit(not check(load, device, Path(folder), not arguments.skip_tests))


if __name__ == "__main__":
    main()
