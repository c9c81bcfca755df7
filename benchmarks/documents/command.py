"""Runs a converter's command under a time limit, and times its start apart from its work."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.client import TOO_SLOW, Failed

_POLL_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class Command:
    words: Sequence[str | Path]
    ready: str  # A pattern for the line that it prints when its start is over.
    environment: Mapping[str, str]
    statuses: Collection[int] = (0,)  # The exit statuses of a run that got to the end.

    def run(
        self, log: Path, limit: float, watch: Callable[[psutil.Process], None] | None = None
    ) -> tuple[float, float]:
        """The seconds until it was ready, and from then until it ended. `watch` is called all the while."""
        start, ready = time.perf_counter(), None
        with log.open("w") as output:
            process = psutil.Popen(
                self.words,
                env=os.environ | dict(self.environment),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            while True:
                status, elapsed = process.poll(), time.perf_counter() - start
                if ready is None and re.search(self.ready, log.read_text(errors="replace"), re.MULTILINE):
                    ready = elapsed
                if status is not None:
                    break
                if elapsed > limit:
                    raise Failed(f"{TOO_SLOW}{limit:g} s")
                if watch:
                    watch(process)
                time.sleep(_POLL_SECONDS)
        finally:
            _kill_tree(process)
        if status not in self.statuses or ready is None:
            raise Failed(f"ended with status {status}: see {log}")
        return ready, elapsed - ready


def _kill_tree(process: psutil.Popen) -> None:
    if process.poll() is None:
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
