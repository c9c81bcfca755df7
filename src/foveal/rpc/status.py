"""Converts between Foveal's errors and gRPC statuses, and propagates a request's deadline to the calls it makes."""

import math
import time
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import grpc

from foveal import errors
from foveal.errors import FovealError
from foveal.rpc.isolation import BEGUN

MODEL_KEY = "foveal-model"
_PARAM_KEY = "foveal-param-bin"
_KIND_KEY = "foveal-error"
# A character takes up to 12 bytes once escaped, and gRPC replaces a status whose metadata exceeds 8 kB.
_MAX_MESSAGE_CHARS = 500

_CODES: dict[type[FovealError], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.BadMedia: grpc.StatusCode.INVALID_ARGUMENT,
    errors.ContextTooLong: grpc.StatusCode.INVALID_ARGUMENT,
    errors.TooLarge: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unauthorized: grpc.StatusCode.UNAUTHENTICATED,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Crashed: grpc.StatusCode.ABORTED,
    errors.WrongModel: grpc.StatusCode.FAILED_PRECONDITION,
    errors.FileNeeded: grpc.StatusCode.FAILED_PRECONDITION,
    errors.DeadlineExceeded: grpc.StatusCode.DEADLINE_EXCEEDED,
    FovealError: grpc.StatusCode.INTERNAL,
}
_KINDS = {kind.__name__: kind for kind in _CODES}

_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


def limit_time(seconds: float | None) -> None:
    """Set a deadline for every later call made by this task, or by a task that it starts."""
    if seconds is not None:
        _deadline.set(min(time.monotonic() + seconds, _deadline.get() or math.inf))


def time_left() -> float | None:
    deadline = _deadline.get()
    return None if deadline is None else max(deadline - time.monotonic(), 0)


async def abort(context: Any, error: FovealError) -> NoReturn:
    # Send no error kind, so that callers of every release treat this replica as lost and fail over.
    if isinstance(error, errors.DeviceBroken):
        await context.abort(grpc.StatusCode.UNAVAILABLE, error.message[:_MAX_MESSAGE_CHARS])
    metadata = ((_KIND_KEY, type(error).__name__), (_PARAM_KEY, (error.param or "")[:_MAX_MESSAGE_CHARS].encode()))
    try:
        await context.abort(_CODES[type(error)], error.message[:_MAX_MESSAGE_CHARS], metadata)
    except grpc.aio.AbortError as aborted:
        context.add_done_callback(partial(_drop_frames, aborted))
        raise
    raise AssertionError("abort always raises")


def _drop_frames(aborted: BaseException, _: Any) -> None:
    """gRPC keeps this exception in a reference cycle, whose frames would hold the refused request until a full GC."""
    aborted.__traceback__ = aborted.__context__ = None


def to_error(failure: grpc.aio.AioRpcError, peer: str) -> FovealError:
    """The error that the peer raised or, if gRPC itself failed, one that names the peer."""
    metadata: Any = failure.trailing_metadata() or {}
    if kind := _KINDS.get(metadata.get(_KIND_KEY)):
        return kind(failure.details() or "", metadata.get(_PARAM_KEY, b"").decode() or None)
    if failure.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return errors.DeadlineExceeded(f"Time ran out while waiting for the {peer} (--request-timeout).")
    loss = errors.Lost(f"The {peer} is unavailable ({failure.code().name}).")
    initial_metadata = failure.initial_metadata()
    loss.begun = BEGUN in dict[str, Any](initial_metadata or ())
    return loss
