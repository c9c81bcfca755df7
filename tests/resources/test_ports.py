import socket
import sys
from contextlib import ExitStack

import pytest

from foveal.resources.ports import listen, reserve_port


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux keeps a port for another socket")
def test_a_reserved_port_serves_and_stays_reserved_between_its_servers():
    with ExitStack() as held:
        port = reserve_port("127.0.0.1", held)
        for _ in range(2):
            with socket.socket() as outgoing, pytest.raises(OSError, match="in use"):
                outgoing.bind(("127.0.0.1", port))
            with listen("127.0.0.1", port), socket.create_connection(("127.0.0.1", port)) as client:
                assert client.getpeername()[1] == port
