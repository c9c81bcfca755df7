"""Checking a client's key, and the origin of a page that opens a WebSocket."""

import hmac
import re
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

from foveal.errors import Unauthorized
from foveal.records import digest

_KEY_SUBPROTOCOL = "openai-insecure-api-key."
# Hosts that nobody else's DNS can point at the gateway: localhost and IP addresses.
_FIXED_HOST = re.compile(r"(([\w.-]+\.)?localhost|[0-9.]+|\[[0-9a-f:.]+\])(:[0-9]+)?")


def tenant_of(headers: Mapping[str, str], keys: Sequence[str]) -> bytes:
    """The tenant: a hash of the API key in the HTTP headers or gRPC metadata. It is empty if the server has no keys."""
    if not keys:
        return b""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    for given in (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
        tenant = digest(given.encode())
        if any(hmac.compare_digest(tenant, digest(key.encode())) for key in keys):
            return tenant
    raise Unauthorized("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")


def with_subprotocol_key(headers: Mapping[str, str], subprotocols: Sequence[str]) -> Mapping[str, str]:
    """The headers, with the key that a browser gave as a subprotocol, since it cannot set a WebSocket's headers."""
    keys = [unquote(name.removeprefix(_KEY_SUBPROTOCOL)) for name in subprotocols if name.startswith(_KEY_SUBPROTOCOL)]
    return {**headers, "x-api-key": keys[0]} if keys else headers


def is_allowed_origin(headers: Mapping[str, str], allowed: Sequence[str]) -> bool:
    """Whether a WebSocket's handshake comes from a program, the gateway's own page or an allowed one.

    CORS does not cover WebSockets, so without this check any page could use a gateway that has no key. A page
    can point its own name at the gateway (DNS rebinding), so a name proves nothing without TLS.
    """
    if (origin := headers.get("origin")) is None or "*" in allowed or origin in allowed:
        return True
    host = headers.get("host", "").lower()
    if origin.lower() == f"https://{host.removesuffix(':443')}":  # Some proxies add the default port.
        return True
    return origin.lower() == f"http://{host.removesuffix(':80')}" and bool(_FIXED_HOST.fullmatch(host))
