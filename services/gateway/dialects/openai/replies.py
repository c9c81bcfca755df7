"""The replies to chat completions and completions."""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import accumulate

from foveal.errors import FovealError
from foveal.records import CallPiece, Logprob
from foveal.services.gateway.dialects import Body, Deltas, Json, ReserveBytes, event
from foveal.services.gateway.http.json_pieces import EncodedJson, JsonArray, encode
from foveal.services.gateway.request import Delta, ItemDetails, Usage, joined

_MAX_RECENT_DELTAS = 32  # A choice merges its recent deltas into one when it has this many.
_TOKEN_ID_BYTES = 40  # The memory of a Python int, and of its slot in a tuple.


@dataclass(frozen=True, slots=True)
class ReplyOptions:
    """The number of choices for each prompt, and the optional fields that the client asked for."""

    n: int
    usage: bool
    logprobs: bool
    token_ids: bool
    details: bool


class _WholeChoice:
    """A choice's output so far, in a compact form, for a reply that is not streamed."""

    def __init__(self) -> None:
        self.logprobs = defaultdict[str, JsonArray](JsonArray)
        self._joined: list[Delta] = []
        self._recent: list[Delta] = []

    def add(self, delta: Delta, logprobs: Json | None, keeps_token_ids: bool) -> int:
        """Returns about how many bytes were added."""
        token_ids = delta.token_ids if keeps_token_ids else ()
        self._recent.append(replace(delta, token_ids=token_ids, logprobs=()))
        if len(self._recent) == _MAX_RECENT_DELTAS:
            self._joined.append(joined(self._recent))
            self._recent = []
        size = len(delta.text) + len(delta.reasoning) + sum(len(call.arguments) for call in delta.calls)
        size += sum(self.logprobs[name].extend(column) for name, column in (logprobs or {}).items())
        return size + _TOKEN_ID_BYTES * len(token_ids)

    def joined(self) -> Delta:
        return joined(self._joined + self._recent)


class _Reply:
    """What the two formats share. A subclass gives the shape of a choice's content and of its logprobs."""

    prefix = ""
    whole_object = ""
    chunk_object = ""

    def __init__(self, options: ReplyOptions, model: str, deltas: Deltas, reserve: ReserveBytes) -> None:
        self.options = options
        self.deltas = deltas
        self.reserve = reserve
        self.head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self.offsets = Counter[int]()  # For each choice, the offset in its text of its next token.

    async def whole(self) -> Json:
        unfinished = defaultdict[int, _WholeChoice](_WholeChoice)
        finished: dict[int, EncodedJson] = {}
        usages: dict[int, Usage] = {}
        async for prompt, delta in self.deltas:
            index = prompt * self.options.n + delta.choice
            logprobs = self._logprobs(index, delta) if self.options.logprobs else None
            self.reserve(unfinished[index].add(delta, logprobs, self.options.token_ids))
            if delta.finish_reason:
                choice = unfinished.pop(index)
                whole = self._choice(index, choice.joined(), choice.logprobs or None, streamed=False, is_first=True)
                if "details" in whole:
                    whole["details"] = encode(whole["details"])
                    self.reserve(whole["details"].size)
                finished[index] = encode(whole)
                usages[index] = delta.usage
        choices = [finished[index] for index in sorted(finished)]
        return self.head | {"object": self.whole_object, "choices": choices, "usage": self._usage(usages)}

    async def events(self) -> AsyncGenerator[bytes, None]:
        options = self.options
        usages = dict[int, Usage]()
        head: Json = self.head | {"object": self.chunk_object} | ({"usage": None} if options.usage else {})
        async for prompt, delta in self.deltas:
            index = prompt * options.n + delta.choice
            is_first = index not in usages
            usages[index] = delta.usage
            has_output = delta.text or delta.reasoning or delta.calls or delta.logprobs or delta.finish_reason
            if is_first or has_output or options.token_ids:
                logprobs = self._logprobs(index, delta) if options.logprobs else None
                yield event(head | {"choices": [self._choice(index, delta, logprobs, True, is_first)]})
        if options.usage:
            yield event(head | {"choices": [], "usage": self._usage(usages)})
        yield b"data: [DONE]\n\n"

    def failure(self, error: FovealError) -> bytes:
        return event(Body.refusal(error)[1])

    def _choice(self, index: int, delta: Delta, logprobs: Json | None, streamed: bool, is_first: bool) -> Json:
        choice = {
            "index": index,
            **self._content(delta, streamed, is_first),
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason and delta.finish_reason.name.lower(),
        }
        if self.options.token_ids:
            choice["token_ids"] = delta.token_ids
        if delta.stop_reason:
            choice["stop_reason"] = delta.stop_reason
        if self.options.details and delta.finish_reason and delta.timings:
            media = [
                item_json(x) | {"encoded_tiles": x.tiles.encoded, "cached_tiles": x.tiles.cached} for x in delta.media
            ]
            choice["details"] = {"timings": asdict(delta.timings), "media": media}
        return choice

    def _usage(self, usages: Mapping[int, Usage]) -> Json:
        """A prompt counts once, however many choices it has."""
        prompts = [usage for index, usage in usages.items() if index % self.options.n == 0]
        prompt = sum(u.prompt_tokens for u in prompts)
        completion = sum(u.completion_tokens for u in usages.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(usage.accepted_prediction_tokens for usage in usages.values()),
                "rejected_prediction_tokens": sum(usage.rejected_prediction_tokens for usage in usages.values()),
            },
        }

    def _content(self, delta: Delta, streamed: bool, is_first: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, index: int, delta: Delta) -> Json:
        raise NotImplementedError


class ChatReply(_Reply):
    prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, delta: Delta, streamed: bool, is_first: bool) -> Json:
        message: Json = {"role": "assistant", "content": delta.text} if is_first else {"content": delta.text}
        if delta.reasoning:
            message["reasoning"] = delta.reasoning
        if delta.calls:
            message["content"] = delta.text or None
            message["tool_calls"] = [_call(piece, streamed) for piece in delta.calls]
        return {"delta" if streamed else "message": message}

    def _logprobs(self, index: int, delta: Delta) -> Json:
        return {"content": logprobs_json(delta)}


class CompletionReply(_Reply):
    prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _content(self, delta: Delta, streamed: bool, is_first: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, index: int, delta: Delta) -> Json:
        positions = delta.logprobs
        # A character counts with the token that has its first byte.
        lengths = (sum(byte >> 6 != 0b10 for byte in position.chosen.piece) for position in positions)
        *offsets, self.offsets[index] = accumulate(lengths, initial=self.offsets[index])
        return {
            "tokens": [_token(position.chosen) for position in positions],
            "token_logprobs": [position.chosen.logprob for position in positions],
            "top_logprobs": [
                {_token(each): each.logprob for each in (*position.top, position.chosen)} for position in positions
            ],
            "text_offset": offsets,
        }


def logprobs_json(delta: Delta) -> list[Json]:
    def entry(each: Logprob) -> Json:
        return {"token": _token(each), "logprob": each.logprob, "bytes": list(each.piece)}

    return [entry(position.chosen) | {"top_logprobs": list(map(entry, position.top))} for position in delta.logprobs]


def item_json(item: ItemDetails) -> Json:
    head = {"origin": item.origin, "modality": item.modality.word, "tokens": item.tokens}
    own = {name: value for name, value in (("page", item.page), ("frame_times", item.frame_times)) if value}
    return head | own | asdict(item.size) | asdict(item.layout)


def _token(each: Logprob) -> str:
    """A token's text. The bytes of a partial character are escaped, so that no two tokens look the same."""
    return each.piece.decode(errors="backslashreplace") or f"token_id:{each.token_id}"


def _call(piece: CallPiece, streamed: bool) -> Json:
    call: Json = {"index": piece.index} if streamed else {}
    if not piece.id:
        return call | {"function": {"arguments": piece.arguments}}
    return call | {"id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": piece.arguments}}
