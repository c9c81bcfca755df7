"""The gateway's core: it takes one request through the renderer and the LLM, whatever its wire format."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from llguidance import LLTokenizer

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.context import check_context
from foveal.errors import InvalidRequest, Unavailable
from foveal.formats import marks
from foveal.formats.calls.xml import ParameterTypes
from foveal.formats.grammar import compose_for_parser, may_be_slow_to_compose
from foveal.formats.tokenizer import load_tokenizer
from foveal.formats.vocabulary import vocabulary_loader
from foveal.records import (
    Chat,
    ExpandRequest,
    Expansion,
    GenerateRequest,
    GenerateResponse,
    Grammar,
    Header,
    Media,
    PdfPage,
    RenderRequest,
    RenderResponse,
    Sampling,
    Size,
    Syntax,
    TileSources,
    Timings,
    ToolChoice,
    digest,
)
from foveal.rpc.threads import off_loop, off_loop_if_large
from foveal.services.gateway.concurrency.subprocesses import in_subprocess
from foveal.services.gateway.inputs.bounds import check_choices, check_grammar, prompt_characters, sampling_bytes
from foveal.services.gateway.inputs.intake import Intake
from foveal.services.gateway.inputs.pages import paginate
from foveal.services.gateway.model_kinds import check_task
from foveal.services.gateway.outputs.choice import Choice
from foveal.services.gateway.outputs.detokenizer import NullTokenizer
from foveal.services.gateway.request import Delta, ItemDetails, Request
from foveal.settings import Settings

_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_LONGEST_UNCHECKED = 2**18  # Characters. A shorter prompt costs little to send to the renderer, whatever it answers.


class Backend(Protocol):
    """The services behind the gateway."""

    async def max_model_len(self) -> int: ...

    async def probe(self, media: Media, cache_scope: bytes, client: bytes) -> Header: ...

    async def read_pdf(self, media: Media, cache_scope: bytes, client: bytes) -> tuple[PdfPage, ...]: ...

    async def expand(self, request: ExpandRequest) -> Expansion: ...

    async def render(self, request: RenderRequest) -> RenderResponse: ...

    def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateResponse, None]: ...


@dataclass(frozen=True, slots=True)
class Prepared:
    """A request that has been rendered, and is ready to send to the LLM."""

    generate: GenerateRequest
    rendered: RenderResponse
    seconds: float = 0.0  # The time that media intake and rendering took.
    # The tools that the model may call and their parameters' types, if parsing its call format needs them.
    tool_types: dict[str, ParameterTypes] | None = None
    origin: str = ""  # Where the client gave an input to embed or score, for errors to name.

    def items(self, tiles: tuple[TileSources, ...] = ()) -> tuple[ItemDetails, ...]:
        """The details of each media item in the prompt. `tiles` says where the LLM got their embeddings."""
        sources = {each.media_index: each for each in tiles}
        details = []
        for span, layout in zip(self.rendered.prompt.spans, self.rendered.layouts, strict=True):
            item = self.generate.media[span.media_index]
            item_tiles = sources.get(span.media_index) or TileSources(span.media_index)
            size = Size(item.header.width, item.header.height)
            times = tuple(item.header.frame_times[frame] for frame in span.plan.frames if item.header.frame_times)
            details.append(
                ItemDetails(item.origin, item.modality, span.plan.tokens, size, layout, item_tiles, item.page, times)
            )
        return tuple(details)


class Pipeline:
    """A caller runs `prepare` and then `answer` for each request, or only `render` to count its tokens."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, backend: Backend) -> None:
        self.settings = settings
        self.backend = backend
        self.pooling = checkpoint.pooling
        self.intake = Intake(settings, backend.probe)
        checkpoint = checkpoint.in_mode(settings.tokenizer_mode)
        self.tokenizer = NullTokenizer() if settings.skip_tokenizer_init else load_tokenizer(checkpoint)
        generation = checkpoint.generation
        self.defaults = {name: generation[name] for name in _MODEL_DEFAULTS if generation.get(name) is not None}
        self._load_vocabulary = vocabulary_loader(checkpoint)
        self._vocabulary: LLTokenizer | None = None
        self._loading = asyncio.Lock()

    async def vocabulary(self) -> LLTokenizer:
        """Each token's bytes, for logprobs. Loading holds the GIL for up to a second, so servers do it at startup."""
        async with self._loading:
            self._vocabulary = self._vocabulary or await asyncio.to_thread(self._load_vocabulary)
        return self._vocabulary

    def check(self, request: Request, prompts: int = 1) -> None:
        """Check the limits that need no media data, so that a request can be refused before any download."""
        check_choices(prompts * request.sampling.get("n", 1), self.settings)
        with _naming_the_grammar(request):
            check_grammar(request.sampling.get("grammar"), self.settings)
        self.intake.check(request.media)

    async def take(self, request: Request) -> tuple[Media, ...]:
        """Check and hash a request's media, for a caller that will use them in many prompts: see `Request.taken`."""
        scope = await self.cache_scope(request.cache_salt, request.tenant)
        return await self.intake.take(request.media, scope, request.client)

    async def cache_scope(self, salt: str, tenant: bytes) -> bytes:
        tenant = b"" if self.settings.share_across_tenants else tenant
        return await off_loop_if_large(len(salt), _cache_scope, salt, tenant)

    async def render(self, request: Request, limit: int) -> Prepared:
        """Render the prompt, which must have fewer than `limit` tokens.

        No tower runs, and sampling keeps its defaults.
        """
        began = time.monotonic()
        prompt = request.prompt
        await self._check_length(prompt, limit)
        scope = await self.cache_scope(request.cache_salt, request.tenant)
        media = request.media if request.taken else await self.intake.take(request.media, scope, request.client)
        text_layer = ""
        if any(item.is_pdf for item in media):
            prompt, media, text_layer = await paginate(
                prompt, media, self.settings, lambda pdf: self.backend.read_pdf(pdf, scope, request.client)
            )
        rendered = await self.render_with_expansions(
            scope,
            RenderRequest(
                chat=prompt if isinstance(prompt, Chat) else None,
                text=prompt if isinstance(prompt, str) else None,
                token_ids=prompt if isinstance(prompt, tuple) else (),
                media=tuple(item.without_payload() for item in media),
                max_model_len=limit,
                processor_options=request.processor_options,
                add_special_tokens=request.add_special_tokens,
                client=request.client,
                call_formats=tuple(marks.OPENING),
            ),
        )
        generate = GenerateRequest(
            rendered.prompt, media, Sampling(), scope, request.adapter, client=request.client, group=request.group
        )
        # The LLM needs a tokenizer to draft from text.
        prediction = request.prediction or ("" if self.settings.skip_tokenizer_init else text_layer)
        generate = replace(generate, prediction=prediction, seen_media=request.seen_media)
        return Prepared(generate, rendered, time.monotonic() - began)

    async def render_with_expansions(self, scope: bytes, request: RenderRequest) -> RenderResponse:
        """The renderer cannot plan the images of a model that runs through transformers, so the encoder does."""
        if not (rendered := await self.backend.render(request)).needs_expansions:
            return rendered
        media = []
        tokens = 0
        for item in request.media:
            image = Media(
                item.modality, header=item.header, low_detail=item.low_detail, origin=item.origin, page=item.page
            )
            if item.header.width:  # The renderer refuses embeddings whose size is not given.
                expansion = await self.backend.expand(
                    ExpandRequest(image, len(request.media) > 1, scope, request.client)
                )
                tokens += expansion.plan.tokens
                check_context(tokens, None, request.max_model_len, exact=False)
                item = replace(item, expansion=expansion)
            media.append(item)
        return await self.backend.render(replace(request, media=tuple(media)))

    async def _check_length(self, prompt: Chat | str | tuple[int, ...], limit: int) -> None:
        """Refuse what the renderer is sure to refuse, before it is converted, sent and converted again."""
        if isinstance(prompt, tuple) or self.settings.skip_tokenizer_init:
            return
        size = 0
        if isinstance(prompt, Chat):
            check_context(prompt.fewest_tokens, None, limit, exact=False)
            nested = any(isinstance(value, dict | list) for value in prompt.template_variables.values())
            size = _LONGEST_UNCHECKED if nested else sum(1 + len(each.tool_calls) for each in prompt.messages)
        if await off_loop_if_large(size, prompt_characters, prompt, _LONGEST_UNCHECKED) >= _LONGEST_UNCHECKED:
            await off_loop(_LONGEST_UNCHECKED, self._check_characters, prompt, limit)

    def _check_characters(self, prompt: Chat | str, limit: int) -> None:
        characters = prompt_characters(prompt, limit * self.longest_token)
        check_context(characters // self.longest_token, None, limit, exact=False)

    @cached_property
    def longest_token(self) -> int:
        """In characters. Finding it holds the GIL, so servers do that at startup."""
        return max(map(len, self.tokenizer.get_vocab()), default=1)

    async def prepare(self, request: Request) -> Prepared:
        """Validate and render a request, and build its LLM call. Nearly every refusal happens here."""
        check_task(self.pooling, "generate")
        self.check(request)
        size = sampling_bytes(request.sampling.get("logit_bias", {}), None)
        given: dict[str, Any] = {"seed": secrets.randbits(63), **self.defaults, **request.sampling}
        # Constructing `Sampling` validates every entry of logit_bias, which is slow if there are many.
        sampling = await off_loop_if_large(size, lambda: Sampling(**given))
        if request.stop and self.settings.skip_tokenizer_init:
            raise InvalidRequest("Stop strings need a tokenizer, and --skip-tokenizer-init is set.", param="stop")
        limit = await self.backend.max_model_len()
        prepared = await self.render(request, limit)
        rendered = prepared.rendered
        choice = request.tool_choice
        # A `max_tokens` of the whole context can only mean "as many as fit".
        if sampling.max_tokens and (request.fit_max_tokens or sampling.max_tokens >= limit):
            given["max_tokens"] = min(sampling.max_tokens, limit - len(rendered.prompt.token_ids))
        check_context(len(rendered.prompt.token_ids), given.get("max_tokens"), limit)
        if not request.ignore_eos:
            given["stop_token_ids"] = sampling.stop_token_ids + rendered.stop_token_ids
        if isinstance(chat := request.prompt, Chat) and rendered.syntax and choice:
            syntax = replace(rendered.syntax, may_think=False) if chat.continue_final_message else rendered.syntax
            if chat.tools or choice.required or choice.names or (sampling.grammar and syntax.may_think):
                with _naming_the_grammar(request):
                    given["grammar"], types = await self._compose(sampling.grammar, chat.tools, choice, syntax)
                prepared = replace(prepared, tool_types=types)
        sampling = await off_loop_if_large(size, lambda: Sampling(**given))
        return replace(prepared, generate=replace(prepared.generate, sampling=sampling))

    async def _compose(
        self, answer: Grammar | None, tools: tuple[str, ...], choice: ToolChoice, syntax: Syntax
    ) -> tuple[Grammar | None, dict[str, ParameterTypes] | None]:
        """One grammar for the answer's format, its tool calls and its reasoning, and `Prepared.tool_types`."""
        size = sampling_bytes({}, answer) + sum(map(len, tools))
        is_slow = may_be_slow_to_compose(answer, tools, syntax)
        run = in_subprocess if is_slow else off_loop
        grammar, types = await run(size, compose_for_parser, answer, tools, choice, syntax)
        check_grammar(grammar, self.settings)
        return grammar, types

    async def answer(self, request: Request, prepared: Prepared) -> AsyncGenerator[Delta, None]:
        """Yield a delta for each group of tokens that a choice generates. Closing the stream cancels the LLM call."""
        generate = prepared.generate
        syntax = prepared.rendered.syntax
        needs_pieces = generate.sampling.logprobs is not None and not self.settings.skip_tokenizer_init
        vocabulary = await self.vocabulary() if needs_pieces else None
        choices = {
            index: Choice(request, generate, syntax, self.tokenizer, vocabulary, prepared.tool_types)
            for index in range(generate.sampling.n)
        }
        timings = Timings()
        tiles = tuple[TileSources, ...]()
        cached = None
        timings_received_at = 0.0
        with _naming_the_grammar(request):
            async with aclosing(self.backend.generate(generate)) as responses:
                async for response in responses:
                    if response.timings:
                        timings = replace(response.timings, render=prepared.seconds)
                        timings_received_at = time.monotonic()
                    # Report the first choice's cache hits, since later choices always hit the prompt that it prefilled.
                    if cached is None:
                        tiles = response.tiles
                        cached = response.cached_tokens
                    # A stop string ended this choice, and the LLM call goes on for the other choices.
                    if not (choice := choices.get(response.choice)):
                        continue
                    is_first = not choice.generated
                    delta = choice.add(response, cached)
                    if delta.finish_reason:
                        del choices[response.choice]
                        decode = timings.decode + time.monotonic() - timings_received_at
                        delta = replace(delta, timings=replace(timings, decode=decode), media=prepared.items(tiles))
                    elif is_first:
                        delta = replace(delta, timings=timings)
                    yield delta
                    if not choices:
                        return
        raise Unavailable("The LLM's stream ended before the answer did.")

    def begin_pooling(self, operation: str, adapter: str, items: int) -> None:
        """`Pooler` calls this once for each request, so that a subclass can record it."""

    async def pool(self, prepared: Prepared) -> GenerateResponse:
        """Prefill one prompt for `Pooler`. The response has its vectors or its score."""
        async with aclosing(self.backend.generate(prepared.generate)) as responses:
            answers = [response async for response in responses if response.pooled]
        if not answers:
            raise Unavailable("The LLM's stream ended with no result.")
        timings = answers[0].timings
        return replace(answers[0], timings=timings and replace(timings, render=prepared.seconds))


def _cache_scope(salt: str, tenant: bytes) -> bytes:
    return digest(salt.encode(), *filter(None, [tenant]))


@contextmanager
def _naming_the_grammar(request: Request) -> Iterator[None]:
    """Make an error about the grammar name the field in which the client gave it."""
    try:
        yield
    except InvalidRequest as error:
        if error.param == "grammar":
            error.param = request.grammar_field if "grammar" in request.sampling else "tools"
        raise
