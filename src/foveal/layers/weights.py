"""Reading weights by name, one at a time, so that a service holds only those that it asks for."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from foveal.checkpoint import Checkpoint, consolidated
from foveal.errors import StartupError
from foveal.kernels.quantization.weight import Weight, dense, select_rows
from foveal.kernels.reference import Kernels
from foveal.layers.gguf import gguf_sources
from foveal.layers.merging import merged_sources
from foveal.layers.quantized import with_readers
from foveal.layers.shard import Shard
from foveal.layers.source import Source
from foveal.layers.weight_cache import WeightCache
from foveal.records import digest

T = TypeVar("T")
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
# A model that was saved without its LM head has these at the top, and not under `model`.
_BODY_TENSOR = re.compile(r"(language_model\.)?(embed_tokens|layers|norm)\.|(text_model|vision_model|connector)\.")


@dataclass(frozen=True, slots=True)
class Weights:
    """A checkpoint's tensors under a prefix, and the kernels that will compute with them."""

    kernels: Kernels
    sources: dict[str, Source]  # Keyed by tensor names in transformers' layout.
    prefix: str = ""
    shard: Shard = field(default_factory=Shard)  # The tensor-parallel rank. Only the decoder is sharded.
    loaded: set[str] = field(default_factory=set)  # The full names read so far, shared with every derived view.
    # The bits that --quantization int4 gives a matrix, by its full name. A tower's matrices get 8.
    bits: Callable[[str], int] = lambda name: 8
    cache: WeightCache | None = None
    makes_logits: bool = True  # False for a model that pools, whose decoder then loads no LM head.

    @classmethod
    def of(cls, checkpoint: Checkpoint, kernels: Kernels) -> "Weights":
        config = checkpoint.declared
        checkpoint.check_quantization()
        if checkpoint.is_gguf:
            return cls(kernels, gguf_sources(checkpoint))
        if checkpoint.outline is not None:
            return _OutlineWeights.of(checkpoint, kernels)
        sources: dict[str, Source] = {}
        for path in checkpoint.weight_files:
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
            except SafetensorError as error:
                raise StartupError(f"{path} is damaged ({error}). Download it again.") from None
            for name in names:
                if checkpoint.is_consolidated:
                    head = consolidated.interleaved_head(name, config)
                    sources[consolidated.tensor_name(name, config)] = Source(path, name, head)
                else:
                    sources[name] = Source(path, name)
        weights = cls(kernels, _as_chat_model(checkpoint, with_readers(checkpoint, sources)))
        return cls(kernels, merged_sources(checkpoint, checkpoint.adapter, weights)) if checkpoint.adapter else weights

    def __truediv__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.sources

    def holding(self, tensor: str, *prefixes: str) -> "Weights":
        """The view under whichever of `prefixes` holds `tensor`, or under the first if none does.

        Versions of transformers use different prefixes, and some put `model.` before each.
        """
        candidates = [root / prefix for root in (self, self / "model") for prefix in prefixes]
        return next((candidate for candidate in candidates if tensor in candidate), candidates[0])

    def without(self, names: Iterable[str]) -> "Weights":
        """A view in which the checkpoint seems to lack these tensors."""
        hidden = {self.prefix + name for name in names}
        return replace(self, sources={name: source for name, source in self.sources.items() if name not in hidden})

    def ignore(self, names: Iterable[str]) -> None:
        """Count these tensors as read, if the checkpoint has them, so that no warning says that nothing reads them."""
        self.loaded.update(self.prefix + name for name in names if name in self)

    def hash_loaded(self) -> bytes:
        """A hash of every byte of every tensor that has been read, with its name, dtype and shape."""
        root = replace(self, prefix="")
        hashes = []
        for name in sorted(self.loaded):
            tensor = root.stored(name)
            description = f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode()
            hashes.append(digest(description, tensor.reshape(-1).view(torch.uint8).numpy().data))
        return digest(*hashes)

    def stored(self, name: str) -> Tensor:
        """A tensor on the CPU, in the checkpoint's dtype. A quantized one is dequantized to float32."""
        return dense(self.matrix(name))

    def matrix(self, name: str, index: int | None = None) -> Weight:
        """As `stored`, but a quantized matrix stays so. With `index`, only that matrix of a stack is read."""
        source = self._source(name)
        self.loaded.add(self.prefix + name)
        self.kernels.pace()  # An encoder and an LLM load at the same time.
        weight = source.reader.read(index) if source.reader else self._read(source, index)
        if source.interleaved_head:  # [heads, pairs, 2] to [heads, 2, pairs]
            rows = torch.arange(len(weight)).view(-1, source.interleaved_head // 2, 2)
            return select_rows(weight, rows.transpose(1, 2).flatten())
        return weight

    def _read(self, source: Source, index: int | None) -> Tensor:
        # Copy the tensor and close the memory map, since the pages of an open map would count as resident memory.
        with safe_open(source.path, "pt") as file:
            if index is None:
                return file.get_tensor(source.name).clone()
            return file.get_slice(source.name)[index : index + 1][0].clone()

    def is_quantized(self, name: str) -> bool:
        """Whether `matrix(name)` is a `QuantizedWeight`."""
        reader = self._source(name).reader
        return reader is not None and reader.is_quantized

    def quantize(self, name: str, weight: Weight) -> Weight:
        """Apply --quantization to a part of the matrix `name`, unless the checkpoint has quantized it."""
        return self.kernels.quantize(weight, self.bits(self.prefix + name)) if isinstance(weight, Tensor) else weight

    def cached(self, name: str, make: Callable[[], T], is_sparse: bool = False) -> T:
        """What `make` builds from these weights, from the cache on disk if there is one. See `WeightCache.get`."""
        if not self.cache:
            return make()
        return self.cache.get(f"{self.prefix}{name} {self.shard.share}", make, self.loaded, is_sparse)

    def shape(self, name: str) -> tuple[int, ...]:
        source = self._source(name)
        if source.reader:
            return source.reader.shape
        if source.entry:
            return tuple(source.entry["shape"])
        with safe_open(source.path, "pt") as file:
            return tuple(file.get_slice(source.name).get_shape())

    def _source(self, name: str) -> Source:
        if name not in self:
            raise StartupError(f"The checkpoint lacks the tensor {self.prefix + name}.")
        return self.sources[self.prefix + name]

    def __getitem__(self, name: str) -> Tensor:
        """A tensor on the kernels' device, in their dtype."""
        return self.kernels.cast(self.stored(name))


def _as_chat_model(checkpoint: Checkpoint, sources: dict[str, Source]) -> dict[str, Source]:
    """Name a pooling model's tensors as those of the chat model that it was made from, which the families know."""
    if not checkpoint.pooling:
        return sources
    unwrapped = {name.removeprefix("vlm."): source for name, source in sources.items()}
    return {f"model.{name}" if _BODY_TENSOR.match(name) else name: source for name, source in unwrapped.items()}


class _OutlineWeights(Weights):
    """Tensors on the meta device, with the dtypes and shapes of a checkpoint's outline. No file is read."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, kernels: Kernels) -> Weights:
        config = checkpoint.declared
        sources = {}
        for name, entry in checkpoint.tensors.items():
            key = consolidated.tensor_name(name, config) if checkpoint.is_consolidated else name
            sources[key] = Source(checkpoint.folder, name, entry=entry)
        sources = _as_chat_model(checkpoint, with_readers(checkpoint, sources))
        # The first expert of a layer stands for all, so the others count as read.
        return cls(kernels, sources, loaded={name for name in sources if ".experts." in name})

    def _read(self, source: Source, index: int | None) -> Tensor:
        assert source.entry
        shape = source.entry["shape"][index is not None :]
        # A loader may ask for a scalar's value, which a tensor on the meta device does not have.
        device = "cpu" if math.prod(shape) == 1 else "meta"
        return torch.ones(shape, dtype=_DTYPES.get(source.entry["dtype"], torch.float32), device=device)
