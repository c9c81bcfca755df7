from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import targets
from benchmarks.chart import draw
from benchmarks.entrants import Setup
from benchmarks.report import cell, report
from benchmarks.results import Results
from benchmarks.speculation import copied_share
from benchmarks.targets import race_verdicts, shares
from benchmarks.work import work_of


@pytest.fixture(scope="module")
def work(smolvlm):
    return work_of(smolvlm, (1024, 768))


def run(**samples):
    results = Results()
    results.samples.update({who.replace("_", "-"): figures for who, figures in samples.items()})
    return results


def judged(results, work=None):
    return {verdict.subject: (verdict.measured, verdict.met) for verdict in race_verdicts(results, work)}


def test_work_is_counted_from_the_config(work, smollm):
    assert work.tiles == 13
    assert work.tower.tile_flops == pytest.approx(213e9, rel=0.01)
    assert work.step_bytes == pytest.approx(270e6, rel=0.01)
    assert work.prompt_flops(1, 874) - 13 * work.tower.tile_flops == pytest.approx(186e9 + 26e9, rel=0.01)
    assert work.token_bytes == 23040
    assert work_of(smollm, (1024, 768)) is None


def test_each_row_is_judged_against_its_own_best_unquantized_peer():
    results = run(
        foveal={"moved_image": [1, 2, 9], "many_streams": [300]},
        llama={"moved_image": [30], "many_streams": [100, 160, 170]},
        vllm={"moved_image": [3], "many_streams": [140]},
        llama_q8={"moved_image": [1], "many_streams": [400]},
        foveal_int8={"moved_image": [2], "many_streams": [400]},
    )
    assert judged(results) == {
        "Same image after other text": ("1.50x vLLM", True),
        "16 streams": ("1.88x llama.cpp", False),
        "16 streams, against vLLM": ("2.14x vLLM", False),
        "int8: Same image after other text": ("0.50x llama.cpp Q8_0", False),
        "int8: 16 streams": ("1.00x llama.cpp Q8_0", True),
    }


@pytest.mark.parametrize(("gemm", "memory", "met"), [(600, 32, True), (750, 35, False)])
def test_coming_near_a_limit_meets_a_target_too(work, gemm, memory, met):
    figures = {"new_image": [5], "image_tokens": [874], "one_stream": [100]}
    results = run(foveal=figures, vllm=figures, limits={"gemm": [gemm], "memory": [memory]})
    assert shares(results, work) == pytest.approx({"new_image": 600 / gemm, "one_stream": 26.9 / memory}, rel=0.01)
    assert [verdict.met for verdict in race_verdicts(results, work)] == [met, met]


@pytest.mark.parametrize("bfloat16", [True, False])
def test_the_target_against_llama_cpp_holds_only_on_a_cpu_with_bfloat16(monkeypatch, bfloat16):
    monkeypatch.setattr(targets, "has_bfloat16", lambda: bfloat16)
    results = run(foveal={"one_stream": [127]}, llama={"one_stream": [100]})
    assert judged(results)["One stream, against llama.cpp"] == ("1.27x llama.cpp", False if bfloat16 else None)


@pytest.mark.parametrize(("gemm", "met"), [(650, True), (680, False)])
def test_against_openvino_a_new_image_must_come_nearer_to_the_floor(work, gemm, met):
    results = run(
        foveal={"new_image": [5], "image_tokens": [874]}, openvino={"new_image": [6]}, limits={"gemm": [gemm]}
    )
    verdicts = judged(results, work)
    assert verdicts["New image, first token"][1] is True
    assert verdicts["New image, first token, against OpenVINO"][1] is met


def test_quantized_limits_count_real_bytes_and_the_8_bit_rate_except_in_attention(work):
    figures = {"new_image": [5], "image_tokens": [874], "one_stream": [200], "step_weights": [0.08]}
    results = run(foveal_int4=figures, limits={"gemm": [500], "int8_gemm": [1000], "memory": [32]})
    attention = 13 * 12 * 4 * 768 * 1024**2 + 2 * 30 * 576 * 874**2
    floor = (attention / 500 + (work.prompt_flops(1, 874) - attention) / 1000) / 1e9
    assert shares(results, work, "foveal-int4") == pytest.approx({"new_image": floor / 5, "one_stream": 0.5})
    assert "one_stream" not in shares(results, replace(work, has_experts=True), "foveal-int4")


@pytest.mark.parametrize(("vnni", "memory"), [(True, 32), (False, 28)])
def test_int4_is_judged_against_the_peers_in_4_bits(work, monkeypatch, vnni, memory):
    monkeypatch.setattr(targets, "has_vnni", lambda: vnni)
    speeds = {"one_stream": [25], "many_streams": [180], "new_image": [12], "ready_again": [3], "first_answer": [4]}
    results = run(
        foveal_int4=speeds | {"step_weights": [1], "weights": [1.5], "resident": [3.6], "kv_cache": [1]},
        llama_q4={"one_stream": [20], "many_streams": [50], "new_image": [45], "ready_again": [3], "first_answer": [3]},
        openvino_int4={"one_stream": [15], "many_streams": [80], "new_image": [18]},
        llama={"many_streams": [900]},
        limits={"memory": [memory]},
    )
    assert judged(results, work) == {
        "int4: One stream, against the best peer in 4 bits": (
            f"1.25x llama.cpp Q4_K_M; {25 / memory:.0%} of the limit",
            memory == 28,
        ),
        "int4: 16 streams, against the best peer in 4 bits": ("2.25x OpenVINO int4", False),
        "int4: New image, first token, against OpenVINO int4": ("1.50x OpenVINO int4", True),
        "int4: New image, first token, against llama.cpp Q4_K_M": ("3.75x llama.cpp Q4_K_M", False if vnni else None),
        "int4: Ready, from the second start on, against llama.cpp Q4_K_M": ("1.00x llama.cpp Q4_K_M", True),
        "int4: That start, and a first token, against llama.cpp Q4_K_M": ("0.75x llama.cpp Q4_K_M", False),
        "int4: Memory, less the KV cache": ("1.10 GB over 1.50 GB", True),
    }


@pytest.mark.parametrize(("token_bytes", "slot"), [(0, 4608), (23040, 4608), (196608, 1536)])
def test_llama_cpps_kv_cache_is_cut_to_fit_for_a_large_model(token_bytes, slot):
    command = Setup("m", Path(), [], Path(), Path(), 1, 60, token_bytes=token_bytes).entrant("llama-q4").command
    assert command[command.index("-c") + 1] == str(16 * slot)


@pytest.mark.parametrize(("slower", "peer_slower", "met"), [(1, 0.9, [True, False]), (1.1, 2, [False, True])])
def test_a_recurrent_model_must_both_come_near_the_limits_and_be_ahead(work, slower, peer_slower, met):
    def figures(factor):
        seconds = {"new_image": [5 * factor], "another_question": [0.145 * factor**2], "moved_image": [factor]}
        return seconds | {"one_stream": [100 / factor], "many_streams": [400 / factor], "image_tokens": [874]}

    results = run(foveal=figures(slower), llama=figures(peer_slower), limits={"gemm": [750], "memory": [35]})
    verdicts = judged(results, replace(work, state_size=1))
    bounded = ["New image, first token", "Another question on it", "One stream"]
    expected = dict.fromkeys(bounded, met[0])
    expected |= {f"{label}, against the best peer": met[1] for label in (*bounded, "16 streams")}
    assert {subject: verdict[1] for subject, verdict in verdicts.items()} == expected


@pytest.mark.parametrize(
    ("pause", "busy", "alone", "met"),
    [(0.1, 10, [5], True), (0.1, 12, [5], False), (0.3, 10, [5], False), (0.1, 10, [], None), (0.3, 10, [], False)],
)
def test_a_short_pause_counts_only_if_the_image_is_not_starved(pause, busy, alone, met):
    results = run(foveal={"pause": [pause], "busy_image": [busy], "new_image": alone}, llama={"pause": [2]})
    assert judged(results)["Longest pause beside an image"][1] is met


def test_our_failure_is_a_miss_and_a_peers_is_no_win():
    results = run(foveal={"many_streams": [900], "long_context": [90]}, llama={"many_streams": [100]})
    results.fail("foveal", ["many_streams"], "HTTP 500")
    results.fail("llama", ["long_context"], "over 60 s")
    assert judged(results) == {
        "16 streams": ("HTTP 500", False),
        "One stream at 4,000 tokens": ("no peer's figure", None),
    }
    assert cell(results, "llama", "long_context") == "*over 60 s*"


@pytest.mark.parametrize(("reason", "met"), [("over 60 s", True), ("HTTP 500", None), ("not timed (over 60 s)", None)])
def test_beating_the_peers_that_are_left_counts_only_if_the_others_were_too_slow(reason, met):
    results = run(foveal={"many_streams": [900]}, transformers={"many_streams": [20]})
    results.fail("vllm", ["many_streams"], reason)
    assert judged(results)["16 streams"][1] is met


def test_the_table_and_the_chart_show_medians_spread_and_failures(tmp_path):
    results = run(foveal={"ready": [8], "many_streams": [1200, 900, 1000]}, transformers={"ready": [20]})
    results.fail("transformers", ["many_streams"], "over 60 s")
    text = report(Setup("m", Path(), [], tmp_path, tmp_path, 3, 60), None, results, race_verdicts(results, None))
    assert "| 16 streams (tokens/s) | 1,000 (900 to 1,200) | *over 60 s* |" in text
    assert "| Ready | under 15 s | 8.0 s | met |" in text
    draw(results, "m", chart := tmp_path / "chart.svg")
    assert all(label in chart.read_text() for label in ("1,000", "over 60 s", "transformers serve"))


def test_a_loop_is_no_copy():
    prompt = "Repeat: the quick brown fox jumps over the dog."
    assert copied_share(prompt, "The quick brown fox jumps over the dog.") == 1
    assert copied_share(prompt, "A slow green turtle walks under a bridge.") == 0
    assert copied_share(prompt, "so it goes on " * 10) == 0
