"""How many bits --quantization int4 gives each of a decoder's matrices."""

from collections.abc import Callable
from typing import Any


def int4_bits(config: dict[str, Any]) -> Callable[[str], int]:
    """From a decoder's config, to a function of a matrix's name."""
    return lambda name: 4
