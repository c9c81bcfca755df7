"""The renderer's gRPC servicer."""

import json
import sys
from dataclasses import asdict
from functools import partial
from typing import Any

from foveal.checkpoint import Checkpoint
from foveal.errors import InvalidRequest
from foveal.records import RenderRequest, digest
from foveal.rpc import status, wire
from foveal.rpc.server import GrpcServer
from foveal.rpc.threads import begin_request
from foveal.services.renderer.renderer import Renderer
from foveal.services.renderer.scheduling import RenderScheduler, lane_of
from foveal.settings import Settings
from foveal.v1 import renderer_pb2, renderer_pb2_grpc

_MAX_FRAMES = 2**23  # The limit for all of a prompt's videos. Each frame's time takes 32 bytes in Python.
_SWITCH_SECONDS = 0.0005  # How long a large render may keep the GIL from the event loop and from small renders.


class RendererServicer:
    def __init__(self, server: GrpcServer, renderer: Renderer) -> None:
        self.server = server
        self.renderer = renderer
        self.scheduler = RenderScheduler()

    async def Render(self, request: renderer_pb2.RenderRequest, context: Any) -> renderer_pb2.RenderResponse:
        async with self.server.work(request, context):
            response = await self.render(request)
            if status.MODEL_KEY in dict(context.invocation_metadata()):  # Gateways send it, and plain clients do not.
                _check_gateway_can_parse(request, response.syntax.calls)
            return response

    async def render(self, request: renderer_pb2.RenderRequest) -> renderer_pb2.RenderResponse:
        if (frames := sum(len(media.header.frame_times) for media in request.media)) > _MAX_FRAMES:
            reason = f"The prompt's videos have {frames} frames together, and the limit is {_MAX_FRAMES}."
            raise InvalidRequest(reason, "messages" if request.HasField("chat") else "prompt")
        begin_request(request.client)
        size = request.ByteSize()
        result = await self.scheduler.run(request.client, size, partial(self._render_if_cheap, request, size))
        if isinstance(result, int):
            return await self.scheduler.run(request.client, result, partial(self._render, request))
        return result

    def _render_if_cheap(self, request: renderer_pb2.RenderRequest, size: int) -> renderer_pb2.RenderResponse | int:
        """Render the request, or return its estimated size if that belongs in a slower lane than its bytes do."""
        record = wire.to_record(request, RenderRequest)
        true_size = size + self.renderer.hidden_cost(record)
        if lane_of(true_size) != lane_of(size):
            return true_size
        return wire.to_message(self.renderer.render(record), renderer_pb2.RenderResponse)

    def _render(self, request: renderer_pb2.RenderRequest) -> renderer_pb2.RenderResponse:
        """Render a request that was moved to a slower lane.

        The protobuf message is converted to a record again, because a record would take far more memory while it waited
        in the queue.
        """
        response = self.renderer.render(wire.to_record(request, RenderRequest))
        return wire.to_message(response, renderer_pb2.RenderResponse)


def _check_gateway_can_parse(request: renderer_pb2.RenderRequest, calls: str) -> None:
    """Refuse a chat from an older gateway, which would return calls or reasoning in a newer format as plain text."""
    needs_format = calls == "gemma4" or (bool(request.chat.tools) and calls in ("llama3_json", "qwen3_xml", "glm45"))
    if needs_format and calls not in request.call_formats:
        raise InvalidRequest(f"The gateway is too old to parse this model's answers ({calls}). Upgrade the gateway.")


def _fingerprint(renderer: Renderer) -> str:
    """Hash the settings that affect prompts and are not in the checkpoint's fingerprint."""
    settings = renderer.settings
    checkpoint = renderer.checkpoint
    if settings.skip_tokenizer_init:
        template = "none"
    elif checkpoint.uses_mistral_tokenizer:
        template = "mistral"
    else:
        template = settings.chat_template or renderer.prompter.chat_template or checkpoint.chat_template or ""
    inputs: list[Any] = [template, settings.tool_call_parser, renderer.options, renderer.stop_token_ids]
    if renderer.retrieval and renderer.retrieval.recipe:
        inputs.append(asdict(renderer.retrieval.recipe))
    return digest(json.dumps(inputs, sort_keys=True).encode()).hex()[:32]


async def serve(settings: Settings, checkpoint: Checkpoint) -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    server = GrpcServer("renderer", settings, checkpoint.fingerprint)
    renderer = Renderer(checkpoint, settings)
    modalities = ["text", *(modality.word for modality in sorted(renderer.prompter.placeholders))]
    description = {"role_fingerprint": _fingerprint(renderer), "modalities": modalities}
    server.describe = lambda: description
    servicer = RendererServicer(server, renderer)
    server.add("RendererService", renderer_pb2_grpc.add_RendererServiceServicer_to_server, servicer)
    await server.run()
