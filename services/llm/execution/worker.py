"""A process that holds one shard of the decoder, and runs the same batches as rank 0. See `tensor_parallel.py`."""

import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import torch

from foveal.checkpoint import Checkpoint
from foveal.errors import StartupError
from foveal.layers.decoder import Decoder
from foveal.resources.budget import explaining_memory, memory_budget
from foveal.resources.cores import use_threads
from foveal.services.llm.execution.executor import ModelExecutor
from foveal.services.llm.execution.loading import kernels_for, load_decoder
from foveal.services.llm.execution.lora import load_adapter
from foveal.services.llm.execution.tensor_parallel import AddAdapter, CopyBlocks, join


def _listen(pipe: Connection, inbox: SimpleQueue[Any]) -> None:
    """Queue rank 0's messages, and exit as soon as rank 0 ends, even if the main thread is stuck in a collective."""
    with suppress(EOFError, OSError):
        while True:
            inbox.put(pipe.recv())
    os._exit(0)


@torch.inference_mode()
def _work(pipe: Connection, inbox: SimpleQueue[Any]) -> None:
    folder, pooling_flags, settings, share, rendezvous = inbox.get()
    checkpoint = Checkpoint(folder, model_impl=settings.model_impl, pooling_flags=pooling_flags)
    use_threads(max(1, torch.get_num_threads() // share.count))
    try:
        with explaining_memory():
            decoder = load_decoder(checkpoint, kernels_for(settings), settings, share)
        pipe.send(memory_budget("llm", checkpoint, decoder.kernels, settings))
    except StartupError as error:
        pipe.send(error)
        return
    executor_config = inbox.get()
    config = decoder.config
    group = join(decoder, rendezvous)
    executor = ModelExecutor(decoder, executor_config)

    def receive(*shape: int) -> torch.Tensor:
        tensor = decoder.norm.new_empty(*shape)
        group.broadcast([tensor]).wait()
        return tensor

    while True:
        message = inbox.get()
        if isinstance(message, AddAdapter):
            pipe.send(_add_adapter(decoder, message))
        elif isinstance(message, CopyBlocks):
            executor.copy_blocks(message.copies)
        else:
            metadata, deep = message
            tokens = sum(metadata.queries)
            x = receive(tokens, decoder.input_width)
            executor(metadata, x, receive(config.streams - 1, tokens, config.hidden) if deep else None)


def _add_adapter(decoder: Decoder, adapter: AddAdapter) -> str | None:
    try:
        with explaining_memory():
            load_adapter(decoder, adapter.name, adapter.folder)
    except StartupError as error:
        return error.message
    return None


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # Rank 0 may still have answers to finish.
        signal.signal(number, signal.SIG_IGN)
    pipe = Connection(int(sys.argv[1]))
    inbox = SimpleQueue[Any]()
    threading.Thread(target=_listen, args=(pipe, inbox), daemon=True).start()
    try:
        _work(pipe, inbox)
    except Exception:
        logging.exception("A worker of --tensor-parallel-size failed")
    os._exit(1)  # An orderly exit would wait for the other processes.


if __name__ == "__main__":
    main()
