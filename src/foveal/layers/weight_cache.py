"""The weights that --quantization makes, kept on disk so that the next start only maps them.

Each model, role and packing has a folder under `weights/` in --cache-dir. That holds one version, a subfolder with a
file for each layer. The version is a hash of the checkpoint and of the code that packs it, so a stale file is never
opened, and a start deletes the versions that it supersedes.
"""

import json
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from pickle import PicklingError
from typing import TypeVar

from foveal.checkpoint import Checkpoint
from foveal.kernels.reference import Kernels
from foveal.layers import weight_file
from foveal.records import digest
from foveal.resources.cache_dir import (
    CacheDir,
    code_fingerprint,
    entry_name,
    mark_used,
    own_entries,
    remove,
    remove_abandoned,
    remove_unused,
)

log = logging.getLogger(__name__)

T = TypeVar("T")

_FORMAT = 1


@cache  # The code that a process runs does not change with its files.
def model_code(package: str) -> bytes:
    """A hash of the code that loads and runs a model of this family, which may be a plugin's."""
    return code_fingerprint("foveal.checkpoint", "foveal.kernels.matrix", "foveal.layers", "foveal.families", package)


class WeightCache:
    """The cache for one load of a decoder or a tower, which `role` names. `package` is the family's."""

    def __init__(self, folder: CacheDir, checkpoint: Checkpoint, package: str, role: str, kernels: Kernels) -> None:
        self._cache_dir = folder
        self._device = kernels.device
        paths = [*checkpoint.weight_files, *([Path(checkpoint.adapter.weights_file)] if checkpoint.adapter else [])]
        files = [(str(path.absolute()), path.stat()) for path in paths]
        model = json.dumps([[name for name, _ in files], package, kernels.packing])
        stamps = [(status.st_size, status.st_mtime_ns) for _, status in files]
        contents = json.dumps([_FORMAT, model, checkpoint.fingerprint, stamps, checkpoint.config], default=str)
        self._version = digest(contents.encode(), model_code(package))
        weights = folder.path / "weights"
        self._folder = weights / entry_name(digest(model.encode()), role) / entry_name(self._version)
        self._requests = Counter[str]()
        self._has_missed = False

        mark_used(self._folder.parent)
        remove_unused(weights)
        remove_abandoned(self._folder)
        for superseded in set(own_entries(self._folder.parent)) - {self._folder}:
            remove(superseded)

    @classmethod
    def of(
        cls, cache_dir: str | None, checkpoint: Checkpoint, package: str, role: str, kernels: Kernels
    ) -> "WeightCache | None":
        """None unless this load quantizes real weights."""
        if not kernels.quantization or kernels.device.type == "meta" or checkpoint.outline is not None:
            return None
        return cls(CacheDir.at(cache_dir), checkpoint, package, role, kernels)

    def get(self, key: str, make: Callable[[], T], loaded: set[str], is_sparse: bool) -> T:
        """What `make` returned for this key. `loaded` gains the names of the tensors that it read.

        A value is made of tensors, built-in types and the kernels' dataclasses. `is_sparse` marks a table of which only
        a few rows are ever read, so that it is not paged in.
        """
        # A family may load one tensor twice, to select other rows. It does so in the same order at every start.
        self._requests[key] += 1
        identity = digest(self._version, f"{key} {self._requests[key]}".encode())
        path = self._folder / identity.hex()[:32]
        value: T
        try:
            value, names = weight_file.load(path, identity, self._device, is_sparse)
        except weight_file.DamagedFile:
            log.warning("%s is damaged, so its layer is quantized again", path)
        except OSError:
            pass
        else:
            loaded.update(names)
            return value

        if not self._has_missed:
            log.info("Quantizing weights, which later starts will find in %s", self._folder.parent)
        self._has_missed = True
        before = set(loaded)
        value = make()
        try:
            pieces = weight_file.encode((value, sorted(loaded - before)), identity)
        except PicklingError as error:
            log.warning("The layer %s cannot be kept on disk: %s", key, error)
            return value
        if self._cache_dir.write(path, pieces):
            with suppress(OSError, weight_file.DamagedFile):  # Someone may have cleared the cache meanwhile.
                value, _ = weight_file.load(path, identity, self._device, is_sparse)
        return value
