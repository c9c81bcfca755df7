"""How tokens are grouped on their way out of a real engine, whose steps the test lets through one by one."""

import asyncio
import itertools
import threading
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

import pytest
import torch

from foveal.errors import DeviceBroken, FovealError, InvalidRequest
from foveal.records import (
    Array,
    Emitted,
    EncodeResponse,
    FinishReason,
    GenerateRequest,
    Grammar,
    Media,
    Modality,
    Plan,
    Prompt,
    Run,
    Sampling,
    Span,
)
from foveal.services.llm.async_engine import AsyncEngine
from foveal.services.llm.sampling.grammars import compiler
from foveal.services.llm.sampling.grammars import matcher as local
from foveal.settings import Settings
from support.checkpoints import tiny_llama

pytestmark = pytest.mark.timeout(120)
NEVER = 10**9  # Milliseconds.


@pytest.fixture(scope="module")
def llama(tmp_path_factory, smollm):
    return tiny_llama(tmp_path_factory.mktemp("llama"), smollm)


@asynccontextmanager
async def driven(checkpoint, interval, steps, encode=None):
    """The driver, and a gate that lets `steps` steps through. Until it is released, the next is a long step."""
    driver = AsyncEngine(checkpoint, Settings("", stream_interval_ms=interval), encode)
    gate, run = threading.Semaphore(steps), driver.engine.runner.run
    driver.engine.runner.run = lambda batch: gate.acquire() and run(batch)
    stepping = asyncio.create_task(driver.run())
    try:
        yield driver, gate
    finally:
        stepping.cancel()
        gate.release(1000)
        await asyncio.gather(stepping, return_exceptions=True)


def generate(driver, tokens):
    return aclosing(driver.generate(GenerateRequest(Prompt((1, 2, 3)), (), Sampling(0, max_tokens=tokens))))


async def test_the_first_and_last_tokens_wait_for_no_group(llama):
    async with driven(llama, NEVER, 1) as (driver, gate), generate(driver, 40) as stream:
        first = await anext(stream)
        gate.release(39)
        rest = [response async for response in stream]
    token_ids = [token for response in (first, *rest) for token in response.token_ids]
    assert (len(first.token_ids), len(token_ids), rest[-1].finish_reason) == (1, 40, FinishReason.LENGTH)
    assert len(rest) <= 2  # The interval may begin with the second token.

    async with driven(llama, 0, 0) as (driver, gate), generate(driver, 40) as stream:
        for token in token_ids:
            gate.release()
            assert (await anext(stream)).token_ids == (token,)


@pytest.mark.parametrize("interval", [None, 1, 200])
async def test_no_token_is_held_through_a_long_step(llama, interval):
    async with driven(llama, interval, 0) as (driver, gate), generate(driver, 100) as stream:
        for steps in (1, 5, 1, 9):
            gate.release(steps)
            while steps:
                steps -= len((await anext(stream)).token_ids)


async def test_an_error_comes_at_once_and_after_the_tokens_before_it(llama):
    async with driven(llama, NEVER, 1) as (driver, gate), generate(driver, 40) as stream:
        await anext(stream)
        run = driver.engine.runner.run
        driver.engine.runner.run = lambda batch: run(batch) if batch.ends[0] < 9 else 1 / 0
        gate.release(40)
        missing = 5
        while missing:
            missing -= len((await anext(stream)).token_ids)
        with pytest.raises(FovealError, match="The LLM failed"):
            await anext(stream)


async def test_others_are_answered_while_a_grammar_compiles(llama, monkeypatch):
    begun, may_end, build = threading.Event(), threading.Event(), compiler.compile_lark
    monkeypatch.setattr(compiler, "compile_lark", lambda *given: begun.set() or (may_end.wait(60) and build(*given)))
    request = GenerateRequest(Prompt((1, 2, 3)), (), Sampling(0, grammar=Grammar(regex="a")))
    async with driven(llama, 0, 1000) as (driver, _), aclosing(driver.generate(request)) as held:
        waiting = asyncio.ensure_future(anext(held))
        await asyncio.to_thread(begun.wait)
        async with generate(driver, 10) as stream:
            assert sum([len(response.token_ids) async for response in stream]) == 10
        assert not waiting.done()
        may_end.set()
        assert llama.tokenizer.decode((await waiting).token_ids) == "a"


@pytest.mark.parametrize("grammar", [None, Grammar(regex="( [a-z]{3}){3,9}")])
async def test_choices_resume_from_any_places_even_their_ends(llama, grammar):
    sampling = Sampling(
        n=3, seed=5, max_tokens=12, presence_penalty=1, min_tokens=2, stop_token_ids=(2,), grammar=grammar
    )
    request = GenerateRequest(Prompt(tuple(range(50, 70))), sampling=sampling)

    async def answers(*emitted):
        tokens = [list(own) for own in emitted]
        async for response in driver.generate(replace(request, resume=(*map(Emitted, range(3), emitted),))):
            tokens[response.choice] += response.token_ids
            assert response.cached_tokens <= 20
        return tokens

    async with driven(llama, 0, 10_000) as (driver, _):
        whole = await answers((), (), ())
        for cuts in itertools.product((0, 3, 12), repeat=3):
            assert await answers(*(tuple(own[:cut]) for own, cut in zip(whole, cuts, strict=True))) == whole
        for wrong in ([Emitted(3)], [Emitted(), Emitted()], [Emitted(0, (10**6,))], [Emitted(0, (5,) * 13)]):
            with pytest.raises(InvalidRequest, match="resumed once"):
                await anext(driver.generate(replace(request, resume=(*wrong,))))


async def test_embeddings_that_cannot_be_kept_fail_their_request_and_not_the_engine(llama):
    async def encode(_):
        for width in (48, 7):
            yield EncodeResponse(Array("float32", (1, 1, width), bytes(4 * width)))

    prompt = Prompt((5, 6, 7), (Span(0, Plan(2), 0, 2, (Run(0, 2),)),))
    async with driven(llama, 0, 100, encode) as (driver, _):
        with pytest.raises(RuntimeError):
            await anext(driver.generate(GenerateRequest(prompt, (Media(Modality.IMAGE),))))
        async with generate(driver, 1) as stream:
            assert (await anext(stream)).finish_reason


@pytest.mark.parametrize("slow_mask_seconds", [-1, 60], ids=["foreseen", "sudden"])
async def test_others_are_answered_while_a_slow_grammars_mask_is_computed(llama, monkeypatch, slow_mask_seconds):
    request = GenerateRequest(Prompt((1, 2, 3)), (), Sampling(0, max_tokens=6, grammar=Grammar(regex="[a-z ]{99}")))
    begun, may_end, compute = threading.Event(), threading.Event(), local.Matcher.compute_mask

    def held(matcher):
        if not matcher.has_mask:
            begun.set()
            may_end.wait(60)
        return compute(matcher)

    async def token_ids(stream):
        return [token async for response in stream for token in response.token_ids]

    async with driven(llama, 0, 1000) as (driver, _):
        expected = await token_ids(driver.generate(request))
        monkeypatch.setattr(local, "SLOW_MASK_SECONDS", slow_mask_seconds)
        monkeypatch.setattr(local.Matcher, "compute_mask", held)
        slow = asyncio.ensure_future(token_ids(driver.generate(request)))
        await asyncio.to_thread(begun.wait)
        async with generate(driver, 10) as stream:
            assert len(await token_ids(stream)) == 10
        assert not slow.done()
        may_end.set()
        assert await slow == expected


async def test_a_grammar_in_a_child_process_gives_the_same_answers(llama):
    sampling = Sampling(n=3, seed=5, max_tokens=40, stop_token_ids=(2,), grammar=Grammar(regex="( [a-z]{3}){3,5}"))
    request = GenerateRequest(Prompt((1, 2, 3)), (), sampling)

    async def answers(request):
        tokens, reasons = {0: (), 1: (), 2: ()}, set()
        async for response in driver.generate(request):
            tokens[response.choice] += tuple(token for token in response.token_ids if token != 2)
            reasons.add(response.finish_reason)
        return tokens, reasons

    async with driven(llama, 0, 1000) as (driver, _):
        expected = await answers(request)
        driver.grammars._remember(sampling.grammar, None)
        assert await answers(request) == expected
        assert isinstance(driver.grammars._cached(sampling.grammar), compiler.Process)


async def test_the_engines_thread_computes_no_mask_for_a_sequence_that_was_paused(llama, monkeypatch):
    request = GenerateRequest(Prompt((1, 2, 3)), (), Sampling(0, max_tokens=6, grammar=Grammar(regex="[a-z ]{99}")))
    threads, compute = set(), local.Matcher.compute_mask

    def noted(matcher):
        if not matcher.has_mask:
            threads.add(threading.current_thread().name.partition("_")[0])
        return compute(matcher)

    monkeypatch.setattr(local.Matcher, "compute_mask", noted)
    monkeypatch.setattr("foveal.services.llm.async_engine._MAX_UNREAD_TOKENS", -1)  # It is paused after each token.
    async with driven(llama, 0, 1000) as (driver, _):
        assert sum([len(response.token_ids) async for response in driver.generate(request)]) == 6
    assert threads
    assert threads <= {"foveal-masks", "foveal-worker"}


async def test_a_resumed_request_that_has_nothing_left_to_do_ends_its_grammars_process(llama, monkeypatch):
    sampling = Sampling(max_tokens=1, grammar=Grammar(regex="(?s:.*)"))
    request = GenerateRequest(Prompt((1, 2, 3)), (), sampling, resume=(Emitted(0, (100,)),))
    released = threading.Event()
    monkeypatch.setattr(compiler.GrammarCompiler, "release", lambda *_: released.set())
    async with driven(llama, 0, 1000) as (driver, _):
        driver.grammars._remember(sampling.grammar, None)
        assert not [response async for response in driver.generate(request)]
        assert await asyncio.to_thread(released.wait, 30)


async def test_a_broken_device_stops_the_engine_and_blames_no_request(llama, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    driver = AsyncEngine(llama, Settings("", device="cpu"), None)
    driver.engine.runner.run = fail
    monkeypatch.setattr(torch.cpu, "synchronize", fail)
    async with generate(driver, 10) as stream:
        waiting = asyncio.ensure_future(anext(stream))
        with pytest.raises(DeviceBroken):
            await driver.run()
        assert not waiting.done()
        waiting.cancel()
        await asyncio.gather(waiting, return_exceptions=True)


async def test_the_engine_is_busy_without_progress_only_while_a_step_hangs(llama):
    async with driven(llama, 0, 1) as (driver, gate):
        progress = driver.engine.progress
        async with generate(driver, 2) as stream:
            await anext(stream)
            ticks = progress.ticks
            assert progress.busy
            gate.release()
            await anext(stream)
        while progress.busy:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        assert progress.ticks > ticks
