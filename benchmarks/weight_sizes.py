"""The bytes that a model's weights really take, scales and padding included.

As a program, it loads the model that these arguments of `foveal` would serve, and prints its sizes as JSON.
"""

import gc
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from foveal.offline.runtime import LocalServices

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Stored:
    bytes: int = 0
    weights: int = 0

    def __add__(self, other: "Stored") -> "Stored":
        return Stored(self.bytes + other.bytes, self.weights + other.weights)

    @property
    def bits(self) -> float:
        return 8 * self.bytes / max(self.weights, 1)


@dataclass(frozen=True, slots=True)
class WeightSizes:
    """Norms and biases are left out."""

    matrices: Stored  # The decoder's layers and its LM head, which is what a decode step reads.
    table: Stored  # The token embeddings, unless they are the very tensor of the head.
    tower: Stored

    @property
    def decoder(self) -> Stored:
        return self.matrices + self.table


def of_foveal(services: "LocalServices") -> WeightSizes:
    """Counted from the packed tensors themselves, so it holds for any format."""
    from torch import Tensor

    from foveal.kernels.matrix import Matrix
    from foveal.layers.decoder import Decoder

    def size(root: object) -> int:
        return sum({tensor.data_ptr(): tensor.nbytes for tensor in _find(Tensor, root)}.values())

    def matrices(root: object) -> Stored:
        found = (Stored(size(each) - size(each.bias), each.inputs * each.outputs) for each in _find(Matrix, root))
        return sum(found, Stored())

    decoder = next(_find(Decoder, services.async_engine))
    table = Stored(size(decoder.table), decoder.vocabulary * decoder.config.hidden)
    return WeightSizes(matrices([decoder.layers, decoder.head]), table, matrices(services.encoder.tower))


def of_gguf(decoder: Path, tower: Path) -> WeightSizes:
    from gguf import GGUFReader

    def total(tensors: Iterable[Any]) -> Stored:
        return sum((Stored(int(x.n_bytes), int(x.n_elements)) for x in tensors if len(x.shape) > 1), Stored())

    tensors = {tensor.name: tensor for tensor in GGUFReader(decoder).tensors}
    table = [tensors.pop("token_embd.weight")] if "output.weight" in tensors else []
    return WeightSizes(total(tensors.values()), total(table), total(GGUFReader(tower).tensors))


def _find(kind: type[T], root: object) -> Iterator[T]:
    """The outermost objects of this kind that `root` leads to, through containers and Foveal's own objects."""
    pending, seen = [root], set[int]()
    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, kind):
            yield each
        elif isinstance(each, list | tuple | dict) or type(each).__module__.startswith("foveal."):
            pending += gc.get_referents(each)


def main() -> None:
    from foveal.checkpoint import Checkpoint
    from foveal.cli import parse_arguments
    from foveal.offline.runtime import Runtime

    _, settings = parse_arguments(sys.argv[1:])
    with closing(Runtime()) as runtime:
        runtime.start(Checkpoint.find(settings.model), settings)
        print(json.dumps(asdict(of_foveal(runtime.services()))))


if __name__ == "__main__":
    main()
