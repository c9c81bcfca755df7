"""A large pooled result travels in pieces, which a client joins again."""

import grpc
import numpy as np
import pytest

from foveal.errors import FovealError
from foveal.records import Array, FinishReason, GenerateResponse, Timings
from foveal.rpc import pooled, wire
from foveal.v1 import llm_pb2, llm_pb2_grpc


def result(rows, seed=0):
    vectors = np.random.default_rng(seed).random((rows, 1000), np.float32)
    array = Array("float32", vectors.shape, vectors.tobytes())
    return GenerateResponse((), FinishReason.STOP, cached_tokens=3, timings=Timings(prefill=0.5), pooled=array)


def messages_of(response):
    return [wire.to_message(piece, llm_pb2.GenerateResponse) for piece in pooled.split(response)]


async def stream(messages):
    for message in messages:
        yield message


@pytest.mark.parametrize(("rows", "pieces"), [(1, 1), (262, 1), (263, 2), (524, 2), (2000, 8)])
async def test_a_result_of_any_size_reaches_a_client_with_the_default_limit(rows, pieces):
    whole = result(rows)
    messages = messages_of(whole)
    assert [bool(message.finish_reason) for message in messages] == [False] * (pieces - 1) + [True]

    class Servicer:
        async def Generate(self, request, context):
            for message in messages:
                await context.write(message)

    server = grpc.aio.server()
    llm_pb2_grpc.add_LlmServiceServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            assert await pooled.join(llm_pb2_grpc.LlmServiceStub(channel).Generate(llm_pb2.GenerateRequest())) == whole
    finally:
        await server.stop(None)


async def test_the_pieces_of_a_lost_replica_are_dropped():
    lost, whole = result(1000, seed=1), result(1000, seed=2)
    assert await pooled.join(stream(messages_of(lost)[:2] + messages_of(whole))) == whole


async def test_an_answer_that_is_cut_short_or_has_tokens_is_an_error():
    with pytest.raises(FovealError, match="ended before its last vector"):
        await pooled.join(stream(messages_of(result(1000))[:-1]))
    with pytest.raises(FovealError, match="too old to pool"):
        await pooled.join(stream([llm_pb2.GenerateResponse(token_ids=[1])]))
