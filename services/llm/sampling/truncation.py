"""Top-k and top-p on a device, with no sort of the vocabulary and no wait for a value.

Each function zeroes, in place, what its rule leaves out of float32 [rows, vocabulary] probabilities. Settings are
float64 [rows, 1]. Of the tokens that tie for the last place, the first stay.
"""

import torch
from torch import Tensor

_BITS = 30  # A float32 from 0 to 1 has no higher bit set, and such floats are in the order of their bits.


def keep_few(probs: Tensor, top_k: Tensor, top_p: Tensor, most: int) -> None:
    """Top-k, and then top-p among what that leaves. Only the `most` highest are sorted, so no k may be larger."""
    descending = probs.topk(most).values
    last = top_k.long() - 1
    totals = descending.cumsum(-1, dtype=torch.float64)
    last = torch.where(top_p < 1, torch.searchsorted(totals, top_p * totals.gather(1, last)).minimum(last), last)
    least = descending.gather(1, last)
    _keep(probs, least, last + 1 - (descending > least).sum(-1, keepdim=True))


def keep_top_k(probs: Tensor, top_k: Tensor) -> None:
    """For a k of any size."""
    _keep(probs, *_select(probs, probs.new_ones((), dtype=torch.float64).expand_as(probs), top_k))


def keep_top_p(probs: Tensor, mass: Tensor) -> None:
    """The fewest tokens that add up to `mass`, and at least one. An infinite mass keeps all."""
    least, rest = _select(probs, probs.double(), mass.clamp(min=torch.finfo(torch.float64).tiny))
    _keep(probs, least, (rest / least).ceil_())


def _select(probs: Tensor, weights: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Going down from the highest probability: the one at which `weights` add up to `target`, and what the higher
    ones leave of `target`.

    This is radix selection. A histogram of the weights by the probabilities' highest bits gives those bits of the
    answer, and then one of the tokens that share them gives the next bits. The probabilities in a bin have nearly the
    same exponent, so their float64 sum is exact, whatever the order of the device's atomic additions.
    """
    rows, vocabulary = probs.shape
    width = 15 if vocabulary > 2**15 else 10  # A histogram is no larger than a row, unless that is tiny.
    top = 2**width - 1
    keys = ~probs.view(torch.int32)  # The highest probability has the lowest key.
    found = keys.new_zeros(rows, 1, dtype=torch.int64)
    for shift in range(_BITS - width, -1, -width):
        digits = (keys >> shift).bitwise_and_(top).long()
        # Column i + 1 has the weight of the digits up to i, so column i has that of the digits before i.
        totals = weights.new_zeros(rows, top + 2)
        totals[:, 1:].scatter_add_(1, digits, weights)
        digit = (torch.searchsorted(totals.cumsum_(-1), target) - 1).clamp_(0, top)
        target = target - totals.gather(1, digit)
        found |= digit << shift
        if shift:
            weights = weights * (digits == digit)
        del digits, totals
    return (found ^ (2**_BITS - 1)).int().view(torch.float32), target


def _keep(probs: Tensor, least: Tensor, ties: Tensor) -> None:
    """Keep what is above `least`, and the first `ties` tokens that equal it."""
    tied = probs == least
    too_late = tied.cumsum(-1, dtype=torch.int32) > ties.clamp(max=probs.shape[1]).int()
    probs.masked_fill_(too_late.logical_and_(tied).logical_or_(probs < least), 0)
