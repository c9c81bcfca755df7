"""The gateway's two servers: HTTP, and the Chat and Search services over gRPC."""

import sys
from contextlib import suppress

from foveal.checkpoint import Checkpoint
from foveal.resources.descriptors import raise_file_limit
from foveal.rpc.server import GrpcServer
from foveal.services.gateway.admission import Admission
from foveal.services.gateway.backend import GrpcBackend
from foveal.services.gateway.dialects.grpc.search import SearchServicer
from foveal.services.gateway.dialects.grpc.service import ChatServicer
from foveal.services.gateway.http.app import create_app
from foveal.services.gateway.http.connections import REALTIME_PATH
from foveal.services.gateway.http.live import LiveSessions
from foveal.services.gateway.http.server import HttpServer, open_listener
from foveal.services.gateway.telemetry.instrumented_pipeline import InstrumentedPipeline
from foveal.services.gateway.telemetry.middleware import TelemetryMiddleware
from foveal.services.gateway.telemetry.request_stats import GatewayRequestStats
from foveal.settings import Settings


async def serve(settings: Settings, checkpoint: Checkpoint) -> None:
    raise_file_limit()
    # The event loop releases the GIL at each system call, and a busy worker thread then keeps it for one switch
    # interval. A short interval keeps the loop responsive.
    sys.setswitchinterval(0.0005)
    listener = open_listener(settings)
    backend = GrpcBackend(settings, checkpoint.fingerprint)
    admission = Admission(settings)
    pools = [backend.renderers, backend.encoders, backend.llms]
    server = GrpcServer("gateway", settings, checkpoint.fingerprint, pools, GatewayRequestStats)
    pipeline = InstrumentedPipeline(checkpoint, settings, backend, server.monitor.registry)
    pipeline.longest_token  # noqa: B018  It is cached.
    if not settings.skip_tokenizer_init:
        with suppress(ValueError):  # Only requests for logprobs need it, so only they fail if it cannot be loaded.
            await pipeline.vocabulary()
    servicer = ChatServicer(server, pipeline, backend, admission)
    server.add("ChatService", ChatServicer.register, servicer)
    server.add("SearchService", SearchServicer.register, SearchServicer(server, pipeline, backend, admission))
    do_sample = bool(checkpoint.generation.get("do_sample"))
    app = create_app(pipeline, backend, admission, server.check, do_sample, checkpoint.model_type)
    sessions = LiveSessions(pipeline, backend, admission, server.monitor)
    app.router.add_websocket_route(REALTIME_PATH, sessions.serve)
    http = HttpServer(TelemetryMiddleware(app, server), listener, settings)
    server.drains += [sessions.drain, http.drain]
    await server.run(http.run_until_cancelled())
