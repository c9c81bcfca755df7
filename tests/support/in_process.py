"""The four services on a thread of the test's process. They use real sockets, and start far sooner than a `Stack`."""

import asyncio
import resource
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from unittest.mock import patch

import grpc
import httpx
import openai

from foveal.resources.ports import free_ports
from foveal.settings import Settings
from support.stack import Stack
from support.waiting import eventually

_ROLES = ("renderer", "encoder", "llm", "gateway")


class _LoopWithoutSignals(asyncio.SelectorEventLoop):
    def add_signal_handler(self, *_):
        """Signals belong to the main thread, and so to pytest."""


class InProcessStack:
    """It has the clients of a `Stack`. `settings` are fields of `Settings`."""

    chat, chat_over_grpc, counters = Stack.chat, Stack.chat_over_grpc, Stack.counters

    def __init__(self, checkpoint, **settings):
        *ports, http_port = free_ports(*[("127.0.0.1", 0)] * 5)
        self.checkpoint = checkpoint
        self.model = str(checkpoint.folder)
        self.addresses = {role: f"127.0.0.1:{port}" for role, port in zip(_ROLES, ports, strict=True)}
        self.ports = dict(zip(_ROLES, ports, strict=True)) | {"gateway": http_port}
        self.root = f"http://127.0.0.1:{http_port}"
        self.client = openai.OpenAI(base_url=f"{self.root}/v1", api_key="none", max_retries=0, timeout=120)
        peers = {role: self.addresses[role] for role in _ROLES[:-1]}
        # The watchdog would end the whole process, and a service that is loading holds up the others' event loop.
        patient = {"stall_timeout": 0, "silence_timeout": 120, "replica_wait": 120}
        self._settings = Settings(self.model, grpc_port=ports[-1], **peers, **patient, **settings)
        self._loop = _LoopWithoutSignals()
        self._tasks = {}
        self._channels = {}

    def __enter__(self):
        with ExitStack() as held:
            # A service tunes its process, which here goes on to run other tests.
            held.enter_context(patch("foveal.rpc.server.gc"))
            held.callback(sys.setswitchinterval, sys.getswitchinterval())
            held.callback(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
            thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            thread.start()
            held.callback(self._loop.close)
            held.callback(thread.join)
            held.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            for role in _ROLES:
                held.callback(self.stop, role)
                self.start(role)
            held.enter_context(self.client)
            self.wait_until_healthy()
            self._held = held.pop_all()
        return self

    def __exit__(self, *_):
        self._held.close()

    def start(self, role):
        """Start a service with empty caches, on its usual port."""
        serve = import_module(f"foveal.services.{role}.service").serve

        async def begin():
            return asyncio.create_task(serve(replace(self._settings, port=self.ports[role]), self.checkpoint))

        task = self._tasks[role] = self._run(begin())
        eventually(lambda: task.done() or self._answers(role), 120)
        if task.done():
            task.result()

    def stop(self, role):
        async def end(task):
            task.cancel()
            await asyncio.wait([task])

        if role in self._channels:
            self._channels.pop(role).close()
        if role in self._tasks:
            self._run(end(self._tasks.pop(role)))

    def wait_until_healthy(self):
        with httpx.Client(base_url=self.root, timeout=120) as http:
            eventually(lambda: http.get("/health").is_success, 120)

    def channel(self, role, replica=0):
        if role not in self._channels:
            options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
            self._channels[role] = grpc.insecure_channel(self.addresses[role], options)
        return self._channels[role]

    def _answers(self, role):
        try:
            self.channel(role).unary_unary("/foveal.v1.InfoService/Info")(b"", timeout=120)
        except grpc.RpcError:
            return False
        return True

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)
