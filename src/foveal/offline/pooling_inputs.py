"""Converting the inputs of `embed`, `encode` and `score` to the gateway's `Input`."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from PIL import Image

from foveal.errors import InvalidRequest
from foveal.formats.surrogates import well_formed
from foveal.offline.items import MediaConverter
from foveal.offline.pooling_batch import Row
from foveal.offline.prompts import from_prompt, json_part
from foveal.offline.runtime import Runtime
from foveal.records import Media, Part
from foveal.services.gateway.dialects.objects import parse
from foveal.services.gateway.dialects.search.inputs import Document, Inputs
from foveal.services.gateway.pooling_request import Input, PoolingRequest

_PROMPT_START = "<|im_start|>"  # The first token of the prompts that vLLM's scripts write out for these models.


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else [given]


def as_in_vllm(given: Any) -> Any:
    """Take a string that is already in the model's format as a finished prompt, so that it is not wrapped again."""
    return {"prompt": given} if isinstance(given, str) and given.startswith(_PROMPT_START) else given


class InputReader:
    """Reads one call's inputs in order."""

    def __init__(self, converter: MediaConverter, runtime: Runtime) -> None:
        self._converter = converter
        self._runtime = runtime
        self._last_file: bytes | None = None

    def read_inputs(
        self, batch: Sequence[Any], options: Sequence[PoolingRequest]
    ) -> Iterator[tuple[Row, PoolingRequest]]:
        for index, given in enumerate(batch):
            converted, own = self._read(given, f"prompts[{index}]", options[index])
            yield (converted,), own

    def read_pairs(
        self, queries: Sequence[Any], documents: Sequence[Any], options: Sequence[PoolingRequest]
    ) -> Iterator[tuple[Row, PoolingRequest]]:
        """There is a pair for each of `options`. A side with one input is in every pair, and is read once."""
        for index, shared in enumerate(options):
            if index < len(queries):
                query, of_query = self._read(queries[index], f"data_1[{index}]", shared)
            if index < len(documents):
                document, of_document = self._read(documents[index], f"data_2[{index}]", shared)
            salt = of_document.cache_salt or of_query.cache_salt
            processor_options = of_query.processor_options | of_document.processor_options
            yield (query, document), replace(shared, cache_salt=salt, processor_options=processor_options)

    def _read(self, given: Any, origin: str, options: PoolingRequest) -> tuple[Input, PoolingRequest]:
        """The input, and the call's `options` with the input's own salt and processor options."""
        try:
            converted, options = self._convert(given, origin, options)
        except InvalidRequest as error:
            error.add_note(f"This is {origin}.")
            raise
        return replace(converted, media=tuple(map(self._shared, converted.media)), origin=origin), options

    def _convert(self, given: Any, origin: str, options: PoolingRequest) -> tuple[Input, PoolingRequest]:
        if isinstance(given, str):
            return Input((Part(well_formed(given)),)), options
        if isinstance(given, Image.Image):
            given = {"multi_modal_data": {"image": given}}
        if not isinstance(given, Mapping):
            message = (
                "An input is a string, a PIL image or a dict. A file goes in {'multi_modal_data': {'image': ...}}."
            )
            raise InvalidRequest(message, "prompt")
        fields = dict(given)
        page = fields.pop("page", None)
        content = fields.pop("content", None)
        is_finished = any(fields.get(key) is not None for key in ("prompt", "prompt_token_ids"))
        request = from_prompt(fields if is_finished else {**fields, "prompt": ""}, self._converter)
        media = tuple(replace(item, origin=f"{origin}.{item.origin}") for item in request.media)
        if content is not None and (is_finished or media):
            raise InvalidRequest("An input with `content` has no prompt and no multi_modal_data.", "content")
        if content is not None:
            converted = self._from_content(content, origin)
        elif is_finished:
            converted = Input(media=media, prompt=request.prompt)
        elif media:
            converted = Input(tuple(Part(media_index=index) for index in range(len(media))), media)
        else:
            raise InvalidRequest("An input needs content, multi_modal_data, prompt or prompt_token_ids.", "prompt")
        cuts = options.retrieval
        is_cut = cuts.truncate_prompt_tokens > 0 or cuts.max_query_tokens or cuts.max_document_tokens
        if is_cut and isinstance(converted.prompt, str):
            raise InvalidRequest("A finished prompt cannot be truncated. Give only its text, as a string.", "prompt")
        options = replace(options, cache_salt=request.cache_salt, processor_options=request.processor_options)
        return converted if page is None else _with_page(converted, page), options

    def _from_content(self, content: Any, origin: str) -> Input:
        """Parse the parts with the server's own parser, as `from_conversation` does."""
        in_memory: dict[str, Media] = {}
        if isinstance(content, list | tuple):
            content = [
                json_part(x, f"{origin}.content[{p}]", self._converter, in_memory) for p, x in enumerate(content)
            ]
        try:
            body = json.dumps({"content": content}).encode()
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"{error}. An image goes in an image_pil part.", "content") from None
        inputs = Inputs.read([(parse(Document, body), origin)])
        (given,) = inputs.filled(self._runtime.call(lambda services: services.fetcher.fill(inputs.sources)))
        return replace(given, media=tuple(in_memory.get(item.origin, item) for item in given.media))

    def _shared(self, item: Media) -> Media:
        """Give consecutive pages of a PDF the same object as their file, so that it is held and hashed once."""
        if item.file is None:
            return item
        if item.file != self._last_file:
            self._last_file = item.file
        return replace(item, file=self._last_file)


def _with_page(given: Input, page: Any) -> Input:
    if isinstance(page, bool) or not isinstance(page, Integral) or int(page) < 1:
        raise InvalidRequest(f"page is counted from 1, so it cannot be {page!r}.", "page")
    if len(given.media) != 1:
        raise InvalidRequest("An input with a page needs exactly one item, which is a PDF.", "page")
    return replace(given, media=(replace(given.media[0], page=int(page)),))
