"""Driving an `AsyncEngine`, for tests of what only it sets up: predictions and drafts under grammars."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from foveal.services.llm.async_engine import AsyncEngine
from foveal.settings import Settings


@dataclass
class Answer:
    """Two are equal whatever was drafted for them."""

    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish_reason: object = None
    accepted: int = field(default=0, compare=False)
    rejected: int = field(default=0, compare=False)


@asynccontextmanager
async def running(checkpoint, **settings):
    driver = AsyncEngine(checkpoint, Settings("", **{"device": "cpu", "dtype": "float32", **settings}), None)
    stepping = asyncio.create_task(driver.run())
    try:
        yield driver
    finally:
        stepping.cancel()
        await asyncio.gather(stepping, return_exceptions=True)


async def choices(driver, request):
    answers = [Answer() for _ in range(request.sampling.n)]
    async for response in driver.generate(request):
        answer = answers[response.choice]
        answer.token_ids += response.token_ids
        answer.logprobs += response.logprobs
        answer.finish_reason = response.finish_reason
        answer.accepted += response.accepted_prediction_tokens
        answer.rejected += response.rejected_prediction_tokens
    return answers


def words_bias(tokenizer, words=" cat dog hill river stone green walks under over seven"):
    """A bias under which a random model writes only these words, so that its text tokenizes as it was written."""
    return dict.fromkeys(tokenizer.encode(words, add_special_tokens=False), 100.0)
