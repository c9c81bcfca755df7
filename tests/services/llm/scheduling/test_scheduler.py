"""The scheduler, driving a stand-in model whose every token depends on all that its KV blocks hold."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.services.llm.sizing import _DRAFT_SLOWDOWN
from support.scheduling import BLOCK, SLOT, Simulation, answer, sequence

parts = st.lists(st.sampled_from(["a", "b", "A", [1], [1, 2, 3], [SLOT] * 5, [1] * 8]), min_size=1, max_size=3)
requests = st.tuples(parts, st.integers(1, 12), st.sampled_from([b"", b"", b"other"]), st.sampled_from([(), (), (3,)]))
actions = st.lists(requests | st.sampled_from(["step"] * 6 + ["deliver"] * 3 + ["cancel"]), min_size=15, max_size=70)
limits = st.tuples(st.integers(12, 24), st.integers(1, 6), st.integers(1, 24), st.integers(1, 8), st.integers(1, 50))


@pytest.mark.parametrize(("drafts", "ahead"), [(0, False), (8, False), (0, True)])
@settings(max_examples=400)
@given(limits, actions)
def test_every_sequence_reads_only_its_own_context_and_finishes_and_no_block_leaks(drafts, ahead, limits, actions):
    simulation, live = Simulation(*limits, drafts, item_lead_tokens=3 * ahead), []
    simulation.plans_ahead = ahead
    for action in actions:
        if action == "step":
            simulation.step()
        elif action == "deliver":
            simulation.deliver(3)
        elif action == "cancel":
            if live:
                simulation.scheduler.remove(live.pop(len(live) // 2))
        else:
            live.append(sequence(*action[0], max_tokens=action[1], scope=action[2], stops=action[3]))
            simulation.add(live[-1])
    simulation.finish()
    assert [simulation.sent[seq] for seq in live] == [answer(seq) for seq in live]
    assert all(seq.cached_tokens < seq.prompt_length for seq in live)


def test_an_item_that_the_cache_covers_is_not_fetched():
    simulation, again = Simulation(), sequence("a", [1], [3, 3])
    simulation.add(sequence("a", [1], [2, 2]))
    simulation.finish()
    simulation.add(again)
    simulation.finish()
    assert (len(simulation.fetches), again.cached_tokens) == (1, 12)


@pytest.mark.parametrize("windows", [(0,), (0, 5)])
@pytest.mark.parametrize("before", range(4))
def test_a_hit_ends_where_an_item_does_so_another_question_fetches_nothing(before, windows):
    simulation = Simulation(windows=windows)
    for last in (1, 2, 3):
        simulation.add(seq := sequence([5] * before, "A", [last, 1]))
        simulation.finish()
        assert (seq.cached_tokens, simulation.sent[seq]) == (before + 11 if last > 1 else 0, answer(seq))
    assert len(simulation.fetches) == 1


def test_only_the_uncovered_end_of_an_item_is_fetched():
    simulation = Simulation()
    for _ in range(2):
        simulation.add(sequence("a"))  # The last token is always computed, and here it is the item's.
        simulation.finish()
    assert [fetch.start for fetch in simulation.fetches] == [0, 7]


def test_a_cache_hit_stops_short_of_a_bidirectional_run_that_it_would_cut():
    simulation, hits = Simulation(), []
    for tail in ([1, 1, 1, 1], [], [1, 1, 1, 1, 2]):  # The runs are 6 to 11 and 12 to 17.
        simulation.add(seq := sequence([3] * 6, "A", tail))
        simulation.finish()
        hits.append(seq.cached_tokens)
    assert hits == [0, 12, 20]


def test_a_bidirectional_run_waits_for_all_its_embeddings_and_may_pass_the_budget_alone():
    simulation, first, second = Simulation(step_tokens=3), sequence([1], "A"), sequence([2], "A")
    simulation.add(first, second)
    simulation.step()
    simulation.deliver(4)
    assert not simulation.step()
    simulation.deliver(1)
    assert [(chunk.start, chunk.end) for chunk in simulation.step()] == [(1, 6)]


def test_steps_are_planned_ahead_through_arrivals_and_chunks_of_prompts():
    simulation = Simulation()
    simulation.plans_ahead = True
    simulation.add(sequence([1], max_tokens=50), sequence([2], max_tokens=5), sequence("a"))
    assert all(simulation.step() and simulation.ahead[0] for _ in range(10))
    simulation.add(late := sequence([3] * 18))
    assert all(simulation.step() and simulation.ahead[0] for _ in range(4))
    assert late.generated == 1


def test_a_sequence_gives_up_its_place_as_soon_as_its_last_step_is_queued():
    simulation, first, second = Simulation(sequences=1), sequence([1], max_tokens=2), sequence([2], max_tokens=2)
    simulation.plans_ahead = True
    simulation.add(first, second)
    for expected in (first, first, second):
        assert [chunk.sequence for chunk in simulation.step()] == [expected]
        assert simulation.ahead[0]


def test_another_image_or_scope_shares_nothing():
    simulation = Simulation()
    for seq in (sequence("a", [1] * 5), sequence("b", [1] * 5), sequence("a", [1] * 5, scope=b"other")):
        simulation.add(seq)
        simulation.finish()
        assert seq.cached_tokens == 0


def test_streams_go_on_while_an_image_is_encoded_and_its_prefill_overlaps():
    simulation, stream, image = Simulation(), sequence([1], max_tokens=50), sequence([2, 2], "a", [1])
    simulation.add(image, stream)
    for _ in range(10):
        simulation.step()
    assert (stream.generated, image.computed) == (10, 2)
    simulation.deliver(5)
    simulation.step()
    assert image.computed == 8


def test_a_long_prompt_takes_small_chunks_beside_a_stream():
    simulation, stream = Simulation(step_tokens=32, beside_streams=6), sequence([1], max_tokens=50)
    simulation.add(stream)
    simulation.step()
    simulation.add(sequence([2] * 60))
    assert [chunk.end - chunk.start for chunk in simulation.step()] == [1, 6]


@pytest.mark.parametrize(("lead", "waits"), [(2, True), (6, False)])
def test_a_few_tokens_before_an_item_go_in_one_step_with_its_embeddings(lead, waits):
    simulation = Simulation(step_tokens=32, item_lead_tokens=4)
    simulation.add(seq := sequence([1] * lead, "a", [2]))
    assert bool(simulation.step()) != waits
    simulation.deliver(10)
    (chunk,) = simulation.step()
    assert (chunk.start == 0, chunk.end) == (waits, seq.prompt_length)


def test_chunks_are_smaller_still_while_embeddings_are_awaited():
    simulation = Simulation(step_tokens=32, beside_streams=6)
    simulation.scheduler.limits = replace(simulation.scheduler.limits, prefill_beside_items=4)
    simulation.add(sequence([1], max_tokens=50))
    simulation.step()
    simulation.add(sequence([2] * 5, "a", [3] * 20))
    sizes = []
    for arriving in (9, 0, 1, 0):
        _, chunk = simulation.step()
        sizes.append(chunk.end - chunk.start)
        simulation.deliver(arriving)
    assert sizes == [4, 4, 4, 6]


@pytest.mark.parametrize(("saturating", "preempts"), [(0, True), (2, False)])
def test_a_saturated_engine_admits_only_what_has_room_to_grow(saturating, preempts):
    simulation = Simulation(blocks=12)
    simulation.scheduler.limits = replace(simulation.scheduler.limits, saturating=saturating)
    sequences = [sequence([n], max_tokens=4 * BLOCK - 1) for n in range(8)]
    simulation.add(*sequences)
    simulation.finish()
    assert [simulation.sent[seq] for seq in sequences] == [answer(seq) for seq in sequences]
    assert max(map(len, simulation.batches)) == (8 if preempts else 3)
    assert bool(simulation.scheduler.preemptions) == preempts


def test_text_passes_images_that_wait_for_the_encoder():
    simulation, text = Simulation(embeddings=10), sequence([1, 2])
    simulation.add(sequence("a"), sequence("b"), text)
    simulation.step()
    assert (text.generated, len(simulation.fetches)) == (1, 1)


def test_a_prefix_that_arrives_many_times_at_once_is_computed_once():
    simulation = Simulation(step_tokens=100, beside_streams=100)
    simulation.add(*(sequence([1] * 20, [last], max_tokens=1) for last in range(4)))
    simulation.finish()
    assert sum(chunk.end - chunk.start for batch in simulation.batches for chunk in batch) == 20 + 4


def test_the_youngest_is_preempted_and_recomputed():
    simulation, old, young = Simulation(blocks=6), sequence([1] * 4, max_tokens=16), sequence([2] * 4, max_tokens=16)
    simulation.add(old, young)
    simulation.finish()
    assert (old.preempted, young.preempted, young.generated, young.cached_tokens) == (False, True, 16, 0)


def test_a_waiting_sequence_is_not_looked_at_again_while_streams_only_go_on(monkeypatch):
    simulation, looks = Simulation(blocks=12), []
    simulation.add(sequence([1] * 8, max_tokens=30), sequence([2] * 44))
    simulation.step()
    simulation.step()
    monkeypatch.setattr(simulation.scheduler.pool, "find", looks.append)
    assert all(simulation.step() for _ in range(20))
    assert not looks


def test_a_block_that_a_wrong_draft_filled_is_not_published():
    simulation, first = Simulation(drafts=8), sequence([1, 2, 3] * 4, max_tokens=40)
    simulation.add(first)
    simulation.finish()
    assert 0 < simulation.scheduler.tokens_accepted < simulation.scheduler.tokens_drafted
    assert len(simulation.batches) - 1 == 40 - simulation.scheduler.tokens_accepted
    drafted = [[*first.token_ids[: c.end], *c.draft, 0] for batch in simulation.batches for c in batch if c.draft]
    for tokens in (*drafted, list(first.token_ids)):  # A step checks what each finds in the blocks that it reuses.
        simulation.add(again := sequence(tokens, max_tokens=1))
        simulation.finish()
    assert again.cached_tokens == 48


def test_a_draft_is_cut_to_the_blocks_that_are_left_and_preempts_no_one():
    def first_draft(blocks):
        simulation, other = Simulation(blocks, step_tokens=32, drafts=8), sequence("a")
        simulation.add(sequence([2, 3, 1] * 4 + [2], max_tokens=12), other)
        simulation.scheduler.schedule()
        simulation.deliver(9)  # It fills three blocks, and then waits for its last embedding.
        simulation.step()
        draft = simulation.step()[0].draft
        assert (len(other.blocks), simulation.scheduler.preemptions) == (3, 0)
        return draft

    assert [len(first_draft(blocks)) for blocks in (7, 8, 20)] == [2, 6, 8]


def test_clients_take_turns_in_the_queue():
    simulation = Simulation()
    for client in b"aaaabbc":
        seq = sequence([1, 2])
        seq.request = replace(seq.request, client=bytes([client]))
        simulation.add(seq)
    assert b"".join(seq.request.client for seq in simulation.scheduler.waiting) == b"abcabaa"


@pytest.mark.parametrize(("client", "long_prompts", "length"), [(b"", 1, 600), (b"other", 1, 600), (b"other", 20, 31)])
def test_a_prompt_does_not_wait_for_all_the_prefill_before_it(client, long_prompts, length):
    simulation, late = Simulation(blocks=400, sequences=30, step_tokens=30, beside_streams=30), sequence([3] * 60)
    late.request = replace(late.request, client=client)
    simulation.add(*(sequence([1] * length, scope=bytes(index), max_tokens=1) for index in range(long_prompts)))
    simulation.step()
    simulation.add(late)
    for _ in range(5):
        simulation.step()
    assert late.generated


@pytest.mark.parametrize(("others", "acceptance", "drafts"), [(0, 0.66, True), (0, 0.4, False), (3, 0.99, False)])
def test_where_a_draft_slows_a_step_it_must_pay_for_every_stream(others, acceptance, drafts):
    """An acceptance of 0.66 gives 2.9 tokens a step."""
    simulation = Simulation(step_tokens=64, beside_streams=64, drafts=64, overhead=64)
    scheduler = simulation.scheduler
    scheduler.limits = replace(scheduler.limits, ngram_drafts=False, draft_slowdown=_DRAFT_SLOWDOWN)
    simulation.add(first := sequence([1, 2], max_tokens=20), *(sequence([5], max_tokens=20) for _ in range(others)))
    first.proposer = SimpleNamespace(follow=lambda _: None, guess=lambda _: 1, acceptance=lambda _: acceptance)
    simulation.step()
    assert any(chunk.draft for chunk in simulation.step()) == drafts
