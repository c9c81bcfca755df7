import asyncio
import io
from contextlib import AsyncExitStack, asynccontextmanager

import grpc
import numpy as np
import pytest
from PIL import Image

from foveal.errors import DeadlineExceeded, InvalidRequest
from foveal.records import Array, EncodeRequest, GenerateRequest, Media, Modality, Plan, ProbeRequest, Prompt
from foveal.resources.ports import free_ports
from foveal.rpc import status, uploads, wire
from foveal.rpc.pool import ReplicaPool
from foveal.rpc.server import GrpcServer
from foveal.settings import MIB, Settings
from foveal.v1 import chat_pb2, chat_pb2_grpc, encoder_pb2, llm_pb2, llm_pb2_grpc, upload_pb2_grpc
from foveal.v1.upload_pb2 import UploadPiece

random_bytes = np.random.default_rng(0).bytes


def array(size):
    return Array("uint8", (size,), random_bytes(size))


VIDEO = Media(Modality.VIDEO, frames=(*(random_bytes(50_001) for _ in range(100)), b""), uuid="video")
ITEMS = (
    Media(Modality.IMAGE, file=random_bytes(MIB), extras={"b": array(3), "a": array(5)}),
    VIDEO,
    Media(Modality.IMAGE, file=b""),
    Media(Modality.IMAGE, raw=array(16 * MIB + 1)),
    Media(Modality.IMAGE, embeddings=array(7), options={"fps": 2}),
)
GENERATE = GenerateRequest(Prompt((1, 2)), ITEMS)


def split(record, kind):
    emptied, payloads = uploads.detach(record)
    return wire.to_message(emptied, kind), payloads


async def streamed(pieces):
    for piece in pieces:
        yield piece


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        (GENERATE, llm_pb2.GenerateRequest),
        (EncodeRequest(VIDEO, Plan(4)), encoder_pb2.EncodeRequest),
        (ProbeRequest(VIDEO, b"scope"), encoder_pb2.ProbeRequest),
    ],
    ids=["generate", "encode", "probe"],
)
async def test_a_request_arrives_unchanged_in_small_pieces_or_whole(record, kind):
    message, payloads = split(record, kind)
    pieces = list(uploads.pieces(message, payloads))
    assert max(piece.ByteSize() for piece in pieces) < uploads.PIECE_BYTES + 16
    assert await uploads.receive(streamed(pieces), kind, type(record)) == record
    assert uploads.whole(message, payloads) == wire.to_message(record, kind)
    assert message.ByteSize() < 1024


def test_small_media_stay_in_their_message():
    request = GenerateRequest(Prompt((1,)), ITEMS[:1])
    assert uploads.detach(request) == (request, ())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda pieces: pieces[:-1], "ended before"),
        (lambda pieces: [*pieces, UploadPiece(data=b"x")], "goes on after"),
        (lambda pieces: [UploadPiece(request=pieces[0].request, sizes=[0])], "one size for each"),
        (lambda pieces: [UploadPiece(request=pieces[0].request, sizes=[0] * 102)], "one size for each"),
        (lambda pieces: [UploadPiece(sizes=[2**31])], "at most"),
        (lambda pieces: [UploadPiece(request=b"\xff")], "does not begin with a ProbeRequest"),
    ],
)
async def test_a_malformed_upload_is_refused(change, reason):
    pieces = list(uploads.pieces(*split(ProbeRequest(VIDEO), encoder_pb2.ProbeRequest)))
    with pytest.raises(InvalidRequest, match=reason):
        await uploads.receive(streamed(change(pieces)), encoder_pb2.ProbeRequest, ProbeRequest)


class Llm:
    """`habit` is "new", "old" (a release without uploads), or what it does after one piece: "dies" or "stalls"."""

    def __init__(self, port, habit):
        self.habit = habit
        self.received = []
        self.server = GrpcServer("llm", Settings("", port=port), "model")
        self.server.add("LlmService", llm_pb2_grpc.add_LlmServiceServicer_to_server, self)
        if habit != "old":
            self.server.add("LlmUploadService", upload_pb2_grpc.add_LlmUploadServiceServicer_to_server, self)
            self.server.describe = lambda: {"takes_uploads": True}

    async def Generate(self, request, context):
        async with self.server.work(llm_pb2.GenerateRequest, context) as write:
            if self.habit in ("dies", "stalls"):
                await anext(aiter(request))
                if self.habit == "dies":
                    self.stopping = asyncio.create_task(self.server._server.stop(None))
                await asyncio.Future()
            record = await uploads.receive(request, llm_pb2.GenerateRequest, GenerateRequest)
            self.received.append((record, isinstance(request, llm_pb2.GenerateRequest)))
            await write(llm_pb2.GenerateResponse(token_ids=[7]))


@asynccontextmanager
async def fleet(*habits):
    """Yields the pool, the LLMs, and a call that prefers the first of them."""
    async with AsyncExitStack() as held:
        ports = free_ports(*[("127.0.0.1", 0)] * len(habits))
        llms = list(map(Llm, ports, habits))
        order = [f"127.0.0.1:{port}" for port in ports]
        for llm, port in zip(llms, ports, strict=True):
            await llm.server._start(llm.server._server, "gRPC", port)
            held.push_async_callback(llm.server._server.stop, None)
        pool = ReplicaPool("llm", "model", Settings("", llm=",".join(order)))
        held.push_async_callback(pool.close)
        held.callback(asyncio.create_task(pool.follow()).cancel)
        async with asyncio.timeout(20):
            while len(pool.ready) < len(llms):  # noqa: ASYNC110
                await asyncio.sleep(0.01)

        async def call(seconds=None):
            status.limit_time(seconds)
            message, payloads = split(GENERATE, llm_pb2.GenerateRequest)
            return await pool.call(message, lambda ready: min(ready, key=lambda r: order.index(r.address)), payloads)

        yield pool, llms, call


@pytest.mark.parametrize("habit", ["new", "old"])
async def test_an_upload_moves_from_a_lost_replica_and_only_an_old_one_gets_it_whole(habit):
    async with fleet("dies", habit) as (pool, llms, call):
        assert (await call()).token_ids == [7]
        assert pool.moves == 1
        assert llms[1].received == [(GENERATE, habit == "old")]


async def test_a_deadline_during_an_upload_is_not_blamed_on_the_replica():
    async with fleet("stalls") as (pool, _, call):
        with pytest.raises(DeadlineExceeded):
            await asyncio.create_task(call(0.3))
        assert not pool.moves


async def test_an_upload_moves_if_its_replica_is_lost_just_after_the_last_piece(monkeypatch):
    async with fleet("new", "new") as (pool, llms, call):

        async def fail(_):
            monkeypatch.undo()
            await llms[0].server._server.stop(None)
            raise grpc.aio.InternalError("Failed execute_batch")

        monkeypatch.setattr(grpc.aio._call.StreamStreamCall, "done_writing", fail)
        assert (await call()).token_ids == [7]
        assert pool.moves == 1


def test_large_pixels_pass_through_every_service(tiny_stack):
    def answer(**payload):
        request = chat_pb2.ChatRequest(
            chat={"messages": [{"role": "user", "parts": [{"media_index": 0}]}]},
            media=[{"modality": "MODALITY_IMAGE", "low_detail": True, **payload}],
            sampling={"max_tokens": 2, "temperature": 0, "logprobs": 1},
            cache_salt=next(iter(payload)),
        )
        responses = chat_pb2_grpc.ChatServiceStub(tiny_stack.channel("gateway")).Chat(request, timeout=120)
        return [position.chosen.logprob for response in responses for position in response.logprobs]

    picture = Image.fromarray(np.tile(np.arange(256, dtype=np.uint8).reshape(16, 16, 1), (80, 80, 3)))
    picture.save(file := io.BytesIO(), "png")
    uploaded = answer(raw={"dtype": "uint8", "shape": [1280, 1280, 3], "data": picture.tobytes()})
    assert len(uploaded) == 2
    assert uploaded == pytest.approx(answer(file=file.getvalue()), abs=1e-4)


@pytest.mark.parametrize("size", [100_000, 5 * MIB])
async def test_the_pages_of_a_pdf_travel_with_one_copy_of_it_and_share_it_again(size):
    files = {b"a": random_bytes(size), b"b": random_bytes(size)}
    pages = [Media(Modality.IMAGE, key, file=files[key], page=n + 1) for key in (b"a", b"b", b"a") for n in range(20)]
    record = GenerateRequest(Prompt((1, 2)), tuple(pages))
    message, payloads = split(record, llm_pb2.GenerateRequest)
    assert 2 * size < message.ByteSize() + sum(map(len, payloads)) < 2.1 * size

    async def upload():
        for piece in uploads.pieces(message, payloads):
            yield piece

    received = await uploads.receive(upload() if payloads else message, llm_pb2.GenerateRequest, GenerateRequest)
    assert received == record
    assert len({id(page.file) for page in received.media}) == 2
