"""The Search service: the gateway's embeddings and scores over gRPC."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import grpc

from foveal.errors import InvalidRequest
from foveal.services.gateway.dialects.grpc.calls import GatewayServicer, RequestReader
from foveal.services.gateway.dialects.grpc.search_messages import to_embedding, to_scoring
from foveal.services.gateway.inputs.bounds import check_message
from foveal.services.gateway.pooling import Pooler
from foveal.services.gateway.pooling_request import Pooled
from foveal.services.gateway.request import MAX_PARTS, check_inputs
from foveal.settings import MIB, Settings
from foveal.v1.media_pb2 import Array
from foveal.v1.search_pb2 import EmbedRequest, EmbedResponse, ScoreRequest, ScoreResponse, SearchInput

_PIECE_BYTES = MIB  # By default, a client refuses a message of over 4 MiB.


class SearchServicer(GatewayServicer):
    def register(self, server: grpc.aio.Server) -> None:
        handlers: dict[str, Any] = {
            "Embed": grpc.stream_stream_rpc_method_handler(self.Embed, None, EmbedResponse.SerializeToString),
            "Score": grpc.stream_stream_rpc_method_handler(self.Score, None, ScoreResponse.SerializeToString),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("foveal.v1.SearchService", handlers)])

    async def Embed(self, _: Any, context: Any) -> None:
        async with self.admit(_EMBED, context) as ((request, inputs, role), adapter, ticket):
            results = await Pooler(self.pipeline, replace(request, adapter=adapter), ticket).embed(inputs, role)
            for index, pooled in enumerate(results.items):
                for response in _pieces(index, pooled):
                    await self.write(context, response)

    async def Score(self, _: Any, context: Any) -> None:
        async with self.admit(_SCORE, context) as ((request, queries, documents), adapter, ticket):
            results = await Pooler(self.pipeline, replace(request, adapter=adapter), ticket).score(queries, documents)
            response = ScoreResponse(
                scores=[each.score for each in results.items],
                prompt_tokens=results.prompt_tokens,
                cached_tokens=results.cached_tokens,
            )
            await self.write(context, response)


def _pieces(index: int, pooled: Pooled) -> Iterator[EmbedResponse]:
    step = max(_PIECE_BYTES // pooled.values[0].nbytes, 1)
    for start in range(0, len(pooled.values), step):
        rows = pooled.values[start : start + step]
        yield EmbedResponse(
            index=index,
            vectors=Array(dtype="float32", shape=rows.shape, data=rows.tobytes()),
            prompt_tokens=len(pooled.token_ids),
            cached_tokens=pooled.cached_tokens,
        )


def _check_embed(message: EmbedRequest, settings: Settings) -> bool:
    _check_list(message.inputs, "inputs")
    return check_message(message, settings.max_json_depth)


def _check_score(message: ScoreRequest, settings: Settings) -> bool:
    _check_list(message.queries, "queries")
    _check_list(message.documents, "documents")
    return check_message(message, settings.max_json_depth)


def _check_list(inputs: Sequence[SearchInput], param: str) -> None:
    if not inputs:
        raise InvalidRequest(f"`{param}` is empty. Give at least one input.", param)
    check_inputs(len(inputs), param)
    if sum(len(each.parts) for each in inputs) > MAX_PARTS:
        raise InvalidRequest(f"`{param}` has more than {MAX_PARTS} parts. Send them in several requests.", param)


_EMBED = RequestReader(EmbedRequest, _check_embed, to_embedding)
_SCORE = RequestReader(ScoreRequest, _check_score, to_scoring)
