"""The server that a command talks to: one that is running, or one that it starts for itself."""

import json
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import httpx

from foveal.cli.errors import CommandError
from foveal.cli.terminal import say
from foveal.settings.declarations import LIFELINE, variable

_STOP_SECONDS = 15


class Refused(CommandError):
    """The server's error belongs to the request, so sending it again cannot help."""

    def __init__(self, response: httpx.Response, message: str = "") -> None:
        super().__init__(message or message_of(response))
        self.response = response


class EventSplitter:
    """Finds the data of server-sent events. httpx's `iter_lines` would also split an answer at U+2028 and the like."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, chunk: bytes) -> list[bytes]:
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        return [line[5:].strip() for line in lines if line.startswith(b"data:")]


@dataclass(frozen=True, slots=True)
class ServerClient:
    """The address and key of a server, and the calls that several commands make to it."""

    root: str  # Its URL, without /v1.
    key: str = ""
    process: subprocess.Popen[str] | None = None  # Set if the command started this server itself.

    def __str__(self) -> str:
        return f"{httpx.URL(self.root).copy_with(userinfo=b'')}/v1"

    @property
    def options(self) -> dict[str, Any]:
        """Arguments for an httpx client. With no read timeout, an answer may take as long as the server allows."""
        headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {self.key}"} if self.key else {})
        return {"headers": headers, "timeout": httpx.Timeout(None, connect=10)}

    def client(self) -> httpx.Client:
        # An explicit transport makes httpx ignore proxy variables, which would send loopback requests to the proxy.
        try:
            return httpx.Client(transport=httpx.HTTPTransport(), **self.options)
        except OSError as error:
            raise CommandError(f"SSL_CERT_FILE must name a file of PEM certificates: {error.strerror}.") from None

    def cards(self) -> list[dict[str, Any]]:
        """The card of each served model, the base model's first. The call also checks the URL and the key."""
        try:
            with self.client() as client:
                response = client.get(f"{self.root}/v1/models", timeout=30)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise self.unreachable(error) from None
        self.check_key(response)
        if response.is_server_error:
            raise CommandError(f"The server at {self} is not ready: {message_of(response)}")
        try:
            return [card | {"id": str(card["id"])} for card in response.json()["data"]]
        except (ValueError, LookupError, TypeError):
            raise CommandError(f"What answers at {self} is not a Foveal server. Check --url.") from None

    def check_format(self, response_format: dict[str, Any]) -> None:
        """Try the schema on one small request. Otherwise a schema that the server refuses would fail every item."""
        body = {"messages": [{"role": "user", "content": "JSON"}], "max_tokens": 1, "response_format": response_format}
        try:
            with self.client() as client:
                response = client.post(f"{self.root}/v1/chat/completions", content=json.dumps(body))
        except httpx.HTTPError as error:
            raise self.unreachable(error) from None
        if response.status_code == httpx.codes.BAD_REQUEST:
            raise CommandError(f"--schema is refused. {message_of(response)}")

    def unreachable(self, error: Exception) -> CommandError:
        reason = str(error).rpartition("] ")[2].rstrip(".") or type(error).__name__
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            reason = reason.partition(" (_ssl")[0]
            remedy = "If its authority is private, give that in SSL_CERT_FILE."
            return CommandError(f"The server at {self} is not trusted ({reason}). {remedy}")
        return CommandError(f"No answer from {self} ({reason}). Start `foveal serve MODEL`, or check --url.")

    def check_key(self, response: httpx.Response) -> None:
        if response.status_code == httpx.codes.UNAUTHORIZED:
            fault = "refuses this key" if self.key else "needs a key"
            raise CommandError(f"The server at {self} {fault}. Give its key in --api-key or FOVEAL_API_KEY.")


def message_of(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"The server answered {response.status_code} {response.reason_phrase}."


@contextmanager
def connect(model: str | None, url: str, key: str, settings: Mapping[str, str] | None = None) -> Iterator[ServerClient]:
    """A server of the command's own if `model` is given, and otherwise the one at `url`."""
    if model:
        say(f"Starting {model}")
    with own_server(model, settings) if model else nullcontext(ServerClient(url, key)) as server:
        yield server


@contextmanager
def own_server(model: str, settings: Mapping[str, str] | None = None) -> Iterator[ServerClient]:
    """Run `foveal serve` on free ports. It exits when its stdin closes, so it ends even if this process is killed.

    `settings` has defaults for it, by their names, which the user's FOVEAL_* variables override.
    """
    key = secrets.token_hex()
    named = {"log_level": "warning", "request_timeout": str(7 * 24 * 3600), **(settings or {})}
    defaults = {variable(name): value for name, value in named.items()}
    flags = ["--host", "127.0.0.1", "--port", "0", "--grpc-port", "0"]
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "foveal", "serve", *flags, "--", model],
        env={**defaults, **os.environ, variable("api_key"): key, LIFELINE: "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            if not (ready := process.stdout and process.stdout.readline()):
                sys.exit(1)  # The server has already printed its error.
            yield ServerClient(ready.split()[-1].removesuffix("/v1"), key, process)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()
