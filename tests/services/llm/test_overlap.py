"""Steps that are planned ahead, as on a GPU, give the tokens of an engine that runs one step at a time."""

import asyncio
import random
import threading
from dataclasses import replace
from itertools import count

import pytest
import torch

from foveal.errors import FovealError
from foveal.kernels.reference import Kernels
from foveal.records import FinishReason, Grammar
from foveal.services.llm.async_engine import AsyncEngine
from foveal.services.llm.engine import Engine
from foveal.services.llm.sampling.grammars import matcher as local
from foveal.settings import Settings
from support.checkpoints import tiny_llama
from support.conformance import Case, Server, sampled
from support.decoders import answers, request, tiny_qwen3
from support.grammars import local_matchers

GRAMMAR = Grammar(regex="[a-z]{6,12}")
SAMPLINGS = [
    {"max_tokens": 20, "repetition_penalty": 1.3},
    {"max_tokens": 1, "n": 2},
    {"max_tokens": 14, "temperature": 1, "n": 3, "top_k": 20, "frequency_penalty": 0.7, "presence_penalty": 1},
    {"max_tokens": 40, "temperature": 0.8, "stop_token_ids": tuple(range(0, 2000, 5)), "min_tokens": 4},
    {"max_tokens": 20, "temperature": 1, "n": 2, "grammar": GRAMMAR},
    {"max_tokens": 18, "temperature": 1.2, "top_p": 0.9},
]


@pytest.fixture(scope="module", params=["qwen3_5", "gemma4_moe"])
def case(request, tmp_path_factory):
    """The first has recurrent state and M-RoPE. The second has sliding windows and bidirectional attention."""
    return Case(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def requests(case):
    names = ["image", "text", "another question", "next turn", "image"]
    return [sampled(case.requests[names[seed % 5]], seed=seed, **SAMPLINGS[seed % 6]) for seed in range(12)]


@pytest.fixture(scope="module")
def expected(case, requests):
    outcomes = Traffic(Server(case), requests).run()
    assert {reason for _, _, reason in outcomes} == {FinishReason.STOP, FinishReason.LENGTH}
    return [(tokens, pytest.approx(logprobs, abs=2e-4), reason) for tokens, logprobs, reason in outcomes]


@pytest.fixture
def queued(monkeypatch):
    monkeypatch.setattr(Kernels, "queued", True)
    monkeypatch.setattr("foveal.services.llm.execution.executor.warm_up", lambda *_: None)


class Traffic:
    """A request arrives at every other step, and embeddings arrive a few at a time."""

    def __init__(self, server, requests):
        self.server = server
        self.arriving = [server.engine.prepare(each) for each in requests]
        self.responses = {sequence: [] for first in self.arriving for sequence in (first, *first.followers)}
        self.queued = []  # The batches that were queued ahead.
        constrained = [sequence for sequence in self.responses if sequence.request.sampling.grammar]
        matchers = local_matchers(server.case.checkpoint, server.engine.decoder.vocabulary, GRAMMAR, len(constrained))
        for sequence, matcher in zip(constrained, matchers, strict=True):
            sequence.constrain(matcher)

    def run(self, between_steps=lambda: False):
        """Each choice's tokens, log probabilities and finish reason. `between_steps` says if it has more to do."""
        engine = self.server.engine
        for steps in count():
            if self.arriving and steps % 2 == 0:
                engine.scheduler.add(self.arriving.pop(0))
            outputs = engine.step()
            self.queued += engine._ahead[:1] if engine._ahead else ()
            for sequence, response in outputs or ():
                self.responses[sequence].append(response)
            busy = between_steps()
            if self.server.pieces:
                engine.deliver(*self.server.pieces.pop(0))
            elif outputs is None and not (self.arriving or busy):
                break
        engine.scheduler.pool.check([])
        if engine.cache_layout.states:
            engine.scheduler.cache.states.pool.check([])
        return [
            (
                [token for each in own for token in each.token_ids],
                [entry.chosen.logprob for each in own for entry in each.logprobs],
                own[-1].finish_reason if own else None,
            )
            for own in self.responses.values()
        ]


def test_steps_with_chunks_media_and_grammars_are_queued_ahead_and_change_no_token(case, requests, expected, queued):
    traffic = Traffic(server := Server(case, max_num_batched_tokens=64), requests)
    assert traffic.run() == expected
    assert len(traffic.queued) > 0.9 * server.engine.steps
    assert any(batch.ends and chunk.end - chunk.start > 1 for batch in traffic.queued for chunk in batch.chunks)
    assert any(sequence.matcher for batch in traffic.queued for sequence in batch.streams.sequences)


def test_a_sequence_may_be_preempted_while_its_token_is_on_the_device(case, requests, expected, queued):
    server = Server(case, max_num_batched_tokens=64)
    scheduler, with_placeholder = server.engine.scheduler, []
    sequences = map(server.engine.prepare, requests)
    scheduler.pool.__init__(max(scheduler.cache.blocks_needed(each, extra_tokens=40) for each in sequences))
    preempt = scheduler._preempt
    scheduler._preempt = lambda sequence: with_placeholder.append(sequence.token_ids[-1] < 0) or preempt(sequence)
    assert Traffic(server, requests).run() == expected
    assert any(with_placeholder)


def test_steps_that_fail_in_the_forward_pass_or_in_sampling_change_no_token(case, requests, expected, queued):
    server, chance, failures = Server(case, max_num_batched_tokens=64), random.Random(0), []

    def unreliable(method, batch_at):
        def call(*given):
            result = method(*given)
            if len(given[batch_at]) > 1 and chance.random() < 0.25:
                failures.append((method.__name__, len(given)))
                raise MemoryError
            return result

        return call

    server.engine.runner.run = unreliable(server.engine.runner.run, 0)
    server.engine.head.start = unreliable(server.engine.head.start, 1)
    assert Traffic(server, requests).run() == expected
    assert set(failures) == {("run", 1), ("run", 2), ("start", 2)}


def test_queued_sequences_may_leave_come_back_or_wait_for_a_mask(case, requests, expected, queued):
    traffic = Traffic(server := Server(case, max_num_batched_tokens=64), requests)
    scheduler, chance, aborted, held = server.engine.scheduler, random.Random(1), set(), []

    def disturb():
        if was_held := bool(held):
            held.pop().awaits_mask = False
        queued = [chunk.sequence for chunk in server.engine._ahead[0]] if server.engine._ahead else []
        if not (running := [sequence for sequence in queued if sequence in scheduler.running]):
            return was_held
        sequence, luck = chance.choice(running), chance.random()
        if luck < 0.1 and sequence.request.sampling.n == 1:
            scheduler.remove(sequence)
            aborted.add(sequence)
        elif luck < 0.3 and sequence.generated:  # As for a client that has stopped reading.
            scheduler.remove(sequence)
            sequence.preempted = True
            scheduler.add(sequence)
        elif luck < 0.6 and sequence.generated:
            sequence.awaits_mask = True
            held.append(sequence)
        return True

    for sequence, actual, whole in zip(traffic.responses, traffic.run(disturb), expected, strict=True):
        if sequence in aborted:
            assert (actual[0], actual[2]) == (whole[0][: len(actual[0])], None)
        else:
            assert actual == whole
    assert aborted


@pytest.mark.parametrize(
    "slow_mask_seconds", [1, pytest.param(-1, marks=pytest.mark.exhaustive)], ids=["quick", "slow"]
)
async def test_a_grammars_masks_are_computed_off_the_engines_thread_while_its_step_is_queued(
    tmp_path, smollm, monkeypatch, slow_mask_seconds
):
    checkpoint = tiny_llama(tmp_path, smollm)
    asked = request((1, 2, 3), temperature=1, n=3, max_tokens=8, grammar=Grammar(regex="[a-z ]{99}"))
    threads, compute = set(), local.Matcher.compute_mask

    def noted(matcher):
        if not matcher.has_mask:
            threads.add(threading.current_thread().name.partition("_")[0])
        return compute(matcher)

    async def tokens():
        driver, by_choice = AsyncEngine(checkpoint, Settings("", dtype="float32", max_num_seqs=4), None), [[], [], []]
        stepping = asyncio.create_task(driver.run())
        try:
            async for response in driver.generate(asked):
                by_choice[response.choice] += response.token_ids
        finally:
            stepping.cancel()
            await asyncio.gather(stepping, return_exceptions=True)
        return by_choice

    plain = await tokens()
    monkeypatch.setattr(Kernels, "queued", True)
    monkeypatch.setattr("foveal.services.llm.execution.executor.warm_up", lambda *_: None)
    monkeypatch.setattr(local, "SLOW_MASK_SECONDS", slow_mask_seconds)
    monkeypatch.setattr(local.Matcher, "compute_mask", noted)
    assert await tokens() == plain
    assert threads
    assert not any("engine" in name for name in threads)


@pytest.mark.parametrize("every", [0, 5], ids=["in the step that is already queued", "later"])
def test_a_prompt_that_is_not_finite_spoils_no_other_that_shares_its_start(tmp_path, queued, every):
    """In attention, a weight of zero does not stop a later token's NaN from reaching the earlier ones of its chunk."""

    def start():
        settings = Settings("", device="cpu", dtype="float32", kernels="reference", kv_cache_mb=1, max_num_seqs=4)
        return Engine(checkpoint, settings, fetch=None)

    checkpoint, shared = tiny_qwen3(tmp_path), tuple(range(10, 50))
    sound = request((*shared, 5), temperature=1)
    expected, engine = answers(start(), [sound]), start()
    engine.decoder.table[399] = torch.nan
    spoiled = replace(sound, prompt=replace(sound.prompt, token_ids=(*shared, 399)))
    (error,), *rest = answers(engine, [spoiled, sound], every)
    assert isinstance(error, FovealError)
    assert rest == expected
