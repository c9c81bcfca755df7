from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from foveal.records import GenerateRequest, Prompt, Sampling, digest
from foveal.services.llm.sampling.sampler import sample, shortlist, uniforms
from foveal.services.llm.sequence import Sequence


def row(prompt=(0,), answer=(), drafted=(), **sampling):
    made = Sequence(GenerateRequest(Prompt(prompt), sampling=Sampling(**sampling)), 100, 16)
    made.token_ids.extend(answer)
    return made, drafted


def uniform(seed, choice, position):
    """The released definition. If it changes, so does every seeded answer."""
    return (int.from_bytes(digest(f"{seed} {choice} {position}".encode())[:8]) >> 11) / 2**53


def test_each_rows_uniform_number_is_the_released_one():
    seeds = [0, -1, 7, 2**63 - 1]
    rows = [row(answer=[1] * index, drafted=(2,), seed=seed) for index, seed in enumerate(seeds)]
    assert uniforms(rows).tolist() == [uniform(seed, 0, index + 1) for index, seed in enumerate(seeds)]


@given(
    st.integers(0, 999),
    st.sampled_from([0.3, 1.0, 2.0]),
    st.sampled_from([0, 1, 20, 5000]),
    st.sampled_from([0.0, 0.3, 0.9, 1.0]),
    st.sampled_from([0.0, 0.05, 1.0]),
)
def test_chances_equal_those_of_transformers_warpers(seed, temperature, top_k, top_p, min_p):
    logits = torch.randn(1, 1000, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * 2
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or 1000),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    expected = transformers.LogitsProcessorList(warpers)(None, logits).softmax(-1)[0]
    chances = (logits[0] / temperature).softmax(-1)
    if (kept := shortlist(chances.numpy(), Sampling(temperature, top_p, top_k, min_p))) is not None:
        chances = torch.zeros_like(chances).index_copy(0, torch.from_numpy(kept), chances[kept])
    torch.testing.assert_close(chances / chances.sum(), expected)


@pytest.mark.parametrize("limit", [{"top_k": 3}, {"top_p": 0.7}])
def test_of_tokens_that_tie_for_the_last_place_the_first_stay(limit):
    assert shortlist(np.array([0.2, 0.2, 0.2, 0.4]), Sampling(**limit)).tolist() == [0, 1, 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_draw_is_the_token_on_which_its_luck_falls_among_all_the_chances(dtype):
    logits = (torch.randn(40, 3001, generator=torch.Generator().manual_seed(0)) * 2).to(dtype)
    rows, expected = [], []
    for seed, scores in enumerate(logits.double()):
        temperature = (0, 0.7, 1, 1.5)[seed % 4]
        totals = (scores / temperature).softmax(-1).cumsum(0)
        expected.append(int((totals <= uniform(seed, 0, 0)).sum() if temperature else scores.argmax()))
        rows.append(row(seed=seed, temperature=temperature))
    assert sample(logits, rows) == expected


@pytest.mark.parametrize("scores", [[-3, 2, 5, 5], [-3, -2, -1, -1], [-1, -2, -0.0, 0.0], [-9, 1, torch.inf, 2]])
def test_greedy_takes_the_first_of_the_highest_in_bfloat16(scores):
    assert sample(torch.tensor([scores, [1, 0, 0, 0]], dtype=torch.bfloat16), [row(temperature=0)] * 2) == [2, 0]


@pytest.mark.parametrize("limit", [{}, {"top_k": 2}, {"top_p": 0.5}, {"min_p": 0.1}])
def test_no_token_is_drawn_from_logits_that_are_not_finite(limit):
    with pytest.raises(ArithmeticError):
        sample(torch.tensor([[1, torch.nan, 2]]), [row(**limit)])


@pytest.mark.parametrize("vary", ["seed", "position"])
def test_tokens_come_as_often_as_their_chances(vary):
    chances = torch.tensor([0.0, 0.6, 0.3, 0.0, 0.1, 0.0])
    rows = [row(seed=i) if vary == "seed" else row(answer=[0] * i) for i in range(3000)]
    counts = Counter(sample(chances.log().repeat(3000, 1), rows))
    assert counts.keys() == {1, 2, 4}
    assert all(abs(count / 3000 - chances[token]) < 0.03 for token, count in counts.items())


def test_a_seed_gives_the_same_token_in_any_batch():
    logits = torch.randn(8, 500, generator=torch.Generator().manual_seed(0))
    rows = [row(seed=i, top_p=0.9) for i in range(8)]
    assert sample(logits, rows) == [sample(logits[i : i + 1], [rows[i]])[0] for i in range(8)]


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({"presence_penalty": 0.5}, [4, 2.5, -2.5, 1]),
        ({"frequency_penalty": 0.5}, [4, 2, -2.5, 1]),
        ({"repetition_penalty": 2}, [2, 1.5, -4, 1]),  # Only this one sees the prompt.
    ],
)
@pytest.mark.parametrize(("answer", "drafted"), [((1, 1, 2), ()), ((1,), (1, 2))])
def test_penalties(penalty, expected, answer, drafted):
    logits = torch.tensor([[4.0, 3, -2, 1]])
    sample(logits, [row((0,), answer, drafted, temperature=0, **penalty)])
    assert logits[0].tolist() == expected


@pytest.mark.parametrize("entries", [3, 2000])
def test_a_bias_and_stop_tokens_are_read_once_for_all_choices_and_steps(entries):
    class Counted(dict):
        reads = 0

        def values(self):
            self.reads += 1
            return super().values()

    bias = Counted({token: token % 7 - 3.0 for token in range(entries)})
    stops = tuple(range(1, entries, 2))
    first, _ = row(temperature=0, logit_bias=bias, stop_token_ids=stops, min_tokens=1)
    rows = [(Sequence(first.request, 100, 16, choice, shared=first.shared), ()) for choice in range(5)]
    expected = torch.tensor([-torch.inf if token in stops else bias.get(token, 0) for token in range(3000)])
    for _ in range(2):
        sample(logits := torch.zeros(5, 3000), rows)
        assert (logits == expected).all()
    assert bias.reads == 1
