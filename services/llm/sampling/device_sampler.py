"""The sampler for a GPU, which gives the same tokens as `sampler.py` and never makes the host wait.

Each operation covers all the rows that need it, and what varies by row is uploaded as arrays. Nothing comes back until
the step's tokens are read, so the next step can start from them while they are still on the device.
"""

import math
from array import array
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.kernels.transfer import Download, upload
from foveal.services.llm.sampling.logits import Row, adjust, adjusted_rows
from foveal.services.llm.sampling.logprobs import store_logprobs, top_logprobs
from foveal.services.llm.sampling.sampler import MIN_TEMPERATURE, uniforms
from foveal.services.llm.sampling.truncation import keep_few, keep_top_k, keep_top_p

FAILED = -1  # The token of a row whose logits are not finite.

_ROWS_AT_ONCE = 64  # Rows that are truncated or ranked at once.
_PLAIN_ROWS_AT_ONCE = 256  # A row with no top-k or top-p takes a quarter of the memory.
_FEW = 1024  # Up to this top-k, the likeliest tokens are picked out and sorted.


class _Truncation(IntEnum):
    """What a row's top-k and top-p call for. Rows are drawn in groups of one kind, so none pays for another's."""

    NONE = 0
    FEW = 1
    NUCLEUS = 2
    MANY = 3


def bytes_per_vocabulary_entry(rows: int) -> int:
    """An upper bound on the memory that sampling takes for each vocabulary entry, besides the logits."""
    return 6 * rows + 48 * min(rows, _ROWS_AT_ONCE)


@dataclass(frozen=True, slots=True)
class _Group:
    """Rows of one kind that are drawn together. Their settings are on the device, each as [rows, 1]."""

    part: slice  # Of `SamplingPlan.random`.
    rows: Tensor
    kind: _Truncation
    largest_k: float
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor | None


class SamplingPlan:
    """What some rows' settings call for. It serves for as many steps as have the same rows."""

    def __init__(self, logits: Tensor, rows: list[Row]) -> None:
        self.rows = rows
        # Most rows ask for nothing but a temperature and a truncation.
        self.special = [(i, rows[i]) for i, (s, _) in enumerate(rows) if not s.shared.plain or s.matcher is not None]
        asking = [index for index, (sequence, _) in self.special if sequence.request.sampling.logprobs is not None]
        self.reported = [asking[first : first + _ROWS_AT_ONCE] for first in range(0, len(asking), _ROWS_AT_ONCE)]
        self.random: list[Row] = []  # The rows that are not greedy, group by group.
        self.groups: list[_Group] = []
        table = np.frombuffer(b"".join([sequence.shared.draw_settings for sequence, _ in rows])).reshape(-1, 4)
        if len(random := (table[:, 0] >= MIN_TEMPERATURE).nonzero()[0]):
            self._group(logits, random, table[random].T)

    def _group(self, logits: Tensor, indices: NDArray[np.intp], table: NDArray[np.float64]) -> None:
        """`table` has the `draw_settings` of the rows at `indices`, as [4, rows]."""
        _, top_k, top_p, _ = table
        top_k[(top_k <= 0) | (top_k >= logits.shape[1])] = math.inf
        kinds = np.where(top_p < 1, _Truncation.NUCLEUS.value, _Truncation.NONE.value)
        kinds[top_k < math.inf] = _Truncation.MANY.value
        kinds[top_k <= _FEW] = _Truncation.FEW.value
        order = kinds.argsort(kind="stable")
        indices, table = indices[order], table.take(order, 1)
        self.random = [self.rows[index] for index in indices.tolist()]
        at, settings = upload(indices, logits.device), upload(table[:, :, None], logits.device)
        end = 0
        for kind, count in zip(_Truncation, np.bincount(kinds).tolist(), strict=False):
            start, end = end, end + count
            at_once = _ROWS_AT_ONCE if kind else _PLAIN_ROWS_AT_ONCE
            for first in range(start, end, at_once):
                part = slice(first, min(first + at_once, end))
                temperature, k, p, least = settings[:, part].unbind()
                min_p = least.float() if table[3, part].any() else None
                self.groups.append(_Group(part, at[part], kind, table[1, part].max(), temperature.float(), k, p, min_p))


class PendingSample:
    """A step's sampled tokens, which the device may still be computing."""

    def __init__(self, logits: Tensor, rows: list[Row] | SamplingPlan) -> None:
        self._plan = plan = rows if isinstance(rows, SamplingPlan) else SamplingPlan(logits, rows)
        self.tokens = _choose(logits, plan)
        reports = []
        for row_batch in plan.reported:
            at = upload(np.array(row_batch), logits.device)
            reports += top_logprobs(logits[at], [plan.rows[i] for i in row_batch], self.tokens[at].clamp(min=0))
        self._download = Download(self.tokens, *reports)

    def read(self) -> list[int]:
        """Wait for the tokens, and leave log-probabilities with the sequences that ask for them."""
        tokens: list[int]
        tokens, *reports = self._download.read()
        for row_batch, *report in zip(self._plan.reported, reports[::3], reports[1::3], reports[2::3], strict=True):
            store_logprobs([self._plan.rows[index] for index in row_batch], *report)
        return tokens


def next_inputs(token_ids: "array[int]", sampled: Tensor | None, device: torch.device) -> Tensor:
    """Token ids on the device, with each `~row` (see `Scheduler.advance`) replaced with that row of `sampled`.

    A row that has failed gives token 0.
    """
    ids = np.frombuffer(token_ids, np.int64)
    if sampled is None or not (count := sampled.shape[0]):
        return upload(ids, device)
    rows = np.where(ids < 0, ~ids, np.arange(count, count + len(ids)))  # The known ids go after the sampled ones.
    return torch.cat([sampled, upload(ids, device)]).index_select(0, upload(rows, device)).clamp_(min=0)


def _choose(logits: Tensor, plan: SamplingPlan) -> Tensor:
    """The sampled tokens, or `FAILED`. It leaves `logits` as they are."""
    if adjusted := adjusted_rows(plan.special):
        logits = logits.to(torch.float32, copy=True)
        adjust(logits, adjusted)
    if not plan.groups:
        return logits.argmax(-1)
    quantiles = upload(uniforms(plan.random)[:, None], logits.device)
    all_random = len(plan.random) == len(plan.rows)
    if all_random and len(plan.groups) == 1:
        return _draw(logits, plan.groups[0], quantiles)
    tokens = logits.new_empty(len(plan.rows), dtype=torch.int64) if all_random else logits.argmax(-1)
    for group in plan.groups:
        tokens.index_copy_(0, group.rows, _draw(logits.index_select(0, group.rows), group, quantiles[group.part]))
    return tokens


def _draw(logits: Tensor, group: _Group, quantiles: Tensor) -> Tensor:
    """Inverse-CDF sampling, with one uniform number for each row, among those that top-k, top-p and min-p leave."""
    vocabulary = logits.shape[1]
    probs = (logits / group.temperature).softmax(-1)
    del logits
    if group.kind is _Truncation.FEW:
        keep_few(probs, group.top_k, group.top_p, int(group.largest_k))
    elif group.kind is _Truncation.NUCLEUS:
        keep_top_p(probs, group.top_p)
    elif group.kind is _Truncation.MANY:
        keep_top_k(probs, group.top_k)
        mass = group.top_p * probs.sum(-1, keepdim=True, dtype=torch.float64)
        keep_top_p(probs, torch.where(group.top_p < 1, mass, math.inf))
    if group.min_p is not None:
        probs.masked_fill_(probs < group.min_p * probs.amax(-1, keepdim=True), 0)
    totals = probs.double().cumsum_(-1)
    total = totals[:, -1:]
    picks = torch.searchsorted(totals, quantiles * total, right=True).clamp_(max=vocabulary - 1)
    return torch.where(total > 0, picks, FAILED).view(-1)  # NaN fails too.
