"""The handlers of the POST routes, which are the same for every wire format."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from foveal.errors import InvalidRequest
from foveal.resources.cancellation import raise_if_cancelled
from foveal.rpc.threads import off_loop_if_large
from foveal.services.gateway.admission import AdmissionTicket
from foveal.services.gateway.backend import GrpcBackend
from foveal.services.gateway.concurrency.pacing import take_turn
from foveal.services.gateway.concurrency.task_groups import gather, merge
from foveal.services.gateway.dialects import Body, GeneratingBody, Json, Reply
from foveal.services.gateway.dialects.conversation import ConversationBody
from foveal.services.gateway.dialects.openai.bodies import SamplingBody
from foveal.services.gateway.dialects.openai.replies import item_json
from foveal.services.gateway.dialects.openai.tokenization import DetokenizeBody, TokenizeBody
from foveal.services.gateway.http.json_pieces import EncodedJson, JsonArray, encode
from foveal.services.gateway.http.parsing import ParsedBody
from foveal.services.gateway.inputs.bounds import sampling_bytes
from foveal.services.gateway.inputs.fetch import Fetcher
from foveal.services.gateway.inputs.screening import PromptLimits, check_detokenized
from foveal.services.gateway.model_kinds import check_task
from foveal.services.gateway.pipeline import Pipeline, Prepared
from foveal.services.gateway.request import Request

# Prompts of up to this many tokens can be counted even if they exceed the context, since users count a prompt to learn
# how much of it to cut.
_MIN_COUNTABLE_TOKENS = 2**17
_TOKENS_AT_ONCE = 4096
_TOKEN_BYTES = 6  # About what a token id takes in JSON.


class Routes:
    """Each handler is a context manager that yields a JSON reply or a `Reply` to stream, and is open until that is
    sent.
    """

    def __init__(self, pipeline: Pipeline, backend: GrpcBackend) -> None:
        self.pipeline = pipeline
        self.backend = backend
        self.settings = pipeline.settings
        self.fetcher = Fetcher(pipeline.settings)

    @asynccontextmanager
    async def generate(
        self, parsed: ParsedBody[GeneratingBody], ticket: AdmissionTicket
    ) -> AsyncIterator[Reply | Json]:
        check_task(self.pipeline.pooling, "generate")
        body = parsed.body
        if isinstance(body, SamplingBody):
            body.return_token_ids |= self.settings.skip_tokenizer_init
        requests = await self._requests(parsed, ticket)
        # Prepare every prompt before any generates, since the HTTP status cannot change after the first token.
        prepared = await gather(self._prepare(request, index, len(requests)) for index, request in enumerate(requests))
        ticket.cover([each.generate for each in prepared])
        if not body.stream:
            logprobs = sum(map(_min_logprobs, requests, prepared))
            ticket.reserve_reply(logprobs * body.logprob_bytes)
        async with aclosing(merge(list(map(self.pipeline.answer, requests, prepared)))) as deltas:
            reply = body.reply(requests[0].adapter or self.settings.name, deltas, ticket.take_reply_bytes)
            yield reply if body.stream else await reply.whole()

    @asynccontextmanager
    async def count(self, parsed: ParsedBody[ConversationBody], ticket: AdmissionTicket) -> AsyncIterator[Json]:
        yield parsed.body.counted(len((await self._render(parsed, ticket)).rendered.prompt.token_ids))

    @asynccontextmanager
    async def tokenize(self, parsed: ParsedBody[TokenizeBody], ticket: AdmissionTicket) -> AsyncIterator[Json]:
        prepared = await self._render(parsed, ticket)
        token_ids = prepared.rendered.prompt.token_ids
        with_strings = parsed.body.return_token_strs
        tokens, names = await off_loop_if_large(len(token_ids), self._serialize_tokens, token_ids, with_strings)
        media = list(map(item_json, prepared.items()))
        limit = await self.backend.max_model_len()
        reply = {"count": len(token_ids), "max_model_len": limit, "tokens": tokens, "token_strs": names, "media": media}
        del prepared, token_ids  # Free these now, because a slow client may keep this handler open for long.
        ticket.take_reply_bytes(tokens.size + (names.size if names else 0))
        yield reply

    def _serialize_tokens(self, token_ids: Sequence[int], with_strings: bool) -> tuple[JsonArray, JsonArray | None]:
        tokens = JsonArray()
        names = JsonArray() if with_strings else None
        for start in range(0, len(token_ids), _TOKENS_AT_ONCE):
            raise_if_cancelled()
            tokens.extend(some := token_ids[start : start + _TOKENS_AT_ONCE])
            if names:
                names.extend(list(map(self.pipeline.tokenizer.id_to_token, some)))
        return tokens, names

    @asynccontextmanager
    async def detokenize(self, parsed: ParsedBody[DetokenizeBody], ticket: AdmissionTicket) -> AsyncIterator[Json]:
        await self.backend.adapter(parsed.body.model)
        tokens = parsed.requests[0][0].prompt
        assert isinstance(tokens, tuple)
        check_detokenized(len(tokens), await self._max_countable_tokens())
        text = await off_loop_if_large(_TOKEN_BYTES * len(tokens), self._decode, list(tokens))
        ticket.take_reply_bytes(text.size)
        yield {"prompt": text}

    def _decode(self, tokens: list[int]) -> EncodedJson:
        tokenizer = self.pipeline.tokenizer
        if unknown := [token for token in set(tokens) if tokenizer.id_to_token(token) is None]:
            raise InvalidRequest(f"The server's tokenizer has no token {unknown[0]}.", "tokens")
        if isinstance(tokenizer, Tokenizer):  # Unlike `decode`, this releases the GIL.
            return encode(tokenizer.decode_batch([tokens], False)[0])
        return encode(tokenizer.decode(tokens, False))

    async def prompt_limits(self, kind: type[Body]) -> PromptLimits:
        generates = issubclass(kind, GeneratingBody)
        tokens = await (self.backend.max_model_len() if generates else self._max_countable_tokens())
        return PromptLimits(tokens, self.pipeline.longest_token)

    async def _max_countable_tokens(self) -> int:
        return max(2 * await self.backend.max_model_len(), _MIN_COUNTABLE_TOKENS)

    async def _render(self, parsed: ParsedBody[Any], ticket: AdmissionTicket) -> Prepared:
        (request,) = await self._requests(parsed, ticket)
        return await self.pipeline.render(request, await self._max_countable_tokens())

    async def _requests(self, parsed: ParsedBody[Any], ticket: AdmissionTicket) -> list[Request]:
        """The requests, with their media fetched.

        They are moved out of `parsed`, so their base64 is freed once decoded.
        """
        adapter = await self.backend.adapter(parsed.body.model)
        given = parsed.requests
        parsed.requests = []
        first, sources = given[0]  # Several prompts share their sampling, and have no media.
        self.pipeline.check(replace(first, media=tuple(media for media, _ in sources)), len(given))
        sampling = first.sampling
        ticket.take_copies(len(given) - 1, sampling_bytes(sampling.get("logit_bias", {}), sampling.get("grammar")))
        media = await self.fetcher.fill(sources, ticket.take_bytes, ticket.client) if sources else ()
        return [
            replace(
                request, media=media, adapter=adapter, tenant=ticket.tenant, client=ticket.client, group=ticket.group
            )
            for request, _ in given
        ]

    async def _prepare(self, request: Request, index: int, prompts: int) -> Prepared:
        if prompts > 1:
            await take_turn(request.client, request.group)
        try:
            return await self.pipeline.prepare(request)
        except InvalidRequest as error:
            if prompts > 1 and error.param in (None, "prompt"):
                error.param = f"prompt[{index}]"
            raise


def _min_logprobs(request: Request, prepared: Prepared) -> int:
    """How many logprobs the answer is sure to have, so that a reply that cannot fit is refused before any work."""
    sampling = prepared.generate.sampling
    if sampling.logprobs is None or request.stop or sampling.grammar:
        return 0
    tokens = sampling.max_tokens if sampling.max_tokens and not sampling.stop_token_ids else sampling.min_tokens
    return sampling.n * tokens * (1 + sampling.logprobs)
