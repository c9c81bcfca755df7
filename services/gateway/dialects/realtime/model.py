"""A session's calls to the pipeline. Each is an ordinary chat, so caches, routing and failover are chat's."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import takewhile

import numpy as np

from foveal.errors import FovealError
from foveal.records import EncodeRequest, Media, Modality, Prompt
from foveal.services.gateway.admission import AdmissionTicket
from foveal.services.gateway.backend import GrpcBackend
from foveal.services.gateway.dialects import Sources
from foveal.services.gateway.dialects.realtime.client_events import (
    MAX_SESSION_PARTS,
    AnswerOptions,
    ImageContent,
    NewItem,
    SessionOptions,
)
from foveal.services.gateway.dialects.realtime.items import TURN_TOKENS, Amounts, HeldItem, chat_of
from foveal.services.gateway.inputs.fetch import Fetcher
from foveal.services.gateway.pipeline import Pipeline, Prepared
from foveal.services.gateway.request import Delta, Request
from foveal.services.gateway.telemetry.request_stats import current_request_stats
from foveal.settings import MIB

_ANSWER_TOKENS = 1024  # The least room that a full session keeps for an answer, if the context is large enough.
_ANSWER_SHARE = 1 / 4  # The most of the context that it keeps for one.


class SessionModel:
    """The model as one session uses it."""

    def __init__(self, pipeline: Pipeline, backend: GrpcBackend, fetcher: Fetcher, ticket: AdmissionTicket) -> None:
        self._pipeline = pipeline
        self._backend = backend
        self._fetcher = fetcher
        self._blank = Request("", tenant=ticket.tenant, client=ticket.client, fit_max_tokens=True)
        self._template_tokens = 0  # Those of a chat with one empty message.
        self._instructions = "", 0  # The last that were counted, and their tokens.
        self._prefilled: list[bytes] = []  # The hashes of the images in the last prompt that was prefilled.

    async def name(self, model: str) -> str:
        """What a session's `model` is called in its events. Raises if it is not served."""
        return await self._backend.adapter(model) or self._pipeline.settings.name

    async def take(self, given: NewItem, origin: str) -> HeldItem:
        """Decode an item's data URLs, and check and hash its images, once. Errors call the item `origin`."""
        sources: Sources = [
            (Media(Modality.IMAGE, low_detail=part.detail == "low", origin=f"{origin}.content[{i}]"), part.image_url)
            for i, part in enumerate(given.content)
            if isinstance(part, ImageContent)
        ]
        self._pipeline.intake.check([media for media, _ in sources])
        media = iter(await self._pipeline.take(replace(self._blank, media=await self._fetcher.fill(sources))))
        content = tuple(next(media) if isinstance(part, ImageContent) else part.text for part in given.content)
        return HeldItem(given.id, given.role, content)

    async def thumbnail(self, frame: HeldItem) -> bytes:
        return await self._backend.thumbnail(frame.media[0], self._blank.client)

    async def count(self, content: tuple[str | Media, ...]) -> int:
        """About how many tokens an item adds to a prompt. Raises if the renderer refuses it."""
        self._template_tokens = self._template_tokens or await self._prompt_tokens((".",)) - 1
        margin = TURN_TOKENS if any(isinstance(part, str) for part in content) else 1
        return max(await self._prompt_tokens(content) - self._template_tokens, 0) + margin

    async def _prompt_tokens(self, content: tuple[str | Media, ...]) -> int:
        chat, media = chat_of("", [HeldItem("", "user", content)])
        request = replace(self._blank, prompt=chat, media=media, taken=True)
        return len(
            (await self._pipeline.render(request, await self._backend.max_model_len())).rendered.prompt.token_ids
        )

    async def limits(self, options: SessionOptions) -> Amounts:
        """What a session's items may add up to."""
        if (text := options.instructions) != self._instructions[0]:
            self._instructions = text, await self.count((text,)) if text else 0
        taken = self._template_tokens + self._instructions[1]
        context = await self._backend.max_model_len()
        tokens = context - taken - int(min(max(options.max_tokens or 0, _ANSWER_TOKENS), _ANSWER_SHARE * context))
        settings = self._pipeline.settings
        tokens = min(tokens, options.truncation.token_limits.post_instructions or tokens)
        return Amounts(tokens, settings.limit("image"), settings.max_session_mb * MIB, MAX_SESSION_PARTS)

    async def prepare(
        self, model: str, options: AnswerOptions, items: Sequence[HeldItem], ticket: AdmissionTicket
    ) -> tuple[Request, Prepared]:
        chat, media = chat_of(options.instructions, items)
        request = replace(
            self._blank,
            prompt=replace(chat, template_variables=options.template_variables()),
            media=media,
            sampling=options.sampling(),
            adapter=await self._backend.adapter(model),
            group=ticket.group,
            taken=True,
            seen_media=self._count_prefilled(media),
        )
        return request, await self._pipeline.prepare(request)

    def _count_prefilled(self, media: Sequence[Media]) -> int:
        pairs = zip(self._prefilled, media, strict=False)
        return len([*takewhile(lambda pair: pair[0] == pair[1].content_hash, pairs)])

    async def encode(self, prepared: Prepared, item: HeldItem) -> None:
        """Put an item's embeddings in the encoder's cache. Its prefill meets any error again, and reports it."""
        call = prepared.generate
        own = {media.origin for media in item.media}
        spans = [span for span in call.prompt.spans if call.media[span.media_index].origin in own]
        with suppress(FovealError):
            for place, span in enumerate(spans):
                media = call.media[span.media_index]
                await self._backend.encode_ahead(
                    EncodeRequest(media, span.plan, call.cache_scope, client=call.client, place=place)
                )

    async def prefill(self, prepared: Prepared, ends_in_image: bool) -> None:
        """Generate one token, which leaves the prompt in the prefix cache. It is not an answer, and counts as none."""
        call = prepared.generate
        generate = replace(
            call,
            prompt=_up_to_last_item(call.prompt) if ends_in_image else call.prompt,
            sampling=replace(call.sampling, max_tokens=1),
            seen_media=self._count_prefilled(call.media),
        )
        stats = current_request_stats.get()
        async with aclosing(self._backend.generate(generate)) as responses:
            async for response in responses:
                stats.first_token = stats.seconds
                stats.prompt_tokens = len(generate.prompt.token_ids)
                stats.cached_tokens = response.cached_tokens
                stats.timings = response.timings
        self._prefilled = [media.content_hash for media in generate.media]

    def answer(self, request: Request, prepared: Prepared) -> AsyncGenerator[Delta, None]:
        return self._pipeline.answer(request, prepared)


def _up_to_last_item(prompt: Prompt) -> Prompt:
    """Leave out the end of the user's turn, whose place the next frame or question takes."""
    end = prompt.spans[-1].offset + prompt.spans[-1].length
    if positions := prompt.positions:
        positions = replace(positions, values=positions.values[: end * positions.axes])
    return Prompt(prompt.token_ids[:end], prompt.spans, positions)


def change(last: HeldItem, frame: HeldItem) -> float:
    """The largest difference between thumbnails' cells, from 0 to 1. It is 1 if one is missing or `detail` differs."""
    before, after = last.thumbnail, frame.thumbnail
    if not before or len(before) != len(after) or last.media[0].low_detail != frame.media[0].low_detail:
        return 1
    return int(np.abs(np.frombuffer(before, np.uint8).astype(np.int16) - np.frombuffer(after, np.uint8)).max()) / 255
