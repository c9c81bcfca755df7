"""The one family of errors. `rpc.status` maps it to gRPC codes, and the gateway to HTTP."""


class FovealError(Exception):
    """A failure with a message for the user. `param` names the request's field that is at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class InvalidRequest(FovealError, ValueError):
    """A request that is wrong in itself, so that sending it again cannot help.

    It is a `ValueError` because that is what scripts written for vLLM catch. So code that catches `ValueError` around a
    call that may raise this must catch and re-raise this first.
    """


class BadMedia(InvalidRequest):
    """An image, a video or an audio clip cannot be used. `Media.refuse` makes these."""

    reason = ""  # The message, without the words that say which item.


class ContextTooLong(InvalidRequest):
    """The prompt and its answer do not fit the model's context."""


class TooLarge(InvalidRequest):
    """The request's body is over the limit."""


class Unauthorized(FovealError):
    """The request has no valid API key."""


class NotFound(FovealError):
    """The request names a model that is not served."""


class Unavailable(FovealError):
    """A service that the request needs cannot be reached. Trying again may work."""


class Lost(Unavailable):
    """A replica broke off a call. Another replica may be able to finish it."""

    begun = False  # The replica had confirmed that the call was running in isolation: see rpc/isolation.py.


class WrongModel(Lost):
    """A replica serves a different model from the one that its caller expects."""


class DeviceBroken(Lost):
    """A fatal error has left the GPU unusable for this process.

    The service exits, and other replicas take its calls.
    """


class FileNeeded(FovealError):
    """A call left out a file that the service was thought to have no need of. The caller asks again, with the file."""


class Overloaded(FovealError):
    """The gateway has no room for the request now."""


class Crashed(FovealError):
    """Too many replicas were lost while they worked on the request."""


class DeadlineExceeded(FovealError):
    """The request ran out of time."""


class StartupError(FovealError):
    """A service cannot start. The message gives the remedy."""
