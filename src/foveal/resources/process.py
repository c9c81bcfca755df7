"""A child process that holds one object, runs its methods, and can be forked.

The child exits as soon as its connection closes, even in the middle of a call, provided that the call has released the
GIL. That is the only way to stop llguidance or PDFium. A fork shares its parent's memory, and starts in milliseconds.
"""

import os
import pickle
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from foveal.errors import FovealError
from foveal.resources.cancellation import raise_if_cancelled
from foveal.resources.heap import return_memory
from foveal.resources.import_path import child_environment

MAX_MEMORY_MIB = 2048  # For each process. An allocation past it ends the process.
_NICENESS = 5
_HEADER_BYTES = 8  # A message's length. A header that carries a descriptor asks for a fork instead.
_POLL_MS = 20


class ProcessDied(Exception):
    """The child crashed, was killed, or used up its time or its memory."""


class Process:
    """The parent's handle on a child. Dropping the handle ends the child, as `close` does."""

    def __init__(self, connection: socket.socket, child: subprocess.Popen[bytes] | None = None) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(self, _disconnect, connection, child)

    def close(self) -> None:
        self._finalizer()

    @classmethod
    def spawn(cls, kind: type, *arguments: Any) -> "Process":
        """Start a process that holds `kind(*arguments)`. This does not wait for the object to be built."""
        ours, theirs = _socket_pair()
        environment = child_environment() | {"OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            # Its own group keeps Ctrl-C from it. In its own session, Linux would not weigh its niceness against ours.
            command = [sys.executable, "-P", "-m", __name__]
            process = cls(ours, subprocess.Popen(command, stdin=theirs.fileno(), env=environment, process_group=0))
        try:
            _send(ours, (kind, arguments))
        except OSError:
            raise ProcessDied from None
        return process

    def fork(self) -> "Process":
        """A new process with a copy of this one's object. No call may be in progress."""
        ours, theirs = _socket_pair()
        forked = Process(ours)
        try:
            with theirs, self._lock:
                socket.send_fds(self._connection, [bytes(_HEADER_BYTES)], [theirs.fileno()])
        except OSError:
            raise ProcessDied from None
        return forked

    def call(
        self,
        method: str,
        *arguments: Any,
        cpu_seconds: float = 0,
        stack_bytes: int = 0,
        check: Callable[[], None] = raise_if_cancelled,
    ) -> Any:
        """Run one of the object's methods. The process ends if the call passes a limit, or if `check` raises.

        `check` is called whenever the child has kept this thread waiting for a moment.
        """
        with self._lock:
            try:
                _send(self._connection, (method, arguments, cpu_seconds, stack_bytes), check)
                result, error = _receive(self._connection, b"", check)
            except (OSError, EOFError, ValueError):  # The last is for a connection that another thread has closed.
                raise ProcessDied from None
            except BaseException:
                self.close()
                raise
        if error:
            raise error
        return result


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    """A script's `socket.setdefaulttimeout` would make both ends non-blocking, and the child would exit at once."""
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    theirs.setblocking(True)
    return ours, theirs


def _disconnect(connection: socket.socket, child: subprocess.Popen[bytes] | None) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
    if child:
        child.kill()
        child.wait()


def _send(connection: socket.socket, message: Any, check: Callable[[], None] | None = None) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    rest = memoryview(len(data).to_bytes(_HEADER_BYTES) + data)
    del data
    while rest:
        _wait(connection, select.POLLOUT, check)
        with suppress(BlockingIOError):
            rest = rest[connection.send(rest, socket.MSG_DONTWAIT) :]


def _receive(connection: socket.socket, header: bytes, check: Callable[[], None] | None = None) -> Any:
    header += _read(connection, _HEADER_BYTES - len(header), check)
    return pickle.loads(_read(connection, int.from_bytes(header), check))


def _read(connection: socket.socket, size: int, check: Callable[[], None] | None) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        _wait(connection, select.POLLIN, check)
        if not (count := connection.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return data


def _wait(connection: socket.socket, event: int, check: Callable[[], None] | None) -> None:
    """Every wait goes through here, since the other process may stop in the middle of a message."""
    poll = select.poll()
    poll.register(connection, event)
    while not poll.poll(_POLL_MS):
        if check:
            check()


# In the child.


def _serve(connection: socket.socket, held: Any) -> NoReturn:
    """Calls run on another thread, so that this one sees the connection close."""
    call = None
    with suppress(OSError, EOFError):
        while True:
            header, descriptors, _, _ = socket.recv_fds(connection, _HEADER_BYTES, 1)
            if not header:
                break
            if call:
                call.join()  # It has replied, and must be gone before a fork.
            if descriptors:
                forked = socket.socket(fileno=descriptors[0])
                if not os.fork():
                    connection, forked = forked, connection
                forked.close()
            else:
                method, arguments, cpu_seconds, stack_bytes = _receive(connection, header)
                threading.stack_size(stack_bytes)
                call = threading.Thread(target=_reply, args=(connection, held, method, arguments, cpu_seconds))
                call.start()
    with suppress(ChildProcessError):
        while True:  # Outlive the forks, because a container may have no init process to reap orphans.
            os.wait()
    os._exit(0)


def _reply(connection: socket.socket, held: Any, method: str, arguments: tuple[Any, ...], cpu_seconds: float) -> None:
    outcome: tuple[Any, FovealError | None]
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # Its signal ends the process.
    try:
        outcome = getattr(held, method)(*arguments), None
    except FovealError as error:
        outcome = None, error
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    signal.setitimer(signal.ITIMER_PROF, 0)
    with suppress(OSError):
        _send(connection, outcome)


def _reap(*_: object) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _main() -> None:
    os.nice(_NICENESS)
    signal.signal(signal.SIGCHLD, _reap)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # The limit may be lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_MIB << 20, MAX_MEMORY_MIB << 20))
    connection = socket.socket(fileno=0)
    with suppress(EOFError):
        kind, arguments = _receive(connection, b"")
        held = kind(*arguments)
        del arguments
        return_memory()
        _serve(connection, held)


if __name__ == "__main__":
    _main()
