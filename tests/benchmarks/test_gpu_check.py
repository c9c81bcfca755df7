"""`make gpu-check`, as far as a CPU can try it."""

import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import closing
from functools import partial
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu import models, report
from benchmarks.gpu.rows import REHEARSAL, ROWS, Figure, Subject
from benchmarks.gpu.suites import Suite
from benchmarks.gpu.worker import Failure, Worker
from foveal.families import Family
from foveal.kernels.choice import choose_kernels
from foveal.layers.tower import Tile
from foveal.layers.weights import Weights

ROOT = Path(__file__).parents[2]
ON_THE_IMAGE = {
    *("torch", "torchvision", "triton", "transformers", "huggingface-hub", "safetensors", "sentencepiece", "jinja2"),
    *("numpy", "pillow", "psutil", "tqdm", "httpx", "pyyaml", "pytest", "pytest-xdist", "hypothesis"),
}
PAIR = """
import pathlib, time
here = pathlib.Path(__file__).parent

def wait(name):
    while not (here / name).exists():
        time.sleep(0.01)

def test_quick(tmp_path):
    wait("began")

def test_slow(tmp_path):
    (here / "began").touch()
    wait("ended")
    assert tmp_path.exists()
"""


def gpu_check(folder, *arguments, **variables):
    """With every other dependency of Foveal's made unimportable, and its compiled kernels too."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {
        re.match(r"[\w-]+", each)[0] for each in project["dependencies"] + project["optional-dependencies"]["dev"]
    }
    lacking = declared - ON_THE_IMAGE | {"pydantic"}
    owners = packages_distributions().items()
    hidden = [module for module, names in owners if any(name.lower().replace("_", "-") in lacking for name in names)]
    assert {"fastapi", "redis", "grpc", "num2words", "llguidance", "pytest_asyncio"} <= set(hidden)
    hidden += [f"foveal.kernels.cpu.{path.name.partition('.')[0]}" for path in ROOT.glob("kernels/cpu/*.so")]
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({hidden}))")
    variables |= {"PYTHONPATH": str(folder), "HF_HOME": str(folder), "CUDA_VISIBLE_DEVICES": "", "CI": ""}
    command = ["make", "--silent", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={' '.join(arguments)}"]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    result = gpu_check(tmp_path)
    assert result.returncode
    assert "finds no GPU" in result.stderr
    assert not result.stdout


def test_a_rehearsal_on_a_bare_image_runs_the_tests_and_fills_the_table(tmp_path):
    few = "-k 'test_choice or little_padding or (test_device_parity and smolvlm-float32)'"  # All are imported.
    result = gpu_check(tmp_path, "--rehearse", PYTEST_ADDOPTS=few)
    assert "Traceback" not in result.stderr, result.stderr
    for row in ROWS:
        cells = rf"[^|]+ \| [\d.,e-]+ {row.unit} \| [\d.,e-]+ {row.unit}, [\d.]+x \| [^|]+ \| (pass|miss) \|"
        if row.needs:
            cells = r" \|  \| needs av, [^|]+ \| [^|]+ \| skipped \|"
        assert re.search(rf"^\| {row.label} \| {cells}$", result.stdout, re.MULTILINE), result.stdout
    for suite in ("Kernel", "Engine", "Parity"):
        assert f"{suite} tests: pass" in result.stdout, result.stdout
    assert bool(result.returncode) == ("| miss |" in result.stdout)


def test_with_foveal_installed_images_arrive_through_the_encoder_and_the_engine(tmp_path):
    (row,) = (row for row in ROWS if row.needs)
    assert not row.missing
    subject = Subject(models.qwen, REHEARSAL, tmp_path)
    subject.save()
    (figure,) = row.measure(subject)  # It checks that each image was decoded, and that each answer is whole.
    assert 0 < figure.share < float("inf")


@pytest.mark.parametrize(
    ("job", "seconds", "reason"),
    [
        (partial(int, "x"), 60, "ValueError: invalid literal"),
        (partial(signal.raise_signal, signal.SIGKILL), 60, "status -9"),
        (partial(time.sleep, 60), 0.1, "not done in"),
    ],
)
def test_a_job_that_fails_crashes_or_hangs_does_not_stop_the_next(monkeypatch, job, seconds, reason):
    monkeypatch.syspath_prepend(ROOT)  # For the child.
    with closing(Worker(time.monotonic() + 300)) as worker:
        first = worker.run(os.getpid, 60)
        assert worker.run(os.getpid, 60) == first
        with pytest.raises(Failure, match=reason):
            worker.run(job, seconds)
        assert worker.run(os.getpid, 60) != first


def test_nothing_runs_past_the_deadline():
    with pytest.raises(Failure, match="no time"):
        Worker(time.monotonic()).run(os.getpid, 60)
    assert Suite("", ["--version"]).finish(time.monotonic()) == (False, "not done in time")


def test_a_suite_that_ends_leaves_the_files_of_one_that_runs(tmp_path):
    (tmp_path / "test_pair.py").write_text(PAIR)
    slow, quick = (Suite(name, [f"{tmp_path}/test_pair.py::test_{name}"]) for name in ("slow", "quick"))
    deadline = time.monotonic() + 120
    first = quick.finish(deadline)
    (tmp_path / "ended").touch()
    assert (first[0], slow.finish(deadline)[0]) == (True, True)


def test_a_row_is_judged_by_its_worst_case():
    outcomes = {row: [("a", Figure("", 100, 100 * row.target)), ("b", Figure("", 100, 900))] for row in ROWS}
    outcomes[ROWS[1]].append(("c", Figure("prefill", 100, 89)))
    outcomes[ROWS[3]].append(("d", "it broke"))
    lines = report.table("a GPU", outcomes).splitlines()[2:]
    assert [line.split(" | ")[-1] for line in lines] == [
        "miss |" if i in (1, 3) else "pass |" for i in range(len(ROWS))
    ]
    assert "| c, prefill | 100 TFLOP/s | 89 TFLOP/s, 0.890x |" in lines[1]
    assert "| d |  | failed: it broke |" in lines[3]


@pytest.mark.parametrize(("make", "parameters"), [(models.qwen, 8_292_166_656), (models.smolvlm, 256_484_928)])
def test_the_full_shapes_are_the_published_models(make, parameters):
    model = make("full")
    sizes = {name: shape.numel() for name, shape in model.shapes().items()}
    assert sum(sizes.values()) == parameters
    read = sum(
        size
        for name, size in sizes.items()
        if re.search(r"(_model\.layers.*_proj|lm_head)\.weight", name) and "vision" not in name
    )
    assert model.step_bytes(0, 2) == 2 * read


@pytest.mark.parametrize(("make", "frames"), [(models.qwen, (2,)), (models.smolvlm, ())])
def test_a_tiles_flops_are_those_that_pytorch_counts(tmp_path, make, frames):
    model = make("tiny")
    checkpoint = model.save(tmp_path, torch.device("cpu"))
    tower = Family.of(checkpoint).tower(Weights.of(checkpoint, choose_kernels("cpu", "float32", "reference")))
    tile = Tile(torch.zeros(*frames, model.tile_side, model.tile_side, 3, dtype=torch.uint8), model.tile_tokens, (1,))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        tower.forward([tile])
    assert counter.get_total_flops() == model.tile_flops
