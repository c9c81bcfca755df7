"""A TCP relay in front of one service, which a test can cut without restarting that service."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        host, _, port = target.rpartition(":")
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self._target = host, int(port)
        self._clients = []
        self._is_cut = False
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        with self.cut():
            self.server_close()

    @contextmanager
    def cut(self):
        self._is_cut = True
        for client in [*self._clients]:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
        try:
            yield
        finally:
            self._is_cut = False

    def finish_request(self, client, _):
        self._clients.append(client)
        if not self._is_cut:
            with socket.create_connection(self._target) as service:
                threading.Thread(target=_copy, args=(service, client), daemon=True).start()
                _copy(client, service)


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
