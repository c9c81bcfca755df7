"""The gateway's core for search: it embeds inputs and scores pairs, whatever their wire format."""

import time
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import numpy as np

from foveal.checkpoint.pooling import Kind
from foveal.errors import ContextTooLong, FovealError, InvalidRequest
from foveal.records import Chat, GenerateRequest, Message, Part, RenderRequest, Retrieval, item_id
from foveal.resources.cancellation import raise_if_cancelled
from foveal.rpc.threads import off_loop_if_large
from foveal.services.gateway.admission import AdmissionTicket
from foveal.services.gateway.concurrency.pacing import PROMPTS_AT_ONCE, take_turn
from foveal.services.gateway.concurrency.task_groups import for_each
from foveal.services.gateway.inputs.bounds import prompt_characters
from foveal.services.gateway.model_kinds import check_task
from foveal.services.gateway.pipeline import Pipeline, Prepared
from foveal.services.gateway.pooling_calls import PoolingCalls, media_bytes
from foveal.services.gateway.pooling_intake import BatchIntake
from foveal.services.gateway.pooling_request import Input, Pooled, PoolingRequest, Results, Role, Score
from foveal.services.gateway.request import check_inputs
from foveal.settings import MIB

T = TypeVar("T")

INPUT_COST = 32  # Checking an input takes about as long as parsing this many bytes.
_TOKEN_BYTES = 40  # The memory of one token id in a tuple.
_POSITION_BYTES = 8  # Of a RoPE position. Most are small numbers, which Python shares.
_PART_BYTES = 500  # Of the records of a part or an item.
_ROWS_AT_ONCE = 256  # Of a query, in one product with a document.


class Pooler:
    """Runs one request, with `embed` or `score`. Every prompt is rendered before any runs, so refusals come first.

    A server gives its admission `ticket`, which also brings the limit of `MAX_INPUTS`.
    """

    def __init__(self, pipeline: Pipeline, request: PoolingRequest, ticket: AdmissionTicket | None = None) -> None:
        self._pipeline = pipeline
        self._ticket = ticket
        self._request = (
            replace(request, tenant=ticket.tenant, client=ticket.client, group=ticket.group) if ticket else request
        )
        self._scope = b""
        self._limit = 0
        self._held = 0
        self._prompt_tokens = 0
        self._cached_tokens = 0

    def check_embed(self, inputs: Sequence[Input]) -> None:
        """Check what needs no media data, so that a request can be refused before any download."""
        check_task(self._pipeline.pooling, "pool")
        self._check(inputs, "input")

    def check_score(self, queries: Sequence[Input], documents: Sequence[Input]) -> None:
        """As `check_embed`."""
        check_task(self._pipeline.pooling, "score")
        self._check(queries, "query")
        self._check(documents, "documents")
        if len(queries) != len(documents) and 1 not in (len(queries), len(documents)):
            raise InvalidRequest(
                f"There are {len(queries)} queries and {len(documents)} documents. Give one query, one document, or "
                "a query for each document.",
                "documents",
            )
        assert self._pipeline.pooling
        if self._pipeline.pooling.kind is Kind.SCORE:  # A lone query or document goes to the renderer with every pair.
            pairs = max(len(queries), len(documents))
            self._check_room(sum(pairs * _size(side[0]) for side in (queries, documents) if len(side) < pairs))

    async def embed(self, inputs: Sequence[Input], role: Role = "input", number_bytes: int = 4) -> Results[Pooled]:
        """What the model makes of each input. Use `check_task` first if only one vector for each will do.

        `number_bytes` is the most that each number takes in the reply, for which the ticket must have room.
        """
        await off_loop_if_large(INPUT_COST * len(inputs), self.check_embed, inputs)
        taken = await self._take("embeddings", inputs)
        prepared = await self._prepare(taken, role)
        self._reserve_reply(prepared, number_bytes)

        async def keep(_: int, pooled: Pooled) -> Pooled:
            return pooled

        return self._results(await self._run(prepared, keep))

    async def score(self, queries: Sequence[Input], documents: Sequence[Input]) -> Results[Score]:
        """A score for each pair: a reranker's own, or else the cosine or the MaxSim of the two sides' vectors.

        The lists are zipped, and one that has a single input is repeated.
        """
        await off_loop_if_large(INPUT_COST * (len(queries) + len(documents)), self.check_score, queries, documents)
        taken = await self._take("rerank", [*queries, *documents])
        queries, documents = taken[: len(queries)], taken[len(queries) :]
        pairs = [(n % len(queries), n % len(documents)) for n in range(max(len(queries), len(documents)))]
        assert self._pipeline.pooling
        if self._pipeline.pooling.kind is Kind.SCORE:
            return self._results(await self._rerank([(queries[q], documents[d]) for q, d in pairs]))
        if self._pipeline.pooling.kind is Kind.VECTOR:  # The dot product of unit vectors is their cosine.
            self._request = replace(self._request, params=replace(self._request.params, use_activation=True))
        return self._results(await self._compare(queries, documents, pairs))

    async def _rerank(self, pairs: Sequence[tuple[Input, Input]]) -> list[Score]:
        async def prepare(index: int) -> Prepared:
            query, document = pairs[index]
            if query.prompt is not None or document.prompt is not None:
                message = "A reranker takes a query and a document as text or media, and writes the prompt itself."
                raise InvalidRequest(message, (document if query.prompt is None else query).origin or None)
            parts = tuple(_shifted(part, len(query.media)) for part in document.parts)
            pair = Input(query.parts + parts, query.media + document.media, origin=document.origin)
            self._check_items(pair)
            return await self._render(pair, replace(self._request.retrieval, query=query.parts, document=parts))

        async def read(_: int, pooled: Pooled) -> Score:
            return Score(float(pooled.values[0, 0]), pooled.token_ids, pooled.cached_tokens)

        return await self._run(await for_each(len(pairs), PROMPTS_AT_ONCE, prepare), read)

    async def _compare(
        self, queries: Sequence[Input], documents: Sequence[Input], pairs: Sequence[tuple[int, int]]
    ) -> list[Score]:
        """Embed each distinct query, then score each document as its vectors arrive, so that those are not kept."""
        of_queries = await self._prepare(queries, "query")
        self._request = replace(self._request, retrieval=replace(self._request.retrieval, instruction=None))
        of_documents = await self._prepare(documents, "document")
        size = sum(len(each.generate.prompt.token_ids) for each in of_queries)
        distinct, places = await off_loop_if_large(size, _distinct, of_queries)

        async def keep(_: int, pooled: Pooled) -> Pooled:
            self._hold(pooled.values.nbytes)
            return pooled

        embedded = await self._run(distinct, keep)
        met: list[list[Pooled]] = [[] for _ in documents]
        for query, document in pairs:
            met[document].append(embedded[places[query]])

        async def compare(index: int, document: Pooled) -> list[Score]:
            self._hold(8 * sum(len(query.token_ids) + len(document.token_ids) for query in met[index]))
            size = document.values.size * sum(len(query.values) for query in met[index])
            return await off_loop_if_large(size, _scores, met[index], document)

        return [score for scores in await self._run(of_documents, compare) for score in scores]

    def _check(self, inputs: Sequence[Input], param: str) -> None:
        pooling, dimensions = self._pipeline.pooling, self._request.params.dimensions
        if pooling and dimensions and dimensions not in pooling.sizes and dimensions != pooling.width:
            raise InvalidRequest(f"dimensions is {dimensions}, but {pooling.describe_sizes()}", "dimensions")
        if not inputs:
            raise InvalidRequest(f"The list in `{param}` is empty. Give at least one input.", param)
        if self._ticket:
            check_inputs(len(inputs), param)
        for given in inputs:
            self._check_items(given)

    def _check_items(self, given: Input) -> None:
        if given.media:
            with _naming(given.origin):
                self._pipeline.intake.check([replace(item, page=0) if item.page else item for item in given.media])

    async def _take(self, operation: str, inputs: Sequence[Input]) -> list[Input]:
        """Inputs are taken in order, since one may name by uuid an item that an earlier one gave."""
        request = self._request
        self._pipeline.begin_pooling(operation, request.adapter, sum(len(given.media) for given in inputs))
        self._limit = await self._pipeline.backend.max_model_len()
        self._scope = await self._pipeline.cache_scope(request.cache_salt, request.tenant)
        intake = BatchIntake(self._pipeline, self._scope, request.client, self._ticket)
        taken = []
        for given in inputs:
            if given.media:
                await take_turn(request.client, request.group)
                with _naming(given.origin):
                    given = await intake.take(given)
                self._hold(_PART_BYTES * len(given.media))
            taken.append(given)
        return taken

    async def _prepare(self, inputs: Sequence[Input], role: Role) -> list[Prepared]:
        async def prepare(index: int) -> Prepared:
            return await self._render(inputs[index], _retrieval(inputs[index], role, self._request.retrieval))

        return await for_each(len(inputs), PROMPTS_AT_ONCE, prepare)

    async def _render(self, given: Input, retrieval: Retrieval) -> Prepared:
        request = self._request
        await take_turn(request.client, request.group)
        began = time.monotonic()
        render = RenderRequest(
            retrieval=retrieval,
            media=tuple(item.without_payload() for item in given.media),
            max_model_len=self._limit,
            processor_options=request.processor_options,
            client=request.client,
        )
        if isinstance(given.prompt, str):  # The renderer keeps one token of such a prompt's context for an answer.
            special = retrieval.add_special_tokens is not False
            render = replace(
                render, retrieval=None, text=given.prompt, add_special_tokens=special, max_model_len=self._limit + 1
            )
        with _naming(given.origin):
            self._check_media_bytes(given)
            await self._check_length(given, retrieval)
            rendered = await self._pipeline.render_with_expansions(self._scope, render)
        positions = rendered.prompt.positions.values if rendered.prompt.positions else ()
        self._hold(_TOKEN_BYTES * len(rendered.prompt.token_ids) + _POSITION_BYTES * len(positions))
        generate = GenerateRequest(
            rendered.prompt,
            given.media,
            cache_scope=self._scope,
            adapter=request.adapter,
            client=request.client,
            group=request.group,
            pooling=request.params,
        )
        return Prepared(generate, rendered, time.monotonic() - began, origin=given.origin)

    async def _check_length(self, given: Input, retrieval: Retrieval) -> None:
        """Refuse what the renderer is sure to refuse, before it is converted, sent and converted again."""
        if retrieval.truncate_prompt_tokens or retrieval.max_query_tokens or retrieval.max_document_tokens:
            return
        prompt = Chat((Message("user", given.parts),)) if given.prompt is None else given.prompt
        if isinstance(prompt, tuple):
            fewest = len(prompt)
        else:
            size = len(prompt.messages) if isinstance(prompt, Chat) else 0
            characters = await off_loop_if_large(size, prompt_characters, prompt, 0)
            fewest = characters // self._pipeline.longest_token if characters > self._limit else 0
        if fewest > self._limit:
            raise ContextTooLong(
                f"The input is too long: it has at least {fewest} tokens, and the maximum context length is "
                f"{self._limit} tokens (--max-model-len). Shorten it, or set truncate_prompt_tokens to -1."
            )

    async def _run(self, prepared: Sequence[Prepared], use: Callable[[int, Pooled], Awaitable[T]]) -> list[T]:
        """Send the prompts to the LLM, a bounded number at a time, and give each result to `use` as it arrives."""
        size = INPUT_COST * sum(1 + len(each.generate.media) for each in prepared)
        calls = await off_loop_if_large(size, PoolingCalls, self._pipeline, prepared)
        at_once = calls.admit(self._ticket) if self._ticket else self._pipeline.settings.max_choices

        async def run(index: int) -> T:
            await take_turn(self._request.client, self._request.group)
            with _naming(prepared[index].origin):
                response = await calls.send(index)
            assert response.pooled
            token_ids = prepared[index].generate.prompt.token_ids
            self._prompt_tokens += len(token_ids)
            self._cached_tokens += response.cached_tokens
            values = np.frombuffer(response.pooled.data, np.float32).reshape(response.pooled.shape)
            await off_loop_if_large(values.size // 64, _check_finite, values)
            return await use(index, Pooled(values, token_ids, response.cached_tokens))

        return await for_each(len(prepared), at_once, run)

    def _hold(self, size: int) -> None:
        """Count memory that the request's work takes. Unlike its body, that has no other limit if it is alone."""
        if self._ticket:
            self._held += size
            self._check_room(self._held)
            self._ticket.take_bytes(size)

    def _check_room(self, size: int) -> None:
        if self._ticket and size > (limit := self._pipeline.settings.max_buffered_mb) * MIB:
            raise InvalidRequest(
                f"The request's prompts would together take more than {limit} MiB (--max-buffered-mb), since each has "
                "its own copy of what they share, such as a query. Send fewer inputs, or shorter ones."
            )

    def _check_media_bytes(self, given: Input) -> None:
        """A prompt may name one item many times, and its call has a copy for each. A chat pays for each as it comes."""
        settings = self._pipeline.settings
        limit = settings.max_request_mb + (settings.max_fetch_mb or settings.max_request_mb)
        if self._ticket and media_bytes(given.media) > limit * MIB:
            raise InvalidRequest(
                f"The input's media take more than {limit} MiB (--max-request-mb and --max-fetch-mb together). An "
                "item counts each time that it is used."
            )

    def _reserve_reply(self, prepared: Sequence[Prepared], number_bytes: int) -> None:
        """The reply's size is known from its prompts, so one that cannot fit is refused before the model runs."""
        pooling, params = self._pipeline.pooling, self._request.params
        if not (self._ticket and pooling):
            return
        every_token = params.every_token or pooling.kind is Kind.TOKENS
        rows = sum(len(each.generate.prompt.token_ids) for each in prepared) if every_token else len(prepared)
        numbers = rows * (params.dimensions or pooling.dimensions or pooling.width)
        try:
            self._ticket.take_reply_bytes(numbers * (np.float32().nbytes + number_bytes))
        except InvalidRequest:
            raise InvalidRequest(
                f"The reply would have {numbers} numbers, and take more than {self._pipeline.settings.max_reply_mb} "
                "MiB (--max-reply-mb). Send fewer inputs, or ask for base64."
            ) from None

    def _results(self, items: list[T]) -> Results[T]:
        return Results(items, self._prompt_tokens, self._cached_tokens)


@contextmanager
def _naming(origin: str) -> Iterator[None]:
    """Make an error about a whole prompt name the input that it was made from."""
    try:
        yield
    except InvalidRequest as error:
        if origin and error.param in (None, "prompt", "input", "query", "documents", "messages"):
            error.param = origin
        raise


def _check_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise FovealError("The model's result is not a number. In float16 that is an overflow: try --dtype bfloat16.")


def max_sim(query: np.ndarray, document: np.ndarray) -> float:
    """The sum, over the query's rows, of each one's best dot product with a row of the document."""
    total = 0.0
    for start in range(0, len(query), _ROWS_AT_ONCE):
        raise_if_cancelled()
        total += float((query[start : start + _ROWS_AT_ONCE] @ document.T).max(axis=1).sum())
    return total


def _scores(queries: Sequence[Pooled], document: Pooled) -> list[Score]:
    return [
        Score(
            max_sim(query.values, document.values),
            query.token_ids + document.token_ids,
            query.cached_tokens + document.cached_tokens,
        )
        for query in queries
    ]


def _retrieval(given: Input, role: Role, options: Retrieval) -> Retrieval:
    parts = given.parts
    if isinstance(given.prompt, tuple):
        return replace(options, token_ids=given.prompt)
    if isinstance(given.prompt, Chat):
        if role == "input":  # The renderer takes an instruction among the chat's variables from there.
            is_variable = "instruction" in given.prompt.template_variables
            return replace(options, chat=given.prompt, instruction=None if is_variable else options.instruction)
        *system, user = given.prompt.messages or (Message("", ()),)
        instruction = [part.text for message in system for part in message.parts]
        if [message.role for message in (*system, user)] not in (["user"], ["system", "user"]) or None in instruction:
            message = f"A {role} is one user's message, perhaps after a system message whose text is the instruction."
            raise InvalidRequest(message, given.origin or None)
        parts = user.parts
        options = replace(options, instruction="".join(filter(None, instruction))) if system else options
    if role == "query":
        return replace(options, query=parts)
    return replace(options, document=parts) if role == "document" else replace(options, input=parts)


def _size(given: Input) -> int:
    return sum(_PART_BYTES + len(part.text or "") for part in given.parts)


def _shifted(part: Part, items: int) -> Part:
    return part if part.media_index is None else Part(media_index=part.media_index + items)


def _distinct(prepared: Sequence[Prepared]) -> tuple[list[Prepared], list[int]]:
    """The prompts that differ, and where each of `prepared` is among them."""
    places: dict[Hashable, int] = {}
    distinct: list[Prepared] = []
    indices = []
    for each in prepared:
        prompt, media = each.generate.prompt, each.generate.media
        key = prompt.token_ids, *(item_id(media[span.media_index], span.plan) for span in prompt.spans)
        indices.append(places.setdefault(key, len(distinct)))
        if indices[-1] == len(distinct):
            distinct.append(each)
    return distinct, indices
