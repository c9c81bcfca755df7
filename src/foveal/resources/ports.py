"""Addresses and listening sockets."""

import socket
import sys
from contextlib import ExitStack

from foveal.errors import StartupError


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return host.strip("[]"), int(port)


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise StartupError(f"Cannot listen on {address(host, port)}: {reason}. Choose another port or host.") from None


def free_ports(*wanted: tuple[str, int]) -> list[int]:
    """Check that each (host, port) is free. For port 0 the system picks one, and no two are the same."""
    with ExitStack() as held:
        return [held.enter_context(listen(host, port)).getsockname()[1] for host, port in wanted]


def reserve_port(host: str, held: ExitStack) -> int:
    """A free port for another process to listen on, which the system gives to no one else until `held` closes.

    A port that was only free may go to any outgoing connection while that process starts or restarts. Linux lets a
    server bind beside a socket that does not listen, if both set SO_REUSEADDR. Other systems do not.
    """
    reserved = held.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind((host, 0))
    port = reserved.getsockname()[1]
    if sys.platform != "linux":
        reserved.close()
    return port
