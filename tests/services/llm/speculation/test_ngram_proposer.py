"""What is drafted, and that an engine gives the same answers with drafts as without."""

import random
from dataclasses import replace

import peft
import pytest
import torch
import transformers

from foveal.records import GenerateRequest, Plan, Positions, Prompt, Run, Sampling, Span
from foveal.services.llm.engine import Engine
from foveal.services.llm.speculation import ngram_proposer
from foveal.services.llm.speculation.ngram_proposer import NgramProposer
from foveal.services.llm.speculation.selection import choose_drafts
from foveal.settings import Settings
from support.checkpoints import tiny_llama
from support.qwen import VERSIONS, tiny_qwen

PASSAGE = list(range(100, 140))


def following(tokens, spans=()):
    proposer = NgramProposer(tokens, spans)
    proposer.follow(tokens)
    return proposer


def draft(proposer, room=100):
    return choose_drafts([(proposer, room)], 1, 6, 24)[0]


def test_a_longer_match_earns_a_longer_draft():
    found = [draft(following([*PASSAGE, 7, *PASSAGE[20 - length : 20]])) for length in (1, 3, 6, 20)]
    assert all(tokens == PASSAGE[20 : 20 + len(tokens)] for tokens in found)
    assert 0 == len(found[0]) < len(found[1]) < len(found[2]) < len(found[3])


def test_a_loop_is_drafted_past_the_end_and_within_the_room():
    assert draft(following([1, 2, 3] * 6), room=7) == [1, 2, 3, 1, 2, 3, 1]


def test_a_draft_ends_before_an_item():
    span = Span(0, Plan(9), 40, 9, (Run(40, 9),))
    assert draft(following([*PASSAGE, *[9] * 9, *PASSAGE[:38]], [span])) == PASSAGE[38:]
    assert draft(following([*PASSAGE, *[9] * 9, 5, 9, 9], [span])) == []


def test_an_answer_that_only_seems_to_copy_is_soon_drafted_no_more():
    tokens, lengths = list(PASSAGE), []
    proposer = following(tokens)
    for fresh in range(1000, 1060):
        for token in (fresh, *PASSAGE[:2]):
            tokens.append(token)
            proposer.follow(tokens)
        lengths.append(len(draft(proposer)))
    assert lengths[0] > 0
    assert not any(lengths[30:])


def test_a_busy_step_takes_only_the_surest_guesses_and_no_more_than_its_budget():
    unsure = [(following([*PASSAGE, *PASSAGE[:3]]), 100) for _ in range(14)]
    sure = [(following([*PASSAGE, *PASSAGE[:20]]), 100) for _ in range(2)]
    assert draft(unsure[0][0])
    assert choose_drafts(unsure + sure, 16, 6, 6) == [[]] * 14 + [PASSAGE[20:23]] * 2
    assert not any(choose_drafts(unsure, 14, 6, 24))


def test_a_long_prompt_is_indexed_a_piece_at_each_step():
    tokens = list(range(5 * ngram_proposer._INDEXED_AT_ONCE))
    copied, proposer, found = tokens[-100:], NgramProposer(tokens, ()), []
    for token in copied[:8]:
        tokens.append(token)
        proposer.follow(tokens)
        found.append(draft(proposer)[:1])
    assert found == [[]] * 4 + [[token] for token in copied[5:9]]


def start(checkpoint, **settings):
    return Engine(checkpoint, Settings("", **{"device": "cpu", "dtype": "float32", **settings}), fetch=None)


def run(engine, requests):
    """Each request's tokens and reason to end."""
    responses = {engine.prepare(request): [] for request in requests}
    for sequence in responses:
        engine.scheduler.add(sequence)
    while (outputs := engine.step()) is not None:
        for sequence, response in outputs:
            responses[sequence].append(response)
        engine.scheduler.pool.check(block for sequence in engine.scheduler.running for block in sequence.blocks)
    assert engine.counters()["blocks_in_use"] == 0
    return [([token for r in some for token in r.token_ids], some[-1].finish_reason) for some in responses.values()]


def check_with_drafts(checkpoint, requests, monkeypatch, **settings):
    """Random weights never copy, so drafts are read from the known answers, with a mistake in every few tokens."""
    expected, mistakes = run(start(checkpoint, **settings), requests), random.Random(0)
    known = {
        r.prompt.token_ids[0]: (*r.prompt.token_ids, *tokens) for r, (tokens, _) in zip(requests, expected, strict=True)
    }

    def guess(proposer, ahead):
        rest = known[proposer._tokens[0]][len(proposer._tokens) + ahead :]
        return rest[0] if rest and mistakes.random() < 0.8 else 7

    monkeypatch.setattr(NgramProposer, "guess", guess)
    monkeypatch.setattr(NgramProposer, "acceptance", lambda *_: 0.99)
    engine = start(checkpoint, speculative="ngram", **settings)
    assert run(engine, requests) == expected
    assert run(engine, requests) == expected  # From the prefix cache.
    counters = engine.counters()
    assert 0 < counters["tokens_accepted"] < counters["tokens_drafted"]
    return counters


def requests_with(**sampling):
    prompts = [Prompt(tuple(range(50 * n, 50 * n + length))) for n, length in enumerate([1, 15, 40], 1)]
    return [GenerateRequest(p, sampling=Sampling(**{"max_tokens": 40, "seed": 5, **sampling})) for p in prompts]


@pytest.fixture(scope="module")
def llama(tmp_path_factory, smollm):
    return tiny_llama(tmp_path_factory.mktemp("llama"), smollm)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"temperature": 1},
        {"temperature": 0.5, "top_p": 0.8, "top_k": 40},
        {"temperature": 0, "repetition_penalty": 0.5},  # These reward a repeat, so that each token shows them.
        {"temperature": 0.3, "presence_penalty": -2, "frequency_penalty": -0.5},
    ],
    ids=["greedy", "seeded", "nucleus", "repetition", "frequency"],
)
def test_drafts_change_no_answer(llama, monkeypatch, dtype, sampling):
    check_with_drafts(llama, requests_with(**sampling), monkeypatch, dtype=dtype)


def test_an_answer_ends_at_a_stop_token_within_a_draft_or_with_the_context(llama, monkeypatch):
    stops = tuple(tokens[12] for tokens, _ in run(start(llama), requests_with()[:2]))
    check_with_drafts(llama, requests_with(max_tokens=None, stop_token_ids=stops), monkeypatch, max_model_len=64)


def test_drafts_change_no_answer_in_a_full_cache(llama, monkeypatch):
    length = start(llama, kv_cache_mb=1).max_model_len // 3 - 28  # The three prompts fit, and their answers do not.
    requests = [replace(r, prompt=Prompt((r.prompt.token_ids * length)[:length])) for r in requests_with()]
    assert check_with_drafts(llama, requests, monkeypatch, kv_cache_mb=1)["preemptions"] > 0


def test_drafts_take_the_positions_that_follow_an_item(tmp_path, monkeypatch):
    def squeezed(prompt):
        values = tuple(index // (axis + 2) for index in range(len(prompt.token_ids)) for axis in range(3))
        return replace(prompt, positions=Positions(3, values, max(values) + 1 - len(prompt.token_ids)))

    requests = [replace(request, prompt=squeezed(request.prompt)) for request in requests_with()]
    check_with_drafts(tiny_qwen(tmp_path, VERSIONS[0]), requests, monkeypatch)


def test_drafts_use_their_sequences_adapter(llama, tmp_path, monkeypatch):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(llama.folder)
    config = peft.LoraConfig(init_lora_weights=False, target_modules="all-linear")
    peft.get_peft_model(model, config).save_pretrained(tmp_path, save_embedding_layers=False)
    requests = [replace(r, adapter=name) for r, name in zip(requests_with(), ("mine", "", "mine"), strict=True)]
    check_with_drafts(llama, requests, monkeypatch, lora_modules={"mine": str(tmp_path)})


@pytest.mark.parametrize("count", [1, 3])
def test_a_draft_that_breaks_a_step_fails_no_answer(llama, monkeypatch, count):
    requests = requests_with()[:count]
    expected, engine, guesses = run(start(llama), requests), start(llama, speculative="ngram"), []
    engine.decoder.table[7] = torch.nan
    monkeypatch.setattr(NgramProposer, "guess", lambda *_: guesses.append(7) or 7)
    monkeypatch.setattr(NgramProposer, "acceptance", lambda *_: 0.99)
    assert run(engine, requests) == expected
    assert guesses


def test_real_weights_take_far_fewer_steps_to_copy_and_draft_little_otherwise(smollm):
    def ask(words, temperature):
        sampling = Sampling(temperature, seed=1, max_tokens=40)
        return GenerateRequest(Prompt(tuple(smollm.tokenizer.encode(words))), sampling=sampling)

    passage = (
        "The ferry leaves the north pier at seven, calls at both islands, and is back before the tide turns. Bicycles "
        "travel free, but dogs must stay on the lower deck, where the crew sells tea and warm rolls."
    )
    copies = [ask(f"Original: {passage}\nExact copy: The ferry leaves", temperature) for temperature in (0, 0.5)]
    invents = ask("The sky is blue because", 0)
    expected = run(start(smollm, dtype="float32"), [invents, *copies])
    engine = start(smollm, dtype="float32", speculative="ngram")
    assert run(engine, [invents]) == expected[:1]
    assert engine.counters()["tokens_drafted"] <= 10
    for request, answer in zip(copies, expected[1:], strict=True):
        before = engine.steps
        assert run(engine, [request]) == [answer]
        assert engine.steps - before <= 20
