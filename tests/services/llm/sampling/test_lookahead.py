"""Drafts under a grammar give the tokens of an engine that drafts nothing."""

import json
import math
import re
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from foveal.errors import InvalidRequest
from foveal.kernels.reference import Kernels
from foveal.records import FinishReason, Grammar, NgramBan
from foveal.services.llm.sampling.grammars import lookahead, masks
from foveal.services.llm.sampling.grammars.compiler import GrammarCompiler
from foveal.services.llm.sampling.grammars.lookahead import look_ahead
from support.checkpoints import tiny_llama
from support.decoders import request
from support.engines import choices, running, words_bias
from support.grammars import local_matchers

FIELDS = {
    "name_of_the_shop": {"type": "string", "maxLength": 8},
    "was_paid_in_full": {"type": "boolean"},
    "method_of_payment": {"enum": ["cash on delivery", "card at the counter"]},
}
RECEIPT = Grammar(json.dumps({"properties": FIELDS, "required": [*FIELDS], "type": "object"}))
SENTENCE = Grammar(lark='start: "The first word is " /[a-z]{2,5}/ ", and that is all there is to say."')
FRAGILE = Grammar(lark='start: "yes" /[0-9]/ "!" | "no" b "end"\nb[stop="</a>"]: /[a-z]{0,4}/')


@pytest.fixture(scope="module")
def llama(tmp_path_factory, smollm):
    return tiny_llama(tmp_path_factory.mktemp("llama"), smollm)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """So that what is drafted does not depend on how busy the machine is."""
    monkeypatch.setattr(masks, "_HANDOFF_SECONDS", 10)
    monkeypatch.setattr(lookahead, "_REST_SECONDS", 10)
    for module in (lookahead, "foveal.services.llm.sampling.grammars.matcher"):
        monkeypatch.setattr(f"{getattr(module, '__name__', module)}.SLOW_MASK_SECONDS", 10)


async def without_drafts(driver, asked):
    scheduler = driver.engine.scheduler
    limits, scheduler.limits = scheduler.limits, replace(scheduler.limits, draft_streams=0)
    answers = await choices(driver, asked)
    scheduler.limits = limits
    return answers


async def test_forced_tokens_take_no_steps_and_need_no_flag(llama):
    async with running(llama) as driver:
        scheduler = driver.engine.scheduler
        for grammar in (RECEIPT, SENTENCE):
            for sampling in ({}, {"temperature": 1, "n": 3, "logprobs": 1, "ngram_ban": NgramBan(2), "min_tokens": 9}):
                asked = request((1, 2, 3), grammar=grammar, max_tokens=100, stop_token_ids=(2,), **sampling)
                plain = await without_drafts(driver, asked)
                before = scheduler.tokens_accepted
                assert await choices(driver, asked) == plain
                assert scheduler.tokens_accepted - before > sum(len(each.token_ids) for each in plain) / 4
                assert scheduler.tokens_accepted == scheduler.tokens_drafted
        short = request((1, 2, 3), grammar=RECEIPT, max_tokens=4)
        assert await choices(driver, short) == await without_drafts(driver, short)


@pytest.mark.parametrize("source", ["prediction", "ngram", "overlap"])
async def test_guesses_are_checked_against_the_grammar_and_sampled_under_its_masks(llama, monkeypatch, source):
    settings = {"speculative": "ngram"} if source == "ngram" else {}
    if source == "overlap":
        monkeypatch.setattr(Kernels, "queued", True)
        monkeypatch.setattr("foveal.services.llm.execution.executor.warm_up", lambda *_: None)
        settings = {"kernels": "reference", "max_num_seqs": 4}
    grammar = Grammar(regex="(( cat| dog| hill)( walks| under| over)){30}")
    sampling = {"logit_bias": words_bias(llama.tokenizer), "temperature": 0.5 if source == "ngram" else 4, "seed": 3}
    asked = request((1, 2, 3), grammar=grammar, max_tokens=100, **sampling)
    async with running(llama, **settings) as driver:
        (plain,) = await without_drafts(driver, asked)
        words = llama.tokenizer.decode(plain.token_ids).split(" ")
        words[20] = "forbidden"
        words[41] = "dog" if words[41] == "cat" else "cat"
        assert await choices(driver, replace(asked, prediction="" if source == "ngram" else " ".join(words))) == [plain]
        assert plain.finish_reason is FinishReason.STOP
        assert 5 < driver.engine.scheduler.tokens_accepted < driver.engine.scheduler.tokens_drafted


def test_a_guess_that_breaks_the_grammars_limits_leaves_its_matcher_as_it_was(smollm):
    (matcher,) = local_matchers(smollm, 0, Grammar(regex="[a-z ]*[a-m][a-z ]{200}abc"), 1)
    before = matcher.state()
    guesses = [(token, 0.9) for token in smollm.tokenizer.encode(" the house of mind" * 20)]
    assert len(look_ahead(matcher, guesses, len(guesses)).guesses) < len(guesses)
    assert matcher.state() == before
    assert matcher.rest < 1


def write(matcher, tokens):
    for token in tokens:
        matcher.compute_mask()
        matcher.consume(token)
    matcher.compute_mask()


@pytest.mark.parametrize("foreseen", [True, False])
async def test_a_panic_in_llguidance_fails_no_other_request(smollm, monkeypatch, foreseen):
    if not foreseen:
        monkeypatch.setattr("foveal.services.llm.sampling.grammars.matcher._FRAGILE", re.compile("never"))
    with closing(GrammarCompiler(smollm, 0)) as compiler:
        (first,), (meanwhile,) = await compiler.matchers(FRAGILE, 1), await compiler.matchers(FRAGILE, 1)
        assert first.rest == (math.inf if foreseen else 0)  # So no guess can cause the panic.
        with pytest.raises(InvalidRequest, match="panic"):
            write(first, [*smollm.tokenizer.encode("no"), *smollm.tokenizer.encode("gist")])
        (later,) = await compiler.matchers(FRAGILE, 1)
    for matcher in (later, meanwhile) if foreseen else (later,):
        write(matcher, smollm.tokenizer.encode("yes1!"))
        assert matcher.complete


def test_a_slow_copy_makes_a_matcher_rest(smollm, monkeypatch):
    (matcher,) = local_matchers(smollm, 0, SENTENCE, 1)
    monkeypatch.setattr(lookahead, "time", SimpleNamespace(thread_time=iter([0, 35]).__next__))
    assert look_ahead(matcher, [], 2).guesses
    assert matcher.rest == 3
