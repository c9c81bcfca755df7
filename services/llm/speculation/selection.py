"""Choosing how many of each sequence's guesses a step computes."""

import math
from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from typing import Protocol

LONGEST_DRAFT = 11


class Guesses(Protocol):
    """What may follow a sequence's last token."""

    def guess(self, ahead: int) -> int | None:
        """The token `ahead` places after the next."""

    def acceptance(self, ahead: int) -> float:
        """The estimated probability that this token is accepted, if the `ahead` tokens before it are."""


class Proposer(Guesses, Protocol):
    def follow(self, token_ids: Sequence[int]) -> None:
        """Catch up with the sequence, whose tokens must all be known."""


def likely_guesses(proposer: Guesses, most: int, least: float) -> list[tuple[int, float]]:
    """Its guesses and their acceptance, for as long as all are accepted with a probability above `least`."""
    guesses: list[tuple[int, float]] = []
    probability = 1.0
    for ahead in range(most):
        probability *= (acceptance := proposer.acceptance(ahead))
        if probability <= least or (token := proposer.guess(ahead)) is None:
            break
        guesses.append((token, acceptance))
    return guesses


def choose_drafts(
    proposers: Sequence[tuple[Guesses, int]],
    rows: int,
    overhead: int,
    budget: int,
    *,
    reads: float = 0,
    late_row_cost: float = 1,
    slowdown: float = 1,
) -> list[list[int]]:
    """A draft for each (proposer, longest draft) pair, with at most `budget` tokens in all.

    A step costs `overhead` for the weights and `reads` for the KV cache. Its first `overhead` rows cost 1 each, and the
    others `late_row_cost`. Draft tokens join its `rows`, likeliest first, for as long as they raise its expected tokens
    per unit of cost. So a busy step takes only the surest.

    If any draft at all makes the step `slowdown` times as long, there are none unless the rows' geometric mean speed
    rises. A few streams that would gain much then cannot slow all the others.
    """
    drafts: list[list[int]] = [[] for _ in proposers]
    gains = [0.0] * len(proposers)  # The tokens that each draft is expected to add.
    offers = [(-proposer.acceptance(0), index) for index, (proposer, _) in enumerate(proposers)]
    heapify(offers)
    expected = float(rows)
    cost = overhead + reads + min(rows, overhead) + late_row_cost * max(rows - overhead, 0)
    size = rows
    while offers and size < rows + budget:
        row_cost = 1 if size < overhead else late_row_cost
        if (acceptance := -offers[0][0]) / row_cost <= expected / cost:
            break
        index = heappop(offers)[1]
        proposer, room = proposers[index]
        draft = drafts[index]
        if len(draft) < min(room, LONGEST_DRAFT) and (token := proposer.guess(len(draft))) is not None:
            draft.append(token)
            gains[index] += acceptance
            expected += acceptance
            cost += row_cost
            size += 1
            heappush(offers, (-acceptance * proposer.acceptance(len(draft)), index))
    if sum(map(math.log1p, gains)) < rows * math.log(slowdown):
        return [[] for _ in proposers]
    return drafts
