"""The bridge between asyncio and the engine's thread.

Each message wakes the event loop, gRPC, the gateway and the client, on cores that the engine needs. So a stream's
tokens are sent in groups, one stream interval apart. A token that comes after a quiet interval is sent at once, so a
client never waits longer than the interval or the step, whichever is longer.
"""

import asyncio
import queue
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.errors import DeviceBroken, FileNeeded, FovealError, InvalidRequest
from foveal.formats.arrays import to_tensor
from foveal.records import MAX_PREDICTION_CHARACTERS, EncodeRequest, EncodeResponse, GenerateRequest, GenerateResponse
from foveal.resources.cores import compute_thread
from foveal.resources.liveness import check_device
from foveal.rpc.threads import begin_request, off_loop, off_loop_if_large
from foveal.services.llm.engine import Engine
from foveal.services.llm.execution.tensor_parallel import WorkerLost
from foveal.services.llm.output_collector import OutputCollector
from foveal.services.llm.sampling.grammars.compiler import GrammarCompiler
from foveal.services.llm.sampling.grammars.isolated import AnyMatcher
from foveal.services.llm.sampling.grammars.masks import MaskThreads
from foveal.services.llm.sampling.grammars.matcher import Matcher
from foveal.services.llm.sequence import PendingEmbeddings, Sequence
from foveal.services.llm.speculation.prediction import Prediction
from foveal.services.llm.speculation.prediction_proposer import PredictionProposer
from foveal.services.llm.speculation.selection import LONGEST_DRAFT, likely_guesses
from foveal.settings import Settings

Encode = Callable[[EncodeRequest], AsyncGenerator[EncodeResponse, None]]

_MAX_UNREAD_TOKENS = 4096  # A call that has this many unsent, beyond gRPC's buffers, is paused.
_RESUMED_TOKEN_COST = 16  # In tokens of a prompt. The search for repeats goes through them one by one.


class AsyncEngine:
    """Runs an `Engine` on its own thread, and gives each request's tokens as an async stream."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, encode: Encode) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = compute_thread("engine")
        self.engine = self._thread.submit(Engine, checkpoint, settings, self._request_embeddings).result()
        self._encode = encode
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._collectors: dict[Sequence, OutputCollector] = {}
        on_cpu = self.engine.kernels.device.type == "cpu"  # There, compiling competes with the engine for cores.
        self.grammars = GrammarCompiler(checkpoint, self.engine.decoder.vocabulary, threads=1 if on_cpu else 4)
        self._masks = MaskThreads()
        self._interval_ms = settings.stream_interval_ms
        self._timer: asyncio.TimerHandle | None = None  # Set while tokens are being gathered for the next flush.

    async def run(self) -> None:
        """Step the engine until cancelled."""
        try:
            await self._loop.run_in_executor(self._thread, self._step_forever)
        finally:
            self._commands.put(None)
            self.grammars.close()
            await asyncio.to_thread(self._thread.shutdown)
            await asyncio.to_thread(self._masks.close)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateResponse, None]:
        """Closing the stream frees its sequences' blocks, and cancels their calls to the encoder."""
        begin_request(request.client)
        size = len(request.prompt.token_ids) + len(request.sampling.stop_token_ids) + len(request.sampling.logit_bias)
        size += _RESUMED_TOKEN_COST * sum(len(emitted.token_ids) for emitted in request.resume)
        first = await off_loop_if_large(size, self.engine.prepare, request)
        request = first.request  # Without what pooling ignores.
        sequences = [first, *first.followers]
        if request.prediction:
            await off_loop(len(request.prediction), self._predict, sequences)
        matchers: list[AnyMatcher] = []
        if grammar := request.sampling.grammar:
            matchers = await self.grammars.matchers(grammar, len(sequences), request.client)
        try:
            if matchers:
                await self._constrain(sequences, matchers)
            if sequences := [s for s in sequences if not (s.generated and s.finish_reason())]:
                async with aclosing(self._stream(sequences)) as responses:
                    async for response in responses:
                        yield response
        finally:
            if matchers:  # As a command, so that it follows the sequences' removal.
                self._commands.put(partial(self.grammars.release, matchers))

    async def add_adapter(self, name: str, folder: str) -> None:
        """Load one more LoRA adapter, on the engine's thread."""
        loaded = Future[None]()
        self._commands.put(partial(self._add_adapter, name, folder, loaded))
        await asyncio.wrap_future(loaded)

    async def _stream(self, sequences: list[Sequence]) -> AsyncGenerator[GenerateResponse, None]:
        first = sequences[0]
        collector = OutputCollector(first)
        first.followers = sequences[1:]
        self._collectors.update(dict.fromkeys(sequences, collector))
        self._commands.put(partial(self.engine.scheduler.add, first))
        try:
            unfinished = len(sequences)
            while unfinished:
                await collector.woken.wait()
                collector.woken.clear()
                for response in collector.take():
                    yield response
                    unfinished -= bool(response.finish_reason)
                while collector.parked:
                    self._commands.put(partial(self.engine.scheduler.add, collector.parked.popleft()))
        finally:
            # The first choice is removed first, or it could queue its followers after they have been removed.
            for sequence in sequences:
                del self._collectors[sequence]
                self._commands.put(partial(self.engine.scheduler.remove, sequence))
            for task in collector.tasks:
                task.cancel()

    def _predict(self, sequences: list[Sequence]) -> None:
        with suppress(InvalidRequest):  # A model with no tokenizer gives the same answer without drafts.
            text = sequences[0].request.prediction[:MAX_PREDICTION_CHARACTERS]
            prediction = Prediction(text, self.grammars.vocabulary(), self.engine.decoder.vocabulary)
            for sequence in sequences:
                sequence.proposer = PredictionProposer(prediction, sequence.prompt_length)

    async def _constrain(self, sequences: list[Sequence], matchers: list[AnyMatcher]) -> None:
        for sequence, matcher in zip(sequences, matchers, strict=True):
            if sequence.generated:  # It is resumed from another replica.
                await off_loop(sequence.generated, sequence.constrain, matcher)
                await self._masks.compute_slow(matcher)
            else:
                sequence.constrain(matcher)

    # On the engine's thread.

    def _step_forever(self) -> None:
        idle = True
        while True:
            while idle or not self._commands.empty():
                self.engine.progress.mark(False)
                if (command := self._commands.get()) is None:
                    return
                self.engine.progress.mark(True)
                command()
                idle = False
            began = time.monotonic()
            outputs = self.engine.step()
            idle = outputs is None
            # One that is parked or preempted is listed too, because it needs its next mask as soon as it resumes.
            constrained = [s for s, response in outputs or () if s.matcher is not None and _goes_on(response)]
            for sequence, response in outputs or ():
                self._post(sequence, response)
                self._park_if_unread(sequence)
            if outputs and not self._timer:
                self._loop.call_soon_threadsafe(self._flush_unless_gathering)
            if constrained:
                self._prepare_masks(constrained, time.monotonic() - began)

    def _post(self, sequence: Sequence, response: GenerateResponse | Exception) -> None:
        """The event loop may call this too. A stream's first token, its last token and an error are sent at once."""
        if (collector := self._collectors.get(sequence)) and collector.post(response):
            self._loop.call_soon_threadsafe(collector.woken.set)

    def _deliver(self, sequence: Sequence, fetch: PendingEmbeddings, embeddings: Tensor) -> None:
        try:
            self.engine.deliver(fetch, embeddings)
        except Exception as error:  # For example, out of memory. Only this request fails.
            check_device(self.engine.kernels.device)
            self.engine.scheduler.remove(sequence)
            self._post(sequence, error)

    def _add_adapter(self, name: str, folder: str, loaded: Future[None]) -> None:
        if not loaded.set_running_or_notify_cancel():
            return
        try:
            self.engine.add_adapter(name, folder)
        except (WorkerLost, DeviceBroken):
            raise
        except Exception as error:
            loaded.set_exception(error)
        else:
            loaded.set_result(None)

    def _park_if_unread(self, sequence: Sequence) -> None:
        """Backpressure: a sequence whose client has stopped reading leaves the batch and frees its blocks."""
        if (
            (collector := self._collectors.get(sequence))
            and len(collector.inbox) > _MAX_UNREAD_TOKENS
            and sequence.computed
        ):
            self.engine.scheduler.remove(sequence)
            sequence.preempted = True
            collector.parked.append(sequence)
            self._loop.call_soon_threadsafe(collector.woken.set)  # The client may have just caught up.

    def _prepare_masks(self, sequences: list[Sequence], step_seconds: float) -> None:
        """A sequence whose next mask is slow sits out steps while another thread computes it."""
        self._masks.compute_quick([sequence.matcher for sequence in sequences], step_seconds)
        for sequence in sequences:
            if not sequence.matcher.has_mask:
                sequence.awaits_mask = True
                self._loop.call_soon_threadsafe(self._start_task, sequence, self._compute_mask)
        self._look_ahead([sequence for sequence in sequences if not sequence.awaits_mask])

    def _look_ahead(self, sequences: list[Sequence]) -> None:
        """Find what each grammar lets the next step draft.

        Where a draft costs a step its overlap, a few forced tokens would not make up for that. There, only a sequence
        with a proposer looks ahead.
        """
        scheduler = self.engine.scheduler
        limits = scheduler.limits
        if not sequences or (streams := len(scheduler.running)) > limits.draft_streams:
            return
        most = min(-(-limits.draft_tokens // len(sequences)), LONGEST_DRAFT)
        least = streams / (streams + limits.step_overhead)  # A token that is less likely is seldom worth a row.
        proposed = {}
        for sequence in sequences:
            if isinstance(sequence.matcher, Matcher) and sequence.matcher.rest <= 0:
                if proposer := scheduler.proposer_of(sequence):
                    proposed[sequence.matcher] = likely_guesses(proposer, most, least)
                elif limits.draft_slowdown == 1:
                    proposed[sequence.matcher] = []
        vocabulary = self.engine.decoder.vocabulary
        found = self._masks.look_ahead(proposed, most)
        for sequence in sequences:
            # A tokenizer may have tokens that the model cannot embed, and a grammar may force one.
            if (ahead := found.get(sequence.matcher)) and all(token < vocabulary for token, _ in ahead.guesses):
                sequence.lookahead = ahead

    def _request_embeddings(self, sequence: Sequence, fetch: PendingEmbeddings) -> None:
        self._loop.call_soon_threadsafe(self._start_task, sequence, partial(self._fetch, fetch))

    # On the event loop.

    def _flush_unless_gathering(self) -> None:
        if not self._timer:  # A timer may have been set since the engine's thread checked.
            self._flush()

    def _flush(self) -> None:
        """Send the gathered tokens. A timer calls this, because the engine's thread may be in a long step."""
        self._timer = None  # Cleared before the inboxes are read, so that a later token triggers its own flush.
        ready = [collector for collector in self._collectors.values() if collector.inbox]
        for collector in ready:
            collector.woken.set()
        if ready and (interval := self._interval(len(ready))):
            self._timer = self._loop.call_later(interval / 1000, self._flush)

    def _interval(self, streams: int) -> int:
        """The stream interval in milliseconds. On a CPU it grows with the streams, to bound their messages' cost."""
        if self._interval_ms is not None:
            return self._interval_ms
        return min(45 + 5 * streams, 100) if self.engine.kernels.device.type == "cpu" else 25

    def _start_task(
        self, sequence: Sequence, work: Callable[[OutputCollector, Sequence], Coroutine[Any, Any, None]]
    ) -> None:
        """Start a task on behalf of a sequence. It is cancelled when the sequence's call ends."""
        if collector := self._collectors.get(sequence):
            task = asyncio.create_task(work(collector, sequence), context=collector.context.copy())
            collector.tasks.add(task)
            task.add_done_callback(collector.tasks.discard)

    async def _compute_mask(self, collector: OutputCollector, sequence: Sequence) -> None:
        try:
            await self._masks.compute_slow(sequence.matcher)
        except Exception as error:
            self._post(sequence, error)
        else:
            self._commands.put(partial(setattr, sequence, "awaits_mask", False))

    async def _fetch(self, fetch: PendingEmbeddings, collector: OutputCollector, sequence: Sequence) -> None:
        """Stream one item's embeddings from the encoder to the engine's thread."""
        request = sequence.request
        media = request.media[fetch.span.media_index]
        missing = fetch.size
        wanted = EncodeRequest(
            media, fetch.span.plan, request.cache_scope, fetch.start, None, request.client, fetch.place
        )
        try:
            if fetch.span.media_index < request.seen_media and not media.page and media == media.without_payload():
                raise FileNeeded("The prefix cache no longer covers an item. Send the items with their payloads.")
            async with aclosing(self._encode(wanted)) as pieces:
                async for piece in pieces:
                    if fetch.dropped:
                        return
                    missing -= piece.embeddings.shape[0]
                    if missing < 0:
                        break
                    collector.note(fetch.span.media_index, piece)
                    self._commands.put(partial(self._deliver, sequence, fetch, to_tensor(piece.embeddings)))
            if missing:
                raise FovealError(f"The encoder did not give the {fetch.size} embeddings that were planned.")
        except Exception as error:
            if not fetch.dropped:
                self._post(sequence, error)


def _goes_on(response: GenerateResponse | Exception) -> bool:
    return isinstance(response, GenerateResponse) and not response.finish_reason
