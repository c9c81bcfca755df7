"""The rotation that spreads an outlier over a group of inputs, so that the rest of the group keeps its precision.

The weights get the inverse rotation, which leaves the product unchanged. kernels/cpu/inputs.h rotates the inputs.
"""

import torch
from torch import Tensor

WIDTH = 64
# Arbitrary sign flips. Without them, the Hadamard transform would concentrate a constant group in one outlier.
_SIGNS = 0x9E3779B97F4A7C15
# Its product with its transpose is WIDTH times the identity.
HADAMARD = torch.tensor(
    [[(-1) ** ((i & j).bit_count() + (_SIGNS >> i & 1)) for j in range(WIDTH)] for i in range(WIDTH)],
    dtype=torch.float32,
)


def rotate(weight: Tensor) -> Tensor:
    """The float32 weight for inputs that are multiplied by HADAMARD. Its width must be a multiple of WIDTH."""
    return (weight.float().unflatten(1, (-1, WIDTH)) @ (HADAMARD / WIDTH).to(weight.device)).flatten(1)


def unrotate(weight: Tensor) -> Tensor:
    return (weight.unflatten(1, (-1, WIDTH)) @ HADAMARD.T.to(weight.device)).flatten(1)
