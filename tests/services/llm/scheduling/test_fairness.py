"""Who is scheduled when one client, or one request, asks for far more than the others."""

import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.scheduling import BLOCK, Simulation, answer, sequence

A, B = b"a", b"b"
ANY_NEIGHBOUR = pytest.mark.parametrize("neighbour", [B, A], ids=["another client", "the same client"])


def steps(simulation, count):
    return [simulation.step() for _ in range(count)]


def steps_to_first_token(simulation, seq):
    simulation.add(seq)
    return next(count for count in range(1, 2000) if (simulation.step(), seq.generated)[1])


def choices(*firsts):
    return [seq for first in firsts for seq in (first, *first.followers)]


def assert_all_are_answered(simulation, *firsts):
    simulation.finish()
    assert [simulation.sent[seq] for seq in choices(*firsts)] == [answer(seq) for seq in choices(*firsts)]


@ANY_NEIGHBOUR
@pytest.mark.parametrize("limit", [{"sequences": 12, "blocks": 999}, {"sequences": 99, "blocks": 24}], ids=str)
@pytest.mark.parametrize("as_prompts", [False, True])
def test_a_request_that_holds_every_place_or_block_yields_to_a_small_one(neighbour, limit, as_prompts):
    simulation = Simulation(**limit, step_tokens=99, beside_streams=99)
    prompts = [sequence([n], max_tokens=40, client=A, group=b"one") for n in range(30)]
    large = prompts if as_prompts else [sequence([1], max_tokens=40, client=A, n=30)]
    simulation.add(*large)
    steps(simulation, 12)
    small = sequence([2] * 9, max_tokens=10, client=neighbour)
    assert steps_to_first_token(simulation, small) == 1
    steps(simulation, 9)
    assert (small.generated, small.preempted) == (10, False)
    assert_all_are_answered(simulation, *large, small)


@ANY_NEIGHBOUR
def test_choices_that_hold_few_blocks_and_all_the_room_to_grow_let_a_small_request_in(neighbour):
    simulation = Simulation(blocks=400, sequences=99, step_tokens=99, beside_streams=99, saturating=8)
    simulation.add(sequence([1], max_tokens=300, client=A, n=30))
    steps(simulation, 3)
    assert (len(simulation.scheduler.running), len(simulation.scheduler.waiting)) == (8, 22)
    assert steps_to_first_token(simulation, sequence([2], client=neighbour)) == 1
    assert simulation.scheduler.preemptions == 0


def test_a_waiting_prompt_starts_once_a_growing_stream_holds_far_more():
    simulation = Simulation(blocks=100, step_tokens=400, beside_streams=400)
    simulation.add(sequence([1] * 52 * BLOCK, max_tokens=40 * BLOCK, client=A))
    simulation.add(sequence([3] * 20 * BLOCK, max_tokens=40 * BLOCK, client=b"c"))
    steps(simulation, 2)
    simulation.add(waiter := sequence([2] * 27 * BLOCK, client=B))
    steps(simulation, 2)
    assert not waiter.computed
    steps(simulation, 16)
    assert waiter.generated


def test_a_client_with_many_requests_yields_to_another():
    simulation = Simulation(sequences=12)
    simulation.add(*(sequence([n], max_tokens=40, client=A) for n in range(30)))
    steps(simulation, 5)
    assert steps_to_first_token(simulation, sequence([2], client=B)) == 1


@pytest.mark.parametrize("clients", [1, 40])
def test_an_overload_of_like_requests_preempts_none_of_them(clients):
    simulation = Simulation(sequences=10, blocks=999)
    requests = [sequence([n], max_tokens=30, client=bytes([n % clients])) for n in range(40)]
    simulation.add(*requests)
    assert_all_are_answered(simulation, *requests)
    assert simulation.scheduler.preemptions == 0


@ANY_NEIGHBOUR
def test_a_short_prompt_passes_one_that_waits_for_blocks(neighbour):
    simulation = Simulation(blocks=40, step_tokens=99)
    first, second = (sequence([n] * 24 * BLOCK, max_tokens=30, client=A) for n in (1, 2))
    simulation.add(first, second)
    steps(simulation, 3)
    assert steps_to_first_token(simulation, sequence([3], client=neighbour)) == 1
    assert (second.computed, simulation.scheduler.preemptions) == (0, 0)


def test_a_prompt_that_needs_the_whole_cache_is_not_passed_for_ever():
    simulation = Simulation(blocks=20, patience=30)
    simulation.add(sequence([2], max_tokens=9, client=B), large := sequence([1] * 77, max_tokens=3, client=A))
    for step in range(60):
        if step % 3 == 0:
            simulation.add(sequence([step], max_tokens=9, client=B))
        simulation.step()
        assert step >= 30 or not large.computed
    assert large.generated == 3
    simulation.finish()


@ANY_NEIGHBOUR
def test_many_choices_take_turns_at_a_share_of_each_step(neighbour):
    simulation = Simulation(blocks=999, sequences=99, step_tokens=99, stream_share=8)
    simulation.add(large := sequence([1], max_tokens=99, client=A, n=40))
    assert len(steps(simulation, 30)[-1]) == 40  # While it is alone, it has the whole step.
    steps_to_first_token(simulation, small := sequence([2], max_tokens=20, client=neighbour))
    batches = steps(simulation, 10)
    assert all(len(batch) == 9 and small in [chunk.sequence for chunk in batch] for batch in batches)
    turns = Counter(chunk.sequence for batch in batches for chunk in batch)
    assert [turns[seq] for seq in choices(large)] == [2] * 40


def test_a_long_context_counts_against_a_share_and_a_prefill_chunk():
    costs = {"stream_share": 8, "read_context": 40, "attention_context": 100}
    simulation = Simulation(blocks=999, sequences=99, step_tokens=200, beside_streams=64, **costs)
    simulation.add(sequence([2], max_tokens=99, client=B), sequence([1] * 100, max_tokens=99, client=A, n=10))
    assert len(steps(simulation, 8)[-1]) == 1 + 2  # Each of the choices costs 1 + 100 / 40.
    simulation.add(long := sequence([3] * 500, client=A))
    sizes = [chunk.end - chunk.start for batch in steps(simulation, 20) for chunk in batch if chunk.sequence is long]
    assert (sizes[:3], sizes[-2]) == ([64, 39, 31], 16)


@ANY_NEIGHBOUR
def test_a_small_prompt_does_not_wait_for_the_prefill_of_one_requests_many_prompts(neighbour):
    simulation = Simulation(blocks=999, sequences=99, step_tokens=16)
    simulation.add(*(sequence([n] * 12, client=A, group=b"one") for n in range(60)))
    steps(simulation, 4)
    assert steps_to_first_token(simulation, sequence([77] * 14, client=neighbour)) <= 6


@pytest.mark.parametrize("group", [b"one", b""], ids=["one request", "many requests"])
def test_a_client_whose_prompts_each_end_in_one_step_still_takes_turns(group):
    simulation = Simulation(blocks=999, sequences=99, step_tokens=16)
    simulation.add(*(sequence([n] * 8, max_tokens=1, client=A, group=group) for n in range(60)))
    steps(simulation, 2)
    assert steps_to_first_token(simulation, sequence([77] * 14, client=B)) == 1


def test_a_prompt_that_waits_for_its_image_does_not_take_the_oldest_requests_place_in_the_turns():
    simulation = Simulation(blocks=999, sequences=99, step_tokens=16)
    simulation.add(sequence("a", client=A))
    simulation.add(*(sequence([n] * 16, max_tokens=1, client=A, group=b"one") for n in range(30)))
    steps(simulation, 3)
    assert steps_to_first_token(simulation, sequence([77] * 14, client=A)) == 1


@ANY_NEIGHBOUR
def test_one_image_does_not_wait_for_the_embeddings_of_a_prompt_with_many(neighbour):
    simulation = Simulation(embeddings=20, spare_embeddings=10)
    small, later = (sequence(image, client=neighbour) for image in "yz")
    simulation.add(sequence(*"abcdef", client=A))
    simulation.step()
    simulation.add(small, later)
    simulation.step()
    assert (len(small.fetches), len(later.fetches)) == (1, 0)


@ANY_NEIGHBOUR
@pytest.mark.parametrize("images", [1, 6, 15], ids=["small", "past the spare budget", "past the whole budget"])
def test_a_long_pdf_whose_pages_never_come_delays_no_other_prompt(neighbour, images):
    simulation = Simulation(blocks=200, embeddings=100, spare_embeddings=50)
    pdf, other = sequence(*map(str, range(1, 31)), client=A), sequence(*"abcdefghijklmno"[:images], client=neighbour)
    simulation.add(pdf)
    simulation.step()
    assert len(simulation.fetches) == 2
    simulation.add(other)
    simulation.step()
    assert [fetch.requested for fetch in other.fetches] == [True] * images
    for fetch in other.fetches:
        fetch.arrived = fetch.span.plan.tokens
    steps(simulation, 20)
    assert (simulation.sent[other], pdf.computed) == (answer(other), 0)
    assert_all_are_answered(simulation, pdf)
    assert {fetch.place for fetch in simulation.fetches if fetch.is_page} == {0, 1}


def test_slow_pdfs_leave_room_in_the_cache_for_other_requests():
    simulation = Simulation(blocks=200, sequences=64, embeddings=400, spare_embeddings=40, awaited_pages=400)
    pdfs = [sequence(*(f"{number}{page}" for page in range(6)), client=bytes([number])) for number in range(1, 21)]
    simulation.add(*pdfs)
    steps(simulation, 3)
    assert len(simulation.scheduler.running) == 7
    assert steps_to_first_token(simulation, sequence([77] * 14, client=A)) == 1
    assert_all_are_answered(simulation, *pdfs)


def test_a_sequence_that_awaits_its_mask_holds_up_no_other():
    simulation, slow, other = Simulation(), sequence([1], max_tokens=9), sequence([2], max_tokens=9)
    simulation.add(slow, other)
    simulation.step()
    slow.awaits_mask = True
    steps(simulation, 3)
    assert (slow.generated, other.generated) == (1, 4)
    slow.awaits_mask = False
    assert_all_are_answered(simulation, slow, other)


def test_joining_and_leaving_the_queue_takes_the_same_work_however_long_it_is():
    def lines_run(waiting):
        simulation, late, count = Simulation(), sequence([1], client=B), 0
        simulation.add(*(sequence([1], client=bytes([n % 7])) for n in range(waiting)))

        def trace(*_):
            nonlocal count
            count += 1
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            simulation.scheduler.add(late)
            simulation.scheduler.remove(late)
        finally:
            sys.settrace(before)
        return count

    assert lines_run(1) == lines_run(4096)


parts = st.lists(st.sampled_from(["a", "A", "1", [1], [1, 2, 3], [1] * 11]), min_size=1, max_size=3)
requests = st.tuples(parts, st.integers(1, 12), st.sampled_from([A, A, B, b"c"]), st.sampled_from([1, 1, 3, 20]))
actions = st.lists(requests | st.sampled_from(["step"] * 6 + ["deliver"] * 3 + ["cancel"]), min_size=10, max_size=40)
limits = st.tuples(st.integers(12, 40), st.integers(1, 12), st.integers(1, 24), st.integers(1, 8), st.integers(1, 50))


@settings(max_examples=150)
@given(limits, actions, st.integers(1, 20), st.booleans())
def test_under_any_mix_of_clients_every_answer_is_right_and_ends(limits, actions, patience, ahead):
    shares = {"stream_share": 3, "read_context": 20, "attention_context": 20, "spare_embeddings": 10, "saturating": 4}
    simulation, live = Simulation(*limits, patience=patience, **shares), []
    simulation.plans_ahead = ahead
    for action in actions:
        if action == "step":
            simulation.step()
        elif action == "deliver":
            simulation.deliver(3)
        elif action == "cancel":
            for seq in choices(live.pop(len(live) // 2)) if live else ():
                simulation.scheduler.remove(seq)
        else:
            live.append(sequence(*action[0], max_tokens=action[1], client=action[2], n=action[3]))
            simulation.add(live[-1])
    assert_all_are_answered(simulation, *live)
