"""Tokenizing a prompt without reading each of its media's slots, which may be nearly all of its text."""

import re
from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise

from foveal.placeholders.budget import current_budget
from foveal.placeholders.windows import Tokens

_RUN = re.compile(r"([<\[][^<>\[\]]{1,40}[>\]])\1{7,}+")
_LONGEST_SEARCHED = 2**20  # Characters. The search cannot be interrupted, and a longer text may be refused sooner.
_KEPT = 3  # Copies of a run's token. The text beside the run may affect the first and the last.


def encode_repeats_once(encode: Callable[[str], Tokens], text: str, repeats_plainly: Callable[[str], bool]) -> Tokens:
    """What `encode(text)` gives. Runs of a control token are cut short for it, and their tokens are then put back."""
    pieces = []
    cuts = []  # For each run: where its second copy is in the shortened text, a copy's length, and the copies cut.
    done = kept = 0
    for run in _RUN.finditer(text, 0, _LONGEST_SEARCHED):
        if repeats_plainly(run[1]):
            size = len(run[1])
            pieces.append(text[done : run.start() + _KEPT * size])
            kept += len(pieces[-1])
            done = run.end()
            cuts.append((kept - (_KEPT - 1) * size, size, (done - run.start()) // size - _KEPT))
    if not cuts:
        return encode(text)
    current_budget().spend_tokens(sum(copies for *_, copies in cuts))
    short = encode("".join(pieces) + text[done:])

    ids: list[int] = []
    offsets: list[tuple[int, int]] = []
    done = shift = 0
    for at, size, copies in cuts:
        index = bisect_left(short.offsets, at + 1, done, key=lambda offset: offset[1])
        ids += short.ids[done:index] + short.ids[index : index + 1] * copies
        offsets += [(start + shift, end + shift) for start, end in short.offsets[done:index]]
        offsets += pairwise(range(at + shift, at + shift + (copies + 1) * size, size))
        done, shift = index, shift + copies * size
    offsets += [(start + shift, end + shift) for start, end in short.offsets[done:]]
    return Tokens((*ids, *short.ids[done:]), offsets)
