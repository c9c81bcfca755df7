"""The sampler for a GPU, which gives the same tokens as `sampler.py` and never makes the host wait.

Each operation covers all the rows that need it, and what varies by row is uploaded as arrays. Nothing comes back until
the step's tokens are read, so the next step can start from them while they are still on the device.
"""

import math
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
        self._reported = _reported_rows(rows)
        self.tokens = choose(logits, rows)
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


def fill_placeholders(token_ids: Tensor, sampled: Tensor) -> Tensor:
    """Replace each `~row` (see `Scheduler.advance`) with that row's token. A row that failed gives token 0."""
    return torch.where(token_ids < 0, sampled[(~token_ids).clamp_(min=0)], token_ids).clamp_(min=0)


def choose(logits: Tensor, rows: list[Row]) -> Tensor:
    """The sampled tokens, or `FAILED`. It leaves `logits` as they are."""
    if adjusted := adjusted_rows(rows):
        logits = logits.to(torch.float32, copy=True)
        adjust(logits, adjusted)
    tokens = logits.argmax(-1)
    random = [index for index, (s, _) in enumerate(rows) if s.request.sampling.temperature >= MIN_TEMPERATURE]
    if random:
        _draw_rows(logits, np.array(random), [rows[index] for index in random], tokens)
    return tokens


def _reported_rows(rows: list[Row]) -> list[list[int]]:
    """The rows that ask for log-probabilities, in batches."""
    indices = [index for index, (sequence, _) in enumerate(rows) if sequence.request.sampling.logprobs is not None]
    return [indices[first : first + _ROWS_AT_ONCE] for first in range(0, len(indices), _ROWS_AT_ONCE)]


def _draw_rows(logits: Tensor, indices: NDArray[np.int64], rows: list[Row], tokens: Tensor) -> None:
    """Inverse-CDF sampling, with one uniform number for each row. `indices` are the places of `rows` in the tensors."""
    vocabulary = logits.shape[1]
    table = np.frombuffer(b"".join([s.shared.draw_settings for s, _ in rows])).reshape(-1, 4).T
    temperature, top_k, top_p, min_p = table
    top_k = np.where((top_k > 0) & (top_k < vocabulary), top_k, math.inf)
    kinds = np.where(top_p < 1, _Truncation.NUCLEUS.value, _Truncation.NONE.value)
    kinds[top_k < vocabulary] = _Truncation.MANY.value
    kinds[top_k <= _FEW] = _Truncation.FEW.value
    order = kinds.argsort(kind="stable")
    on_host = np.array([temperature, top_k, top_p, min_p, uniforms(rows)]).take(order, 1)
    settings = upload(on_host[:, :, None], logits.device)  # [5, rows, 1]
    at = upload(indices[order], logits.device)
    temperatures = settings[0].float()
    quantiles = settings[4]

    picks, sums = [], []
    end = 0
    for kind, count in enumerate(np.bincount(kinds).tolist()):
        start, end = end, end + count
        for first in range(start, end, _ROWS_AT_ONCE):
            part = slice(first, min(first + _ROWS_AT_ONCE, end))
            probs = (logits.index_select(0, at[part]) / temperatures[part]).softmax(-1)
            if kind:
                _truncate(probs, _Truncation(kind), settings[1, part], settings[2, part], on_host[1, part].max())
            if on_host[3, part].any():
                probs *= probs >= settings[3, part].float() * probs.amax(-1, keepdim=True)
            totals = probs.cumsum(-1, dtype=torch.float64)
            sums.append(totals[:, -1:].clone())
            picks.append(torch.searchsorted(totals, quantiles[part] * sums[-1], right=True))
            del probs, totals
    drawn = torch.where(torch.cat(sums) > 0, torch.cat(picks).clamp_(max=vocabulary - 1), FAILED)  # NaN fails too.
    tokens.index_copy_(0, at, drawn.view(-1))


def _truncate(probs: Tensor, kind: _Truncation, top_k: Tensor, top_p: Tensor, largest_k: float) -> None:
    if kind is _Truncation.FEW:
        keep_few(probs, top_k, top_p, int(largest_k))
    elif kind is _Truncation.NUCLEUS:
        keep_top_p(probs, top_p)
    else:
        keep_top_k(probs, top_k)
        keep_top_p(probs, torch.where(top_p < 1, top_p * probs.sum(-1, keepdim=True, dtype=torch.float64), math.inf))
