"""The `search` and `live` parts, on a tiny model."""

import re

import pytest
from websockets.sync.client import connect

from benchmarks.entrants import Setup
from benchmarks.live.part import _first_token
from benchmarks.live.session import Session, new_frame
from benchmarks.results import Results
from benchmarks.search.part import search


def test_the_live_client_keeps_a_frame_waiting_and_has_none_skipped(tiny_stack):
    with connect(tiny_stack.url.replace("http", "ws", 1) + "/realtime") as socket:
        truncation = '{"type": "retention_ratio", "retention_ratio": 0.5, "token_limits": {"post_instructions": 120}}'
        socket.send(f'{{"type": "session.update", "session": {{"type": "realtime", "truncation": {truncation}}}}}')
        session = Session(socket, 60)
        before = tiny_stack.counters("encoder")["tiles_encoded"]
        assert len(list(session.prefilled(new_frame() for _ in range(12)))) == 12
        assert tiny_stack.counters("encoder")["tiles_encoded"] == before + 12
        assert 0 < session.truncated < 12


@pytest.mark.parametrize(
    ("peers", "measured", "met"),
    [
        ({"llama": 2.0, "vllm": 0.4}, "8.0x vLLM", False),
        ({"llama": 0.6, "vllm": 1.0}, "12.0x llama.cpp", True),
        ({"llama": 2.0}, "40.0x llama.cpp; without vLLM", None),
    ],
)
def test_a_sessions_first_token_is_judged_against_the_best_peer_and_only_if_all_ran(peers, measured, met):
    results = Results()
    results.add("live", {"text": 0.02, "question": 0.05} | peers)
    against_text, against_peers = _first_token(results)
    assert (against_text.measured[:5], against_text.met) == ("2.50x", False)
    assert (against_peers.measured, against_peers.met) == (measured, met)


@pytest.mark.exhaustive
def test_the_search_part_gives_foveal_and_transformers_the_same_prompt(tiny_vlm, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.search.part.fastest_dtype", lambda: "float32")
    flags, entrants = ["--dtype", "float32"], ["foveal", "transformers"]
    setup = Setup("tiny", tiny_vlm.folder, flags, tmp_path, tmp_path, 1, 60, entrants, pages=2)
    against_transformers, against_vllm = search(setup, Results())
    assert float(re.search(r"within (.*)", against_transformers.measured)[1]) < 1e-4
    assert against_vllm.met is None
