"""What `AsyncEngine` keeps for one request: its unsent tokens, its timings, and which of its tiles were cached."""

import asyncio
import time
from collections import defaultdict, deque
from contextvars import copy_context
from dataclasses import replace

from foveal.records import EncodeResponse, GenerateResponse, TileSources, Timings
from foveal.services.llm.sequence import Sequence


class OutputCollector:
    def __init__(self, first: Sequence) -> None:
        self.context = copy_context()  # Holds the request's deadline, which its calls to the encoder inherit.
        self.inbox = deque[GenerateResponse | Exception]()  # Appending to it does not wake the reader.
        self.parked = deque[Sequence]()  # Sequences that are paused until the inbox is read.
        self.woken = asyncio.Event()
        self.tasks: set[asyncio.Task[None]] = set()  # Its calls to the encoder, and its slow grammar masks.
        self._first = first
        self._arrived = time.monotonic()
        self._embedded = self._started = 0.0  # The times of its last embedding and of its first token.
        self._cached = defaultdict[int, dict[int, bool]](dict)  # Whether a tile was a cache hit, by item and tile.

    def note(self, media_index: int, piece: EncodeResponse) -> None:
        """Count a piece from the encoder in the timings and the tile report that go with the first token."""
        if not self._started:
            self._embedded = time.monotonic()
            if piece.tile is not None:
                self._cached[media_index].setdefault(piece.tile, piece.cached)

    def post(self, response: GenerateResponse | Exception) -> bool:
        """Queue a response, from any thread. Returns whether the reader should be woken at once."""
        urgent = True
        if isinstance(response, GenerateResponse):
            if not self._started:
                self._started = time.monotonic()
                response = replace(response, timings=self._timings(), tiles=self._tiles())
            elif urgent := bool(response.finish_reason):
                response = replace(response, timings=self._timings())
        self.inbox.append(response)
        return urgent

    def take(self) -> list[GenerateResponse]:
        """Empty the inbox into one response for each choice. An error is raised once earlier tokens are taken."""
        groups = defaultdict[int, list[GenerateResponse]](list)
        while self.inbox:
            if isinstance(response := self.inbox[0], Exception):
                if not groups:
                    raise response
                self.woken.set()
                break
            groups[response.choice].append(response)
            self.inbox.popleft()
        return [_merged(group) for group in groups.values()]

    def _timings(self) -> Timings:
        admitted = self._first.admitted
        started = self._started
        embedded = min(max(self._embedded, admitted), started)
        return Timings(0, admitted - self._arrived, embedded - admitted, started - embedded, time.monotonic() - started)

    def _tiles(self) -> tuple[TileSources, ...]:
        # These are copies, because the event loop may add to the dictionaries meanwhile.
        items = [(index, [*tiles.items()]) for index, tiles in [*self._cached.items()]]
        return tuple(
            TileSources(index, tuple(t for t, hit in tiles if not hit), tuple(t for t, hit in tiles if hit))
            for index, tiles in items
        )


def _merged(group: list[GenerateResponse]) -> GenerateResponse:
    first, last = group[0], group[-1]
    return replace(
        last,
        token_ids=tuple(token for response in group for token in response.token_ids),
        logprobs=tuple(entry for response in group for entry in response.logprobs),
        timings=last.timings or first.timings,
        tiles=first.tiles,
        accepted_prediction_tokens=sum(response.accepted_prediction_tokens for response in group),
        rejected_prediction_tokens=sum(response.rejected_prediction_tokens for response in group),
    )
