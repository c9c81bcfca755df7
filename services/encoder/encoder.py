"""The encoder without its gRPC layer: look an item up in the caches, decode it into tiles, and run the tower."""

import asyncio
import json
import os
from collections import Counter, deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, cast

import torch

from foveal.checkpoint import Checkpoint
from foveal.errors import BadMedia, InvalidRequest
from foveal.families import Family
from foveal.kernels.choice import choose_kernels
from foveal.kernels.reference import Kernels
from foveal.layers.tower import Content, Tile, Tower
from foveal.layers.weight_cache import WeightCache, model_code
from foveal.layers.weights import Weights
from foveal.media.decode import probe
from foveal.media.header import needs_probe
from foveal.media.limits import MediaLimits
from foveal.media.thumbnail import thumbnail
from foveal.records import (
    Array,
    EncodeRequest,
    EncodeResponse,
    ExpandRequest,
    Expansion,
    Header,
    Media,
    Modality,
    PdfPage,
    Plan,
    digest,
)
from foveal.resources.budget import device_memory
from foveal.resources.cores import CoreShare, compute_thread
from foveal.resources.heap import return_memory
from foveal.services.encoder.batcher import Batcher
from foveal.services.encoder.cache import entries
from foveal.services.encoder.cache.embedding_cache import EmbeddingCache
from foveal.services.encoder.cache.entries import TileRef
from foveal.services.encoder.cache.single_flight import SingleFlight
from foveal.services.encoder.decoding.content import content_of, content_of_page, ready_embeddings
from foveal.services.encoder.decoding.costs import decode_cost, expand_cost, probe_cost
from foveal.services.encoder.decoding.pool import SMALL, DecodePool
from foveal.services.encoder.fair_queue import Priority, PriorityAssigner
from foveal.services.encoder.pdfs.documents import Documents
from foveal.services.encoder.profile import profile_tower
from foveal.services.encoder.progress import JointProgress
from foveal.settings import MIB, Settings

if TYPE_CHECKING:
    from foveal.families.generic.model import TransformersTower
    from foveal.services.encoder.cache.redis_cache import RedisCache

DecodedTiles = list[tuple[TileRef, Tile]]

# Decoded tiles wait in memory for the tower. Clients share this budget, which is enough to keep the tower busy.
_BACKLOG_BYTES = 256 * MIB


@dataclass(slots=True)
class _Item:
    """The state of one request's media item, which is decoded only on a cache miss, and at most once."""

    request: EncodeRequest
    key: bytes
    priority: Priority
    tiles: DecodedTiles | None = None  # The decoded input, dropped once every tile is computed.
    is_decoded: bool = False
    pending_tiles: int = 0
    encoded: set[int] = field(default_factory=set)  # Indices of the tiles that missed every cache.


class Encoder:
    """Turns media items into embeddings, and reads the headers of videos and sounds, and the pages of PDFs.

    An item's cache entry lists the keys of its tiles, and each tile's embeddings are cached under a hash of the tile's
    content. On a miss, `DecodePool` decodes the item and `Batcher` runs the missing tiles through the tower.
    """

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        family = Family.of(checkpoint)
        thread = self._thread = compute_thread("tower")
        choice = settings.device, settings.dtype, settings.kernels, settings.quantization
        self.kernels = thread.submit(choose_kernels, *choice).result()
        weights = Weights.of(checkpoint, self.kernels)
        cache = WeightCache.of(settings.cache_dir, checkpoint, family.package, "tower", self.kernels)
        weights = replace(weights, cache=cache)
        on_cpu = self.kernels.device.type == "cpu"
        self._cores = CoreShare(settings.share_cores if on_cpu else None, "encoder")
        self.kernels.pace = self._cores.pace

        def load() -> tuple[Tower | None, str]:
            with self._cores.loading():
                return family.tower(weights), _tower_fingerprint(checkpoint, weights)

        self.tower, self.tower_fingerprint = thread.submit(load).result()
        self._generic = None if family.is_native else cast("TransformersTower", self.tower)
        if self._generic:
            self.tower_fingerprint += f" {self._generic.implementation}"
        prompter = self._generic.processor.prompter if self._generic else family.prompter()
        self.progress = JointProgress()
        self.batcher = None
        if self.tower:
            identity = digest(self.tower_fingerprint.encode(), model_code(family.package))
            self.limits = thread.submit(profile_tower, self.tower, prompter, self.kernels, settings, identity).result()
            self.batcher = Batcher(self.tower, self.limits.batch_tokens, thread, self.kernels.device)
            self.progress.parts.add(self.batcher.progress)
            self.kernels.pace = partial(_pace, self.batcher, self._cores)
        return_memory()
        self.cache = EmbeddingCache(settings.encoder_cache_mb * MIB, _shared_cache(settings))
        model = f"{checkpoint.fingerprint} {self.tower_fingerprint}"
        self.keys = entries.CacheKeys(model, self.kernels.dtype, _quantization(self.kernels, weights))
        _, self._host_memory = device_memory(torch.device("cpu"))
        decoders = 1 if on_cpu else min(8, os.cpu_count() or 1)
        self.decoders = DecodePool(decoders, self._host_memory, self.progress.parts)
        self.documents = Documents(settings, max(decoders, 2))
        self._decodes = SingleFlight[DecodedTiles]()
        self._media_limits = MediaLimits(settings)
        self._priorities = PriorityAssigner()
        self._active_calls = 0
        self._active_probes = Counter[bytes]()  # By client.
        self.items_requested = 0
        self.items_in_progress = 0
        self.items_decoded = 0
        self.items_probed = 0
        self.items_cached = 0
        self.tiles_cached = 0

    async def aclose(self) -> None:
        if self.cache.shared:
            await self.cache.shared.aclose()
        await asyncio.to_thread(self.documents.close)
        await asyncio.to_thread(self.decoders.shutdown)
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)

    def counters(self) -> dict[str, int]:
        shared = self.cache.shared
        return {
            "items_requested": self.items_requested,
            "items_in_progress": self.items_in_progress,
            "items_decoded": self.items_decoded,
            "items_cached": self.items_cached,
            "tiles_cached": self.tiles_cached,
            "items_probed": self.items_probed,
            "pages_drawn": self.documents.pages_drawn,
            "tiles_encoded": self.batcher.tiles if self.batcher else 0,
            "tiles_queued": self.batcher.queued if self.batcher else 0,
            "batches": self.batcher.batches if self.batcher else 0,
            "memory_hits": self.cache.memory_hits,
            "memory_lookups": self.cache.memory_lookups,
            "memory_bytes": self.cache.memory.currsize,
            "redis_hits": shared.hits if shared else 0,
            "redis_lookups": shared.lookups if shared else 0,
            "redis_failures": shared.connection.failures if shared else 0,
        }

    async def probe(self, media: Media, cache_scope: bytes = b"", client: bytes = b"") -> Header:
        """Read an item's header (size, frame times, samples). `media.content_hash` must already be set."""

        def read_header() -> bytes:
            return entries.pack_header(probe(media, self._media_limits))

        async def read() -> bytes:
            self.items_probed += 1
            # A probe does not know its position in a prompt, so the number of the client's active probes is used
            # instead. That lets other items overtake a flood of probes.
            priority = self._priorities.assign(client, self._active_probes[client])
            self._active_probes[client] += 1
            try:
                with self._claim_cores():
                    return await self.decoders.run(read_header, probe_cost(media), priority)
            finally:
                self._active_probes -= Counter([client])

        self._tower_for(media)
        try:
            key = self.keys.header(media, cache_scope)
            value = await (self.cache.get(key, read, client) if needs_probe(media) else read())
        except BadMedia as error:
            raise media.refuse(error.reason) from None
        return await asyncio.to_thread(entries.unpack_header, value)

    async def thumbnail(self, media: Media, client: bytes = b"") -> bytes:
        work, cost = partial(thumbnail, media, self._media_limits), decode_cost(EncodeRequest(media, Plan(0)))
        return await self.decoders.run(work, cost, self._priorities.assign(client, 0))

    async def read_pdf(self, media: Media, cache_scope: bytes = b"", client: bytes = b"") -> tuple[PdfPage, ...]:
        """Read the size and the text of each page. `media.content_hash` must already be set."""

        async def read() -> bytes:
            self.items_probed += 1
            return entries.pack_pages(await self.documents.pages(media, self._priorities.assign(client, 0)))

        self._tower_for(media)
        media = await self.documents.with_file(media, cache_scope, client)
        try:
            value = await self.cache.get(self.keys.pages(media, cache_scope), read, client)
        except BadMedia as error:
            raise media.refuse(error.reason) from None
        return await asyncio.to_thread(entries.unpack_pages, value)

    async def expand(self, request: ExpandRequest) -> Expansion:
        """Plan an image from its header, with the processor of a model that runs through transformers."""
        media = request.media
        if not (tower := self._generic) or media.modality is not Modality.IMAGE:
            raise media.refuse("needs no expansion: those are for the images of models that run through transformers.")

        def expand() -> bytes:
            return entries.pack_expansion(tower.processor.expand(media, request.among_others))

        async def run() -> bytes:
            self.items_probed += 1
            with self._claim_cores():
                return await self.decoders.run(expand, expand_cost(media), self._priorities.assign(request.client, 0))

        self._media_limits.check(media, media.header)
        try:
            return entries.unpack_expansion(await self.cache.get(self.keys.expansion(request), run, request.client))
        except BadMedia as error:
            raise media.refuse(error.reason) from None

    async def encode(self, request: EncodeRequest) -> AsyncGenerator[EncodeResponse, None]:
        """Stream the embeddings of the request's token range in order, tile by tile."""
        end = request.plan.tokens if request.end is None else request.end
        if not request.start <= end <= request.plan.tokens:
            raise InvalidRequest(f"The range must lie within the plan's {request.plan.tokens} tokens.", param="start")
        if request.media.page:
            media = await self.documents.with_file(request.media, request.cache_scope, request.client)
            request = replace(request, media=media)
        self.items_requested += 1
        priority = self._priorities.assign(request.client, request.place)
        if request.media.embeddings:
            shape = self._tower_for(request.media).embedding_shape
            convert = partial(ready_embeddings, request, shape, self.kernels.dtype)
            ready = await self.decoders.run(convert, decode_cost(request), priority)
            for array in _slices(ready, request.start, end):
                yield EncodeResponse(array)
            return
        item = _Item(request, self.keys.item(request), priority)
        self.items_in_progress += 1
        tasks = deque[tuple[int, int, asyncio.Task[bytes]]]()
        try:
            with self._claim_cores():
                tile_list = await self.cache.get(item.key, partial(self._list_tiles, item), request.client)
                first = 0
                for index, ref in enumerate(entries.unpack_item(tile_list)):
                    if max(first, request.start) < min(first + ref.tokens, end):
                        tasks.append((index, first, asyncio.create_task(self._get_tile(item, ref, index, first))))
                    first += ref.tokens
                item.pending_tiles = len(tasks)
                while tasks:
                    index, first, task = tasks[0]
                    tile = entries.unpack_tile(await task)
                    tasks.popleft()  # Drop the finished task, or a long video's embeddings would pile up in memory.
                    cached = index not in item.encoded
                    self.tiles_cached += cached
                    for array in _slices(tile, request.start - first, end - first):
                        yield EncodeResponse(array, index, cached)
            self.items_cached += not item.is_decoded
        except BadMedia as error:
            # Name this request's item in the error. The failed work may have been shared with another request, which
            # has the same item at another position.
            raise request.media.refuse(error.reason) from None
        finally:
            self.items_in_progress -= 1
            for *_, task in tasks:
                task.cancel()
            await asyncio.gather(*(task for *_, task in tasks), return_exceptions=True)

    @contextmanager
    def _claim_cores(self, calls: int = 1) -> Iterator[None]:
        """Claim the encoder's share of the CPU cores for as long as any call is active. -1 suspends a call's claim."""
        self._active_calls += calls
        self._cores.claim(self._active_calls > 0)
        try:
            yield
        finally:
            self._active_calls -= calls
            self._cores.claim(self._active_calls > 0)

    async def _list_tiles(self, item: _Item) -> bytes:
        return entries.pack_item([ref for ref, _ in await self._decoded_tiles(item)])

    async def _get_tile(self, item: _Item, ref: TileRef, index: int, first_token: int) -> bytes:
        priority = item.priority.of_tile(index, first_token, item.request.plan.tokens)
        value = await self.cache.get(ref.key, partial(self._compute_tile, item, priority), priority.client)
        item.pending_tiles -= 1
        if not item.pending_tiles:
            item.tiles = None
        return value

    async def _compute_tile(self, item: _Item, priority: Priority) -> bytes:
        assert self.batcher
        item.encoded.add(priority.tile)
        _, tile = (await self._decoded_tiles(item))[priority.tile]
        value = await self.batcher.encode(tile, priority)
        self._priorities.mark_served(priority)
        return value

    async def _decoded_tiles(self, item: _Item) -> DecodedTiles:
        request = item.request

        async def decode(content: Callable[[], Content]) -> DecodedTiles:
            work = partial(self._decode, request, content)
            return await self.decoders.run(work, decode_cost(request), item.priority, partial(self._backpressure, item))

        async def run() -> DecodedTiles:
            self.items_decoded += 1
            if not request.media.page:
                return await decode(partial(content_of, request, self._media_limits))
            async with AsyncExitStack() as held:
                with self._claim_cores(-1):  # The LLM must not give up its cores to a page that hangs PDFium.
                    picture = await held.enter_async_context(self.documents.drawn(request, item.priority))
                return await decode(partial(content_of_page, picture))

        if item.tiles is None:
            item.tiles = await self._decodes.join(item.key, run)
            item.is_decoded = True
        return item.tiles

    def _backpressure(self, item: _Item) -> Awaitable[object] | None:
        """What to await before decoding the item, if the tower's queue is too full. None means decode now."""
        if not self.batcher:
            return None
        is_full = self.batcher.queued_bytes > self._host_memory // 8 and decode_cost(item.request).memory > SMALL.memory
        if is_full or self.batcher.has_backlog(item.priority, item.request.plan.tokens, _BACKLOG_BYTES):
            return self.batcher.next_tile_finished().wait()
        return None

    def _decode(self, request: EncodeRequest, content: Callable[[], Content]) -> DecodedTiles:
        tiles = self._tower_for(request.media).tiles(content(), request.plan)
        if sum(tile.tokens for tile in tiles) != request.plan.tokens:
            raise request.media.refuse("does not match its plan.")
        self.limits.check(request.media, tiles)
        return [(TileRef(self.keys.tile(request, tile), tile.tokens), tile) for tile in tiles]

    def _tower_for(self, media: Media) -> Tower:
        if self.tower is None:
            raise media.refuse("cannot be used: this model takes text only.")
        return self.tower


def _pace(batcher: Batcher, cores: CoreShare) -> None:
    batcher.pace()
    cores.pace()


def _shared_cache(settings: Settings) -> "RedisCache | None":
    if not settings.redis:
        return None
    from foveal.services.encoder.cache.redis_cache import RedisCache  # Its client is slow to import.

    return RedisCache(settings.redis, settings.redis_timeout)


def _quantization(kernels: Kernels, weights: Weights) -> str | None:
    """What decides the arithmetic of a tower with quantized weights, whether it came so or was quantized at load."""
    if kernels.quantization or any(map(weights.is_quantized, weights.loaded)):
        return f"{kernels.packing} {kernels.exact_inputs}"
    return None


def _tower_fingerprint(checkpoint: Checkpoint, weights: Weights) -> str:
    """A hash of everything that affects embeddings but is not in the checkpoint's fingerprint.

    It covers the full contents of every tensor that the tower and its projector loaded, the video processor's settings,
    and Mistral's params.json, which sets the tower's activation in either checkpoint layout.
    """
    files = [checkpoint.json(name) for name in ("video_preprocessor_config.json", "params.json")]
    tensors = weights.cached("fingerprint", weights.hash_loaded)
    return digest(tensors, json.dumps(files, sort_keys=True).encode()).hex()[:32]


def _slices(array: Array, start: int, end: int) -> Iterator[Array]:
    """An array's rows from `start` to `end`, clamped to its length, in pieces of about 1 MiB."""
    rows, *rest = array.shape
    size = len(array.data) // rows
    step = max(1, MIB // size)
    for first in range(max(start, 0), min(end, rows), step):
        last = min(first + step, end, rows)
        yield Array(array.dtype, (last - first, *rest), memoryview(array.data)[first * size : last * size])
