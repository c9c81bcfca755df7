"""What the Makefile installs for each target, and that serving needs none of the development tools."""

import ast
import os
import re
import subprocess
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path
from shutil import copy, which

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.needs import need

ROOT = Path(__file__).parents[2]
INDEX = "file:///cpu-wheels"


@pytest.fixture
def make(tmp_path):
    """Runs the Makefile over a .venv whose programs only print their command lines, and returns those of pip."""
    need(which("make"), "make")
    for name in ("Makefile", "pyproject.toml", "setup.py"):
        copy(ROOT / name, tmp_path)
    (programs := tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("pip", "foveal", "pytest", "ruff", "mypy", "lint-imports", "buf"):
        (programs / name).write_text(f'#!/bin/sh\necho {name} "$@"\n')
        (programs / name).chmod(0o755)

    def run(*arguments):
        env = {"PATH": os.environ["PATH"]}  # Without the variables of a `make test` that runs this.
        printed = subprocess.check_output(["make", "--silent", *arguments], cwd=tmp_path, env=env, text=True)
        return re.findall(r"^pip install (.*)", printed, re.MULTILINE)

    return run


@pytest.mark.parametrize("target", ["install", "test", "lint"])
def test_run_installs_the_package_and_the_client_and_other_targets_add_the_tools(make, target):
    assert make("run") == ["-e . openai"]
    assert make("run") == []
    assert make(target) == ["-e .[dev]"]
    assert make(target, "run") == []


def test_run_installs_nothing_after_install(make, tmp_path):
    assert make("install") == ["-e .[dev]"]
    assert (tmp_path / ".venv/.installed").exists()
    assert make("run") == []


def test_torchvision_comes_from_the_index_that_torch_came_from(make):
    assert make("run", f"TORCH_INDEX={INDEX}") == [f"torch --index-url {INDEX}", "-e . openai"]
    assert make("test") == [f"torch torchvision --index-url {INDEX}", "-e .[dev]"]


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_the_package_imports_no_development_tool():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    tools = set(extras["dev"]) - set(extras["cuda"])
    names = {canonicalize_name(Requirement(tool).name) for tool in tools} - {"triton"}  # CUDA's torch installs triton.
    forbidden = {
        package for package, owners in packages_distributions().items() if set(map(canonicalize_name, owners)) <= names
    }
    assert {"torchvision", "openai", "skimage"} <= forbidden
    sources = [path for folder in ("src/foveal", "services", "kernels") for path in (ROOT / folder).rglob("*.py")]
    assert [(path, name) for path in sources for name in imported_packages(path) if name in forbidden] == []
