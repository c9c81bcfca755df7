"""The head that turns hidden states into vectors or scores, for an embedding model or a reranker."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.errors import InvalidRequest
from foveal.kernels.transfer import Download
from foveal.layers.pooler import Pooler
from foveal.records import Array, PoolingParams
from foveal.services.llm.scheduling.batch import Chunk, ScheduledBatch
from foveal.services.llm.sequence import Sequence

Rows = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class _Piece:
    """The rows that a chunk adds to its sequence's result."""

    chunk: Chunk
    target: Rows  # Where they go, in `result`.
    result: Rows


class _Vectors(Download):
    def rows(self) -> Rows:
        """As `read`, but with no Python object for each number."""
        if self._done:
            self._done.synchronize()
        return self._tensors[0].numpy()


class PendingPooling:
    """A step's vectors, which the device may still be computing."""

    def __init__(self, groups: list[tuple[Tensor, list[_Piece]]]) -> None:
        """Each tensor has the rows of its pieces, in order."""
        self._groups = [(_Vectors(vectors), pieces) for vectors, pieces in groups]

    def results(self) -> dict[Sequence, Array | None]:
        """Wait for the result of each sequence that ends in this step. One whose rows are not finite gets None."""
        results: dict[Sequence, Array | None] = {}
        for download, pieces in self._groups:
            vectors = download.rows()
            for piece in pieces:
                rows, vectors = vectors[: len(piece.target)], vectors[len(piece.target) :]
                piece.target[:] = rows
                if not np.isfinite(rows).all():
                    results[piece.chunk.sequence] = None
                elif piece.chunk.samples:
                    results[piece.chunk.sequence] = _as_array(piece.result)
        return results


class PoolingHead:
    """What a prompt's earlier chunks gave is kept by position, so that a step may run again after a failure."""

    def __init__(self, pooler: Pooler) -> None:
        self._pooler = pooler
        self._pooling = pooler.pooling

    def check(self, params: PoolingParams) -> None:
        if params.dimensions not in (None, self._pooling.width) and params.dimensions not in self._pooling.sizes:
            message = f"dimensions is {params.dimensions}, but {self._pooling.describe_sizes()}"
            raise InvalidRequest(message, "dimensions")

    def needs_every_state(self, params: PoolingParams) -> bool:
        return params.every_token or self._pooling.position != "last"

    @torch.inference_mode()
    def start(self, hidden: Tensor, batch: ScheduledBatch) -> PendingPooling:
        """Queue the work on the device. `hidden` is what `ModelRunner.run` returned for `batch`."""
        chunks = [chunk for chunk in batch.chunks if chunk.outputs]
        alike = defaultdict[tuple[int, bool | None], list[tuple[Tensor, _Piece]]](list)
        states = self._pooler.states(hidden).split_with_sizes([chunk.outputs for chunk in chunks]) if chunks else ()
        for chunk, rows in zip(chunks, states, strict=True):
            params = chunk.sequence.request.pooling
            assert params
            width = params.dimensions or self._pooling.dimensions or self._pooling.width
            if params.every_token or self._pooling.position == "all":
                alike[width, params.use_activation].append((rows, _piece_of_tokens(chunk, width)))
                continue
            pooled = rows if self._pooling.position == "last" else self._so_far(chunk, rows)
            if chunk.samples:
                result = np.empty((1, width), np.float32)
                alike[width, params.use_activation].append((pooled, _Piece(chunk, result, result)))
        return PendingPooling(
            [
                (self._pooler(torch.cat([rows for rows, _ in group]), *options), [piece for _, piece in group])
                for options, group in alike.items()
            ]
        )

    def _so_far(self, chunk: Chunk, rows: Tensor) -> Tensor:
        """The first token's state, or the share of the mean that comes from the tokens up to the chunk's end."""
        sequence = chunk.sequence
        before: Tensor | None = sequence.gathered[chunk.start] if chunk.start else None
        if self._pooling.position == "first":
            after = rows[:1].clone() if before is None else before
        else:
            share = rows.sum(0, keepdim=True) / sequence.prompt_length
            after = share if before is None else before + share
        sequence.gathered = {chunk.start: before, chunk.end: after}
        return after


def _piece_of_tokens(chunk: Chunk, width: int) -> _Piece:
    """A vector for each token is gathered on the host, chunk by chunk, so the device holds only one step's."""
    sequence = chunk.sequence
    if not chunk.start:
        sequence.gathered = np.empty((sequence.prompt_length, width), np.float32)
    return _Piece(chunk, sequence.gathered[chunk.start : chunk.end], sequence.gathered)


def _as_array(result: Rows) -> Array:
    """Several rows are not copied, since that would hold the GIL for long."""
    data = result.tobytes() if len(result) == 1 else result.reshape(-1).view(np.uint8).data
    return Array("float32", result.shape, data)
