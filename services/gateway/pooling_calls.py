"""Sending one request's prompts to the LLM, without a copy of a PDF for each of its pages."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from foveal.errors import FileNeeded, Overloaded
from foveal.records import GenerateResponse, Media
from foveal.services.gateway.admission import AdmissionTicket
from foveal.services.gateway.inputs.intake import size_of
from foveal.services.gateway.pipeline import Pipeline, Prepared
from foveal.settings import MIB

_CALLS_AT_ONCE = 64  # Of one request's. Its other prompts wait in the gateway.
_BYTES_AT_ONCE = 128 * MIB  # Of media in those calls.


class PoolingCalls:
    """A page goes without its file, which an encoder has kept since it listed the pages.

    If the page reaches an encoder that lacks the file, the call is made again with it, and that encoder keeps it too.
    """

    def __init__(self, pipeline: Pipeline, prepared: Sequence[Prepared]) -> None:
        self._pipeline = pipeline
        self._whole = prepared
        self._light = list(map(_without_pdfs, prepared))
        largest = max(media_bytes(each.generate.media) for each in prepared)
        self._deliveries = asyncio.Semaphore(max(_BYTES_AT_ONCE // max(largest, 1), 1))

    def admit(self, ticket: AdmissionTicket) -> int:
        """How many of the calls may run at once. A server that is nearly full runs fewer, and does not refuse."""
        largest = sorted((each.generate for each in self._light), key=lambda call: -media_bytes(call.media))
        count = min(len(largest), _CALLS_AT_ONCE, self._pipeline.settings.max_choices)
        while count > 1:
            with suppress(Overloaded):
                if sum(media_bytes(call.media) for call in largest[:count]) <= _BYTES_AT_ONCE:
                    ticket.cover(largest[:count])
                    return count
            count //= 2
        ticket.cover(largest[:1])
        return 1

    async def send(self, index: int) -> GenerateResponse:
        light, whole = self._light[index], self._whole[index]
        if light is whole:
            return await self._pipeline.pool(whole)
        with suppress(FileNeeded):
            return await self._pipeline.pool(light)
        must_wait = self._deliveries.locked()
        async with self._deliveries:
            if must_wait:  # The calls ahead of this one have probably brought the file.
                with suppress(FileNeeded):
                    return await self._pipeline.pool(light)
            return await self._pipeline.pool(whole)


def media_bytes(media: Sequence[Media]) -> int:
    """What a call with these items carries. The pages of a PDF share its file, and any other item has its own copy."""
    files = {item.content_hash: len(item.file or b"") for item in media if item.page}
    return sum(files.values()) + sum(size_of(item) for item in media if not item.page)


def _without_pdfs(prepared: Prepared) -> Prepared:
    call = prepared.generate
    if not any(item.page for item in call.media):
        return prepared
    media = tuple(item.without_payload() if item.page else item for item in call.media)
    return replace(prepared, generate=replace(call, media=media))
