"""Taking in a request's media: checking limits, hashing, reading headers, and resolving uuids of earlier items."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from foveal.errors import InvalidRequest
from foveal.media.header import describe, needs_probe
from foveal.media.limits import MediaLimits
from foveal.records import Header, Media, digest
from foveal.rpc.threads import off_loop, off_loop_if_large
from foveal.services.gateway.inputs.uuids import UuidStore
from foveal.settings import MIB, Settings


class Intake:
    def __init__(self, settings: Settings, probe: Callable[[Media, bytes, bytes], Awaitable[Header]]) -> None:
        self._settings = settings
        self._probe = probe
        self._limits = MediaLimits(settings)
        # The store keeps whole items, since the encoder may need their bytes again. No other cache is keyed by uuid.
        self._by_uuid = UuidStore(settings.uuid_cache_mb * MIB)

    def check(self, media: Sequence[Media]) -> None:
        """Check the numbers of items and of frames, which needs no payload."""
        for modality, count in Counter(item.modality for item in media).items():
            if count > (limit := self._settings.limit(modality.word)):
                message = f"The prompt has {count} {modality.word}s, and the limit is {limit} (--limit-mm-per-prompt)."
                raise InvalidRequest(message, param="messages")
        for item in media:
            if item.page:
                raise InvalidRequest("A PDF is sent whole, so leave out `page`.", param=item.origin or None)
            self._limits.check_frames(item, max(len(item.frames), len(item.header.frame_times)))

    async def take(self, media: tuple[Media, ...], scope: bytes, client: bytes = b"") -> tuple[Media, ...]:
        """Return the items, each with its payload, hash and header filled in."""
        self.check(media)
        taken = []
        size = 0
        limit = self._settings.max_fetch_mb or self._settings.max_request_mb
        for item in media:
            key = await off_loop_if_large(len(item.uuid), _uuid_key, item, scope)
            if item.uuid and item == item.without_payload():
                if not (known := self._by_uuid.get(key)):
                    raise item.refuse("has no data, and its uuid is not known here. Send the data again.")
                if (size := size + size_of(known)) > limit * MIB:
                    raise item.refuse(f"takes the request's media past {limit} MiB (--max-fetch-mb).")
                taken.append(replace(known, options=item.options, low_detail=item.low_detail, origin=item.origin))
                continue
            taken.append(await self._describe(item, scope, client))
            if item.uuid:
                self._by_uuid.put(key, taken[-1], size_of(taken[-1]), client)
        return tuple(taken)

    async def _describe(self, item: Media, scope: bytes, client: bytes) -> Media:
        if item.embeddings and not self._settings.enable_mm_embeds:
            raise item.refuse("is given as embeddings, which this server takes only with --enable-mm-embeds.")
        item = await off_loop(size_of(item), describe, replace(item, expansion=None), self._settings.max_image_pixels)
        if needs_probe(item):
            item = replace(item, header=await self._probe(item, scope, client))
        self._limits.check(item, item.header)
        return item


def _uuid_key(item: Media, scope: bytes) -> bytes:
    return digest(scope, bytes([item.modality]), item.uuid.encode())


def size_of(item: Media) -> int:
    """About how many bytes of memory an item takes. A PDF's pages share its file, which counts for the first."""
    arrays = [array.data for array in (item.raw, item.embeddings, *item.extras.values()) if array]
    file = item.file if item.file and item.page <= 1 else b""
    return 1000 + len(item.uuid) + 32 * len(item.header.frame_times) + sum(map(len, [file, *item.frames, *arrays]))
