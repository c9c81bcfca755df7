"""The embedding cache. A lookup tries memory, then Redis, then computes the value once for all who wait for it."""

import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from foveal.services.encoder.cache.single_flight import SingleFlight

if TYPE_CHECKING:
    from foveal.services.encoder.cache.redis_cache import RedisCache

_ENTRY_OVERHEAD = 300  # Roughly the bytes that Python spends on a key and its LRU bookkeeping.
_IDLE_SECONDS = 600  # The entries of a client that has been idle for this long are evicted first.


class FairLRU:
    """An LRU cache of `capacity` bytes, which evicts from the client that holds the most.

    Idle clients' entries are evicted before any others. Otherwise many clients that each left a few entries would fill
    the cache permanently.
    """

    def __init__(self, capacity: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._capacity = capacity
        self._clock = clock
        self._last_used = OrderedDict[bytes, float]()  # By client, longest idle first.
        self._owners: dict[bytes, bytes] = {}  # For each key, the client that stored it.
        self._entries: dict[bytes, OrderedDict[bytes, bytes]] = {}  # By client, least recently used first.
        self._sizes: dict[bytes, int] = {}
        self.currsize = 0

    def __len__(self) -> int:
        return len(self._owners)

    def get(self, key: bytes) -> bytes | None:
        if (owner := self._owners.get(key)) is None:
            return None
        self._entries[owner].move_to_end(key)
        self._touch(owner)
        return self._entries[owner][key]

    def put(self, key: bytes, value: bytes, client: bytes) -> None:
        size = len(value) + _ENTRY_OVERHEAD
        if key in self._owners or size > self._capacity:
            return
        self._owners[key] = client
        self._entries.setdefault(client, OrderedDict())[key] = value
        self._sizes[client] = self._sizes.get(client, 0) + size
        self.currsize += size
        self._touch(client)
        while self.currsize > self._capacity:
            self._evict(self._victim())

    def _touch(self, client: bytes) -> None:
        self._last_used[client] = self._clock()
        self._last_used.move_to_end(client)

    def _victim(self) -> bytes:
        client, last_used = next(iter(self._last_used.items()))
        if self._clock() - last_used > _IDLE_SECONDS:
            return client
        return max(self._sizes, key=self._sizes.__getitem__)

    def _evict(self, client: bytes) -> None:
        key, value = self._entries[client].popitem(last=False)
        size = len(value) + _ENTRY_OVERHEAD
        del self._owners[key]
        self._sizes[client] -= size
        self.currsize -= size
        if not self._entries[client]:
            del self._entries[client], self._sizes[client], self._last_used[client]


class EmbeddingCache:
    """This process's in-memory cache, in front of an optional Redis cache that all encoders share."""

    def __init__(self, capacity: int, shared: "RedisCache | None") -> None:
        self.memory = FairLRU(capacity)
        self.shared = shared
        self.memory_hits = 0
        self.memory_lookups = 0
        self._single_flight = SingleFlight[bytes]()

    async def get(self, key: bytes, compute: Callable[[], Awaitable[bytes]], client: bytes = b"") -> bytes:
        self.memory_lookups += 1
        if (value := self.memory.get(key)) is not None:
            self.memory_hits += 1
            return value

        async def fill() -> bytes:
            value = await (self.shared.get(key, compute) if self.shared else compute())
            self.memory.put(key, value, client)
            return value

        return await self._single_flight.join(key, fill)
