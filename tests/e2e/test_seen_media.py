"""Items that the LLM has prefilled are named by their hash, and their files are sent only if it has lost them."""

import asyncio
from dataclasses import replace

import pytest
from PIL import Image

from foveal.errors import BadMedia
from foveal.records import GenerateRequest, Sampling
from foveal.services.gateway.backend import GrpcBackend
from foveal.settings import Settings
from support.chats import for_renderer
from support.images import media, noise


@pytest.fixture
async def backend(tiny_stack, tiny_vlm):
    variables = tiny_stack.children()["gateway"].environ()
    addresses = {role: variables[f"FOVEAL_{role.upper()}"] for role in ("renderer", "llm", "encoder")}
    backend = GrpcBackend(Settings("", **addresses), tiny_vlm.fingerprint)
    pools = backend.renderers, backend.llms, backend.encoders
    following = [asyncio.create_task(pool.follow()) for pool in pools]
    yield backend
    for task in following:
        task.cancel()
    await asyncio.gather(*following, *(pool.close() for pool in pools), return_exceptions=True)


async def test_a_seen_items_file_is_sent_only_if_the_prefix_cache_lacks_it(backend, monkeypatch):
    chat = for_renderer([("user", noise(90, 60, 71), "What is this?")])
    prompt = (await backend.render(chat)).prompt
    request = GenerateRequest(prompt, chat.media, Sampling(temperature=0, max_tokens=6), b"seen", seen_media=1)
    files, stream = [], backend.llms.stream

    def recording(message, *others):
        files.append(message().media[0].file)
        return stream(message, *others)

    async def answer(request):
        files.clear()
        return [token async for response in backend.generate(request) for token in response.token_ids]

    monkeypatch.setattr(backend.llms, "stream", recording)
    expected = await answer(replace(request, seen_media=0, cache_scope=b"another"))
    assert (await answer(request), files) == (expected, [b"", chat.media[0].file])
    assert (await answer(request), files) == (expected, [b""])


async def test_a_thumbnail_has_a_pictures_grey_levels(backend):
    picture = Image.new("RGB", (300, 200), "white")
    picture.paste("black", (0, 100, 300, 200))
    item = media(picture)
    assert await backend.thumbnail(item, b"") == bytes([255] * 2048 + [0] * 2048)
    with pytest.raises(BadMedia):
        await backend.thumbnail(replace(item, file=item.file[:60]), b"")
