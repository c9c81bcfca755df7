"""From the Chat service's message to the gateway's request."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from foveal.records import Chat, Media, Options, Sampling, ToolChoice
from foveal.rpc import wire
from foveal.services.gateway.http.parsing import footprint
from foveal.services.gateway.request import Request
from foveal.v1 import chat_pb2

_LONGEST_ORIGIN = 1024  # Every choice's last response repeats each item's origin.


@dataclass(frozen=True, slots=True)
class ChatRequest:
    """Mirrors ChatRequest in chat.proto."""

    chat: Chat
    model: str = ""
    media: tuple[Media, ...] = ()
    sampling: Sampling | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = ""
    processor_options: Options = field(default_factory=dict)
    tool_choice: ToolChoice = ToolChoice()
    prediction: str = ""
    include_stop_str_in_output: bool = False


def to_request(message: chat_pb2.ChatRequest) -> tuple[Request, int]:
    """The request, and about how many bytes of memory it takes."""
    given = wire.to_record(message, ChatRequest)
    sampling = wire.given_fields(message.sampling, Sampling)
    if "stop_token_ids" in sampling:
        sampling["stop_token_ids"] = tuple(dict.fromkeys(sampling["stop_token_ids"]))
    request = Request(
        given.chat,
        with_origins(given.media),
        sampling,
        given.stop,
        given.ignore_eos,
        given.skip_special_tokens,
        given.cache_salt,
        processor_options=given.processor_options,
        tool_choice=given.tool_choice,
        prediction=given.prediction,
        keeps_stop=given.include_stop_str_in_output,
    )
    return request, footprint(request)


def with_origins(media: Iterable[Media]) -> tuple[Media, ...]:
    return tuple(replace(item, origin=item.origin[:_LONGEST_ORIGIN] or f"media[{i}]") for i, item in enumerate(media))
