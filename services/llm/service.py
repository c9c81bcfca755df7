"""The LLM's gRPC servicer, and its client of the encoder."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from foveal.checkpoint import Checkpoint
from foveal.records import EncodeRequest, EncodeResponse, GenerateRequest
from foveal.rpc import pooled, uploads, wire
from foveal.rpc.buffers import BufferReader, Buffers
from foveal.rpc.pool import Choose, ReplicaPool
from foveal.rpc.routing import by_hash
from foveal.rpc.server import GrpcServer
from foveal.services.llm.async_engine import AsyncEngine
from foveal.services.llm.pdf_pages import encode_page
from foveal.settings import Settings
from foveal.telemetry.counters import engine_metrics
from foveal.v1 import encoder_pb2, llm_pb2, llm_pb2_grpc, upload_pb2_grpc


class LlmServicer:
    def __init__(self, server: GrpcServer, async_engine: AsyncEngine) -> None:
        self.server = server
        self.async_engine = async_engine

    async def Generate(self, request: llm_pb2.GenerateRequest | uploads.Upload, context: Any) -> None:
        async with self.server.work(llm_pb2.GenerateRequest, context) as write:
            record = await uploads.receive(request, llm_pb2.GenerateRequest, GenerateRequest)
            async with aclosing(self.async_engine.generate(record)) as responses:
                async for response in responses:
                    for piece in pooled.split(response):
                        await write(wire.to_message(piece, llm_pb2.GenerateResponse))


def encode(encoders: ReplicaPool, buffers: Buffers, request: EncodeRequest) -> AsyncGenerator[EncodeResponse, None]:
    """Stream an item's embeddings."""
    stream = partial(_stream, encoders, buffers)
    if request.media.page:
        return encode_page(encoders, stream, request)
    return stream(request, partial(by_hash, request.media.content_hash))


async def _stream(
    encoders: ReplicaPool, buffers: Buffers, request: EncodeRequest, choose: Choose
) -> AsyncGenerator[EncodeResponse, None]:
    """If an encoder is lost, another replica continues from where it stopped."""
    request, payloads = uploads.detach(request)
    start = request.start
    reader: BufferReader

    def remainder() -> encoder_pb2.EncodeRequest:
        nonlocal reader
        reader = buffers.lend()
        return wire.to_message(replace(request, start=start, buffer=reader.buffer), encoder_pb2.EncodeRequest)

    async with aclosing(encoders.stream(remainder, choose, payloads)) as stream:
        async for message in stream:
            response = reader.take(wire.to_record(message, EncodeResponse))
            start += response.embeddings.shape[0]
            yield response
    reader.finish()


async def serve(settings: Settings, checkpoint: Checkpoint) -> None:
    encoders = ReplicaPool("encoder", checkpoint.fingerprint, settings)
    async_engine = AsyncEngine(checkpoint, settings, partial(encode, encoders, Buffers()))
    if checkpoint.generates and not settings.skip_tokenizer_init:
        async_engine.grammars.preload()
    engine = async_engine.engine
    server = GrpcServer("llm", settings, checkpoint.fingerprint, [encoders])
    server.progress = engine.progress
    server.describe = lambda: {
        "max_model_len": engine.max_model_len,
        "adapters": engine.adapters,
        "dtype": engine.kernels.dtype_name,
        "counters": engine.counters(),
        "takes_uploads": True,
    }
    server.monitor.readers.append(lambda: engine_metrics(engine.counters()))
    servicer = LlmServicer(server, async_engine)
    server.add("LlmService", llm_pb2_grpc.add_LlmServiceServicer_to_server, servicer)
    server.add("LlmUploadService", upload_pb2_grpc.add_LlmUploadServiceServicer_to_server, servicer)
    await server.run(async_engine.run())
