"""The workloads, for any OpenAI-compatible server. No image or prompt prefix repeats unless it is meant to."""

import asyncio
import base64
import io
import random
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import skimage.data
from PIL import Image

from benchmarks.client import Client, Failed, Reply

Figures = dict[str, float]
QUESTION = "Describe this image."
SIZE = (1024, 768)
ANSWER_TOKENS = 128


def new_picture() -> Image.Image:
    """A photo with its own noise in every tile."""
    pixels = np.array(Image.fromarray(skimage.data.coffee()).resize(SIZE), dtype=np.int16)
    return Image.fromarray((pixels + np.random.default_rng().integers(-6, 7, pixels.shape)).clip(0, 255).astype("u1"))


def inline(picture: Image.Image, kind: str = "jpeg") -> dict[str, Any]:
    picture.save(file := io.BytesIO(), kind, quality=90)
    return {"url": f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"}


def _new_opening() -> str:
    return f"Order {random.randrange(10**8, 10**9)}: "


def new_story() -> str:
    return _new_opening() + "Tell a very long tale of a voyage, with many ports and many sailors in it."


async def streams(client: Client, prompts: list[str]) -> float:
    """Tokens per second, over all of them, from the first request to the last token."""
    start = time.perf_counter()
    replies = await asyncio.gather(*(client.ask(prompt, tokens=ANSWER_TOKENS) for prompt in prompts))
    return sum(reply.tokens for reply in replies) / (time.perf_counter() - start)


async def _photo(client: Client) -> Figures:
    picture = inline(new_picture())
    new = await client.ask(picture, QUESTION, tokens=8)
    again = await client.ask(picture, "Is the cup full?", tokens=8)
    moved = await client.ask(_new_opening(), picture, "Where is the spoon?", tokens=8)
    seconds = {"new_image": new.first_token, "another_question": again.first_token, "moved_image": moved.first_token}
    return seconds | {"image_tokens": new.prompt_tokens}


async def _image(client: Client) -> Figures:
    new = await client.ask(inline(new_picture()), QUESTION, tokens=8)
    return {"new_image": new.first_token, "image_tokens": new.prompt_tokens}


async def _screenshot(client: Client) -> Figures:
    screen = new_picture()
    await client.ask(inline(screen, "png"), QUESTION, tokens=8)
    screen.paste("green", (60, 60, 180, 100))
    return {"changed_region": (await client.ask(inline(screen, "png"), QUESTION, tokens=8)).first_token}


async def _one_stream(client: Client) -> Figures:
    reply = await client.ask(new_story(), tokens=ANSWER_TOKENS)
    return {"one_stream": reply.tokens / (reply.end - reply.start), "text_tokens": reply.prompt_tokens}


async def _many_streams(client: Client) -> Figures:
    return {"many_streams": await streams(client, [new_story() for _ in range(16)])}


async def _image_beside_a_stream(client: Client) -> Figures:
    picture, story = inline(new_picture()), Reply()
    stream = asyncio.create_task(replace(client, limit=2 * client.limit).ask(new_story(), tokens=7000, reply=story))
    while not story.arrivals and not stream.done():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    image = await client.ask(picture, QUESTION, tokens=4)
    if stream.done():
        raise Failed(f"the stream ended first, after {stream.result().tokens} tokens")
    stream.cancel()
    pause = max(later - earlier for earlier, later in pairwise([*story.arrivals, image.end]))
    return {"pause": pause, "busy_image": image.first_token}


async def _long_context(client: Client) -> Figures:
    # Some 4,000 tokens for SmolVLM. They are the same each time, since reading them is not what is timed.
    log = " ".join(f"On day {day} the ship sailed {day * 37 % 90 + 10} miles to the west." for day in range(100, 333))
    reply = await client.ask(f"{log} {new_story()}", tokens=ANSWER_TOKENS)
    return {"long_context": (reply.tokens - 1) / (reply.end - reply.arrivals[0]), "long_tokens": reply.prompt_tokens}


@dataclass(frozen=True, slots=True)
class Workload:
    run: Callable[[Client], Coroutine[Any, Any, Figures]]
    figures: tuple[str, ...]  # The cells that show the reason if it fails.


WORKLOADS = {
    "photo": Workload(_photo, ("new_image", "another_question", "moved_image")),
    "image": Workload(_image, ("new_image",)),
    "screenshot": Workload(_screenshot, ("changed_region",)),
    "stream": Workload(_one_stream, ("one_stream",)),
    "streams": Workload(_many_streams, ("many_streams",)),
    "context": Workload(_long_context, ("long_context",)),
    "pause": Workload(_image_beside_a_stream, ("pause", "busy_image")),
}
