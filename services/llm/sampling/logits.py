"""What requests do to their logits before sampling: biases, penalties, `min_tokens`, grammars and the n-gram ban.

Both samplers use this. Each operation covers all the rows that need it, and none waits for the device.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.kernels.transfer import upload
from foveal.services.llm.sequence import Sequence

Row = tuple[Sequence, tuple[int, ...]]  # A row of logits follows a sequence's tokens, and then these drafted ones.
Indices = NDArray[np.int64]

_MAX_SPARSE_OFFSETS = 1024  # Offsets for more tokens than this stay on the device as a whole row.
_NO_TOKENS = np.empty(0, np.int64)


class Offsets:
    """Amounts to add to some tokens' logits."""

    def __init__(self, token_ids: Indices, amounts: NDArray[np.float32], logits: Tensor) -> None:
        self.token_ids = token_ids
        self.amounts = amounts
        self.dense: Tensor | None = None  # [vocabulary]
        if len(token_ids) > _MAX_SPARSE_OFFSETS:
            row = np.zeros(logits.shape[1], np.float32)
            row[token_ids] = amounts
            self.dense = upload(row, logits.device)


class Adjustments:
    """A request's settings as arrays. They are made once, for all its choices and steps."""

    def __init__(self, sequence: Sequence, logits: Tensor) -> None:
        bias = sequence.request.sampling.logit_bias
        self.bias = Offsets(np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32), logits)
        stops = np.fromiter(sequence.shared.stop_token_ids, np.int64)
        stops = stops[stops < logits.shape[1]]
        self.no_stop = Offsets(stops, np.full(len(stops), -np.inf, np.float32), logits)
        self._prompt_ids = sequence.shared.prompt_ids

    @cached_property
    def in_prompt(self) -> Indices:
        return np.unique(self._prompt_ids)


def adjusted_rows(rows: Iterable[tuple[int, Row]]) -> dict[int, Row]:
    """Of some rows, each with its index, those whose logits `adjust` would change."""
    return {
        index: (sequence, drafted)
        for index, (sequence, drafted) in rows
        if sequence.shared.penalized
        or sequence.matcher is not None
        or 0 < sequence.request.sampling.min_tokens > sequence.generated
    }


def adjust(logits: Tensor, rows: dict[int, Row]) -> None:
    """Change float32 [rows, vocabulary] logits in place. `rows` is the result of `adjusted_rows`."""
    for sequence, _ in rows.values():
        sequence.shared.adjustments = sequence.shared.adjustments or Adjustments(sequence, logits)
    _add(logits, {index: sequence.shared.adjustments.bias for index, (sequence, _) in rows.items()})
    _penalize_repetition(logits, rows)
    _penalize_frequency(logits, rows)
    _ban(logits, rows)


def _add(logits: Tensor, offsets: dict[int, Offsets]) -> None:
    """`offsets` is by row."""
    sparse: dict[int, Offsets] = {}
    rows_by_dense = defaultdict[Tensor, list[int]](list)
    for index, own in offsets.items():
        if own.dense is not None:
            rows_by_dense[own.dense].append(index)
        elif len(own.token_ids):
            sparse[index] = own
    for dense, indices in rows_by_dense.items():
        logits.index_add_(0, upload(np.array(indices), logits.device), dense.expand(len(indices), -1))
    if sparse:
        places, _ = _places(logits, {index: own.token_ids for index, own in sparse.items()})
        amounts = np.concatenate([own.amounts for own in sparse.values()])
        logits.view(-1).index_add_(0, places, upload(amounts, logits.device))


def _penalize_repetition(logits: Tensor, rows: dict[int, Row]) -> None:
    """As in transformers, this penalty covers the prompt too, and applies once however often a token came."""
    rows = {index: row for index, row in rows.items() if row[0].request.sampling.repetition_penalty != 1}
    if not rows:
        return
    seen = {index: np.append(row[0].shared.adjustments.in_prompt, _answer(row)) for index, row in rows.items()}
    places, owners = _places(logits, seen)
    table = [sequence.request.sampling.repetition_penalty for sequence, _ in rows.values()]
    penalties = upload(np.array(table, np.float32), logits.device)[owners]
    before = logits.view(-1)[places]
    logits.view(-1)[places] = torch.where(before > 0, before / penalties, before * penalties)


def _penalize_frequency(logits: Tensor, rows: dict[int, Row]) -> None:
    """OpenAI's presence and frequency penalties, which cover only the answer."""
    samplings = {index: sequence.request.sampling for index, (sequence, _) in rows.items()}
    table = {i: (s.presence_penalty, s.frequency_penalty) for i, s in samplings.items()}
    if not (rows := {index: row for index, row in rows.items() if any(table[index])}):
        return
    presence, frequency = upload(np.array([table[index] for index in rows], np.float64), logits.device).unbind(1)
    answers = {index: np.unique(_answer(row), return_counts=True) for index, row in rows.items()}
    places, owners = _places(logits, {index: token_ids for index, (token_ids, _) in answers.items()})
    counts = upload(np.concatenate([counts for _, counts in answers.values()]), logits.device)
    logits.view(-1).index_add_(0, places, (presence[owners] + frequency[owners] * counts).float(), alpha=-1)


def _ban(logits: Tensor, rows: dict[int, Row]) -> None:
    """Rule out what grammars forbid, stop tokens before `min_tokens`, and repeated n-grams.

    The n-gram ban gives way in a row that it would leave with no token.
    """
    banned: dict[int, NDArray[np.bool_]] = {}
    too_early: dict[int, Offsets] = {}
    repeats: dict[int, Offsets] = {}
    vocabulary = logits.shape[1]
    for index, (sequence, drafted) in rows.items():
        no_stop = sequence.shared.adjustments.no_stop
        early = sequence.generated + len(drafted) < sequence.request.sampling.min_tokens
        repeated = sequence.ngram_banner.banned(drafted) if sequence.ngram_banner else _NO_TOKENS
        if sequence.matcher is not None:
            ahead = sequence.lookahead  # Under a grammar, a draft comes only from this.
            state = ahead.states[len(drafted) - 1] if drafted and ahead else sequence.matcher
            banned[index] = ~state.allowed(no_stop.token_ids, early)[:vocabulary]
            if len(repeated) and np.count_nonzero(~banned[index][repeated]) < np.count_nonzero(~banned[index]):
                banned[index][repeated] = True
            continue
        if early:
            too_early[index] = no_stop
        if len(repeated) and len(np.union1d(repeated, no_stop.token_ids) if early else repeated) < vocabulary:
            repeats[index] = Offsets(repeated, np.full(len(repeated), -np.inf, np.float32), logits)
    _add(logits, too_early)
    _add(logits, repeats)
    if banned and logits.is_cpu:  # Row by row, since an operation costs less here than a mask of the whole batch.
        for index, mask in banned.items():
            logits[index].masked_fill_(torch.from_numpy(mask), -math.inf)
    elif banned:
        at = upload(np.array(list(banned)), logits.device)
        masks = upload(np.stack(list(banned.values())), logits.device)
        logits.masked_fill_(torch.zeros_like(logits, dtype=torch.bool).index_copy_(0, at, masks), -math.inf)


def _answer(row: Row) -> Indices:
    sequence, drafted = row
    return np.append(sequence.token_ids[sequence.prompt_length :], np.array(drafted, np.int64))


def _places(logits: Tensor, token_ids: dict[int, Indices]) -> tuple[Tensor, Tensor]:
    """Where some rows' tokens are in the flattened logits, and for each place, which of those rows it is in."""
    places = np.concatenate([own + index * logits.shape[1] for index, own in token_ids.items()])
    owners = np.repeat(np.arange(len(token_ids)), [len(own) for own in token_ids.values()])
    on_device = upload(np.stack([places, owners]), logits.device)
    return on_device[0], on_device[1]
