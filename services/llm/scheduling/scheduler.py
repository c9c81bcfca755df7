"""Deciding what each step computes. Pure Python, with no tensors."""

import itertools
import time
from collections.abc import Callable, Hashable, Iterable

from foveal.records import GenerateResponse
from foveal.services.llm.cache.hybrid_manager import HybridCacheManager
from foveal.services.llm.cache.manager import KVCacheManager, PrefixHit
from foveal.services.llm.scheduling.admission import AdmissionPolicy
from foveal.services.llm.scheduling.batch import Chunk, ScheduledBatch, Streams
from foveal.services.llm.scheduling.fairness import client_of, grouped, request_of, round_robin, within_shares
from foveal.services.llm.scheduling.limits import SchedulerLimits
from foveal.services.llm.scheduling.waiting import WaitingQueue
from foveal.services.llm.sequence import PendingEmbeddings, Sequence
from foveal.services.llm.speculation.ngram_proposer import NgramProposer
from foveal.services.llm.speculation.selection import Guesses, choose_drafts

_SMALLEST_CHUNK = 16  # Tokens. However long its context, a prompt that has its turn advances by this many.
_REVIEW_STEPS = 16  # How often to check whether streams have grown enough to give way to a sequence that waits.


class Scheduler:
    """Plans each step's batch, and records its results. A stream, here, is a running sequence that is decoding.

    A step is recorded in two halves: `advance` once it is queued, and `resolve` once its tokens are known. The next
    step may be scheduled between them.
    """

    def __init__(self, limits: SchedulerLimits, fetch: Callable[[Sequence, PendingEmbeddings], None]) -> None:
        """`fetch` must start asking the encoder, and return at once."""
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # Oldest first.
        self._prompts: dict[Sequence, None] = {}  # The running sequences that are not streams yet, oldest first.
        self.cache = (
            HybridCacheManager(limits.blocks, limits.step_tokens, limits.state_slots, self.running)
            if limits.state_slots
            else KVCacheManager(limits.blocks, limits.windows, limits.step_tokens, limits.scales)
        )
        self.pool = self.cache.pool
        self.preemptions = self.tokens_drafted = self.tokens_accepted = 0
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self._admission = AdmissionPolicy(limits, self.cache, self.waiting, self.running)
        self._fetch = fetch
        self._steps = 0
        self._streams = Streams()  # Those that were last scheduled.
        self._decoded: Streams | None = None  # Those that were last advanced, if their step had no chunks.
        self._took_hits: list[Sequence] = []  # Since the last `advance`.
        self._turns = itertools.count(1)
        self._last_prefill: dict[Hashable, tuple[int, Hashable]] = {}  # Each client's latest turn, and its request.
        self._may_admit = False  # Whether anything has happened that could let a waiting sequence in.

    @property
    def limits(self) -> SchedulerLimits:
        return self._admission.limits

    @limits.setter
    def limits(self, limits: SchedulerLimits) -> None:
        self._admission.limits = limits

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        sequence.leads = not sequence.preempted
        self._may_admit = True

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            self._may_admit = True
        elif sequence in self.running:
            self._stop(sequence)
        self._admission.forget(sequence)

    def schedule(self, drafts: bool = True) -> ScheduledBatch:
        """The next batch. It may be dropped, and its tokens are then scheduled again.

        There can be no `drafts` while a sequence ends in a placeholder.
        """
        self._count_step()
        for sequence in list(self._prompts):  # Another sequence may have computed more of a prompt since the last step.
            self._skip_ahead(sequence, self.cache.match(sequence))
        self._grow()
        if self._may_admit:
            self._admit()
        streams = self._streams_in_turn()
        chunks = self._prompt_chunks(len(streams))
        if drafts and (drafted := self._drafts(streams, chunks)):
            chunks[:0] = drafted.values()
            streams = [sequence for sequence in streams if sequence not in drafted]
        if streams != self._streams.sequences:
            self._streams = Streams(streams)
        ends = [sequence.computed + 1 for sequence in streams]
        return ScheduledBatch(self._streams, ends, chunks, repeats=self._streams is self._decoded and not chunks)

    def would_draft(self, batch: ScheduledBatch) -> bool:
        """Whether a batch that was planned ahead would have had drafts, had its streams' last tokens been known."""
        streams = batch.streams.sequences
        return any(draft for _, draft in self._chosen_drafts(streams, batch.chunks))

    def record(self, batch: ScheduledBatch, sampled: list[int]) -> list[tuple[Sequence, GenerateResponse]]:
        """Both halves at once, for a step that has ended."""
        self.advance(batch)
        return self.resolve(batch, sampled)

    def advance(self, batch: ScheduledBatch) -> None:
        """Count a batch as computed. The device runs steps in order, so it need only have been queued.

        Each sequence that samples gets a placeholder for its next token: `~row`, where `row` is its index in
        `batch.sampling`. No hash covers a sequence's last token, so none sees a placeholder. A sequence that is pooled
        may generate no tokens, so it ends here, and has no `resolve`.
        """
        self.cache.confirm()
        self._took_hits.clear()
        self._decoded = None if batch.chunks else batch.streams
        ending = []
        for row, sequence in enumerate(batch.sampling):
            token_ids = sequence.token_ids
            token_ids.append(~row)
            if sequence.leads:
                self._prefilled(sequence)
            if len(token_ids) >= sequence.max_length:
                ending.append(sequence)
        self.cache.commit_tokens(batch.streams.sequences)
        for chunk in batch.chunks:
            if not chunk.draft:  # How much of a draft counts as computed depends on the step's tokens.
                self._commit(chunk.sequence, chunk.end)
        for sequence in ending:  # It ends whatever its token is, so the next step may have its place.
            self.remove(sequence)

    def distrust(self) -> None:
        """Keep others from reusing what the last `advance` counted as computed, because some of it is not finite.

        A NaN spreads to the earlier tokens of its chunk, which other prompts may share.
        """
        for sequence in self._took_hits:
            if sequence in self.running:
                self._preempt(sequence)
        self.cache.withdraw()

    def resolve(self, batch: ScheduledBatch, sampled: list[int]) -> list[tuple[Sequence, GenerateResponse]]:
        """`sampled` has a token for each sequence that samples, and one more for each token of its draft."""
        outputs = []
        for sequence, token in zip(batch.streams.sequences, sampled, strict=False):
            if reason := sequence.accept(token):
                self.remove(sequence)
            logprobs = (sequence.logprobs[0],) if sequence.logprobs else ()
            response = GenerateResponse((token,), reason, sequence.cached_tokens, sequence.choice, logprobs)
            outputs.append((sequence, response))
        row = len(outputs)
        for chunk in batch.chunks:
            if chunk.samples:
                outputs.append((chunk.sequence, self._verify(chunk, sampled[row : row + 1 + len(chunk.draft)])))
                row += 1 + len(chunk.draft)
        self.generated_tokens += len(outputs)
        return outputs

    # Admission and preemption.

    def _count_step(self) -> None:
        self._steps += 1
        if self.waiting and not self._may_admit and self._steps % _REVIEW_STEPS == 0:
            self._may_admit = self._admission.streams_outweigh_a_waiter()

    def _grow(self) -> None:
        """Give each stream a KV slot for its newest token. Preempt until those and prompts' reserved blocks fit."""
        for sequence in self.cache.outgrown(self.running):
            while sequence.streaming and not self.cache.allocate(sequence, len(sequence.token_ids)):
                self._preempt(self._admission.victim())
        while self._spare_blocks() < 0:
            self._preempt(self._admission.victim())

    def _spare_blocks(self) -> int:
        return self.pool.available - self.cache.reserved(self._prompts)

    def _admit(self) -> None:
        for start in self._admission.starts(self._steps) if self.waiting else ():
            sequence = start.sequence
            for victim in start.victims:
                self._preempt(victim)
            self.waiting.remove(sequence)
            self.running.append(sequence)
            self._prompts[sequence] = None
            sequence.admitted = sequence.admitted or time.monotonic()
            self._skip_ahead(sequence, start.hit)
            if sequence.streaming:  # It was preempted, and the cache had all but its newest token.
                self.cache.allocate(sequence, len(sequence.token_ids))
            sequence.fetches = start.fetches
            self._request_embeddings(sequence)
        self._may_admit = self._admission.deferred

    def _request_embeddings(self, sequence: Sequence) -> None:
        for fetch in sequence.take_due_fetches():
            self._fetch(sequence, fetch)

    def _preempt(self, sequence: Sequence) -> None:
        """The sequence is recomputed later, from whatever the prefix cache still has of it."""
        self._stop(sequence)
        sequence.preempted = True
        self.waiting.prepend([sequence])
        self.preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._prompts.pop(sequence, None)
        self._streams = Streams()
        self._decoded = None
        self.cache.free(sequence)
        sequence.gathered = None
        while sequence.fetches:
            sequence.fetches.pop().drop()
        self._may_admit = True

    # Filling a step's token budget.

    def _streams_in_turn(self) -> list[Sequence]:
        """The sequences that decode in this step. If a request or a client has more than its share, they take turns."""
        limits = self.limits
        prompts = self._prompts
        streams = [s for s in self.running if not s.awaits_mask and s not in prompts]
        if not limits.stream_share:
            return streams
        reads = limits.read_cost(sum([s.computed for s in streams])) if limits.read_context else 0
        spare = limits.stream_share - len(streams) - reads
        if spare >= len(streams) or spare >= sum([s.shared.sampling_cost for s in streams]):  # Each cost is 0 or 1.
            return streams
        costs = {s: s.shared.sampling_cost + 1 + limits.read_cost(s.computed) for s in streams}
        # A client or request that runs alone delays no one, except a new arrival by one step, so its share is larger.
        alone = max(limits.stream_share, limits.step_tokens)
        per_client, per_request = (
            limits.stream_share if len(set(map(owner_of, self.running))) > 1 else alone
            for owner_of in (client_of, request_of)
        )
        chosen = within_shares(costs, per_client, per_request)
        streams = [sequence for sequence in streams if sequence in chosen]
        for sequence in streams:
            sequence.turn = next(self._turns)
        return streams

    def _prompt_chunks(self, streams: int) -> list[Chunk]:
        """Chunks of prompts, to fill the rest of a step that has so many streams."""
        limits = self.limits
        chunks: list[Chunk] = []
        budget: float = limits.step_tokens - streams
        if beside_streams := len(self.running) > len(self._prompts):
            budget = min(budget, max(self._prefill_beside_streams(), streams))
        filling: set[bytes] = set()
        for sequence in self._prompts_in_turn():
            if budget < 1:
                break
            start = sequence.computed
            size = sequence.block_size
            # Streams wait for this step, and a token takes longer the more context it attends to.
            token_cost = limits.token_cost(start) if beside_streams else 1
            end = min(sequence.computable(), start + int(max(budget / token_cost, min(budget, _SMALLEST_CHUNK))))
            # A bidirectional run is never split. One that exceeds the budget must be the only prompt chunk in its step.
            if run := sequence.run_around(end):
                end = run.end if run.offset == start and not chunks else run.offset
            hashes = [sequence.block_hash(i) for i in range(start // size, min(end // size, sequence.reusable_blocks))]
            # If this step already computes its next block for another sequence, it waits and reuses that.
            if end > start and not (hashes and hashes[0] in filling) and self.cache.allocate(sequence, end):
                chunks.append(Chunk(sequence, start, end, samples=end == len(sequence.token_ids)))
                filling.update(hashes)
                budget -= (end - start) * token_cost + beside_streams * limits.read_cost(start)
                sequence.turn = next(self._turns)
                self._last_prefill[client_of(sequence)] = sequence.turn, request_of(sequence)
        return chunks

    def _prompts_in_turn(self) -> list[Sequence]:
        """Clients take turns. A client's oldest request, which may be long, takes turns with its shortest.

        The last turn is recorded by client, because a prompt that finishes in one step would take its record with it.
        """
        held_back = self.cache.awaiting_snapshots(self._prompts)
        prompts = (s for s in self._prompts if not (s.awaits_mask or s in held_back))
        if not held_back:  # A prompt that others wait for must not wait itself.
            prompts = (s for s in prompts if not s.is_just_before_awaited_item(self.limits.item_lead_tokens))
        queues = []
        earlier, self._last_prefill = self._last_prefill, {}
        for own in grouped((s for s in prompts if s.computable() > s.computed), client_of):
            client = client_of(own[0])
            requests = grouped(own, request_of)
            latest, served = self._last_prefill[client] = earlier.get(client, (0, None))
            if served == request_of(own[0]):
                shortest = min(requests, key=lambda group: sum(len(s.token_ids) - s.computed for s in group))
                requests.insert(0, requests.pop(requests.index(shortest)))
            queues.append((latest, requests))
        queues.sort(key=lambda queue: queue[0])
        return [sequence for _, requests in queues for sequence in round_robin(requests)]

    def _prefill_beside_streams(self) -> int:
        awaited = (fetch.arrived < fetch.span.plan.tokens for s in self._prompts for fetch in s.fetches)
        if self.limits.prefill_beside_items and any(awaited):
            return self.limits.prefill_beside_items
        return self.limits.prefill_beside_streams

    def _drafts(self, streams: list[Sequence], prompts: list[Chunk]) -> dict[Sequence, Chunk]:
        """The streams that get a draft. Drafts come last, so they take only tokens and blocks that are left over."""
        drafted = {}
        for sequence, draft in self._chosen_drafts(streams, prompts):
            end = len(sequence.token_ids)
            while draft and (
                self.cache.missing_blocks(sequence, end + len(draft)) > self._spare_blocks()
                or not self.cache.can_speculate(len(draft))
            ):
                draft.pop()
            if draft:
                self.cache.allocate(sequence, end + len(draft))
                drafted[sequence] = Chunk(sequence, end - 1, end, draft=tuple(draft))
        return drafted

    def _chosen_drafts(self, streams: list[Sequence], prompts: list[Chunk]) -> Iterable[tuple[Sequence, list[int]]]:
        limits = self.limits
        if len(streams) > limits.draft_streams:
            return ()
        offers: dict[Sequence, tuple[Guesses, int]] = {}
        for sequence in streams if limits.ngram_drafts else [s for s in streams if s.proposer or s.lookahead]:
            # Under a grammar, only the guesses that have masks can be drafted.
            if guesses := self.proposer_of(sequence) if sequence.matcher is None else sequence.lookahead:
                offers[sequence] = guesses, sequence.max_tokens - sequence.generated - 1
        if not offers:
            return ()
        rows = len(streams) + sum(chunk.end - chunk.start for chunk in prompts)
        budget = min(limits.draft_tokens, limits.step_tokens - rows)
        if limits.sampled_rows:
            budget = min(budget, limits.sampled_rows - len(self.running))
        reads = limits.read_cost(sum(sequence.computed for sequence in streams))
        drafts = choose_drafts(
            [*offers.values()],
            rows,
            limits.step_overhead,
            budget,
            reads=reads,
            late_row_cost=limits.late_row_cost,
            slowdown=limits.draft_slowdown,
        )
        return zip(offers, drafts, strict=True)

    def proposer_of(self, sequence: Sequence) -> Guesses | None:
        """The sequence's proposer, if it has one, once that has caught up with it."""
        if self.limits.ngram_drafts and not sequence.proposer:
            sequence.proposer = NgramProposer(sequence.token_ids, sequence.request.prompt.spans)
        if sequence.proposer:
            sequence.proposer.follow(sequence.token_ids)
        return sequence.proposer

    # Recording computed tokens.

    def _verify(self, chunk: Chunk, sampled: list[int]) -> GenerateResponse:
        """Accept a chunk's sampled tokens, up to the first that differs from its draft."""
        sequence = chunk.sequence
        accepted = 0
        reason = sequence.accept(sampled[0])
        while not reason and accepted < len(chunk.draft) and sampled[accepted] == chunk.draft[accepted]:
            accepted += 1
            sequence.token_ids.append(sampled[accepted])
            reason = sequence.accept(sampled[accepted])
        if chunk.draft:
            self._commit(sequence, chunk.end + accepted)
            self.generated_tokens += accepted
            self.tokens_drafted += len(chunk.draft)
            self.tokens_accepted += accepted
        if reason:
            self.remove(sequence)
        tokens, logprobs = tuple(sampled[: accepted + 1]), tuple(sequence.logprobs[: accepted + 1])
        response = GenerateResponse(tokens, reason, sequence.cached_tokens, sequence.choice, logprobs)
        if sequence.request.prediction:
            response.accepted_prediction_tokens = accepted
            response.rejected_prediction_tokens = len(chunk.draft) - accepted
        return response

    def _prefilled(self, sequence: Sequence) -> None:
        """The request's other choices go to the head of the queue, while the prompt's blocks are sure to be cached."""
        self.waiting.prepend(sequence.followers)
        sequence.leads = False
        self._may_admit = True
        self.prompt_tokens += sequence.prompt_length
        self.cached_tokens += sequence.cached_tokens

    def _skip_ahead(self, sequence: Sequence, hit: PrefixHit) -> None:
        if hit.end > sequence.computed:
            if not sequence.preempted:
                sequence.cached_tokens += max(min(hit.end, sequence.prompt_length) - sequence.computed, 0)
            self._may_admit |= sequence.computed < sequence.prompt_length
            self.cache.attach(sequence, hit)
            self._took_hits.append(sequence)
            self._moved_on(sequence)

    def _commit(self, sequence: Sequence, computed: int) -> None:
        self._may_admit |= sequence.computed < sequence.prompt_length
        self.cache.commit(sequence, computed)
        self._moved_on(sequence)

    def _moved_on(self, sequence: Sequence) -> None:
        if sequence.fetches:
            sequence.drop_used_fetches()
            self._request_embeddings(sequence)
        if sequence.streaming:
            self._prompts.pop(sequence, None)
