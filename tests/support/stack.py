import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import grpc
import openai
import psutil

from foveal.rpc import wire
from foveal.v1 import chat_pb2, chat_pb2_grpc, info_pb2, info_pb2_grpc, media_pb2, prompt_pb2
from support.waiting import eventually

FOVEAL = str(Path(sys.executable).with_name("foveal"))


class Process:
    """A `foveal` command, with its output kept."""

    def __init__(self, *arguments, env=None):
        self._out, self._err = tempfile.NamedTemporaryFile(), tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen([FOVEAL, *map(str, arguments)], stdout=self._out, stderr=self._err, env=env)

    @property
    def stdout(self):
        return Path(self._out.name).read_text()

    @property
    def stderr(self):
        return Path(self._err.name).read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            print(self.stderr)


class Stack(Process):
    """`foveal serve`, once it is ready."""

    def __init__(self, model, *flags, env=None):
        super().__init__("serve", model, "--port", 0, *flags, env=env)
        self.model = str(model)
        try:
            eventually(lambda: self.stdout.endswith("\n") or self.process.poll() is not None, 300)
            assert self.stdout, self.stderr
        except BaseException:
            self.__exit__()
            raise
        self.url = self.stdout.split()[-1]
        self.root = self.url.removesuffix("/v1")
        self.client = openai.OpenAI(base_url=self.url, api_key="none", max_retries=0, timeout=600)
        self._channels = {}

    def children(self):
        return dict(self._children())

    def replicas(self, role):
        """The processes of one role, in an order that stays the same across restarts."""
        return sorted((child for own, child in self._children() if own == role), key=_port)

    def _children(self):
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess, ValueError):
                line = child.cmdline()
                yield line[line.index("foveal") + 1], child

    def channel(self, role, replica=0):
        if (role, replica) not in self._channels:
            child = self.replicas(role)[replica]
            port = child.environ()["FOVEAL_GRPC_PORT"] if role == "gateway" else _port(child)
            options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
            self._channels[role, replica] = grpc.insecure_channel(f"127.0.0.1:{port}", options)
        return self._channels[role, replica]

    def counters(self, role, replica=0):
        info = info_pb2_grpc.InfoServiceStub(self.channel(role, replica)).Info
        return dict(info(info_pb2.InfoRequest(), wait_for_ready=True, timeout=60).counters)

    def chat(self, messages, temperature=0, max_tokens=16, **options):
        return self.client.chat.completions.create(
            model=self.model, messages=messages, temperature=temperature, max_tokens=max_tokens, **options
        )

    def chat_over_grpc(self, request, timeout=600, cache_salt="", ignore_eos=False, **sampling):
        """The stream that answers a RenderRequest's chat. Unlike HTTP's, it has token ids."""
        message = chat_pb2.ChatRequest(
            chat=wire.to_message(request.chat, prompt_pb2.Chat),
            media=[wire.to_message(item, media_pb2.Media) for item in request.media],
            sampling={"temperature": 0, **sampling},
            cache_salt=cache_salt,
            ignore_eos=ignore_eos,
            processor_options=json.dumps(request.processor_options) if request.processor_options else "",
        )
        return chat_pb2_grpc.ChatServiceStub(self.channel("gateway")).Chat(message, timeout=timeout)


def _port(child):
    return child.environ()["FOVEAL_PORT"]


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def token_ids(responses):
    return [token for response in responses for token in response.token_ids]
