"""Asking the encoders for a PDF's pages, without sending the whole PDF with each.

An encoder keeps the PDFs that it has been given. Several of a prompt's pages are asked for at once, so those that find
an encoder without the file share one delivery of it.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

from foveal.errors import FileNeeded
from foveal.records import EncodeRequest, EncodeResponse, Media, ProbeRequest
from foveal.rpc import uploads, wire
from foveal.rpc.pool import Choose, ReplicaPool
from foveal.rpc.replica import Replica
from foveal.rpc.routing import by_hash
from foveal.v1 import encoder_pb2

Encode = Callable[[EncodeRequest, Choose], AsyncGenerator[EncodeResponse, None]]


@dataclass
class _Delivery:
    """One sending of a PDF to an encoder. It is forgotten once no page waits for it."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_done: bool = False


_deliveries = WeakValueDictionary[tuple[Replica, bytes, bytes], _Delivery]()  # By encoder, cache scope and file.


async def encode_page(
    encoders: ReplicaPool, encode: Encode, request: EncodeRequest
) -> AsyncGenerator[EncodeResponse, None]:
    """`encode` streams a request's embeddings from the encoder that its second argument chooses."""
    tried: list[Replica] = []
    supplied: set[Replica] = set()
    start = request.start

    def choose(replicas: Sequence[Replica]) -> Replica:
        """Stay with one encoder for as long as it serves."""
        if not tried or tried[-1] not in replicas:
            tried.append(by_hash(request.media.content_hash, replicas))
        return tried[-1]

    async def remainder(media: Media) -> AsyncGenerator[EncodeResponse, None]:
        nonlocal start
        async with aclosing(encode(replace(request, media=media, start=start), choose)) as responses:
            async for response in responses:
                start += response.embeddings.shape[0]
                yield response

    while True:
        with suppress(FileNeeded):
            async with aclosing(remainder(request.media.without_payload())) as responses:
                async for response in responses:
                    yield response
            return
        lacking = tried[-1]
        delivery = _deliveries.setdefault((lacking, request.cache_scope, request.media.content_hash), _Delivery())
        async with delivery.lock:
            if lacking in supplied:  # It has no room to keep the file, so each page brings a copy, one at a time.
                async with aclosing(remainder(request.media)) as responses:
                    async for response in responses:
                        yield response
                return
            if not delivery.is_done:
                pdf = replace(request.media, is_pdf=True, page=0)
                probe, payloads = uploads.detach(ProbeRequest(pdf, request.cache_scope, request.client))
                await encoders.call(wire.to_message(probe, encoder_pb2.ProbeRequest), choose, payloads)
                delivery.is_done = True
        supplied.add(lacking)
