"""A table of token embeddings. A step reads only a few of its rows, so it is not packed for products."""

from torch import Tensor

from foveal.kernels.quantization.compact import CompactWeight
from foveal.kernels.reference import Kernels
from foveal.layers.weights import Weights

Table = Tensor | CompactWeight


def load_table(weights: Weights, name: str) -> Table:
    def read() -> Table:
        table = weights.matrix(name)
        if weights.kernels.quantization == "int4":
            table = weights.quantize(name, table)
        device = weights.kernels.device
        return table.to(device) if isinstance(table, Tensor) else CompactWeight.of(table, device)

    return weights.cached(f"{name} table", read, is_sparse=True)


def look_up(kernels: Kernels, table: Table, token_ids: Tensor) -> Tensor:
    if isinstance(table, Tensor):
        return kernels.cast(table.index_select(0, token_ids))
    return table.dequantize(kernels.dtype, token_ids)
