import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakSet

import pytest
import torch

from foveal.checkpoint import Checkpoint
from foveal.records import GenerateRequest, Prompt
from foveal.resources.cores import CoreShare, compute_thread
from foveal.services.encoder.encoder import Encoder
from foveal.services.llm.engine import Engine
from foveal.settings import Settings
from support.checkpoints import SMOLVLM

PEER = """
import sys
from foveal.resources.cores import CoreShare
share = CoreShare(sys.argv[1], "encoder")
for line in sys.stdin:
    share.claim(line.strip() == "work")
    print(flush=True)
"""


@pytest.fixture
def four_threads(monkeypatch):
    monkeypatch.setattr(
        "foveal.resources.cores._WORKING", WeakSet()
    )  # Other tests leave engines in the middle of an answer.
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("four_threads")
def test_a_process_takes_half_the_cores_only_while_the_other_works_and_lives(tmp_path):
    share = CoreShare(tmp_path, "llm")

    def threads():
        share.pace()
        return torch.get_num_threads()

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", "-c", PEER, tmp_path], **pipes) as peer:
        for state, expected in (("work", 2), ("rest", 4), ("work", 2)):
            print(state, file=peer.stdin, flush=True)
            peer.stdout.readline()
            assert threads() == expected
        peer.kill()
    assert threads() == 4


@pytest.mark.usefixtures("four_threads")
def test_in_one_process_cores_are_shared_without_a_folder_or_a_change_to_other_threads():
    encoder, llm = CoreShare(None, "encoder"), CoreShare(None, "llm")

    def threads():
        llm.pace()
        return torch.get_num_threads()

    with compute_thread("engine") as engine:
        assert engine.submit(threads).result() == 4
        encoder.claim(True)
        assert engine.submit(threads).result() == 2
        with ThreadPoolExecutor(1) as later:
            assert (torch.get_num_threads(), later.submit(torch.get_num_threads).result()) == (4, 4)
        del encoder
        assert engine.submit(threads).result() == 4


@pytest.mark.usefixtures("four_threads")
def test_a_compute_thread_has_its_makers_count_whatever_other_threads_have_set():
    with ThreadPoolExecutor(1) as other:
        other.submit(torch.set_num_threads, 1).result()
    with compute_thread("tower") as tower:
        assert tower.submit(torch.get_num_threads).result() == 4


@pytest.mark.usefixtures("four_threads")
def test_replicas_of_one_role_share_cores_too():
    first, *others = (CoreShare(None, "llm") for _ in range(4))
    for other, expected in zip(others, (2, 1, 1), strict=True):
        other.claim(True)
        first.pace()
        assert torch.get_num_threads() == expected
    for other in others:
        other.claim(False)


@pytest.mark.usefixtures("four_threads")
def test_an_engine_that_closes_in_the_middle_of_an_answer_gives_its_cores_back(tiny_vlm):
    engine, other = Engine(tiny_vlm, Settings("", device="cpu"), fetch=None), CoreShare(None, "encoder")
    engine.scheduler.add(engine.prepare(GenerateRequest(Prompt((5, 6, 7)))))
    engine.step()
    other.pace()
    assert torch.get_num_threads() == 2
    engine.close()
    other.pace()
    assert torch.get_num_threads() == 4


@pytest.mark.usefixtures("four_threads")
def test_two_loads_at_once_divide_the_cores_and_then_give_them_back():
    encoder, llm = CoreShare(None, "encoder"), CoreShare(None, "llm")
    with encoder.loading(), llm.loading():
        llm.pace()
        assert torch.get_num_threads() == 2
    assert torch.get_num_threads() == 4
    llm.pace()
    assert torch.get_num_threads() == 4


@pytest.mark.usefixtures("four_threads")
def test_the_towers_batch_is_sized_for_all_cores_even_if_an_llm_is_still_loading():
    checkpoint, settings = Checkpoint.find(SMOLVLM), Settings(SMOLVLM, device="cpu")
    with CoreShare(None, "llm").loading():
        assert Encoder(checkpoint, settings).limits.batch_tokens == 4 * 32
