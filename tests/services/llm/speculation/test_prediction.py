"""What a prediction lets a sequence draft, and that an engine gives the same answers with one as without."""

import asyncio
import random
import textwrap
import time
from dataclasses import replace

import pytest

from foveal.formats.vocabulary import load_vocabulary
from foveal.kernels.reference import Kernels
from foveal.records import MAX_PREDICTION_CHARACTERS, Emitted
from foveal.services.llm.speculation.prediction import Prediction
from foveal.services.llm.speculation.prediction_proposer import PredictionProposer
from foveal.services.llm.speculation.selection import choose_drafts
from support.checkpoints import tiny_llama
from support.decoders import request
from support.engines import choices, running, words_bias

PARAGRAPHS = [
    "The ferry leaves the north pier at seven, calls at both islands, and is back before the tide turns.",
    "Bicycles travel free, but dogs must stay on the lower deck, where the crew sells tea and warm rolls.",
    "Tickets bought aboard cost two pounds more than those from the kiosk beside the harbour office.",
    "During winter storms every crossing may be cancelled without notice, so telephone before setting out.",
    "Lost property is kept for thirty days, after which anything unclaimed goes to a local charity.",
    "Passengers needing assistance should arrive early and speak to whoever is checking the gangway.",
]
TEXT = "\n".join(PARAGRAPHS)
OVERHEAD = 6


@pytest.fixture(scope="module")
def vocabulary(smollm):
    return load_vocabulary(smollm)


def replay(vocabulary, prediction, answer):
    """The tokens that each step would give, and how many times as fast the scheduler expects the answer to come."""
    tokens = vocabulary.tokenize_str(answer)
    proposer = PredictionProposer(Prediction(prediction, vocabulary, vocabulary.vocab_size), 0)
    steps, known, cost = [], 1, 0
    while known < len(tokens):
        proposer.follow(tokens[:known])
        (draft,) = choose_drafts([(proposer, len(tokens) - known - 1)], 1, OVERHEAD, 24)
        given = 1 + next((index for index, token in enumerate(draft) if token != tokens[known + index]), len(draft))
        steps.append(given)
        known += given
        cost += OVERHEAD + 1 + len(draft)
    return steps, (OVERHEAD + 1) * (len(tokens) - 1) / cost


def hyphenated(text):
    return text.replace("islands", "is-\nlands").replace("harbour", "har-\nbour").replace("property", "prop-\nerty")


@pytest.mark.parametrize(
    ("prediction", "answer", "more_steps"),
    [
        (textwrap.fill(" ".join(PARAGRAPHS), 40), " ".join(PARAGRAPHS), 3),
        (hyphenated(TEXT), TEXT, 3),
        (TEXT, TEXT.replace("seven", "eleven").replace("thirty", "ninety"), 6),
        (TEXT, TEXT.replace("on the lower deck, ", "").replace("every crossing", "every single crossing"), 6),
        (TEXT, "\n".join(PARAGRAPHS[index] for index in (0, 3, 4, 1, 2, 5)), 9),
        (" ".join(PARAGRAPHS), "".join(f"<p>{paragraph}</p>" for paragraph in PARAGRAPHS), 24),
    ],
    ids=["line breaks", "hyphens", "other words", "insertions and omissions", "order", "markup"],
)
def test_a_difference_costs_only_a_few_steps(vocabulary, prediction, answer, more_steps):
    exact, _ = replay(vocabulary, TEXT, TEXT)
    assert sum(exact) > 7 * len(exact)
    assert len(replay(vocabulary, prediction, answer)[0]) <= len(exact) + more_steps


def test_the_markup_around_a_tables_cells_is_learned(vocabulary):
    chance = random.Random(0)
    rows = [[chance.choice(["north", "south", "east", "west", "up", "down"]) for _ in range(3)] for _ in range(30)]
    answer = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    steps, _ = replay(vocabulary, "\n".join(map(" ".join, rows)), answer)
    assert sum(steps[-20:]) > 4 * 20


def test_of_two_places_with_the_same_words_the_nearer_is_taken(vocabulary):
    lines = [f"The total for this month is {word} pounds, as was agreed." for word in ("nine", "four", "ten", "six")]
    answer = " ".join(line.replace("month", "week") for line in lines)
    proposer = PredictionProposer(Prediction(" ".join(lines), vocabulary, vocabulary.vocab_size), 0)
    tokens = vocabulary.tokenize_str(answer[: answer.index(" ten")])
    for known in range(len(tokens) + 1):
        proposer.follow(tokens[:known])
    assert vocabulary.decode_str([proposer.guess(0)]) == " ten"


@pytest.mark.parametrize("kind", ["other text", "the same words shuffled"])
def test_a_wrong_prediction_wastes_under_a_twentieth(vocabulary, kind):
    words = TEXT.split()
    wrong = " ".join(random.Random(0).sample(words, len(words)) if kind != "other text" else PARAGRAPHS[:2])
    assert replay(vocabulary, wrong, " ".join(PARAGRAPHS[2:]))[1] > 0.95


def test_a_prediction_is_found_again_after_a_long_stretch_without_it(vocabulary):
    chance = random.Random(0)
    preamble = vocabulary.decode_str([chance.randrange(1000, 40_000) for _ in range(600)])
    steps, _ = replay(vocabulary, TEXT * 3, f"{preamble} {TEXT * 3}")
    assert sum(steps[-10:]) > 7 * 10


@pytest.mark.parametrize("unit", ["a", " ", "-\n", "ab ", "猫"])
def test_the_longest_prediction_costs_a_token_little_whatever_it_holds(vocabulary, unit):
    began = time.thread_time()
    steps, _ = replay(vocabulary, unit * (MAX_PREDICTION_CHARACTERS // len(unit)), TEXT + "aaab" * 50)
    assert time.thread_time() - began < 0.002 * sum(steps)


def test_no_token_is_drafted_that_the_model_lacks(vocabulary):
    tokens = vocabulary.tokenize_str(TEXT)
    proposer = PredictionProposer(Prediction(TEXT, vocabulary, 1000), 0)
    guesses = []
    for known in range(1, 20):
        proposer.follow(tokens[:known])
        guesses.append(proposer.guess(0))
    assert {token for token in tokens[1:20] if token < 1000} & {*guesses}
    assert not any(guess == token >= 1000 for guess, token in zip(guesses, tokens[1:], strict=False))


@pytest.fixture(scope="module")
def llama(tmp_path_factory, smollm):
    return tiny_llama(tmp_path_factory.mktemp("llama"), smollm)


def with_mistakes(text):
    return " ".join("wrong" if index % 15 == 14 else word for index, word in enumerate(text.split(" ")))


async def test_a_prediction_needs_no_flag_saves_steps_and_changes_no_token(llama):
    common = {"logit_bias": words_bias(llama.tokenizer), "max_tokens": 60, "logprobs": 2}
    async with running(llama) as driver:
        for sampling in ({}, {"temperature": 3, "top_p": 0.95, "seed": 4, "n": 2, "frequency_penalty": 0.1}):
            asked = request((1, 2, 3), **common, **sampling)
            plain = await choices(driver, asked)
            assert (plain[0].accepted, plain[0].rejected) == (0, 0)
            asked = replace(asked, prediction=with_mistakes(llama.tokenizer.decode(plain[0].token_ids)))
            before = driver.engine.counters()
            predicted = await choices(driver, asked)
            counts = {name: count - before[name] for name, count in driver.engine.counters().items()}
            assert predicted == plain
            assert predicted[0].accepted > 30
            assert sum(each.accepted for each in predicted) == counts["tokens_accepted"]
            assert sum(each.accepted + each.rejected for each in predicted) == counts["tokens_drafted"]
            rest, *_ = await choices(driver, replace(asked, resume=(Emitted(0, tuple(plain[0].token_ids[:35])),)))
            assert (rest.token_ids, rest.accepted > 5) == (plain[0].token_ids[35:], True)


async def test_where_steps_overlap_only_drafts_that_pay_for_everyone_interrupt_that(llama, monkeypatch):
    monkeypatch.setattr(Kernels, "queued", True)
    monkeypatch.setattr("foveal.services.llm.execution.executor.warm_up", lambda *_: None)
    asked = request((1, 2, 3), logit_bias=words_bias(llama.tokenizer), max_tokens=60, temperature=5, seed=1)
    async with running(llama, kernels="reference", max_num_seqs=8) as driver:
        engine, run, overlapped = driver.engine, driver.engine.runner.run, []
        engine.runner.run = lambda batch, sampled=None: overlapped.append(sampled is not None) or run(batch, sampled)
        (plain,) = await choices(driver, asked)
        right = replace(asked, prediction=llama.tokenizer.decode(plain.token_ids))

        overlapped.clear()
        assert await choices(driver, replace(asked, prediction=TEXT)) == [plain]
        assert (len(overlapped), sum(overlapped)) == (60, 59)

        overlapped.clear()
        assert await choices(driver, right) == [plain]
        assert len(overlapped) < 20

        others = driver.generate(request((4, 5), n=6, max_tokens=2000))
        await anext(others)
        await asyncio.sleep(0.1)
        (beside,) = await choices(driver, right)
        await others.aclose()
        assert (beside, beside.accepted, beside.rejected) == (plain, 0, 0)
