"""One live session: what each of the client's events does to its items."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing
from typing import NamedTuple

from foveal.errors import (
    BadMedia,
    ContextTooLong,
    DeadlineExceeded,
    FovealError,
    InvalidRequest,
    Overloaded,
    Unavailable,
)
from foveal.rpc.threads import off_loop_if_large
from foveal.services.gateway.admission import AdmissionTicket
from foveal.services.gateway.concurrency.pacing import starting
from foveal.services.gateway.dialects.realtime.client_events import (
    MAX_SESSION_PARTS,
    ClientEvent,
    ItemCreate,
    ItemDelete,
    ItemRetrieve,
    NewItem,
    ResponseCancel,
    ResponseCreate,
    ResponseOptions,
    SessionOptions,
    SessionUpdate,
    parse_envelope,
    parse_event,
)
from foveal.services.gateway.dialects.realtime.items import Amounts, HeldItem, overflow, total
from foveal.services.gateway.dialects.realtime.jobs import SessionJobs
from foveal.services.gateway.dialects.realtime.metrics import SessionMetrics
from foveal.services.gateway.dialects.realtime.model import SessionModel, change
from foveal.services.gateway.dialects.realtime.server_events import Outbox, ResponseEvents
from foveal.services.gateway.dialects.realtime.turns import Advance, Turns
from foveal.services.gateway.pipeline import Prepared
from foveal.services.gateway.request import Request


class _WaitingFrame(NamedTuple):
    id: str
    task: asyncio.Task[None]


class Session:
    """Only a job that has a turn changes the list of items. Each job uses the options as of its own event."""

    def __init__(
        self, name: str, model_name: str, model: SessionModel, jobs: SessionJobs, metrics: SessionMetrics, depth: int
    ) -> None:
        self.outbox = Outbox()
        self._id = name
        self._model = model
        self._jobs = jobs
        self._turns = Turns()
        self._metrics = metrics
        self._max_depth = depth
        self._options = SessionOptions(model=model_name)
        self._items: list[HeldItem] = []
        self._skippable: _WaitingFrame | None = None  # The one that a newer frame replaces.
        self._asked_about: _WaitingFrame | None = None  # One that keeps its place only for the waiting response.
        self._taking: ItemCreate | None = None
        self._response: tuple[str, asyncio.Task[None]] | None = None
        self._is_draining = False
        self._describe("session.created", self._options)

    async def receive(self, data: bytes) -> None:
        """Begin to act on a message. This does not wait for the tower or the LLM."""
        event_id = None
        try:
            envelope = await off_loop_if_large(len(data), parse_envelope, data, self._max_depth)
            event_id = envelope.event_id
            event = await off_loop_if_large(len(data), parse_event, envelope.type, data, self._max_depth)
            await self._dispatch(event, len(data))
        except FovealError as error:
            self.outbox.refuse(error, event_id)

    async def drain(self) -> None:
        """Take no more work, and wait for the response in progress."""
        self._is_draining = True
        if self._response:
            await asyncio.wait([self._response[1]])

    def close(self) -> None:
        self._jobs.cancel_all()

    async def _dispatch(self, event: ClientEvent, size: int) -> None:
        if self._is_draining and not isinstance(event, ResponseCancel):
            raise Unavailable("The gateway is shutting down. Connect again.")
        match event:
            case SessionUpdate():
                options = await self._checked(self._options.updated(event.session))
                await self._in_turn(event, size, lambda: self._describe("session.updated", options))
                self._options = options
            case ItemCreate():
                await self._queue_item(event, size)
            case ItemDelete(item_id=item_id):
                await self._in_turn(event, size, lambda: self._drop([self._find(item_id)], "requested"))
            case ItemRetrieve(item_id=item_id):
                await self._in_turn(event, size, lambda: self._announce("retrieved", self._find(item_id)))
            case ResponseCreate():
                await self._queue_response(event, size)
            case ResponseCancel():
                await self._cancel(event)

    async def _in_turn(self, event: ClientEvent, size: int, action: Callable[[], None]) -> None:
        async def job() -> None:
            async with self._turns.alone():
                try:
                    action()
                except FovealError as error:
                    self.outbox.refuse(error, event.event_id)

        await self._jobs.start(job(), size)

    async def _checked(self, options: SessionOptions) -> SessionOptions:
        options.model = await self._model.name(options.model)
        if options.instructions != self._options.instructions and (await self._model.limits(options)).tokens <= 0:
            message = "The instructions leave no room in the context (--max-model-len). Shorten them."
            raise ContextTooLong(message, "session.instructions")
        return options

    def _describe(self, name: str, options: SessionOptions) -> None:
        head = {"id": self._id, "object": "realtime.session", "model": options.model}
        self.outbox.emit(name, session=head | options.echo())

    async def _queue_item(self, event: ItemCreate, size: int) -> None:
        may_skip = event.is_frame and self._options.skip_frames
        if may_skip and self._skippable:
            await self._skip(self._skippable)
        self._skippable = None
        if not may_skip:
            self._asked_about = None
        task = await self._jobs.start(self._add(event, self._options), size)
        if may_skip and self._taking is not event and not task.done():
            self._skippable = _WaitingFrame(event.item.id, task)

    async def _skip(self, frame: _WaitingFrame) -> None:
        frame.task.cancel()
        self._report_drop(frame.id, "skipped")
        await asyncio.wait([frame.task])  # Its bytes make room for those of the newer frame.

    async def _add(self, event: ItemCreate, options: SessionOptions) -> None:
        async with self._turns.pipelined() as advance:
            self._taking = event
            if self._skippable and self._skippable.task is asyncio.current_task():
                self._skippable = None
            if self._asked_about and self._asked_about.task is asyncio.current_task():
                self._asked_about = None
            item = None
            try:
                async with self._jobs.as_request("/v1/realtime:item", self._turns.prefill_ended) as ticket:
                    item = await self._insert(event, options)
                    if item and item.media:
                        await self._prefill(item, options, ticket, advance)
                    elif item:
                        await advance(asyncio.sleep(0))  # Items are done in order.
            except FovealError as error:
                self.outbox.refuse(error, event.event_id)
                self._drop_bad_media(error)
            finally:
                if self._taking is event:
                    self._taking = None
            if item and item in self._items:
                self._announce("done", item)

    async def _insert(self, event: ItemCreate, options: SessionOptions) -> HeldItem | None:
        """Add the item and drop what it displaces. Returns None for a frame that barely changed."""
        if any(item.id == event.item.id for item in self._items):
            raise InvalidRequest(f"The session already has an item {event.item.id}. Choose another id.", "item.id")
        item = await self._model.take(event.item, event.item.id)
        if event.is_frame and options.min_change:
            item.thumbnail = await self._model.thumbnail(item)
            last = next((each for each in reversed(self._items) if each.media), None)
            if last and change(last, item) < options.min_change:
                self._report_drop(item.id, "unchanged")
                return None
        item.tokens = await self._model.count(item.content)
        limits = await self._model.limits(options)
        if total([*self._items, item]).passed(limits):  # The item before must be done before it can be truncated.
            await self._turns.prefill_ended()
        # Nothing is awaited from here on, since the item before may fail its prefill and leave the list.
        index = len(self._items)
        if after := event.previous_item_id:
            index = 0 if after == "root" else self._items.index(self._find(after, "previous_item_id")) + 1
        item.is_pinned = item.role == "system" and all(each.is_pinned for each in self._items[:index])
        items = [*self._items[:index], item, *self._items[index:]]
        dropped = overflow(items, limits, _retention(options), item)
        self._items = items
        self._drop(dropped, "truncated")
        self._announce("added", item)
        return item

    async def _prefill(
        self, item: HeldItem, options: SessionOptions, ticket: AdmissionTicket, advance: Advance
    ) -> None:
        held = [*self._items]
        _, prepared = await self._prepare_held(options, ticket, item)
        await advance(self._model.encode(prepared, item))
        if held != self._items:  # The item before has failed.
            _, prepared = await self._prepare_held(options, ticket, item)
        try:
            await self._model.prefill(prepared, item is self._items[-1] and not isinstance(item.content[-1], str))
        except (BadMedia, Unavailable, Overloaded, DeadlineExceeded):
            raise  # The error names its own item, or is no item's fault.
        except FovealError:
            self._drop([item], "failed")  # If it stayed, it would fail every later prompt too.
            raise

    async def _prepare_held(
        self, options: SessionOptions, ticket: AdmissionTicket, new: HeldItem | None = None
    ) -> tuple[Request, Prepared]:
        """Prepare the chat of all the items. If their counts were too low and it does not fit, the session is full."""
        while True:
            try:
                return await self._model.prepare(options.model, options, self._items, ticket)
            except ContextTooLong:
                held = total(self._items)
                limits = Amounts(held.tokens - 1, *held[1:])
                self._drop(overflow(self._items, limits, _retention(options), new), "truncated")

    async def _queue_response(self, event: ResponseCreate, size: int) -> None:
        if self._response:
            error = InvalidRequest(f"The response {self._response[0]} is in progress. Wait for it, or cancel it.")
            self.outbox.refuse(error, event.event_id, "conversation_already_has_active_response")
            return
        self._asked_about, self._skippable = self._skippable, None
        await self._jobs.start(self._respond(event, self._options), size)

    async def _cancel(self, event: ResponseCancel) -> None:
        if not self._response or event.response_id not in (None, self._response[0]):
            error = InvalidRequest("There is no such response in progress.", "response_id")
            self.outbox.refuse(error, event.event_id, "response_cancel_not_active")
            return
        task = self._response[1]
        task.cancel()
        await asyncio.wait([task])
        # Otherwise a client that cancels and asks again at each frame would queue them all.
        frame, self._asked_about = self._asked_about, None
        if frame and self._skippable:
            await self._skip(frame)
        elif frame:
            self._skippable = frame

    async def _respond(self, event: ResponseCreate, options: SessionOptions) -> None:
        """The turn is held only until the prompt is made, so that frames are prefilled while the answer streams."""
        events = ResponseEvents(self.outbox, options.updated(event.response), event.response)
        task = asyncio.current_task()
        assert task
        self._response = events.id, task
        failure = None
        try:
            async with AsyncExitStack() as stack:
                async with self._turns.alone():
                    ticket = await stack.enter_async_context(self._jobs.as_request("/v1/realtime:response"))
                    await stack.enter_async_context(starting(ticket.client, ticket.group))
                    request, prepared = await self._prepare_response(event.response, options, ticket)
                    events.open_item()
                    if event.response.conversation == "auto":
                        self._items.append(events.item)
                        self._announce("added", events.item)
                    events.open_text()
                async for delta in await stack.enter_async_context(aclosing(self._model.answer(request, prepared))):
                    events.add(delta)
                    await self.outbox.join()
        except FovealError as error:
            failure = error
            self.outbox.refuse(error, event.event_id)
            if isinstance(error, BadMedia):
                async with self._turns.alone():
                    self._drop_bad_media(error)
        finally:
            self._response = None
            events.close_item()
            if events.item in self._items:
                self._announce("done", events.item)
            events.end(failure)

    async def _prepare_response(
        self, given: ResponseOptions, options: SessionOptions, ticket: AdmissionTicket
    ) -> tuple[Request, Prepared]:
        """What one response sets for itself never truncates the session."""
        is_plain = given.input is None and "instructions" not in given.model_fields_set
        if is_plain or given.conversation == "auto":
            self._drop(overflow(self._items, await self._model.limits(options), _retention(options), None), "truncated")
        items = [*self._items] if given.input is None or given.append_input else []
        parts = 0
        for index, each in enumerate(given.input or ()):
            if isinstance(each, NewItem):  # Its id may be a held item's, which an error about it must not drop.
                items.append(await self._model.take(each, f"input[{index}]"))
            else:
                items.append(self._find(each.id, "input"))
            if (parts := parts + len(items[-1].content)) > MAX_SESSION_PARTS:
                raise InvalidRequest(f"The input has more than {MAX_SESSION_PARTS} parts.", "input")
        if not items:
            raise InvalidRequest("There is nothing to answer. Send conversation.item.create first.")
        options = options.updated(given)
        if is_plain:
            return await self._prepare_held(options, ticket)
        request, prepared = await self._model.prepare(options.model, options, items, ticket)
        ticket.cover([prepared.generate])  # References can repeat an image, and the call holds a copy of each.
        return request, prepared

    def _find(self, item_id: str, param: str = "item_id") -> HeldItem:
        if not (found := next((item for item in self._items if item.id == item_id), None)):
            raise InvalidRequest(f"The session has no item {item_id}. It may have been skipped or truncated.", param)
        return found

    def _announce(self, verb: str, item: HeldItem) -> None:
        index = self._items.index(item)
        previous = self._items[index - 1].id if index else None
        self.outbox.emit(f"conversation.item.{verb}", item=item.json(), previous_item_id=previous)

    def _drop_bad_media(self, error: FovealError) -> None:
        """Drop the item whose image the error names, which would fail every later prompt."""
        if isinstance(error, BadMedia):
            named = [item for item in self._items if any(media.origin == error.param for media in item.media)]
            self._drop(named, "failed")

    def _drop(self, items: list[HeldItem], reason: str) -> None:
        gone, held = set(items), self._items
        self._items = [item for item in held if item not in gone]
        for item in held:
            if item in gone:
                self._report_drop(item.id, reason)

    def _report_drop(self, item_id: str, reason: str) -> None:
        self._metrics.dropped[reason].inc()
        self.outbox.emit("conversation.item.deleted", item_id=item_id, reason=reason)


def _retention(options: SessionOptions) -> float | None:
    return None if options.truncation.type == "disabled" else options.truncation.retention_ratio
