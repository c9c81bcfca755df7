"""The sampler for a GPU, which gives the same tokens as `sampler.py` and never makes the host wait.

Each operation covers all the rows that need it, and what varies by row is uploaded as arrays. Nothing comes back until
the step's tokens are read, so the next step can start from them while they are still on the device.
"""

import math
from array import array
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

Floats = NDArray[np.float64]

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


class PendingSample:
    """A step's sampled tokens, which the device may still be computing."""

    def __init__(self, logits: Tensor, rows: list[Row]) -> None:
        self._rows = rows
        # Most rows ask for nothing but a temperature and a truncation, so one pass finds the others.
        special = {
            index: rows[index] for index, (s, _) in enumerate(rows) if not s.shared.plain or s.matcher is not None
        }
        self._reported = _reported_rows(special)
        self.tokens = _choose(logits, rows, adjusted_rows(special.items()))
        reports = []
        for row_batch in self._reported:
            at = upload(np.array(row_batch), logits.device)
            reports += top_logprobs(logits[at], [rows[index] for index in row_batch], self.tokens[at].clamp(min=0))
        self._download = Download(self.tokens, *reports)

    def read(self) -> list[int]:
        """Wait for the tokens, and leave log-probabilities with the sequences that ask for them."""
        tokens: list[int]
        tokens, *reports = self._download.read()
        for row_batch, *report in zip(self._reported, reports[::3], reports[1::3], reports[2::3], strict=True):
            store_logprobs([self._rows[index] for index in row_batch], *report)
        return tokens


def next_inputs(token_ids: "array[int]", sampled: Tensor | None, device: torch.device) -> Tensor:
    """Token ids on the device, with each `~row` (see `Scheduler.advance`) replaced with that row of `sampled`.

    A row that has failed gives token 0.
    """
    ids = np.frombuffer(token_ids, np.int64)
    if sampled is None or not len(sampled):
        return upload(ids, device)
    rows = ~ids
    if rows.min() < 0:  # The ids that are known go after the sampled ones.
        rows = np.where(rows < 0, np.arange(len(sampled), len(sampled) + len(ids)), rows)
        sampled = torch.cat([sampled, upload(ids, device)])
    return sampled.index_select(0, upload(rows, device)).clamp_(min=0)


def _choose(logits: Tensor, rows: list[Row], adjusted: dict[int, Row]) -> Tensor:
    """The sampled tokens, or `FAILED`. It leaves `logits` as they are."""
    if adjusted:
        logits = logits.to(torch.float32, copy=True)
        adjust(logits, adjusted)
    table = np.frombuffer(b"".join([s.shared.draw_settings for s, _ in rows])).reshape(-1, 4).T
    (random,) = (table[0] >= MIN_TEMPERATURE).nonzero()
    tokens = logits.argmax(-1) if len(random) < len(rows) else logits.new_empty(len(rows), dtype=torch.int64)
    if len(random):
        _draw(logits, random, table[:, random], uniforms([rows[index] for index in random.tolist()]), tokens)
    return tokens


def _reported_rows(rows: dict[int, Row]) -> list[list[int]]:
    """The rows that ask for log-probabilities, in batches."""
    indices = [index for index, (sequence, _) in rows.items() if sequence.request.sampling.logprobs is not None]
    return [indices[first : first + _ROWS_AT_ONCE] for first in range(0, len(indices), _ROWS_AT_ONCE)]


def _draw(logits: Tensor, rows: NDArray[np.intp], table: Floats, quantiles: Floats, tokens: Tensor) -> None:
    """Inverse-CDF sampling of some rows' `tokens`. `table` is their `draw_settings`, as [4, rows]."""
    vocabulary = logits.shape[1]
    temperature, top_k, top_p, min_p = table
    top_k = np.where((top_k > 0) & (top_k < vocabulary), top_k, math.inf)
    kinds = np.where(top_p < 1, _Truncation.NUCLEUS.value, _Truncation.NONE.value)
    kinds[top_k < vocabulary] = _Truncation.MANY.value
    kinds[top_k <= _FEW] = _Truncation.FEW.value
    order = kinds.argsort(kind="stable")
    on_host = np.array([temperature, top_k, top_p, min_p, quantiles]).take(order, 1)
    settings = upload(on_host[:, :, None], logits.device)  # [5, rows, 1]
    at = upload(rows[order], logits.device)

    end = 0
    for kind, count in enumerate(np.bincount(kinds).tolist()):
        start, end = end, end + count
        at_once = _ROWS_AT_ONCE if kind else _PLAIN_ROWS_AT_ONCE
        for first in range(start, end, at_once):
            part = slice(first, min(first + at_once, end))
            own = at[part]
            tokens.index_copy_(0, own, _draw_alike(logits, own, _Truncation(kind), settings[:, part], on_host[:, part]))


def _draw_alike(logits: Tensor, rows: Tensor, kind: _Truncation, settings: Tensor, on_host: Floats) -> Tensor:
    """The tokens of some rows of one kind. `on_host` is a copy of `settings`."""
    temperature, top_k, top_p, min_p, quantile = settings.unbind()
    probs = (logits.index_select(0, rows) / temperature.float()).softmax(-1)
    if kind:
        _truncate(probs, kind, top_k, top_p, on_host[1].max())
    if on_host[3].any():
        probs.masked_fill_(probs < min_p.float() * probs.amax(-1, keepdim=True), 0)
    totals = probs.double().cumsum_(-1)
    total = totals[:, -1:]
    picks = torch.searchsorted(totals, quantile * total, right=True).clamp_(max=logits.shape[1] - 1)
    return torch.where(total > 0, picks, FAILED).view(-1)  # NaN fails too.


def _truncate(probs: Tensor, kind: _Truncation, top_k: Tensor, top_p: Tensor, largest_k: float) -> None:
    if kind is _Truncation.FEW:
        keep_few(probs, top_k, top_p, int(largest_k))
    elif kind is _Truncation.NUCLEUS:
        keep_top_p(probs, top_p)
    else:
        keep_top_k(probs, top_k)
        keep_top_p(probs, torch.where(top_p < 1, top_p * probs.sum(-1, keepdim=True, dtype=torch.float64), math.inf))
