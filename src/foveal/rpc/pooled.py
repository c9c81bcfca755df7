"""A pooled result on the wire. A vector for each token can take many megabytes, so it travels in pieces."""

from collections.abc import AsyncIterable, Iterator
from dataclasses import replace

from foveal.errors import FovealError
from foveal.records import Array, GenerateResponse
from foveal.rpc import wire
from foveal.rpc.threads import off_loop_if_large
from foveal.v1 import llm_pb2

_PIECE_BYTES = 2**20  # Quick to copy on the event loop, and within the 4 MiB that a gRPC client accepts by default.
_BYTES_PER_COST = 256  # In the unit of `off_loop_if_large`.


def split(response: GenerateResponse) -> Iterator[GenerateResponse]:
    """A response as pieces of whole rows. The last has all its other fields."""
    if (whole := response.pooled) is None or len(whole.data) <= _PIECE_BYTES:
        yield response
        return
    rows, width = whole.shape
    row_bytes = len(whole.data) // rows
    step = max(_PIECE_BYTES // row_bytes, 1)
    for start in range(0, rows, step):
        end = min(start + step, rows)
        piece = Array(whole.dtype, (end - start, width), memoryview(whole.data)[start * row_bytes : end * row_bytes])
        yield replace(response if end == rows else GenerateResponse(()), pooled=piece, pooled_start=start)


async def join(messages: AsyncIterable[llm_pb2.GenerateResponse]) -> GenerateResponse:
    """The whole answer to a pooling call. If the call moves to another replica, its pieces begin again."""
    pieces: list[Array] = []
    async for message in messages:
        last = wire.to_record(message, GenerateResponse)
        if last.pooled is None:
            raise FovealError("The LLM answered with tokens, because it is too old to pool. Upgrade it.")
        if not last.pooled_start:
            pieces.clear()
        pieces.append(last.pooled)
        if last.finish_reason:
            break
    else:
        raise FovealError("The LLM's answer ended before its last vector.")
    data = await off_loop_if_large(
        sum(len(piece.data) for piece in pieces) // _BYTES_PER_COST, b"".join, [piece.data for piece in pieces]
    )
    shape = sum(piece.shape[0] for piece in pieces), pieces[0].shape[1]
    return replace(last, pooled=Array(pieces[0].dtype, shape, data), pooled_start=0)
