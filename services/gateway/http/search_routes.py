"""The handlers of the routes that embed and score."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from foveal.checkpoint.pooling import Kind
from foveal.rpc.threads import off_loop_if_large
from foveal.services.gateway.admission import AdmissionTicket
from foveal.services.gateway.backend import GrpcBackend
from foveal.services.gateway.dialects import Json
from foveal.services.gateway.dialects.search.body import SearchBody
from foveal.services.gateway.dialects.search.embeddings import EmbeddingsBody
from foveal.services.gateway.dialects.search.inputs import Inputs
from foveal.services.gateway.dialects.search.scoring import PairsBody
from foveal.services.gateway.http.json_pieces import EncodedJson
from foveal.services.gateway.http.parsing import ParsedBody
from foveal.services.gateway.inputs.fetch import Fetcher
from foveal.services.gateway.model_kinds import check_task
from foveal.services.gateway.pipeline import Pipeline
from foveal.services.gateway.pooling import INPUT_COST, Pooler
from foveal.services.gateway.pooling_request import Input


class SearchRoutes:
    """The handlers have the form of those in `Routes`."""

    def __init__(self, pipeline: Pipeline, backend: GrpcBackend, fetcher: Fetcher) -> None:
        self._pipeline = pipeline
        self._backend = backend
        self._fetcher = fetcher

    @asynccontextmanager
    async def embed(self, parsed: ParsedBody[EmbeddingsBody], ticket: AdmissionTicket) -> AsyncIterator[Json]:
        body, pooling = parsed.body, self._pipeline.pooling
        pooler, model = await self._begin(body, ticket)
        check_task(pooling, body.needs)
        assert pooling
        inputs = body.job.inputs
        await off_loop_if_large(INPUT_COST * len(inputs.items), pooler.check_embed, inputs.items)
        results = await pooler.embed(await self._fetch(inputs, ticket), body.role, body.number_bytes)
        every_token = pooling.kind is Kind.TOKENS or body.job.request.params.every_token
        size = sum(INPUT_COST + each.values.size for each in results.items)
        reply = await off_loop_if_large(size, body.reply, model, results, every_token)
        del results  # Free the vectors now, because a slow client may keep this handler open for long.
        yield reply

    @asynccontextmanager
    async def score(self, parsed: ParsedBody[PairsBody], ticket: AdmissionTicket) -> AsyncIterator[Json]:
        body = parsed.body
        pooler, model = await self._begin(body, ticket)
        inputs, queries = body.job.inputs, body.job.queries
        size = INPUT_COST * len(inputs.items)
        await off_loop_if_large(size, pooler.check_score, inputs.items[:queries], inputs.items[queries:])
        filled = await self._fetch(inputs, ticket)
        reply = await off_loop_if_large(size, body.reply, model, await pooler.score(filled[:queries], filled[queries:]))
        del filled
        ticket.take_reply_bytes(sum(value.size for value in reply.values() if isinstance(value, EncodedJson)))
        yield reply

    async def _begin(self, body: SearchBody, ticket: AdmissionTicket) -> tuple[Pooler, str]:
        """The request's `Pooler`, and the model's name for its reply."""
        adapter = await self._backend.adapter(body.model)
        pooler = Pooler(self._pipeline, replace(body.job.request, adapter=adapter), ticket)
        return pooler, adapter or self._pipeline.settings.name

    async def _fetch(self, inputs: Inputs, ticket: AdmissionTicket) -> list[Input]:
        if not inputs.sources:
            return inputs.items
        fetched = await self._fetcher.fill(inputs.sources, ticket.take_bytes, ticket.client)
        inputs.sources.clear()  # Frees their base64.
        return await off_loop_if_large(
            INPUT_COST * sum(1 + len(each) for each in inputs.places), inputs.filled, fetched
        )
