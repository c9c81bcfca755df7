"""A server under test. It starts once, and is suspended while the others are timed, so that it uses no CPU."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, TypeVar

import psutil
import uvloop

from benchmarks.client import HOST, Client, Failed
from benchmarks.entrants import Entrant, Setup
from benchmarks.resident import resident_bytes
from foveal.resources.ports import free_ports

T = TypeVar("T")
_START_SECONDS, _STOP_SECONDS = 900, 10
_BLOCK_TOKENS = 16


class Server:
    def __init__(self, entrant: Entrant, process: psutil.Process, client: Client, log: Path) -> None:
        self.entrant, self.client, self.log = entrant, client, log
        self.ready_seconds = 0.0
        self._root, self._seen = process, {process}

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def run(self, workload: Callable[[Client], Coroutine[Any, Any, T]]) -> T:
        """Resume the server for one workload."""
        self.resume()
        try:
            # This waits out what an abandoned request left running, and pages the weights back in.
            uvloop.run(self.client.ask("Say hello.", tokens=4))
            return uvloop.run(workload(self.client))
        finally:
            self._signal(signal.SIGSTOP)

    def take_peak_memory(self) -> float:
        """The sum of its processes' peaks since the last call, in GB. A shared page counts once in each."""
        total = 0
        for process in self._tree():
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                total += sum(int(size) for size in re.findall(r"VmHWM:\s+(\d+) kB", status))
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        return total * 1024 / 1e9

    def resident_memory(self) -> float:
        """What its processes hold now, in GB. A shared page counts once."""
        return resident_bytes(process.pid for process in self._tree()) / 1e9

    def filled_kv_cache(self) -> float | None:
        """The least of Foveal's KV cache that is resident, in GB. None for any other server.

        Foveal touches a block only when it needs it, and reuses no full block while there is a fresh one.
        """
        if not (found := re.search(r"The KV cache holds (\d+) tokens in (\d+) MiB", self.log.read_text())):
            return None
        capacity, mebibytes = map(int, found.groups())
        filled = 0
        for reply in self.client.replies:
            computed = reply.prompt_tokens + reply.tokens - 1
            filled += max(computed - computed % _BLOCK_TOKENS - reply.cached_tokens, 0)
        return min(filled / capacity, 1) * mebibytes * 2**20 / 1e9

    def time_first_token(self) -> float:
        """The seconds of its first request, which pays for any weights that it has only mapped."""
        self.resume()
        return uvloop.run(self.client.ask("Say hello.", tokens=4)).first_token

    def wait_until_ready(self) -> None:
        start = time.perf_counter()
        while not self._healthy():
            if self._root.status() == psutil.STATUS_ZOMBIE or time.perf_counter() - start > _START_SECONDS:
                raise Failed(f"did not start: see {self.log}")
            time.sleep(0.03)
        self.ready_seconds = time.perf_counter() - start
        self._signal(signal.SIGSTOP)

    def stop(self) -> None:
        try:
            self.resume()
            self._signal(signal.SIGTERM)
            self._root.wait(_STOP_SECONDS)
        except psutil.TimeoutExpired:
            pass
        finally:
            self._signal(signal.SIGKILL)

    def _healthy(self) -> bool:
        with suppress(OSError, HTTPException), closing(HTTPConnection(HOST, self.client.port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False

    def _tree(self) -> list[psutil.Process]:
        """The server's processes, including orphans whose parent has died."""
        with suppress(psutil.NoSuchProcess):
            self._seen.update(self._root.children(recursive=True))
        return [process for process in self._seen if process.is_running()]

    def _signal(self, number: int) -> None:
        for process in self._tree():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


@contextmanager
def serving(entrant: Entrant, setup: Setup) -> Iterator[Server]:
    (port,), log = free_ports((HOST, 0)), setup.out / f"{entrant.key}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*entrant.command, "--host", HOST, "--port", str(port)],
            env=os.environ | entrant.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C reaches only this process, which thaws each server and stops it.
        )
    client = Client(port, str(setup.folder), setup.limit, entrant.endless)
    server = Server(entrant, psutil.Process(process.pid), client, log)
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.stop()
        process.wait()
