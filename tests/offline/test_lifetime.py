"""An LLM's threads, memory and shutdown must not disturb the process that it runs in."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from foveal import LLM, SamplingParams
from foveal.errors import InvalidRequest, Unavailable
from foveal.offline import batch
from support.images import noise
from support.waiting import eventually

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)
PICTURE = {"prompt": "<image>", "multi_modal_data": {"image": noise(64, 64)}}

# This script has no __main__ guard, and exits while its LLM is open and busy.
SCRIPT = """
import os, signal, sys, threading, time
import foveal
assert "torch" not in sys.modules and "foveal.offline" not in sys.modules
signal.signal(signal.SIGINT, signal.default_int_handler)
llm = foveal.LLM(sys.argv[1])
engine = llm._runtime.services().async_engine.engine
endless = foveal.SamplingParams(max_tokens=None, ignore_eos=True)

def wait_until(running):
    while bool(engine.counters()["sequences_running"]) != running:
        time.sleep(0.01)

threading.Thread(target=lambda: wait_until(True) or os.kill(os.getpid(), signal.SIGINT)).start()
try:
    llm.generate(["Hello"] * 2000, endless)
except KeyboardInterrupt:
    wait_until(False)
    print("interrupted")
print(len(llm.generate("Hello", foveal.SamplingParams(ignore_eos=True))[0].outputs[0].token_ids))
threading.Thread(target=llm.generate, args=(["Hello"] * 2000, endless), daemon=True).start()
wait_until(True)
"""


def test_a_plain_script_survives_ctrl_c_and_exits_by_itself(tiny_vlm, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tiny_vlm.folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "interrupted\n16\n"), done.stderr


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_threads_and_weights_are_freed(tiny_vlm, how):
    before = set(threading.enumerate())
    llm = LLM(tiny_vlm.folder)
    llm.generate(PICTURE, use_tqdm=False)
    held = [
        weakref.ref(llm._runtime.services().async_engine.engine.decoder),
        weakref.ref(llm._runtime.services().encoder.tower),
    ]

    def freed():
        return set(threading.enumerate()) <= before and [ref() for ref in held] == [None, None]

    if how == "closed":
        with pytest.raises(InvalidRequest) as kept:  # As a notebook keeps its last error.
            llm.generate({"prompt_token_ids": [10**7]}, use_tqdm=False)
        bar = Mock(update=Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt) as interrupted:
            llm.generate([PICTURE] * 2, [SamplingParams(), ENDLESS], use_tqdm=lambda **_: bar)
        llm.close()
        assert freed(), (kept, interrupted)
        llm.close()
        with pytest.raises(Unavailable, match="closed"):
            llm.generate("Hello", use_tqdm=False)
    else:
        gc.disable()
        try:
            del llm
            eventually(freed)
        finally:
            gc.enable()


def test_closing_ends_a_call_on_another_thread(tiny_vlm):
    with LLM(tiny_vlm.folder) as llm, ThreadPoolExecutor(1) as pool:
        call = pool.submit(llm.generate, ["Hello"] * 8, ENDLESS, use_tqdm=False)
        eventually(lambda: llm._runtime.services().async_engine.engine.steps)
        llm.close()
        assert isinstance(call.exception(60), Unavailable)


def test_the_callers_thread_count_is_left_alone(tiny_vlm):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with LLM(tiny_vlm.folder) as llm, ThreadPoolExecutor(1) as later:
            llm.generate(PICTURE, SamplingParams(max_tokens=1), use_tqdm=False)
            assert (torch.get_num_threads(), later.submit(torch.get_num_threads).result()) == (3, 3)
    finally:
        torch.set_num_threads(before)


def test_only_a_window_of_a_long_list_is_in_flight(tiny_vlm, monkeypatch):
    counts = [0]
    answer = batch._answer

    async def counted(*arguments):
        counts.append(counts[-1] + 1)
        result = await answer(*arguments)
        counts.append(counts[-1] - 1)
        return result

    monkeypatch.setattr(batch, "_answer", counted)
    with LLM(tiny_vlm.folder, max_num_seqs=16) as llm:
        assert len(llm.generate(["Hello"] * 1000, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)) == 1000
        assert 1 < max(counts) <= 32
        counts[:] = [0]
        monkeypatch.setattr(batch, "WINDOW_BYTES", 3 * 64 * 64 * 3)
        llm.generate([PICTURE] * 12, SamplingParams(max_tokens=4), use_tqdm=False)
        assert 1 < max(counts) <= 3
