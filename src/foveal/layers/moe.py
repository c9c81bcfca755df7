"""The decoder's mixture-of-experts feed-forward block."""

from collections.abc import Callable, Iterator
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.errors import StartupError
from foveal.kernels.quantization.weight import Weight, dense, fuse, select_columns, select_rows
from foveal.kernels.reference import Matrix, Routing
from foveal.layers.batch import Batch
from foveal.layers.decoder_config import DecoderConfig
from foveal.layers.linear import Linear
from foveal.layers.mlp import GatedMLP
from foveal.layers.moe_config import MoEConfig
from foveal.layers.weights import Weights


class SparseMoE:
    """A router that chooses a few gated MLPs (experts) for each token, and the weighted sum of their outputs.

    A shared expert, which every token uses, is cut into pieces of a routed expert's width. The pieces are stacked after
    the routed experts, so that the same kernels run both kinds. In a quantized checkpoint it is a `GatedMLP` instead.
    Under tensor parallelism, each rank holds a part of every expert's width.
    """

    linears: tuple[Linear, ...] = ()  # LoRA adapters cannot target the experts or the router.

    def __init__(
        self,
        config: DecoderConfig,
        moe: MoEConfig,
        weights: Weights,
        router: str = "gate",
        shared: str | None = None,
        shared_gate: str | None = None,
        scales: str | None = None,
    ) -> None:
        """`weights` are those of the module that holds `experts`, and the other arguments are names in that module.

        `shared` is a shared expert, and `shared_gate` a projection whose sigmoid multiplies that expert's output.
        `scales` is a tensor with a factor for each routed expert's output.
        """
        kernels = self._kernels = weights.kernels
        self._shard = weights.shard
        self._activation = config.activation
        share = weights.shard.share

        # A shared expert of a quantized checkpoint often has another format than the routed ones, so it runs apart.
        is_apart = any(weights.is_quantized(name) for name in _down_projections(weights, shared))
        stacked = None if is_apart else shared
        self._shared = GatedMLP(weights, config.activation, shared) if shared and is_apart else None

        router_rows = [_checked(weights, f"{router}.weight", moe.experts, config.hidden)]
        if shared_gate:
            router_rows.append(_checked(weights, f"{shared_gate}.weight", 1, config.hidden))
        # A router is never quantized, because a small error in its logits changes which experts run.
        self._router = Linear(kernels, torch.cat([dense(rows) for rows in router_rows]), exact=True)

        pieces = -(-weights.shape(f"{stacked}.up_proj.weight")[0] // moe.width) if stacked else 0
        factors = dense(_checked(weights, scales, moe.experts)).float() if scales else torch.ones(moe.experts)
        factors = (factors * moe.scale).to(kernels.device, torch.float32)
        self._routing = Routing(factors, moe.top_k, moe.renormalize, pieces)

        def stack(projection: str, select: Callable[[Weight], Weight]) -> Matrix:
            def pack() -> Matrix:
                matrices = _routed(weights / "experts", projection, moe, config.hidden)
                if stacked:
                    matrices = chain(matrices, _shared(weights / stacked, projection, moe.width))
                selected = (weights.quantize(f"experts.{projection}", select(matrix)) for matrix in matrices)
                return kernels.pack_stack(selected, moe.experts + pieces)

            return weights.cached(f"experts.{projection}", pack)

        own = share.of(torch.arange(moe.width))
        self.gate_up = stack("gate_up_proj", lambda matrix: select_rows(matrix, torch.cat([own, own + moe.width])))
        self.down = stack("down_proj", lambda matrix: select_columns(matrix, own))

    @property
    def activation_width(self) -> int:
        per_choice = self.gate_up.outputs + self.down.inputs + self.down.outputs
        shared = self._shared.activation_width if self._shared else 0
        return self._router.matrix.outputs + self._routing.choices * per_choice + self.down.outputs + shared

    def __call__(self, x: Tensor, batch: Batch, router_input: Tensor | None = None) -> Tensor:
        """The router reads `router_input` in place of `x`, for a model that normalises the two differently."""
        kernels = self._kernels
        logits = self._router(x if router_input is None else router_input)
        ids, weights = kernels.route(logits, self._routing)
        routed = self._shard.total(kernels.experts(x, ids, weights, self.gate_up, self.down, self._activation))
        if not self._shared:
            return routed
        shared = self._shared(x, batch)
        gate = logits[:, self._routing.experts :]
        return kernels.add(routed, kernels.sigmoid_gate(shared, gate) if gate.shape[1] else shared, 1)


def _down_projections(weights: Weights, shared: str | None) -> list[str]:
    """The names of the first routed expert's and the shared expert's down projections."""
    names = "experts.down_proj", "experts.0.down_proj.weight", f"{shared}.down_proj.weight"
    return [name for name in names if name in weights]


def _routed(weights: Weights, projection: str, moe: MoEConfig, hidden: int) -> Iterator[Weight]:
    """Each routed expert's [outputs, inputs] matrix of `gate_up_proj` or `down_proj`, read one at a time.

    A checkpoint has a module for each expert, or one tensor for all of them. Qwen3-VL's tensors are transposed.
    """
    experts = range(moe.experts)
    if "gate_up_proj" not in weights:
        if projection == "down_proj":
            return (_checked(weights, f"{expert}.down_proj.weight", hidden, moe.width) for expert in experts)
        return (_gate_and_up(weights, expert, moe.width, hidden) for expert in experts)
    # Both tensors decide the layout together, because one of them may be square.
    shapes = weights.shape("gate_up_proj"), weights.shape("down_proj")
    expected = (moe.experts, 2 * moe.width, hidden), (moe.experts, hidden, moe.width)
    if shapes == expected:
        return (weights.matrix(projection, expert) for expert in experts)
    if shapes == tuple((count, inputs, outputs) for count, outputs, inputs in expected):
        return (dense(weights.matrix(projection, expert)).T.contiguous() for expert in experts)
    raise StartupError(
        f"The checkpoint's {weights.prefix}gate_up_proj and down_proj have the shapes {shapes[0]} and {shapes[1]}, "
        f"and its config needs {expected[0]} and {expected[1]}."
    )


def _gate_and_up(weights: Weights, expert: int, width: int, hidden: int) -> Weight:
    fused = fuse([_checked(weights, f"{expert}.{half}_proj.weight", width, hidden) for half in ("gate", "up")])
    if len(fused) > 1:
        raise StartupError(f"The checkpoint quantizes {weights.prefix}{expert}'s gate_proj and up_proj differently.")
    return fused[0]


def _shared(weights: Weights, projection: str, width: int) -> Iterator[Tensor]:
    """A shared expert's matrix of `gate_up_proj` or `down_proj`, in pieces of `width`. Zeros fill the last piece."""

    def pieces(matrix: Tensor) -> tuple[Tensor, ...]:
        return F.pad(matrix, (0, 0, 0, -len(matrix) % width)).split(width)

    if projection == "down_proj":
        return (piece.T.contiguous() for piece in pieces(weights.stored("down_proj.weight").T))
    gates, ups = (pieces(weights.stored(f"{half}_proj.weight")) for half in ("gate", "up"))
    return (torch.cat(pair) for pair in zip(gates, ups, strict=True))


def _checked(weights: Weights, name: str, *shape: int) -> Weight:
    """A stored tensor, which must have the shape that the config gives it. The kernels index by the config's sizes."""
    tensor = weights.matrix(name)
    if tensor.shape != shape:
        raise StartupError(
            f"The checkpoint's {weights.prefix}{name} has the shape {tuple(tensor.shape)}, "
            f"and its config needs {shape}."
        )
    return tensor
