"""The encoder's gRPC servicer."""

from contextlib import aclosing
from typing import Any

from foveal.checkpoint import Checkpoint
from foveal.records import EncodeRequest, ExpandRequest, ProbeRequest
from foveal.rpc import uploads, wire
from foveal.rpc.buffers import BufferWriter
from foveal.rpc.server import GrpcServer
from foveal.services.encoder.encoder import Encoder
from foveal.settings import Settings
from foveal.telemetry.counters import encoder_metrics
from foveal.v1 import encoder_pb2, encoder_pb2_grpc, media_pb2, upload_pb2_grpc


class EncoderServicer(encoder_pb2_grpc.EncoderServiceServicer):
    def __init__(self, server: GrpcServer, encoder: Encoder) -> None:
        self.server = server
        self.encoder = encoder

    async def Encode(self, request: encoder_pb2.EncodeRequest | uploads.Upload, context: Any) -> None:
        async with self.server.work(encoder_pb2.EncodeRequest, context) as write:
            record = await uploads.receive(request, encoder_pb2.EncodeRequest, EncodeRequest)
            buffer_writer = BufferWriter(record.buffer)
            async with aclosing(self.encoder.encode(record)) as responses:
                async for response in responses:
                    if not record.cache_only:
                        await write(wire.to_message(buffer_writer.put(response), encoder_pb2.EncodeResponse))

    async def Probe(
        self, request: encoder_pb2.ProbeRequest | uploads.Upload, context: Any
    ) -> encoder_pb2.ProbeResponse:
        async with self.server.work(encoder_pb2.ProbeRequest, context):
            record = await uploads.receive(request, encoder_pb2.ProbeRequest, ProbeRequest)
            if record.thumbnail:
                return encoder_pb2.ProbeResponse(thumbnail=await self.encoder.thumbnail(record.media, record.client))
            if record.media.is_pdf:
                pages = await self.encoder.read_pdf(record.media, record.cache_scope, record.client)
                return encoder_pb2.ProbeResponse(pages=[wire.to_message(page, media_pb2.PdfPage) for page in pages])
            header = await self.encoder.probe(record.media, record.cache_scope, record.client)
            return encoder_pb2.ProbeResponse(header=wire.to_message(header, media_pb2.Header))

    async def Expand(self, request: encoder_pb2.ExpandRequest, context: Any) -> encoder_pb2.ExpandResponse:
        async with self.server.work(request, context):
            expansion = await self.encoder.expand(wire.to_record(request, ExpandRequest))
            return encoder_pb2.ExpandResponse(expansion=wire.to_message(expansion, media_pb2.Expansion))


async def serve(settings: Settings, checkpoint: Checkpoint) -> None:
    encoder = Encoder(checkpoint, settings)
    server = GrpcServer("encoder", settings, checkpoint.fingerprint)
    server.progress = encoder.progress
    server.describe = lambda: {
        "dtype": encoder.kernels.dtype_name,
        "counters": encoder.counters(),
        "role_fingerprint": encoder.tower_fingerprint,
        "takes_uploads": True,
    }
    server.monitor.readers.append(lambda: encoder_metrics(encoder.counters()))
    servicer = EncoderServicer(server, encoder)
    server.add("EncoderService", encoder_pb2_grpc.add_EncoderServiceServicer_to_server, servicer)
    server.add("EncoderUploadService", upload_pb2_grpc.add_EncoderUploadServiceServicer_to_server, servicer)
    async with aclosing(encoder):
        if shared := encoder.cache.shared:
            await shared.connection.open()
        await server.run()
