"""The sampler for the CPU, in NumPy. `device_sampler.py` gives the same tokens on a GPU."""

from hashlib import sha256

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.records import Sampling
from foveal.services.llm.sampling.logits import Row, adjust, adjusted_rows
from foveal.services.llm.sampling.logprobs import store_logprobs, top_logprobs

Probs = NDArray[np.floating]

ROWS_AT_ONCE = 16  # Rows in one softmax, so that its copies of the logits stay in the CPU's cache.
MIN_TEMPERATURE = 1e-5  # A lower temperature is greedy.
# Top-k and top-p look only at the probabilities above a floor: the first of these that leaves enough tokens.
_FLOORS = (1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 0)
_MOST_SORTED = 2048  # More candidates than this are halved by partitioning, which takes linear time.
# A cumulative sum over the vocabulary is slow, so a draw picks a group of this many tokens, and then one within it.
_GROUP = 256
_LENGTH_PREFIXES = [length.to_bytes(8, "little") for length in range(64)]  # Three 64-bit numbers take fewer digits.


def sample(logits: Tensor, rows: list[Row]) -> list[int]:
    """`logits` is [rows, vocabulary], and may be overwritten."""
    samplings = [sequence.request.sampling for sequence, _ in rows]
    asking = [index for index, sampling in enumerate(samplings) if sampling.logprobs is not None]
    raw = logits[asking] if asking else None
    if adjusted := adjusted_rows(enumerate(rows)):
        logits = logits.float()
        adjust(logits, adjusted)
    random_rows = [index for index, sampling in enumerate(samplings) if sampling.temperature >= MIN_TEMPERATURE]
    tokens = _argmax(logits) if len(random_rows) < len(rows) else [0] * len(rows)
    for first in range(0, len(random_rows), ROWS_AT_ONCE):
        row_batch = random_rows[first : first + ROWS_AT_ONCE]
        temperatures = [samplings[index].temperature for index in row_batch]
        softmax = _softmax(logits if len(row_batch) == len(rows) else logits[row_batch], temperatures)
        quantiles = uniforms([rows[index] for index in row_batch]).tolist()
        for index, probs, quantile in zip(row_batch, softmax, quantiles, strict=True):
            kept = shortlist(probs, samplings[index])
            tokens[index] = _draw(probs, quantile) if kept is None else int(kept[_pick(probs[kept], quantile)[0]])
    if raw is not None:
        _report(raw, [rows[index] for index in asking], [tokens[index] for index in asking])
    return tokens


def _report(logits: Tensor, rows: list[Row], tokens: list[int]) -> None:
    chosen = torch.tensor(tokens, device=logits.device)
    for first in range(0, len(rows), ROWS_AT_ONCE):
        row_batch = slice(first, first + ROWS_AT_ONCE)
        store_logprobs(
            rows[row_batch],
            *(part.tolist() for part in top_logprobs(logits[row_batch], rows[row_batch], chosen[row_batch])),
        )


def uniforms(rows: list[Row]) -> NDArray[np.float64]:
    """A number in [0, 1) for each row.

    It depends only on the seed, the choice and the position, so an answer is the same in any batch and on any replica.
    It is the first 53 bits of their `records.digest`, which is written out here because a step needs hundreds.
    """
    keys = [s.seed_key % (len(s.token_ids) - s.prompt_length + len(drafted)) for s, drafted in rows]
    digests = b"".join([sha256(_LENGTH_PREFIXES[len(key)] + key).digest() for key in keys])
    return (np.frombuffer(digests, ">u8")[::4] >> 11) / 2**53


def _argmax(logits: Tensor) -> list[int]:
    if not logits.is_cpu:
        return logits.argmax(-1).tolist()
    # NumPy's argmax is vectorised, and PyTorch's on a CPU is not. NumPy has no bfloat16, but positive floats are in
    # the order of their bits.
    if logits.dtype is torch.bfloat16:
        bits = logits.view(torch.int16).numpy()
        tokens: list[int] = bits.argmax(-1).tolist()
        if all(bits.item(row, token) > 0 for row, token in enumerate(tokens)):
            return tokens
    return list(logits.float().numpy().argmax(-1).tolist())


def _softmax(logits: Tensor, temperatures: list[float]) -> Probs:
    logits = logits.float()
    if any(temperature != 1 for temperature in temperatures):
        logits /= torch.as_tensor(np.array(temperatures, np.float32)[:, None], device=logits.device)
    return logits.softmax(-1).numpy(force=True)


def shortlist(probs: Probs, sampling: Sampling) -> NDArray[np.intp] | None:
    """The tokens that top-k, top-p and min-p leave, applied in transformers' order. None stands for all."""
    top_k = sampling.top_k if 0 < sampling.top_k < len(probs) else 0
    if not top_k and sampling.top_p == 1:
        return (probs >= sampling.min_p * probs.max()).nonzero()[0] if sampling.min_p else None
    for floor in _FLOORS:
        tokens = (probs > floor).nonzero()[0]
        values = probs[tokens]
        if len(tokens) >= top_k if top_k else values.sum(dtype=np.float64) > sampling.top_p:
            break
    if not len(tokens):
        return tokens
    likeliest = np.partition(values, -top_k)[-top_k:] if 0 < top_k < len(values) else values
    if sampling.top_p < 1:
        count, least = _nucleus(likeliest, sampling.top_p * (likeliest.sum(dtype=np.float64) if top_k else 1))
    else:
        count, least = len(likeliest), likeliest.min()
    if sampling.min_p and (lowest := sampling.min_p * values.max()) > least:
        return tokens[values >= lowest]
    kept = values >= least
    if surplus := np.count_nonzero(kept) - count:  # Of the tokens that tie for the last place, the first stay.
        kept[(values == least).nonzero()[0][-surplus:]] = False
    return tokens[kept]


def _nucleus(probs: Probs, mass: float) -> tuple[int, np.floating]:
    """How many of the highest probabilities it takes to add up to `mass`, and the lowest of those."""
    taken = 0
    while len(probs) > _MOST_SORTED:
        middle = len(probs) // 2
        lower, upper = np.split(np.partition(probs, middle), [middle])
        if (total := float(upper.sum(dtype=np.float64))) >= mass:
            probs = upper
        else:
            probs = lower
            mass -= total
            taken += len(upper)
    descending = np.sort(probs)[::-1]
    last = min(int(descending.cumsum(dtype=np.float64).searchsorted(mass)), len(probs) - 1)
    return taken + last + 1, descending[last]


def _draw(probs: Probs, quantile: float) -> int:
    group, quantile = _pick(np.add.reduceat(probs, np.arange(0, len(probs), _GROUP)), quantile)
    return group * _GROUP + _pick(probs[group * _GROUP : (group + 1) * _GROUP], quantile)[0]


def _pick(probs: Probs, quantile: float) -> tuple[int, float]:
    """Inverse-CDF sampling: the index that `quantile` falls on, and how far into its probability, in [0, 1)."""
    totals = probs.cumsum(dtype=np.float64)
    if not (len(totals) and (total := totals.item(-1)) > 0):  # NaN fails this too.
        raise ArithmeticError("The logits are not finite")
    index = int(totals.searchsorted(quantile * total, "right"))
    below = totals.item(index - 1) if index else 0
    return index, min((quantile * total - below) / (totals.item(index) - below), 1 - 2**-53)
