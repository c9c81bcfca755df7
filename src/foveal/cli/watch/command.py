"""Runs `foveal watch`: opens the source, and keeps a session with the server for as long as the source plays."""

import asyncio
import io
import sys
from argparse import Namespace
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from foveal.cli.errors import CommandError
from foveal.cli.sampling import with_defaults
from foveal.cli.server import ServerClient, message_of
from foveal.cli.terminal import say
from foveal.cli.watch.address import parse_source
from foveal.cli.watch.session import WatchSession
from foveal.cli.watch.source import FrameSource

Json = dict[str, Any]

_SIZES = {"low": 512, "auto": 1536}
_RECONNECT_SECONDS = 1.0
_MESSAGE_TOO_BIG = 1009


class ServerAway(CommandError):
    """The server cannot take a session now, and may later."""


def run(flags: Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    server = ServerClient(flags.url, flags.api_key)
    settings = _settings(flags, server.cards())
    with closing(FrameSource(parse_source(flags.source), flags.size or _SIZES[flags.detail])) as source:
        asyncio.run(_watch(server, source, flags, settings))


def _settings(flags: Namespace, cards: list[Json]) -> Json:
    if cards and "image" not in cards[0].get("modalities", ["image"]):
        raise CommandError(f"{cards[0]['id']} takes no images. Serve a vision-language model.")
    settings = {"type": "realtime", "max_output_tokens": flags.max_tokens, "min_change": flags.min_change}
    settings["reasoning"] = {"effort": "none"}  # Thinking would use up an answer's few tokens.
    if flags.system:
        settings["instructions"] = flags.system
    return with_defaults("/v1/realtime", settings | flags.fields, cards)


async def _watch(server: ServerClient, source: FrameSource, flags: Namespace, settings: Json) -> None:
    socket = await _connect(server)
    say(f"Watching {source.address.name}. Ctrl-C stops.")
    frames_read = 0
    while True:
        session = WatchSession(socket, source, flags)
        try:
            await session.run(settings)
            break
        except ConnectionClosed as closed:
            if closed.rcvd and closed.rcvd.code == _MESSAGE_TOO_BIG:
                raise CommandError("A frame is larger than the server takes. Lower --size.") from None
            if source.exhausted:
                raise CommandError(f"The server at {server} went away before its last answer.") from None
        finally:
            frames_read += session.frames_read
            await socket.close()
        say(f"Lost the server at {server}. Connecting again.")
        socket = await _reconnect(server, source)
        say("Connected again.")
    source.check()
    if not frames_read:
        raise CommandError(f"No frame of {source.address.name} can be decoded.")
    if session.ended_in_error:
        raise CommandError(f"The server did not answer about the end of {source.address.name}.")


async def _reconnect(server: ServerClient, source: FrameSource) -> ClientConnection:
    while True:
        await asyncio.sleep(_RECONNECT_SECONDS)
        try:
            return await _connect(server)
        except ServerAway:
            if not source.playing:
                raise


async def _connect(server: ServerClient) -> ClientConnection:
    url = f"ws{server.root[len('http') :]}/v1/realtime"
    # As in httpx, a user and a password in the URL take the key's place.
    headers = {"authorization": f"Bearer {server.key}"} if server.key and not urlsplit(url).username else {}
    try:
        return await connect(url, additional_headers=headers, proxy=None, compression=None, close_timeout=1)
    except InvalidStatus as error:
        response = httpx.Response(error.response.status_code, content=bytes(error.response.body))
        server.check_key(response)
        message = f"The server at {server} opens no live session. {message_of(response)}"
        if response.is_server_error or response.status_code == httpx.codes.TOO_MANY_REQUESTS:
            raise ServerAway(message) from None
        raise CommandError(f"{message} A proxy before it must pass WebSockets.") from None
    except (OSError, WebSocketException) as error:
        # Some of the library's messages quote the URL, which may hold a password.
        shown = error if isinstance(error, OSError) else OSError(type(error).__name__)
        raise ServerAway(server.unreachable(shown).message) from None
