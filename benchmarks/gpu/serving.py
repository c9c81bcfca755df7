"""Image requests that keep arriving, through the encoder and the engine as their services run them, less gRPC.

Unlike the rest of the check, this needs Foveal's own dependencies.
"""

import asyncio
import io
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

import numpy as np
from PIL import Image

from benchmarks.gpu.models import FIRST_WORD, IMAGE_START, IMAGE_TOKEN
from foveal.checkpoint import Checkpoint
from foveal.families import Family
from foveal.media.header import describe
from foveal.records import GenerateRequest, Media, Modality, Prompt, Run, Sampling, Span
from foveal.services.encoder.encoder import Encoder
from foveal.services.llm.async_engine import AsyncEngine
from foveal.services.llm.engine import Engine
from foveal.settings import Settings


def image_requests(checkpoint: Checkpoint, side: int, words: int, answer: int) -> Iterator[GenerateRequest]:
    """Each has a new JPEG. Answers take `answer` tokens on average, and vary so that requests do not end together."""
    prompter, rng = Family.of(checkpoint).prompter(), np.random.default_rng(0)
    vocabulary = range(FIRST_WORD, checkpoint.text_config["vocab_size"])
    while True:
        file = io.BytesIO()
        coarse = Image.fromarray(rng.integers(256, size=(side // 8, side // 8, 3), dtype=np.uint8))
        coarse.resize((side, side)).save(file, "JPEG")
        media = describe(Media(Modality.IMAGE, file=file.getvalue()), side * side)
        plan = prompter.plan_item(media, {})
        ids = IMAGE_START, *[IMAGE_TOKEN] * plan.tokens, *random.choices(vocabulary, k=words)
        prompt = Prompt(ids, (Span(0, plan, 0, plan.tokens + 1, (Run(1, plan.tokens),)),))
        sampling = Sampling(temperature=0, max_tokens=int(rng.integers(answer // 2, 3 * answer // 2, endpoint=True)))
        yield GenerateRequest(replace(prompt, positions=prompter.positions(prompt, [media])), (media,), sampling)


async def serve(
    checkpoint: Checkpoint, settings: Settings, requests: Sequence[GenerateRequest], first: Callable[[Engine], None]
) -> float:
    """Requests a second, while `max_num_seqs` clients each send the next one as soon as their last has ended.

    `first` gets the idle engine. The time counts neither the clients' first requests nor their last.
    """
    clients, waiting, ends = settings.max_num_seqs, iter(requests), list[float]()

    async def client() -> None:
        for request in waiting:
            tokens = sum([len(response.token_ids) async for response in llm.generate(request)])
            assert tokens == request.sampling.max_tokens
            ends.append(time.perf_counter())

    async with aclosing(Encoder(checkpoint, settings)) as encoder:
        llm = AsyncEngine(checkpoint, settings, encoder.encode)
        first(llm.engine)
        stepping = asyncio.create_task(llm.run())
        try:
            await asyncio.gather(*(client() for _ in range(clients)))
        finally:
            stepping.cancel()
            with suppress(asyncio.CancelledError):
                await stepping
        assert encoder.items_decoded == len(requests)
    steady = ends[clients - 1 : -clients]
    return (len(steady) - 1) / (steady[-1] - steady[0])
