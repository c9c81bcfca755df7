"""Prints the frames a second of the encoder alone: python -m benchmarks.live.tower MODEL [flags of foveal serve]."""

import asyncio
import base64
import os
import sys
import time

from benchmarks.live.session import new_frame
from foveal.checkpoint import Checkpoint, import_transformers_without_torch
from foveal.cli import parse_arguments
from foveal.media.header import describe
from foveal.records import EncodeRequest, Media, Modality
from foveal.settings import Settings

_FRAMES = 64


async def _rate(settings: Settings) -> float:
    from foveal.families import Family
    from foveal.services.encoder.encoder import Encoder

    checkpoint = Checkpoint.find(settings.model)
    encoder, prompter = Encoder(checkpoint, settings), Family.of(checkpoint).prompter()
    files = (base64.b64decode(new_frame().partition(",")[2]) for _ in range(1 + _FRAMES))
    first, *frames = (describe(Media(Modality.IMAGE, file=file, low_detail=True), sys.maxsize) for file in files)

    async def encode(frame: Media) -> None:
        async for _ in encoder.encode(EncodeRequest(frame, prompter.plan_item(frame, {}))):
            pass

    await encode(first)
    start = time.perf_counter()
    await asyncio.gather(*map(encode, frames))
    seconds = time.perf_counter() - start
    await encoder.aclose()
    return _FRAMES / seconds


if __name__ == "__main__":
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # As the services set it, before torch is loaded.
    import_transformers_without_torch()
    print(asyncio.run(_rate(parse_arguments(["serve", *sys.argv[1:], "--device", "cpu"])[1])))
