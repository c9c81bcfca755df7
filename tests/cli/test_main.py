import argparse
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

from foveal.checkpoint import Checkpoint
from foveal.cli.flags import add_batch_flags, add_chat_flags
from foveal.cli.watch.flags import add_watch_flags
from foveal.errors import StartupError
from foveal.resources import budget
from foveal.services.llm.engine import Engine
from foveal.settings import Settings

COMMIT = "a" * 40


def test_help_and_version_import_nothing_but_the_standard_library():
    code = """
import contextlib, sys
before = set(sys.modules)
from foveal.cli import main
for words in ["--version"], ["--help"], ["serve", "--help"], ["chat", "--help"], ["batch", "--help"]:
    with contextlib.suppress(SystemExit):
        main(words)
print({name.partition(".")[0] for name in sys.modules.keys() - before} - (sys.stdlib_module_names - {"asyncio", "ssl"}))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    first, *_, last = done.stdout.splitlines()
    assert re.fullmatch(r"foveal \d+\.\d+\S+", first)
    assert (done.stdout.count("usage: foveal"), last, done.stderr) == (4, "{'foveal'}", "")


@pytest.mark.parametrize("add", [add_chat_flags, add_batch_flags, add_watch_flags])
def test_the_manual_lists_every_flag(add):
    add(parser := argparse.ArgumentParser())
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    assert not [flag for flag in re.findall(r"--[a-z-]+", parser.format_help()) if f"`{flag}" not in manual]


class Hub(BaseHTTPRequestHandler):
    """A model's name says how it is refused. As on the real hub, a gated one lists its files to anyone."""

    def do_GET(self):
        status, headers, body = 401, {"x-error-code": "RepoNotFound"}, {}
        if "/down" in self.path:
            status, headers = 503, {}
        elif "/expired" in self.path:
            headers = {"x-error-message": "Invalid credentials in Authorization header"}
        elif "/gated/resolve/" in self.path:
            headers = {"x-error-code": "GatedRepo"}
        elif "/gated/tree/" in self.path:
            status, body = 200, [{"type": "file", "path": "config.json", "size": 2, "oid": COMMIT}]
        elif "/gated" in self.path:
            status, body = 200, {"id": "maker/gated", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]}
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(json.dumps(body).encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hubs():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield {"up": f"http://127.0.0.1:{hub.server_port}", "gone": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        hub.shutdown()


SERVE_EACH = """
import sys
from foveal.cli import main
for model in sys.argv[1:]:
    try:
        main(["serve", model, "--port", "0", "--log-level", "warning"])
    except SystemExit as exit:
        print(exit.code, file=sys.stderr)
"""
REFUSALS = {
    "maker/unknown": "the hub has no such model. Check the name",
    "maker/gated": "is gated. Ask for access at {hub}/maker/gated, and set HF_TOKEN",
    "maker/expired": "(401). Check the name, and set HF_TOKEN to a valid token",
    "maker/down": "{hub} answered 503. Try again later",
    "./some/folder": "is not a folder, nor a hub id",
}


@pytest.mark.parametrize(
    ("hub", "variables", "lines"),
    [
        ("up", {}, REFUSALS),
        ("gone", {}, {"maker/model": "{hub} cannot be reached (Connection refused). Check the network"}),
        ("up", {"HF_HUB_OFFLINE": "1"}, {"maker/model": "Unset HF_HUB_OFFLINE"}),
        ("up", {"HF_HOME": f"{__file__}/home"}, {"maker/gated": "Not a directory. Set HF_HOME"}),
    ],
)
def test_a_model_that_cannot_be_had_is_one_line_with_the_remedy(hubs, tmp_path, hub, variables, lines):
    """A process for each environment, since the hub's client reads its variables when it is imported."""
    env = {name: value for name, value in os.environ.items() if not re.match(r"(?i)HF_|.*_proxy", name)}
    env |= {"HF_ENDPOINT": hubs[hub], "HF_HOME": str(tmp_path), **variables}
    command = [sys.executable, "-c", SERVE_EACH, *lines]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True, timeout=120)
    for said, line in zip(done.stderr.splitlines(), lines.values(), strict=True):
        assert said.startswith("foveal serve: ")
        assert line.format(hub=hubs[hub]) in said


def test_weights_larger_than_memory_are_refused_before_any_is_loaded(tiny_vlm, tmp_path):
    shutil.copytree(tiny_vlm.folder, tmp_path, dirs_exist_ok=True)
    header = json.dumps({"huge": {"dtype": "BF16", "shape": [2**22, 2**22], "data_offsets": [0, 2**45]}}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    budget.check_weights_fit(tiny_vlm, Settings(""))
    with pytest.raises(StartupError, match=r"need at least 33,554,432 MiB, and .* has [\d,]+ free. Free some memory"):
        budget.check_weights_fit(Checkpoint(tmp_path), Settings(""))


def test_memory_that_runs_out_is_explained_and_other_faults_are_not():
    with pytest.raises(StartupError, match="Memory ran out"), budget.explaining_memory():
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="negative"), budget.explaining_memory():
        torch.empty(-1)


def test_no_room_for_a_cache_does_not_ask_for_a_larger_one(tiny_vlm, monkeypatch):
    monkeypatch.setattr(budget, "device_memory", lambda _: (2**20, 2**20))
    with pytest.raises(StartupError, match=r"no memory for a KV cache\. Free some, lower --max-num-batched-tokens"):
        Engine(tiny_vlm, Settings("", device="cpu"), fetch=None)
