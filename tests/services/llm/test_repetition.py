"""`repetition_detection` and the n-gram ban, against their plain definitions."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveal.kernels.reference import Kernels
from foveal.records import Emitted, FinishReason, Grammar, NgramBan, RepetitionDetection
from foveal.services.llm.engine import Engine
from foveal.services.llm.repetition import LoopDetector, NgramBanner
from foveal.settings import Settings
from support.checkpoints import tiny_llama
from support.decoders import PROMPTS, request, responses, tiny_qwen3
from support.engines import choices, running

tokens = st.lists(st.integers(0, 2), max_size=40)
# Among so few tokens an answer soon repeats itself, at a place that depends on its seed.
FEW = {"logit_bias": {7: 100.0, 8: 100.0, 9: 100.0}, "temperature": 4, "max_tokens": 60}


def loops(answer, detection):
    sizes = range(max(detection.min_pattern_size, 1), detection.max_pattern_size + 1)
    count = detection.min_count
    return any(len(answer) >= size * count and answer[-size * count :] == answer[-size:] * count for size in sizes)


def banned(answer, ban):
    window, size = answer[-ban.window_size :], ban.ngram_size
    ngrams = [window[start : start + size] for start in range(len(window) - size + 1)]
    return {ngram[-1] for ngram in ngrams if ngram[:-1] == answer[len(answer) - size + 1 :]} - {
        *ban.whitelist_token_ids
    }


@given(tokens, tokens, st.integers(0, 3), st.integers(1, 3), st.integers(2, 4))
def test_a_loop_is_found_at_the_token_that_completes_it(resumed, rest, least, more, count):
    detection = RepetitionDetection(max(least + more - 1, 1), least, count)
    detector, answer = LoopDetector(detection, resumed), list(resumed)
    for token in rest:
        assert detector.found == loops(answer, detection)
        detector.add(token)
        answer.append(token)


@given(tokens, tokens, st.integers(1, 5), st.integers(1, 12), st.sampled_from([(), (1,)]))
def test_the_ban_covers_the_window_and_a_draft_and_spares_the_whitelist(resumed, rest, size, window, whitelist):
    ban = NgramBan(size, window, whitelist)
    banner, answer = NgramBanner(ban, resumed), list(resumed)
    for token in rest:
        for drafted in ((), (1,), (1, 0), (2,), ()):
            assert set(banner.banned(drafted).tolist()) == banned([*answer, *drafted], ban)
        banner.add(token)
        answer.append(token)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_qwen3(tmp_path_factory.mktemp("qwen3"))


def start(model, **settings):
    given = {"device": "cpu", "dtype": "float32", "kv_cache_mb": 1, "max_num_seqs": 8, **settings}
    return Engine(model, Settings("", **given), fetch=None)


@pytest.fixture(params=["plain", "drafts", "overlap", "preemption"])
def engine(request, model, monkeypatch):
    if request.param == "overlap":
        monkeypatch.setattr(Kernels, "queued", True)
        engine = start(model, kernels="reference")
    else:
        engine = start(model, speculative="ngram" if request.param == "drafts" else None)
    if request.param == "preemption":
        engine.scheduler.pool.__init__(7 * len(engine.cache_layout.windows))
    yield engine
    assert engine.scheduler.preemptions or request.param != "preemption"
    assert engine.scheduler.tokens_accepted or request.param != "drafts"


def outcomes(engine, requests):
    return [
        ([token for each in own for token in each.token_ids], own[-1].finish_reason)
        for own in responses(engine, requests)
    ]


def test_each_choice_ends_where_its_own_answer_first_loops(engine):
    detection = RepetitionDetection(4, 2, 3)
    endless = [request(prompt, seed=1, n=3, **FEW) for prompt in PROMPTS[:3]]
    expected = []
    for answer, _ in outcomes(engine, endless):
        end = next((end for end in range(len(answer)) if loops(answer[:end], detection)), None)
        expected.append((answer[:end], FinishReason.REPETITION if end else FinishReason.LENGTH))
    watched = [replace(each, sampling=replace(each.sampling, repetition_detection=detection)) for each in endless]
    assert outcomes(engine, watched) == expected
    assert len({len(answer) for answer, _ in expected}) > 2


def test_no_answer_has_a_banned_token_and_all_engines_agree(engine, model):
    ban = NgramBan(4, 12, (9,))
    requests = [request(prompt, seed=2, n=2, ngram_ban=ban, **FEW) for prompt in PROMPTS[:3]]
    found = outcomes(engine, requests)
    assert found == outcomes(start(model, kernels="reference"), requests)
    assert not any(answer[end] in banned(answer[:end], ban) for answer, _ in found for end in range(len(answer)))
    free = outcomes(engine, [request(prompt, seed=2, **FEW) for prompt in PROMPTS[:3]])
    assert any(answer[end] in banned(answer[:end], ban) for answer, _ in free for end in range(len(answer)))


@pytest.mark.parametrize(
    ("sampling", "length", "reason"),
    [
        ({}, 3, FinishReason.REPETITION),
        ({"max_tokens": 3}, 3, FinishReason.LENGTH),
        ({"min_tokens": 6}, 6, FinishReason.REPETITION),
        ({"min_tokens": 2, "stop_token_ids": (7,)}, None, FinishReason.STOP),
        ({"repetition_detection": RepetitionDetection()}, 12, FinishReason.LENGTH),
    ],
)
def test_a_stop_token_the_length_and_min_tokens_come_first_and_the_prompt_is_no_part(model, sampling, length, reason):
    sampling = {"logit_bias": {7: 100.0}, "repetition_detection": RepetitionDetection(1, 0, 3), **sampling}
    ((answer, found),) = outcomes(start(model), [request((7, 7, 7), **sampling)])
    assert (len(answer), found) == (length or 3, reason)


@pytest.mark.parametrize("queued", [False, True])
def test_a_ban_that_would_leave_no_token_gives_way(tmp_path, monkeypatch, queued):
    monkeypatch.setattr(Kernels, "queued", queued)
    engine = start(tiny_qwen3(tmp_path, vocab_size=16), kernels="reference")
    sampling = {"temperature": 1, "max_tokens": 20, "min_tokens": 20, "stop_token_ids": (3,), "ngram_ban": NgramBan(1)}
    ((answer, _),) = outcomes(engine, [request((1, 2), **sampling)])
    assert (sorted(answer[:15]), len(answer), 3 in answer) == ([0, 1, 2, *range(4, 16)], 20, False)


async def test_an_answer_resumes_anywhere_and_a_grammar_outranks_the_ban(tmp_path, smollm):
    asked = request((1, 2), repetition_detection=RepetitionDetection(3, 2, 3), ngram_ban=NgramBan(7, 30), **FEW)
    async with running(tiny_llama(tmp_path, smollm)) as driver:
        (whole,) = await choices(driver, asked)
        assert whole.finish_reason is FinishReason.REPETITION
        for sent in range(1, len(whole.token_ids) + 1):
            (rest,) = await choices(driver, replace(asked, resume=(Emitted(0, tuple(whole.token_ids[:sent])),)))
            assert rest.token_ids == whole.token_ids[sent:]

        digits = request((1, 2), temperature=1, max_tokens=20, grammar=Grammar(regex="[0-3]{9}"), ngram_ban=NgramBan(1))
        (answer,) = await choices(driver, digits)
        text = smollm.tokenizer.decode(answer.token_ids)
        assert (sorted(text[:4]), len(text), answer.finish_reason) == ([*"0123"], 9, FinishReason.STOP)
