"""Restarts the launcher's children when they end."""

import logging
import time
from pathlib import Path

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.pooling import PoolingFlags
from foveal.errors import StartupError
from foveal.launcher.children import Child

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 5.0


class Supervisor:
    """Restarts ended children, unless the model's folder has changed.

    A new process would load whatever is in the folder now, and its peers would refuse a different model.
    """

    def __init__(self, children: list[Child]) -> None:
        self._children = children
        self._folder = Path(children[0].settings.model)
        self._flags = PoolingFlags.of(children[0].settings)
        self._fingerprint = Checkpoint(self._folder, pooling_flags=self._flags).fingerprint
        self._recheck_at = 0.0
        self._left_down: set[int] = set()  # Indices of the children that wait for the model to come back.

    def poll(self) -> None:
        """Call this every `POLL_SECONDS`. It raises if a role has lost its last replica and cannot get another."""
        ended = {index: child for index, child in enumerate(self._children) if child.has_ended()}
        if not ended or (ended.keys() == self._left_down and time.monotonic() < self._recheck_at):
            return
        if not (change := self._change()):
            self._left_down.clear()
            for child in ended.values():
                child.restart()
            return
        running = {child.role for index, child in enumerate(self._children) if index not in ended}
        for index, child in ended.items():
            problem = (
                f"The {child.role} ended. {child.cause_of_death()} It cannot be started again, because {change} "
                "since the other services loaded it."
            )
            if child.role not in running:
                raise StartupError(f"{problem} Run foveal serve again.")
            if index not in self._left_down:
                log.error("%s Its other replicas go on. Put the model back, or run foveal serve again.", problem)
        self._left_down = set(ended)
        self._recheck_at = time.monotonic() + _RECHECK_SECONDS

    def _change(self) -> str:
        """A description of how the model's folder has changed since start-up, or "" if it has not."""
        if not self._folder.is_dir():
            return f"the model in {self._folder} has been moved or removed"
        try:
            is_same = Checkpoint(self._folder, pooling_flags=self._flags).fingerprint == self._fingerprint
        except (StartupError, OSError):  # As while its files are being copied.
            is_same = False
        return "" if is_same else f"the model in {self._folder} has changed"
