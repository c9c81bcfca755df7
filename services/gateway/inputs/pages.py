"""Replacing a request's PDFs with their pages, each of which is then an image like any other."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from foveal.media.limits import MediaLimits
from foveal.records import MAX_PREDICTION_CHARACTERS, Chat, Header, Media, Modality, PageSize, Part, PdfPage
from foveal.services.gateway.request import check_parts
from foveal.settings import Settings

AnyPrompt = Chat | str | tuple[int, ...]


async def paginate(
    prompt: AnyPrompt, media: Sequence[Media], settings: Settings, read: Callable[[Media], Awaitable[Sequence[PdfPage]]]
) -> tuple[AnyPrompt, tuple[Media, ...], str]:
    """The prompt, its items, and the text of its PDFs. A raw prompt must already have a placeholder for each page.

    A PDF that has a `page` is replaced by that page alone.
    """
    items: list[Media] = []
    places: list[range] = []  # For each of `media`, the indices in `items` of what replaces it.
    text = ""
    images = sum(item.modality is Modality.IMAGE for item in media)
    for item in media:
        start = len(items)
        if item.is_pdf and item.page:
            pages = await read(replace(item, page=0))
            if item.page > len(pages):
                raise item.refuse(f"does not exist: the last page is {len(pages)}.")
            items.append(replace(item, header=_header(pages[item.page - 1].size, settings)))
        elif item.is_pdf:
            pages = await read(item)
            MediaLimits(settings).check_pages(item, len(pages))
            images += len(pages) - 1
            if images > (limit := settings.limit("image")):
                reason = f"has {len(pages)} pages, which take the prompt past {limit} images (--limit-mm-per-prompt)."
                raise item.refuse(reason)
            items += (replace(item, page=n, header=_header(page.size, settings)) for n, page in enumerate(pages, 1))
            text = "\n".join(filter(None, [text, *(page.text for page in pages)]))[:MAX_PREDICTION_CHARACTERS]
        else:
            items.append(item)
        places.append(range(start, len(items)))
    return _with_pages(prompt, places, len(items)) if isinstance(prompt, Chat) else prompt, tuple(items), text


def _header(page: PageSize, settings: Settings) -> Header:
    """A page has no pixels of its own, so it is made to fit --max-image-pixels and never refused for it."""
    size = page.fit(settings.pdf_page_pixels)
    if size.width * size.height > settings.max_image_pixels:
        size = page.fit(math.isqrt(settings.max_image_pixels))
    return Header(size.width, size.height)


def _with_pages(chat: Chat, places: Sequence[range], items: int) -> Chat:
    def indices(part: Part) -> Sequence[int | None]:
        if part.media_index is None:
            return [None]
        return places[part.media_index] if part.media_index < len(places) else [items]  # The renderer refuses it.

    check_parts(len(chat.messages), (len(indices(part)) for message in chat.messages for part in message.parts))
    messages = (
        replace(message, parts=tuple(Part(part.text, index) for part in message.parts for index in indices(part)))
        for message in chat.messages
    )
    return replace(chat, messages=tuple(messages))
