"""`foveal serve`: the four services as child processes, each restarted if it dies or freezes."""

import json
import logging
import signal
import socket
import ssl
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import NoReturn

from foveal.checkpoint import Checkpoint, import_transformers_without_torch
from foveal.checkpoint.pooling import PoolingFlags
from foveal.errors import StartupError
from foveal.families import Family
from foveal.launcher.children import POLL_SECONDS, STOP_SECONDS, Child
from foveal.launcher.placement import place
from foveal.launcher.supervisor import Supervisor
from foveal.resources.ports import address, free_ports, listen, reserve_port
from foveal.settings import Settings
from foveal.settings.declarations import HTTP_PORT, LISTENER, SIBLINGS

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_STARTING_POLL_SECONDS = 0.02


class _Signalled(BaseException):
    pass


def launch(settings: Settings) -> None:
    settings = replace(settings, port=HTTP_PORT if settings.port is None else settings.port)
    with suppress(_Signalled):
        _on_signals(_raise_signalled)
        free_ports((settings.host, settings.port or 0), (settings.host, settings.grpc_port or 0))  # Before a download.
        log.info("Finding %s", settings.model)
        checkpoint = _find(settings)
        with tempfile.TemporaryFile() as cores, listen(settings.host, settings.port or 0) as http, ExitStack() as held:
            shared = _resolved(settings, checkpoint)
            children = _children(replace(shared, port=http.getsockname()[1]), cores.fileno(), http, held)
            try:
                _supervise(children)
            except _Signalled as signalled:
                http.close()
                if signalled.args[0] == signal.SIGTERM:
                    _finish_requests(children[-1])
            finally:
                _stop(children)


def _find(settings: Settings) -> Checkpoint:
    if not _is_on_disk(settings):  # Before a download, transformers reads the config. It must not load torch.
        import_transformers_without_torch()
    found = Checkpoint.find(
        settings.model,
        settings.revision,
        needs_tokenizer=not settings.skip_tokenizer_init,
        model_impl=settings.model_impl,
        tokenizer=settings.tokenizer,
        cache_dir=settings.cache_dir,
        pooling_flags=PoolingFlags.of(settings),
    )
    return Family.of(found).checkpoint


def _resolved(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """The children's settings. They open the folder that was found, which has the tokenizer's files too."""
    folder = str(checkpoint.folder)
    tokenizer = folder if settings.tokenizer else None
    return replace(settings, model=folder, tokenizer=tokenizer, revision=None, served_model_name=settings.names)


def _is_on_disk(settings: Settings) -> bool:
    """Whether the model is a folder, or has weights in the hub's cache. GGUF files need a base model's."""
    if (folder := Path(settings.model)).is_dir():
        return not any(folder.glob("*.gguf"))
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):  # `Checkpoint.find` explains a name that is no hub id.
        if isinstance(config := try_to_load_from_cache(settings.model, "config.json", revision=settings.revision), str):
            return any(Path(config).parent.glob("*.safetensors"))
    return False


def _children(settings: Settings, cores: int, http: socket.socket, held: ExitStack) -> list[Child]:
    """Assign ports and devices to all the services, without starting them. The gateway comes last."""
    placed = [("renderer", settings), *place(settings)]
    grpc_port = settings.grpc_port or reserve_port(settings.host, held)
    free = [reserve_port(_LOOPBACK, held) for _ in range(2 * len(placed))]
    inner = [
        (role, replace(own, host=_LOOPBACK, port=free.pop(), metrics_port=free.pop(), shutdown_delay=0))
        for role, own in placed
    ]
    renderer, encoder, llm = (
        ",".join(address(_LOOPBACK, own.port or 0) for role, own in inner if role == wanted)
        for wanted in ("renderer", "encoder", "llm")
    )
    *children, gateway = (
        Child(role, replace(own, renderer=renderer, encoder=encoder, llm=llm), cores)
        for role, own in [*inner, ("gateway", replace(settings, grpc_port=grpc_port))]
    )
    siblings = [(role, address(_LOOPBACK, own.metrics_port or 0)) for role, own in inner]
    gateway.variables = {SIBLINGS: json.dumps(siblings), LISTENER: str(http.fileno())}
    gateway.files = (http.fileno(),)
    return [*children, gateway]


def _supervise(children: list[Child]) -> NoReturn:
    log.info("Starting the renderer, the encoder, the LLM and the gateway")
    for child in children:
        child.start()
    gateway = children[-1].settings
    host = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(gateway.host, gateway.host)
    port = gateway.port or 0
    while not (all(child.has_served() for child in children) and _healthy(host, port, bool(gateway.ssl_certfile))):
        for child in children:
            if child.exit_code is not None:
                raise StartupError(f"The {child.role} did not start. {child.cause_of_death()}")
        time.sleep(_STARTING_POLL_SECONDS)
    supervisor = Supervisor(children)
    print(f"Foveal is ready at {'https' if gateway.ssl_certfile else 'http'}://{address(host, port)}/v1", flush=True)
    while True:
        supervisor.poll()
        time.sleep(POLL_SECONDS)


def _healthy(host: str, port: int, secure: bool) -> bool:
    """Probe the gateway's /health. TLS is not verified: the socket is our own, and the certificate has another name."""
    if secure:
        connection: HTTPConnection = HTTPSConnection(host, port, timeout=10, context=ssl._create_unverified_context())
    else:
        connection = HTTPConnection(host, port, timeout=10)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


def _on_signals(handler: "signal._HANDLER") -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
            signal.signal(number, handler)


def _raise_signalled(number: int, _: object) -> NoReturn:
    _on_signals(signal.SIG_IGN)  # A second signal must not interrupt the shutdown.
    raise _Signalled(number)


def _finish_requests(gateway: Child) -> None:
    """Let the gateway drain its requests while the other services stay up. Ctrl-C ends the wait."""
    if gateway.process:
        signal.signal(signal.SIGINT, _raise_signalled)
        gateway.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            gateway.process.wait(gateway.settings.shutdown_delay + gateway.settings.shutdown_timeout + STOP_SECONDS)


def _stop(children: list[Child]) -> None:
    _on_signals(signal.SIG_IGN)
    processes = [child.process for child in children if child.process]
    for child in children:
        # A child that is still loading has no signal handler, and would not act on SIGINT until it has loaded.
        if child.process:
            child.process.send_signal(signal.SIGINT if child.has_served() else signal.SIGTERM)
    deadline = time.monotonic() + STOP_SECONDS
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(deadline - time.monotonic())
        process.kill()
        process.wait()
    for child in children:
        child.close()
