"""The gateway's gRPC client for the renderer, encoder and LLM services."""

from array import array
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

from foveal.errors import BadMedia, FileNeeded, NotFound
from foveal.records import (
    Chat,
    EncodeRequest,
    ExpandRequest,
    Expansion,
    GenerateRequest,
    GenerateResponse,
    Header,
    Logprob,
    Logprobs,
    Media,
    Message,
    Part,
    PdfPage,
    ProbeRequest,
    RenderRequest,
    RenderResponse,
)
from foveal.rpc import pooled, uploads, wire
from foveal.rpc.pool import ReplicaPool
from foveal.rpc.routing import by_hash
from foveal.rpc.threads import off_loop_if_large
from foveal.services.gateway.concurrency.pacing import mark_started, render_slot, space_out, take_turn
from foveal.services.gateway.concurrency.subprocesses import in_subprocess
from foveal.services.gateway.inputs.bounds import has_many_values, sampling_bytes
from foveal.services.gateway.inputs.intake import size_of
from foveal.services.gateway.prefix_routing import PrefixRouter
from foveal.settings import Settings
from foveal.v1 import encoder_pb2, llm_pb2, renderer_pb2, sampling_pb2

_BYTES_PER_COST = 256  # Copying this many bytes costs about as much as converting one number to protobuf.
_CHEAP_COST = 4096  # The highest cost, in the units of `_render_cost`, that is too small to delay other requests.
_TOKENS_AT_ONCE = 64  # The most tokens, and the most logprobs, in one piece from `split_response`.
_LOGPROBS_AT_ONCE = 256


class GrpcBackend:
    """The pipeline's `Backend`, with a pool of replicas for each service."""

    def __init__(self, settings: Settings, fingerprint: str) -> None:
        self.renderers = ReplicaPool("renderer", fingerprint, settings)
        self.llms = ReplicaPool("llm", fingerprint, settings)
        self.encoders = ReplicaPool("encoder", fingerprint, settings)
        self._names = settings.names
        self._prefixes = PrefixRouter()

    async def max_model_len(self) -> int:
        return (await self.llms.info()).max_model_len

    async def models(self) -> list[str]:
        """The names that a request may give: the model's, and then its adapters'."""
        return [*self._names, *(await self.llms.info()).adapters]

    def media_modalities(self) -> list[str] | None:
        """The kinds of media that the model takes, or None if no renderer has reported them yet."""
        info = self.renderers.latest
        return [modality for modality in info.modalities if modality != "text"] if info and info.modalities else None

    async def adapter(self, model: str) -> str:
        """The LoRA adapter that a request's `model` names, or "" for the base model."""
        if model in ("", *self._names):
            return ""
        if model not in (known := await self.models()):
            raise NotFound(f"The model {model[:100]!r} does not exist. This server has: {', '.join(known)}.", "model")
        return model

    async def probe(self, media: Media, cache_scope: bytes, client: bytes) -> Header:
        return wire.to_record((await self._probe(media, cache_scope, client)).header, Header)

    async def read_pdf(self, media: Media, cache_scope: bytes, client: bytes) -> tuple[PdfPage, ...]:
        return tuple(wire.to_record(page, PdfPage) for page in (await self._probe(media, cache_scope, client)).pages)

    async def thumbnail(self, media: Media, client: bytes) -> bytes:
        """A picture's grey levels in 64 x 64 cells. An encoder of an older release gives none."""
        return (await self._probe(media, b"", client, thumbnail=True)).thumbnail

    async def _probe(
        self, media: Media, cache_scope: bytes, client: bytes, thumbnail: bool = False
    ) -> encoder_pb2.ProbeResponse:
        request, payloads = uploads.detach(ProbeRequest(media, cache_scope, client, thumbnail))
        cost = size_of(request.media) // _BYTES_PER_COST
        message = await off_loop_if_large(cost, wire.to_message, request, encoder_pb2.ProbeRequest)
        return await self.encoders.call(message, partial(by_hash, media.content_hash), payloads)

    async def encode_ahead(self, request: EncodeRequest) -> None:
        """Have an item encoded and cached, by the encoder that an LLM will ask for it."""
        request, payloads = uploads.detach(replace(request, cache_only=True))
        cost = size_of(request.media) // _BYTES_PER_COST
        message = await off_loop_if_large(cost, wire.to_message, request, encoder_pb2.EncodeRequest)
        choose = partial(by_hash, request.media.content_hash)
        async with aclosing(self.encoders.stream(lambda: message, choose, payloads)) as responses:
            async for _ in responses:  # An encoder of an older release sends the embeddings too.
                pass

    async def expand(self, request: ExpandRequest) -> Expansion:
        header = request.media.header
        by_size = partial(by_hash, f"{header.width} {header.height}".encode())
        response = await self.encoders.call(wire.to_message(request, encoder_pb2.ExpandRequest), by_size)
        return wire.to_record(response.expansion, Expansion)

    async def render(self, request: RenderRequest) -> RenderResponse:
        variables = chat.template_variables if (chat := _chat_of(request)) else {}
        options = [variables, request.processor_options, *(item.options for item in request.media)]
        run = in_subprocess if has_many_values(options) else off_loop_if_large
        cost = _render_cost(request)
        message = await run(cost, wire.to_message, request, renderer_pb2.RenderRequest)
        async with render_slot(request.client, cost):
            response = await self.renderers.call(message)
        return await off_loop_if_large(response.ByteSize() // 4, wire.to_record, response, RenderResponse)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateResponse, None]:
        """Stream the LLM's responses. If its replica is lost, another resumes from the tokens received so far."""
        emitted = defaultdict[int, "array[int]"](lambda: array("I"))
        if seen := request.seen_media:
            named = tuple(item if item.page else item.without_payload() for item in request.media[:seen])
            with suppress(FileNeeded, BadMedia):  # An LLM of an older release gives the second.
                lighter = replace(request, media=named + request.media[seen:])
                async with aclosing(self._generate(lighter, emitted)) as responses:
                    async for response in responses:
                        yield response
                return
        async with aclosing(self._generate(replace(request, seen_media=0), emitted)) as responses:
            async for response in responses:
                yield response

    async def _generate(
        self, request: GenerateRequest, emitted: "defaultdict[int, array[int]]"
    ) -> AsyncGenerator[GenerateResponse, None]:
        """`emitted` has each choice's tokens so far, and gets the new ones."""
        await space_out(request.client, sum(map(size_of, request.media)))
        request, payloads = uploads.detach(request)
        cost = _generate_cost(request)
        run = in_subprocess if has_many_values([item.options for item in request.media]) else off_loop_if_large
        message = await run(cost, wire.to_message, request, llm_pb2.GenerateRequest)

        def resumed_request() -> llm_pb2.GenerateRequest:
            del message.resume[:]
            for choice, token_ids in emitted.items():
                message.resume.add(choice=choice, token_ids=token_ids)
            return message

        if cost > _CHEAP_COST:  # Routing and serializing the call are done on the event loop.
            await take_turn(request.client, request.group)
        choose = partial(self._prefixes.choose, request)
        async with aclosing(self.llms.stream(resumed_request, choose, payloads)) as stream:
            if request.pooling:
                whole = await pooled.join(stream)
                mark_started(request.group)
                yield whole
                return
            async for response in stream:
                mark_started(request.group)
                emitted[response.choice].extend(response.token_ids)
                is_costly = len(response.logprobs) > 0 or len(response.token_ids) > _TOKENS_AT_ONCE
                for piece in split_response(response):
                    if is_costly:
                        await take_turn(request.client, request.group)
                    yield piece


def split_response(response: llm_pb2.GenerateResponse) -> Iterator[GenerateResponse]:
    """Split a response into records that each take a few milliseconds at most to convert, detokenize and serialize.

    An LLM sends thousands of tokens at once to a gateway that has fallen behind. The message's logprobs are cleared.
    """
    positions = list(response.logprobs)
    response.ClearField("logprobs")
    whole = wire.to_record(response, GenerateResponse)
    step = min(_TOKENS_AT_ONCE, _LOGPROBS_AT_ONCE // (1 + len(positions[0].top)) or 1) if positions else _TOKENS_AT_ONCE
    if not positions and len(whole.token_ids) <= step:
        yield whole
        return
    for start in range(0, len(whole.token_ids), step):
        end = start + step
        yield replace(
            whole,
            token_ids=whole.token_ids[start:end],
            logprobs=tuple(map(_logprobs, positions[start:end])),
            finish_reason=whole.finish_reason if end >= len(whole.token_ids) else None,
        )
        whole = replace(whole, accepted_prediction_tokens=0, rejected_prediction_tokens=0)  # The first piece has them.


def _logprobs(position: sampling_pb2.Logprobs) -> Logprobs:
    """Several times faster than `wire.to_record`, which matters because a token can have 21 logprobs."""
    chosen, *top = (Logprob(each.token_id, each.logprob, each.piece) for each in (position.chosen, *position.top))
    return Logprobs(chosen, tuple(top), position.rank)


def _chat_of(request: RenderRequest) -> Chat | None:
    return request.retrieval.chat if request.retrieval else request.chat


def _render_cost(request: RenderRequest) -> int:
    """The cost of converting the request to protobuf, as the bytes of JSON that would take as long to parse."""
    chat = _chat_of(request)
    messages = chat.messages if chat else ()
    tokens = len(request.token_ids)
    if given := request.retrieval:
        messages += (Message("user", (Part(given.instruction), *given.input, *given.query, *given.document)),)
        tokens += len(given.token_ids)
    objects = sum(1 + len(message.parts) + len(message.tool_calls) for message in messages)
    text = len(request.text or "") + sum(len(part.text or "") for message in messages for part in message.parts)
    frames = sum(len(item.header.frame_times) for item in request.media)
    variables = chat.template_variables.values() if chat else ()
    nested = _CHEAP_COST * any(isinstance(value, dict | list) for value in variables)
    return 30 * objects + tokens + frames + text // _BYTES_PER_COST + nested


def _generate_cost(request: GenerateRequest) -> int:
    """The cost of converting the request to protobuf, in the units of `_render_cost`."""
    sampling = request.sampling
    numbers = len(request.prompt.token_ids) + len(sampling.stop_token_ids) + 20 * len(sampling.logit_bias)
    copied = sampling_bytes({}, sampling.grammar) + len(request.prediction) + sum(map(size_of, request.media))
    return numbers + 100 * len(request.media) + copied // _BYTES_PER_COST
