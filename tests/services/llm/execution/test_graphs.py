"""The engine as it runs on a GPU: padded static buffers, steps planned ahead, and sampling on the device.

Without a GPU the same code runs eagerly on the CPU.
"""

import pytest
import torch

from foveal.errors import FovealError
from foveal.kernels.reference import Kernels
from foveal.services.llm.engine import Engine
from foveal.services.llm.execution import graphs, inputs
from foveal.services.llm.sampling.device_sampler import PendingSample
from foveal.settings import Settings
from support.decoders import PROMPTS, answers, expected_tokens, request, responses, tiny_qwen3

GPU = torch.cuda.is_available()
SAMPLINGS = [
    {"max_tokens": 40, "repetition_penalty": 1.3, "logprobs": 3},
    {"max_tokens": 1},
    {"max_tokens": 30, "temperature": 1, "seed": 1, "n": 3, "top_k": 20, "frequency_penalty": 0.7},
    {"max_tokens": 60, "temperature": 0.8, "seed": 2, "stop_token_ids": tuple(range(60)), "min_tokens": 9},
    {"max_tokens": 25, "temperature": 1.5, "seed": 3, "top_p": 0.9, "logit_bias": {7: 4}, "logprobs": 0},
]
MIXED = [request(prompt, **sampling) for prompt, sampling in zip(PROMPTS, SAMPLINGS, strict=True)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_qwen3(tmp_path_factory.mktemp("model"))


@pytest.fixture
def queued(monkeypatch):
    monkeypatch.setattr(Kernels, "queued", True)


def start(checkpoint, **settings):
    defaults = {"dtype": "float32", "kv_cache_mb": 1, "max_num_seqs": 12, "max_num_batched_tokens": 40}
    return Engine(checkpoint, Settings("", **defaults | settings), fetch=None)


@pytest.fixture(scope="module")
def plain(model):
    return responses(start(model, device="cpu"), MIXED)


@pytest.mark.parametrize("most", [1, 3, 64, 100, 256])
def test_every_batch_has_a_size_with_little_padding(most):
    sizes = graphs.sizes(most)
    assert (sizes, sizes[-1]) == (sorted(set(sizes)), most)
    assert all(min(size for size in sizes if size >= rows) < min(2 * rows, rows + 32) for rows in range(1, most + 1))


@pytest.mark.parametrize("kernels", ["auto"] if GPU else ["auto", "reference"])
def test_padded_steps_equal_transformers(model, queued, kernels):
    engine, sizes = start(model, kernels=kernels), set()
    replays = engine.runner._executor._forward._replays
    for size, replay in replays.items():
        replays[size] = lambda size=size, replay=replay: sizes.add(size) or replay()
    counts = [30, 8, 24, 12, 16]
    actual = answers(engine, [request(prompt, max_tokens=n) for prompt, n in zip(PROMPTS, counts, strict=True)])
    assert actual == [tokens[:n] for tokens, n in zip(expected_tokens(model, PROMPTS, 30), counts, strict=True)]
    assert sizes == {1, 2, 4, 8}


@pytest.mark.parametrize("settings", [{}, {"enforce_eager": True}, {"speculative": "ngram"}], ids=str)
@pytest.mark.parametrize("every", [0, 7])
def test_any_sampling_gives_what_the_plain_engine_does(model, plain, queued, settings, every):
    def flat(outputs):
        chances = [each for output in outputs for entry in output.logprobs for each in (entry.chosen, *entry.top)]
        ids = [token for output in outputs for token in output.token_ids]
        return ids, outputs[-1].finish_reason, [each.token_id for each in chances], [each.logprob for each in chances]

    for ours, theirs in zip(responses(start(model, **settings), MIXED, every), plain, strict=True):
        *exact, logprobs = flat(theirs)
        assert flat(ours) == (*exact, pytest.approx(logprobs, abs=1e-4))


def test_preemption_changes_no_answer(model, plain, queued):
    engine = start(model)
    while engine.scheduler.pool.available > 9 * len(engine.cache_layout.windows):
        engine.scheduler.pool._free.pop()
        engine.scheduler.pool.size -= 1
    assert answers(engine, MIXED) == [[token for each in outputs for token in each.token_ids] for outputs in plain]
    assert engine.scheduler.preemptions


def test_the_next_step_is_queued_before_this_ones_tokens_are_read(model, queued, monkeypatch):
    engine, events = start(model), []
    for owner, name in ((engine.runner, "run"), (engine.head, "start"), (PendingSample, "read")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, n=name, m=method: events.append(n) or m(*given))
    answers(engine, [request(PROMPTS[1], max_tokens=4)])
    assert events == ["run", *["start", "run", "read"] * 3, "start", "read"]


def test_block_tables_are_kept_between_steps_and_follow_the_streams(tmp_path, queued, monkeypatch):
    """The streams enter new blocks at different steps. Only a longer longest table, or a departure, rebuilds them."""
    checkpoint, built, padded_tables = tiny_qwen3(tmp_path, use_sliding_window=False), [], inputs.padded_tables
    monkeypatch.setattr(inputs, "padded_tables", lambda tables: built.append(len(tables)) or padded_tables(tables))
    engine = start(checkpoint, max_num_batched_tokens=200)
    counts = [40, 20, 40, 40, 40]
    actual = answers(engine, [request(prompt, max_tokens=n) for prompt, n in zip(PROMPTS, counts, strict=True)])
    assert actual == [tokens[:n] for tokens, n in zip(expected_tokens(checkpoint, PROMPTS, 40), counts, strict=True)]
    assert built == [5, 5, 4, 4]


def test_a_sequence_that_leaves_while_its_step_is_queued_gets_no_token_and_can_come_back(model, queued):
    engine = start(model)
    sequences = [engine.prepare(request(prompt)) for prompt in PROMPTS[:2]]
    for sequence in sequences:
        engine.scheduler.add(sequence)
    for _ in range(3):
        engine.step()
    engine.scheduler.remove(sequences[0])
    engine.scheduler.add(sequences[0])
    assert [sequence for sequence, _ in engine.step()] == sequences[1:]
    while engine.step() is not None:
        pass
    assert [list(sequence.token_ids[-12:]) for sequence in sequences] == expected_tokens(model, PROMPTS[:2], 12)


def test_a_request_that_breaks_a_queued_step_fails_alone(model, queued):
    requests = [request(prompt, temperature=1, seed=seed) for seed, prompt in enumerate(PROMPTS[:3])]
    expected, engine = answers(start(model), requests), start(model)
    engine.decoder.table[expected[1][5]] = torch.nan
    first, (*before, error), last = answers(engine, requests)
    assert isinstance(error, FovealError)
    assert [first, before, last] == [expected[0], expected[1][:6], expected[2]]


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_decode_step_waits_for_the_gpu_only_to_read_its_tokens(model):
    engine = start(model)
    for each in MIXED:
        engine.scheduler.add(engine.prepare(each))
    for _ in range(6):
        engine.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch, hidden = engine._take_queued()
        pending = engine.head.start(hidden, batch)
        engine.scheduler.advance(batch)
        engine.runner.run(engine.scheduler.schedule(), pending.tokens)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(pending.read()) == len(batch.sampling)
