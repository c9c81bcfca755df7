"""Converting vLLM-style prompts and conversations to the gateway's `Request`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from foveal.errors import InvalidRequest
from foveal.formats.surrogates import well_formed
from foveal.offline.items import MediaConverter
from foveal.offline.runtime import Runtime
from foveal.offline.sampling import token_ids
from foveal.records import Media, Modality, Options
from foveal.services.gateway.dialects.objects import parse
from foveal.services.gateway.dialects.openai.bodies import ChatBody
from foveal.services.gateway.request import Request

_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs", "cache_salt")
_MODALITIES = {modality.word: modality for modality in Modality}
_DUMMY_URL = "data:image/png;base64,AA=="


def from_prompt(prompt: Any, converter: MediaConverter) -> Request:
    given = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if not isinstance(given, Mapping):
        raise InvalidRequest("A prompt is a string or a dict. Token ids go in {'prompt_token_ids': [...]}.", "prompt")
    if unknown := given.keys() - {*_KEYS}:
        raise InvalidRequest(f"A prompt has no key {unknown.pop()!r}. It has: {', '.join(_KEYS)}.", "prompt")
    ids = given.get("prompt_token_ids")
    content = given.get("prompt")
    if ids is not None:
        content = token_ids(ids, "prompt_token_ids")
    elif not isinstance(content, str):
        raise InvalidRequest("A prompt needs a string as 'prompt', or 'prompt_token_ids'.", "prompt")
    return Request(
        content,
        _media(_by_modality(given, "multi_modal_data"), _by_modality(given, "multi_modal_uuids"), converter),
        cache_salt=well_formed(str(given.get("cache_salt") or "")),
        processor_options=_options(given.get("mm_processor_kwargs")),
    )


def _by_modality(prompt: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(given := prompt.get(key) or {}, Mapping) or given.keys() - _MODALITIES.keys():
        raise InvalidRequest(f"{key} must be a dict whose keys are among: {', '.join(_MODALITIES)}.", key)
    return given


def _media(data: Mapping[str, Any], uuids: Mapping[str, Any], converter: MediaConverter) -> tuple[Media, ...]:
    media: list[Media] = []
    for word in {**data, **uuids}:
        value = data.get(word)
        names = well_formed(uuids.get(word) or [])
        names = names if isinstance(names, list | tuple) else [names]
        blank = Media(_MODALITIES[word], origin=f"multi_modal_data.{word}")
        found = converter.convert_all(blank, [None] * len(names) if value is None else value)
        if names and (len(names) != len(found) or not all(isinstance(name, str | None) for name in names)):
            message = f"multi_modal_uuids needs a string or None for each of the prompt's {len(found)} {word}s."
            raise InvalidRequest(message, "multi_modal_uuids")
        media += [replace(item, uuid=(names and names[index]) or "") for index, item in enumerate(found)]
    return tuple(media)


def _options(given: Any) -> Options:
    if not isinstance(given := given or {}, Mapping):
        raise InvalidRequest("mm_processor_kwargs must be a dict.", "mm_processor_kwargs")
    return {str(name): value.item() if getattr(value, "ndim", 1) == 0 else value for name, value in given.items()}


def from_conversation(messages: Any, fields: dict[str, Any], converter: MediaConverter, runtime: Runtime) -> Request:
    """Parse a conversation with the server's own parser for chat bodies.

    A part that JSON cannot hold, such as a PIL image, is replaced by a dummy data URL for parsing, and put back
    afterwards.
    """
    if not isinstance(messages, list | tuple) or not all(isinstance(message, Mapping) for message in messages):
        raise InvalidRequest("A conversation is a list of messages, and a message is a dict.", "messages")
    in_memory: dict[str, Media] = {}
    plain = [dict(message) for message in messages]
    for m, message in enumerate(plain):
        if isinstance(parts := message.get("content"), list | tuple):
            message["content"] = [
                json_part(x, f"messages[{m}].content[{p}]", converter, in_memory) for p, x in enumerate(parts)
            ]
    options = _options(fields["mm_processor_kwargs"])
    for name in ("tools", "chat_template_kwargs"):
        try:
            json.dumps(fields[name])
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"{name} cannot be written as JSON: {error}.", name) from None
    try:
        body = json.dumps({**fields, "messages": plain, "mm_processor_kwargs": None}).encode()
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"{error}. An image goes in an image_pil part.", "messages") from None
    chat, sources = parse(ChatBody, body).chat()
    media = runtime.call(lambda services: services.fetcher.fill(sources)) if sources else ()
    media = tuple(in_memory.get(item.origin, item) for item in media)
    return Request(chat, media, processor_options=options, tool_choice=None)


def json_part(part: Any, origin: str, converter: MediaConverter, in_memory: dict[str, Media]) -> Any:
    """Return a content part that JSON can hold. An in-memory image goes into `in_memory`, under its origin."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        return part
    kind = part.get("type") or next((key for key in part if key != "uuid"), None)  # vLLM lets the type be left out.
    value = part.get(str(kind))
    media = Media(Modality.IMAGE, origin=origin, uuid=str(part.get("uuid") or ""))
    fields = value if isinstance(value, Mapping) else {"image_embeds": value}
    if kind == "image_pil":
        in_memory[origin] = converter.convert(media, value)
    elif kind == "image_embeds" and not isinstance(fields.get(kind), str | None):
        if len(found := converter.convert_all(media, fields)) != 1:
            raise media.refuse(f"has the embeddings of {len(found)} images. Give each a part, or one image_size.")
        in_memory[origin] = replace(found[0], origin=origin)
    else:
        return {**part, "type": kind}
    return {"type": "image_url", "image_url": {"url": _DUMMY_URL}}
