"""Taking in the media of a request that has many inputs. An item that several of them share is read once."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from foveal.records import Chat, Media, Message, Modality, PdfPage
from foveal.services.gateway.admission import AdmissionTicket
from foveal.services.gateway.inputs.intake import size_of
from foveal.services.gateway.inputs.pages import paginate
from foveal.services.gateway.pipeline import Pipeline
from foveal.services.gateway.pooling_request import Input


class BatchIntake:
    """One request's intake. Inputs share an item by holding the same payload object."""

    def __init__(self, pipeline: Pipeline, scope: bytes, client: bytes, ticket: AdmissionTicket | None = None) -> None:
        self._pipeline = pipeline
        self._scope = scope
        self._client = client
        self._ticket = ticket
        self._items: dict[Hashable, Media] = {}
        # The server's store may lack room for an item, or another request may give its uuid to a different one.
        self._by_uuid: dict[tuple[Modality, str], Media] = {}
        self._pages: dict[bytes, Sequence[PdfPage]] = {}

    async def take(self, given: Input) -> Input:
        """The input with each item's hash and header filled in, and each PDF replaced by its pages."""
        media = tuple([await self._take_item(item) for item in given.media])
        if not any(item.is_pdf for item in media):
            return replace(given, media=media)
        settings = self._pipeline.settings
        if given.prompt is not None:
            prompt, media, _ = await paginate(given.prompt, media, settings, self._read_pdf)
            return replace(given, prompt=prompt, media=media)
        chat, media, _ = await paginate(Chat((Message("user", given.parts),)), media, settings, self._read_pdf)
        assert isinstance(chat, Chat)
        return replace(given, parts=chat.messages[0].parts, media=media)

    async def _take_item(self, item: Media) -> Media:
        name = item.modality, item.uuid
        if not item.uuid or item != item.without_payload():
            payloads = item.file, item.frames, item.raw, item.embeddings, *item.extras.values()
            key = name, item.is_pdf, item.header, *map(id, payloads)
            if key not in self._items:
                self._items[key] = await self._take_new(item)
            known = self._items[key]
        elif name in self._by_uuid:
            known = self._by_uuid[name]
        else:
            known = await self._take_new(item)
            if self._ticket:
                self._ticket.take_bytes(size_of(known))
        if item.uuid:
            self._by_uuid[name] = known
        taken = replace(known, options=item.options, low_detail=item.low_detail, origin=item.origin)
        if item.page and not taken.is_pdf:
            raise taken.refuse("is not a PDF, so leave out `page`.")
        return replace(taken, page=item.page)

    async def _take_new(self, item: Media) -> Media:
        (taken,) = await self._pipeline.intake.take((replace(item, page=0),), self._scope, self._client)
        return taken

    async def _read_pdf(self, pdf: Media) -> Sequence[PdfPage]:
        if pdf.content_hash not in self._pages:
            self._pages[pdf.content_hash] = await self._pipeline.backend.read_pdf(pdf, self._scope, self._client)
        return self._pages[pdf.content_hash]
