"""The forms in which a client gives one thing to embed or score, and their translation to the core's `Input`."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field, Tag

from foveal import records
from foveal.errors import InvalidRequest
from foveal.records import Chat, Media, Modality
from foveal.services.gateway.dialects import Sources, TokenId
from foveal.services.gateway.dialects.conversation import image
from foveal.services.gateway.dialects.objects import LIST, MESSAGES, OBJECT, TEXT, TOKENS, Object, or_string
from foveal.services.gateway.dialects.openai import parts
from foveal.services.gateway.dialects.openai.messages import MessageParam, to_message, to_parts
from foveal.services.gateway.pooling_request import Input
from foveal.services.gateway.request import MAX_PARTS, Source


class PagedFile(parts.File):
    page: Annotated[int, Field(ge=1, lt=2**31)] | None = None


class PagePart(parts.FilePart):
    """A PDF, or one page of it."""

    file: PagedFile = PagedFile()

    def item(self) -> tuple[Media, Source]:
        return Media(Modality.IMAGE, is_pdf=True, page=self.file.page or 0), parts.as_data_url(self.file.file_data)


SearchPart = Annotated[
    parts.TextPart
    | parts.ImagePart
    | parts.VideoPart
    | parts.FramesPart
    | parts.AudioPart
    | parts.InputAudioPart
    | PagePart
    | parts.EmbedsPart,
    Field(discriminator="type"),
]
Content = Annotated[
    list[SearchPart],
    Field(max_length=MAX_PARTS, fail_fast=True),
    or_string(lambda text: [{"type": "text", "text": text}]),
]


class SearchMessage(MessageParam):
    content: Content = []  # type: ignore[assignment]


class Document(Object):
    """Jina's `image` and `text`, or vLLM's `content`. An image is a URL or bare base64."""

    image: str | None = None
    text: str | None = None
    content: Content = []


TextForm = Annotated[str, Tag(TEXT)]
TokensForm = Annotated[list[TokenId], Field(min_length=1, fail_fast=True), Tag(TOKENS)]
MessagesForm = Annotated[list[SearchMessage], Field(min_length=1, max_length=MAX_PARTS, fail_fast=True), Tag(MESSAGES)]
ObjectForm = Annotated[Document, Tag(OBJECT)]


def form_of(value: Any) -> str | None:
    """The tag of the form that a JSON value has."""
    if not isinstance(value, list):
        return TEXT if isinstance(value, str) else OBJECT if isinstance(value, dict) else None
    first = value[0] if value else None
    return TOKENS if isinstance(first, int) else MESSAGES if isinstance(first, dict) and "role" in first else LIST


def each_input(given: Any, name: str) -> list[tuple[Any, str]]:
    """The inputs in a validated field that holds one or a list of them, each with where it is."""
    if isinstance(given, list) and not (given and isinstance(given[0], int | SearchMessage)):
        return [(each, f"{name}[{index}]") for index, each in enumerate(given)]
    return [(given, name)]


@dataclass(slots=True)
class Inputs:
    """A request's inputs, whose media have no payloads yet. A source that several of them give is listed once."""

    items: list[Input] = field(default_factory=list)
    sources: Sources = field(default_factory=list)
    places: list[list[int]] = field(default_factory=list)  # For each input, where its media are in `sources`.

    @classmethod
    def read(cls, given: Sequence[tuple[Any, str]], chat: Chat | None = None) -> "Inputs":
        """`chat` has the options of each conversation."""
        inputs = cls()
        known: dict[Hashable, int] = {}
        pieces = 0
        for value, where in given:
            sources: Sources = []
            item = _input(value, where, sources, chat or Chat(()))
            messages = item.prompt.messages if isinstance(item.prompt, Chat) else ()
            pieces += len(item.parts) + sum(1 + len(message.parts) for message in messages)
            if pieces > MAX_PARTS:
                raise InvalidRequest(f"There are more than {MAX_PARTS} messages and parts. Send fewer inputs.", where)
            places = []
            for media, source in sources:
                key = bool(media.uuid), frozenset(source.items()) if isinstance(source, dict) else source
                places.append(known.setdefault(key, len(inputs.sources)))
                if places[-1] == len(inputs.sources):
                    inputs.sources.append((media, source))
            inputs.items.append(replace(item, media=tuple(media for media, _ in sources)))
            inputs.places.append(places)
        return inputs

    def filled(self, fetched: Sequence[Media]) -> list[Input]:
        """The inputs with their payloads. `fetched` has an item for each of `sources`."""

        def fill(item: Media, place: int) -> Media:
            data = fetched[place]
            return replace(item, file=data.file, frames=data.frames, embeddings=data.embeddings, extras=data.extras)

        pairs = zip(self.items, self.places, strict=True)
        return [replace(given, media=tuple(map(fill, given.media, places))) for given, places in pairs]


def _input(value: Any, where: str, sources: Sources, chat: Chat) -> Input:
    if isinstance(value, str):
        return Input((records.Part(value),), origin=where)
    if isinstance(value, Document):
        return Input(_document(value, where, sources), origin=where)
    if isinstance(value[0], int):
        return Input(prompt=tuple(value), origin=where)
    messages = tuple(to_message(message, f"{where}[{index}]", sources) for index, message in enumerate(value))
    return Input(prompt=replace(chat, messages=messages), origin=where)


def _document(document: Document, where: str, sources: Sources) -> tuple[records.Part, ...]:
    found = []
    if (url := document.image) is not None:  # Base64 has no colon, and a URL has one after its scheme.
        found.append(image(url if ":" in url[:16] else parts.as_data_url(url), f"{where}.image", sources))
    if document.text is not None:
        found.append(records.Part(document.text))
    found += to_parts(document.content, where, sources)
    if not found:
        raise InvalidRequest(f"{where} has no text, image or content.", where)
    return tuple(found)
