import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from benchmarks.client import Client, Reply
from benchmarks.entrants import Entrant
from benchmarks.resident import resident_bytes
from benchmarks.server import Server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")

MIB = 2**20
HOLDER = """
import mmap, sys
file = open(sys.argv[1], "rb")
mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
print(flush=True), input()
touched, own = mapped[: 2**25 : 4096], b"x" * 2**23
print(flush=True), input()
"""


def test_a_shared_page_counts_once_and_in_full_though_an_outsider_maps_it_too(tmp_path):
    (file := tmp_path / "weights").write_bytes(b"x" * 64 * MIB)
    with ExitStack() as stack:
        command = [sys.executable, "-S", "-c", HOLDER, file]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holders = [stack.enter_context(subprocess.Popen(command, bufsize=0, **pipes)) for _ in range(3)]
        group = [holder.pid for holder in holders[:2]]
        for holder in holders:
            holder.stdout.readline()
        before = resident_bytes(group)
        for holder in holders:
            holder.stdin.write(b"\n")
            holder.stdout.readline()
        assert (resident_bytes(group) - before) / MIB == pytest.approx(32 + 2 * 8, abs=3)


def test_only_the_full_blocks_that_requests_computed_count_as_kv_cache(tmp_path):
    replies = [Reply(prompt_tokens=38, tokens=128), Reply(prompt_tokens=100, cached_tokens=96, tokens=4)]
    server = Server(Entrant("foveal", [], ""), psutil.Process(), Client(0, "m", 1, {}, replies), tmp_path / "log")
    server.log.write_text("Another server's log")
    assert server.filled_kv_cache() is None
    server.log.write_text("INFO The KV cache holds 320 tokens in 1000 MiB")
    assert server.filled_kv_cache() == pytest.approx(500 * MIB / 1e9)
    replies *= 3
    assert server.filled_kv_cache() == pytest.approx(1000 * MIB / 1e9)
