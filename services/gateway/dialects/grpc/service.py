"""The Chat service: the gateway's pipeline over gRPC."""

from contextlib import aclosing
from dataclasses import replace
from typing import Any

import grpc

from foveal.rpc import wire
from foveal.services.gateway.dialects.grpc.calls import GatewayServicer, RequestReader
from foveal.services.gateway.dialects.grpc.messages import to_request
from foveal.services.gateway.inputs.bounds import check_choices, check_message
from foveal.services.gateway.request import check_parts
from foveal.settings import Settings
from foveal.v1 import chat_pb2


class ChatServicer(GatewayServicer):
    def register(self, server: grpc.aio.Server) -> None:
        chat: Any = grpc.stream_stream_rpc_method_handler(self.Chat, None, chat_pb2.ChatResponse.SerializeToString)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("foveal.v1.ChatService", {"Chat": chat})])

    async def Chat(self, _: Any, context: Any) -> None:
        async with self.admit(_CHAT, context) as (request, adapter, ticket):
            request = replace(request, adapter=adapter, tenant=ticket.tenant, client=ticket.client, group=ticket.group)
            prepared = await self.pipeline.prepare(request)
            ticket.cover([prepared.generate])
            async with aclosing(self.pipeline.answer(request, prepared)) as deltas:
                async for delta in deltas:
                    await self.write(context, wire.to_message(delta, chat_pb2.ChatResponse))


def _check(message: chat_pb2.ChatRequest, settings: Settings) -> bool:
    check_parts(len(message.chat.messages), (len(turn.parts) for turn in message.chat.messages))
    is_slow = check_message(message, settings.max_json_depth)
    check_choices(message.sampling.n, settings)
    return is_slow


_CHAT = RequestReader(chat_pb2.ChatRequest, _check, to_request, is_one_prompt=True)
