"""Admission control: a request is refused on arrival if there is no room for it, so queues and memory stay bounded."""

import secrets
import threading
from collections import Counter
from collections.abc import Mapping, Sequence

from foveal.errors import InvalidRequest, Overloaded
from foveal.records import GenerateRequest, digest
from foveal.services.gateway.auth import tenant_of
from foveal.services.gateway.inputs.intake import size_of
from foveal.settings import MIB, Settings

_TENANT_SHARE = 0.75  # The share of each limit that one tenant may hold, if the server has several API keys.
_LARGE_SHARE = 1 / 64  # A request is large if it takes more than this share of a limit.
_KEPT_FOR_SMALL = 1 / 8  # Small requests always have this share of a limit, however much the large ones hold.
_UNCOUNTED_REPLY = 2**16  # Bytes. A reply this short is never refused.
_ALL = b"*"  # In place of a tenant, this key stands for the whole server.
_CHOICES = "--max-concurrent-requests"  # Each limit is known by the flag that sets it.
_BYTES = "--max-buffered-mb"
_REPLY = "--max-reply-mb"
_SESSIONS = "--max-sessions"


class Admission:
    """Counts what the requests in progress hold of each limit: choices, input bytes, reply bytes and sessions."""

    def __init__(self, settings: Settings) -> None:
        self._keys = settings.api_key
        self.limits = {
            _CHOICES: settings.max_concurrent_requests,
            _BYTES: settings.max_buffered_mb * MIB,
            _REPLY: settings.max_reply_mb * MIB,
            _SESSIONS: settings.max_sessions,
        }
        # The amount in use, by (limit, tenant or `_ALL`, whether large requests hold it).
        self._held = Counter[tuple[str, bytes, bool]]()
        # Tickets hold this lock for each change, since some bytes are counted on other threads.
        self.lock = threading.Lock()

    def admit(self, headers: Mapping[str, str], host: str) -> "AdmissionTicket":
        """Check a request's API key, and count the request against the limits until its ticket is closed."""
        return AdmissionTicket(self, *self._identify(headers, host))

    def admit_session(self, headers: Mapping[str, str], host: str) -> "AdmissionTicket":
        """As `admit`, for a live session. It counts as a request only while it works: see `for_request`."""
        return AdmissionTicket(self, *self._identify(headers, host), _SESSIONS)

    def _identify(self, headers: Mapping[str, str], host: str) -> tuple[bytes, bytes]:
        """The tenant, and the client for fair queuing."""
        tenant = tenant_of(headers, self._keys)
        return tenant, digest(b"client", tenant if len(self._keys) > 1 else host.encode())

    def change(self, limit: str, tenant: bytes, own: int, more: int) -> None:
        """Add `more`, which may be negative, to the `own` that one request holds of a limit, or raise `Overloaded`.

        A request that is alone is always admitted: per-request limits bound it, and a retry would not help it.
        """
        shares = {_ALL: 1, tenant: _TENANT_SHARE if len(self._keys) > 1 else 1}
        most_for_small = max(_LARGE_SHARE * self.limits[limit], 1)
        was_large = own > most_for_small
        is_large = own + more > most_for_small
        for holder, share in shares.items():
            room = share * self.limits[limit]
            small = self._held[limit, holder, False]
            large = self._held[limit, holder, True]
            counted = small + (large if is_large else min(large, (1 - _KEPT_FOR_SMALL) * room))
            if more > 0 and small + large > own and counted + more > room:
                whose = "The server" if holder == _ALL else "This key's share of the server"
                raise Overloaded(f"{whose} is full ({limit}). Try again shortly.")
        for holder in shares:
            self._held[limit, holder, was_large] -= own
            self._held[limit, holder, is_large] += own + more


class AdmissionTicket:
    """What one admitted request holds of each limit. Closing the ticket releases all of it."""

    def __init__(self, admission: Admission, tenant: bytes, client: bytes, limit: str = _CHOICES) -> None:
        self._admission = admission
        self.tenant = tenant
        self.client = client
        self.group = secrets.token_bytes(16)
        self._own = Counter[str]()
        self._closed = False
        self._reply_bytes = 0
        self._take(limit, 1)

    def for_request(self) -> "AdmissionTicket":
        """Admit one more request of the same client."""
        return AdmissionTicket(self._admission, self.tenant, self.client)

    def take_bytes(self, count: int) -> None:
        self._take(_BYTES, count)

    def take_copies(self, copies: int, size: int) -> None:
        """Count the copies of `logit_bias` and the grammar: each prompt after the first sends its own to the LLM."""
        if copies * size > (limit := self._admission.limits[_BYTES]):
            raise InvalidRequest(
                f"Each prompt takes a copy of logit_bias and of the grammar, and together they pass {limit // MIB} MiB "
                f"({_BYTES}). Send fewer prompts in one request.",
                "prompt",
            )
        self._take(_BYTES, copies * size)

    def take_reply_bytes(self, count: int) -> None:
        """Count more bytes that the reply holds until it has been sent."""
        self._reply_bytes += count
        self.reserve_reply(self._reply_bytes)

    def reserve_reply(self, size: int) -> None:
        """Reserve room for a reply of `size` bytes in total, including what is reserved already."""
        if size > (limit := self._admission.limits[_REPLY]):
            raise InvalidRequest(
                f"The reply would take more than {limit // MIB} MiB ({_REPLY}). Stream it, or ask for fewer choices, "
                "tokens or logprobs."
            )
        if size > _UNCOUNTED_REPLY and size > self._own[_REPLY]:
            self._take(_REPLY, size - self._own[_REPLY])

    def cover(self, requests: Sequence[GenerateRequest]) -> None:
        """Grow the ticket to the choices and the media of these LLM calls.

        Media that the client named by uuid count too, because each call holds a copy of their data.
        """
        size = sum(size_of(item) for request in requests for item in request.media)
        self._take(_CHOICES, sum(request.sampling.n for request in requests) - self._own[_CHOICES])
        self._take(_BYTES, max(size - self._own[_BYTES], 0))

    def _take(self, limit: str, more: int) -> None:
        with self._admission.lock:
            if not self._closed:  # Work that is being cancelled may run on for a moment.
                self._admission.change(limit, self.tenant, self._own[limit], more)
                self._own[limit] += more

    def close(self) -> None:
        with self._admission.lock:
            self._closed = True
            while self._own:
                limit, held = self._own.popitem()
                self._admission.change(limit, self.tenant, held, -held)
