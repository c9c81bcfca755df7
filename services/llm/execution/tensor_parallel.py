"""Tensor parallelism: the processes that each hold a shard of the decoder.

The LLM's own process is rank 0. It alone schedules, embeds and samples. It sends each batch's metadata to the workers
through pipes, and its embeddings through `torch.distributed`, which then does two all-reduces in each layer.
"""

import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.errors import StartupError
from foveal.layers.decoder import Decoder
from foveal.layers.shard import Share
from foveal.resources.import_path import child_environment
from foveal.services.llm.execution.executor import BatchMetadata, ExecutorConfig, ModelExecutor
from foveal.settings import Settings

log = logging.getLogger(__name__)

_COLLECTIVE_TIMEOUT = timedelta(minutes=5)  # It is long because another rank may be compiling kernels.


class WorkerLost(RuntimeError):
    """A rank has died or failed in the middle of a pass, so the engine cannot go on."""


@dataclass(frozen=True, slots=True)
class AddAdapter:
    """Tells a worker to load its shard of a LoRA adapter. It answers with None, or with the reason why it cannot."""

    name: str
    folder: str


@dataclass(frozen=True, slots=True)
class CopyBlocks:
    copies: list[tuple[int, int]]


class TensorParallelExecutor:
    """Runs each batch on rank 0's `ModelExecutor`, and on those of the worker processes."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, device: torch.device) -> None:
        """Start the workers, which load their shards while rank 0 loads its own."""
        size = settings.tensor_parallel_size
        if device.type == "cuda" and (gpus := torch.cuda.device_count()) < device.index + size:
            raise StartupError(
                f"--tensor-parallel-size {size} needs that many GPUs from {device} on. There are {gpus}."
            )
        self._folder = tempfile.TemporaryDirectory(prefix="foveal-", dir=settings.share_cores)
        self._pipes: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._closed = False
        self._own_process = not settings.one_process  # Under `foveal.LLM`, the process is the user's.
        environment = child_environment()
        for rank in range(1, size):
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-P", "-m", "foveal.services.llm.execution.worker", str(theirs.fileno())]
                process = subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
                )
            self._pipes.append(ours)
            self._processes.append(process)
            own = replace(settings, device=f"cuda:{device.index + rank}" if device.type == "cuda" else "cpu")
            ours.send((checkpoint.folder, checkpoint.pooling_flags, own, Share(rank, size), self._folder.name))

    def budgets(self) -> list[int]:
        """Wait until the workers have loaded their weights, and return the memory that each has left."""
        try:
            answers = [pipe.recv() for pipe in self._pipes]
        except (EOFError, OSError):
            raise StartupError("A worker of --tensor-parallel-size died while it loaded its shard.") from None
        for answer in answers:
            if isinstance(answer, StartupError):
                raise answer
        return answers

    def start(self, decoder: Decoder, executor_config: ExecutorConfig) -> None:
        if self._own_process:
            for process in self._processes:
                threading.Thread(target=self._watch, args=(process,), daemon=True).start()
        self._send(executor_config)
        self._group = join(decoder, self._folder.name)
        self._executor = ModelExecutor(decoder, executor_config)

    def __call__(self, metadata: BatchMetadata, x: Tensor, deep_streams: Tensor | None) -> Tensor:
        """From embeddings to hidden states, as `ModelExecutor` does."""
        with _fatal_on_error():
            self._send((metadata, deep_streams is not None))
            for tensor in (x, deep_streams):
                if tensor is not None:
                    self._group.broadcast([tensor]).wait()
            return self._executor(metadata, x, deep_streams)

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        with _fatal_on_error():
            self._send(CopyBlocks(copies))
            self._executor.copy_blocks(copies)

    def add_adapter(self, name: str, folder: str) -> None:
        with _fatal_on_error():
            self._send(AddAdapter(name, folder))
            failures = [pipe.recv() for pipe in self._pipes]
        if failure := next(filter(None, failures), None):
            raise StartupError(failure)

    def close(self) -> None:
        self._closed = True
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.wait()
            pipe.close()
        self._folder.cleanup()

    def _send(self, message: Any) -> None:
        for pipe in self._pipes:
            pipe.send(message)

    def _watch(self, process: subprocess.Popen[bytes]) -> None:
        """Exit when a worker dies, so that the service is restarted. NCCL would wait for that worker for ever."""
        process.wait()
        if not self._closed:
            log.error("A worker of --tensor-parallel-size ended with status %d", process.returncode)
            os._exit(1)


def join(decoder: Decoder, folder: str) -> Any:
    """Give the decoder's shard its process group. Every rank calls this. All traffic stays on loopback."""
    share = decoder.shard.share
    store = dist.FileStore(os.path.join(folder, "store"), share.count)  # type: ignore[attr-defined]
    if decoder.kernels.device.type == "cuda":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        kind: Any = dist.ProcessGroupNCCL
        options = kind.Options()
    else:
        kind = dist.ProcessGroupGloo
        options = kind._Options()
        options._devices = [kind.create_device(hostname="127.0.0.1")]
    options._timeout = _COLLECTIVE_TIMEOUT
    decoder.shard.group = kind(store, share.index, share.count, options)
    decoder.shard.total(torch.zeros(1, device=decoder.kernels.device)).item()  # NCCL connects at its first all-reduce.
    return decoder.shard.group


@contextmanager
def _fatal_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise WorkerLost("A pass failed in one of the processes of --tensor-parallel-size.") from error
