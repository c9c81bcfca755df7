"""The tests that a GPU runs. Most of their time goes to compiling kernels, so the suites run side by side."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

_ROOT = Path(__file__).parents[2]
# The ignored files use no GPU, and one needs more than a bare PyTorch image has.
_KERNELS = ["tests/kernels", *(f"--ignore=tests/kernels/test_{name}.py" for name in ("triton_compiles", "warmup"))]
_ENGINE = [
    "tests/layers/test_decoder.py",
    "tests/services/llm/execution/test_graphs.py",
    "tests/services/llm/sampling/test_device_sampler.py",
    "tests/services/llm/sampling/test_truncation.py",
]
_PARITY = ["tests/benchmarks/test_device_parity.py"]
_OPTIONS = "-q --tb=short -rfE --disable-warnings -p no:cacheprovider"
_THREADS = max((os.cpu_count() or 1) // 4, 1)


class Suite:
    def __init__(self, name: str, arguments: list[str]) -> None:
        self.name, self._log = name, tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._folder = tempfile.TemporaryDirectory(prefix="foveal-")  # In a shared one, pytest tidies others' files.
        options = [*_OPTIONS.split(), f"--basetemp={self._folder.name}"]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "pytest", *options, *arguments],
            cwd=_ROOT,
            env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": str(_THREADS)},
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # So that its workers can be stopped with it.
        )

    def finish(self, deadline: float) -> tuple[bool, str]:
        """Whether the suite passed, and its last line of output. A failed suite's whole output is printed."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(deadline - time.monotonic())
        status = self._process.returncode
        self.stop()
        with self._log as log:
            log.seek(0)
            output = log.read().strip()
        if status != 0:
            print(output, flush=True)
        return status == 0, "not done in time" if status is None else output.rpartition("\n")[2]

    def stop(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._folder.cleanup()


def start_suites(workers: int) -> list[Suite]:
    spread = ["-p", "xdist.plugin", "-n", str(workers)] if workers > 1 and find_spec("xdist") else []
    return [
        Suite("Kernel tests", _KERNELS + spread),
        Suite("Engine tests", _ENGINE),
        Suite("Parity tests", _PARITY),
    ]
