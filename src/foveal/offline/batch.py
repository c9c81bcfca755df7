"""Feeding a long list of requests to the pipeline, with a bounded number in flight."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import aclosing, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count

from foveal.errors import FovealError
from foveal.offline.outputs import CompletionOutput, RequestOutput, to_completion
from foveal.offline.runtime import LocalServices, Runtime, TaskSet
from foveal.records import Chat, Media
from foveal.services.gateway.request import Delta, Request, joined
from foveal.settings import MIB, Settings

# The limit on media bytes in flight. A request keeps its media until it ends, in case it is preempted.
WINDOW_BYTES = 1024 * MIB


def run_batch(
    runtime: Runtime, requests: Iterator[Request], settings: Settings, progress: Callable[[int], object]
) -> list[RequestOutput]:
    """Run the requests, and return their outputs in order.

    This runs on the caller's thread, and takes a request from the iterator only when there is room for it.
    """
    calls = TaskSet[RequestOutput](runtime)
    sizes: dict[int, int] = {}  # The media bytes of each request in flight, by its index.
    prepared: dict[int, asyncio.Event] = {}  # Set once that request has been rendered.
    outputs: dict[int, RequestOutput] = {}

    def collect() -> None:
        index, result = calls.next()
        with _noting_index(index):
            if isinstance(result, Exception):
                raise result
        outputs[index] = result
        del sizes[index], prepared[index]
        progress(1)

    with closing(calls):  # After an error or Ctrl-C, the engine is left idle and ready for the next call.
        for index in count():
            # Keep twice as many in flight as can run, so that the next ones are rendered before the engine has room.
            while calls.any_ended or len(sizes) >= 2 * settings.max_num_seqs or sum(sizes.values()) >= WINDOW_BYTES:
                collect()
            with _noting_index(index):
                if (request := next(requests, None)) is None:
                    break
            # An item that is only a uuid waits for the earlier prompts, because one of them may bring its content.
            earlier = [*prepared.values()] if any(m.uuid and not media_bytes(m) for m in request.media) else []
            sizes[index] = sum(map(media_bytes, request.media))
            prepared[index] = asyncio.Event()
            calls.start(index, partial(_answer, request, earlier, prepared[index]))
        while sizes:
            collect()
    return [outputs[index] for index in range(len(outputs))]


async def _answer(
    request: Request, earlier: list[asyncio.Event], ready: asyncio.Event, services: LocalServices
) -> RequestOutput:
    for event in earlier:
        await event.wait()
    pipeline = services.pipeline
    # As in vLLM, max_tokens is clamped to the room left in the context. The pipeline would refuse a larger value, so it
    # is left out here and set after rendering.
    prepared = await pipeline.prepare(replace(request, sampling={**request.sampling, "max_tokens": None}))
    ready.set()
    prompt_ids = list(prepared.generate.prompt.token_ids)
    room = await pipeline.backend.max_model_len() - len(prompt_ids)
    sampling = prepared.generate.sampling
    max_tokens = min(request.sampling.get("max_tokens", room), room)
    sampling = replace(sampling, max_tokens=max_tokens, min_tokens=min(sampling.min_tokens, room))
    prepared = replace(prepared, generate=replace(prepared.generate, sampling=sampling))
    choices: list[list[Delta]] = [[] for _ in range(sampling.n)]
    async with aclosing(pipeline.answer(request, prepared)) as deltas:
        async for delta in deltas:
            choices[delta.choice].append(delta)
    prompt = request.prompt if isinstance(request.prompt, str) else None
    if isinstance(request.prompt, Chat):
        prompt = await asyncio.to_thread(pipeline.tokenizer.decode, prompt_ids, False)
    # As in vLLM, the model's own EOS token is not reported as a `stop_reason`.
    eos_ids = () if request.ignore_eos else prepared.rendered.stop_token_ids
    stop_token_ids = set(sampling.stop_token_ids).difference(eos_ids)
    outputs: list[CompletionOutput] = [to_completion(joined(choice), stop_token_ids) for choice in choices]
    return RequestOutput(prompt, prompt_ids, outputs, delta.usage.cached_tokens)


def media_bytes(media: Media) -> int:
    arrays = filter(None, (media.raw, media.embeddings, *media.extras.values()))
    return sum(map(len, (media.file or b"", *media.frames, *(array.data for array in arrays))))


@contextmanager
def _noting_index(index: int) -> Iterator[None]:
    try:
        yield
    except FovealError as error:
        error.add_note(f"This is the prompt at index {index}.")
        raise
