"""Which waiting sequences start to run, and which running ones make room for them. Pure Python, with no tensors."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

from foveal.services.llm.cache.manager import KVCacheManager, PrefixHit
from foveal.services.llm.scheduling.fairness import Holdings, client_of, grouped, request_of
from foveal.services.llm.scheduling.limits import SchedulerLimits
from foveal.services.llm.scheduling.waiting import WaitingQueue
from foveal.services.llm.sequence import PendingEmbeddings, Sequence

# These bound the time that admission adds to a step.
_LOOKAHEAD = 64  # The search of the queue stops after this many requests that do not fit.
_CLIENT_LOOKAHEAD = 16  # A client's other requests are skipped after this many that do not fit.
_STARTS_PER_STEP = 16  # The most sequences of one request that start in a step.
_POOLED_STARTS_PER_STEP = 256  # No stream waits for a pooling model's step, and 16 short texts would not fill one.

# Past `SchedulerLimits.saturating` sequences, admission keeps KV blocks for this many more tokens of each. It does not
# keep them for all of `max_tokens`, because most answers end long before that.
_GROWTH_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Start:
    """A decision to start a sequence, once its victims are preempted."""

    sequence: Sequence
    hit: PrefixHit
    fetches: list[PendingEmbeddings]
    victims: list[Sequence]


class AdmissionPolicy:
    """Chooses which sequences start and which are preempted. The scheduler carries out those decisions.

    A sequence that fits passes those that do not. So that a long prompt is not passed for ever, the first that has
    lacked blocks for `SchedulerLimits.patience` steps becomes overdue: later arrivals leave room for it, and it is
    preempted only if nothing else runs.
    """

    def __init__(
        self, limits: SchedulerLimits, cache: KVCacheManager, waiting: WaitingQueue, running: list[Sequence]
    ) -> None:
        self.limits = limits
        self._cache = cache
        self._waiting = waiting
        self._running = running
        self._overdue: Sequence | None = None
        self._ahead_of_overdue: set[Sequence] = set()
        self.deferred = False  # Whether the last search left sequences that fit for the next step.

    def starts(self, step: int) -> Iterator[Start]:
        """The sequences to start in this step. The caller must carry out each before it asks for the next."""
        self.deferred = False
        load = self._load()
        started = Counter[Hashable]()  # By request.
        blocked = Counter[Hashable]()  # By client.
        skipped: set[Hashable] = set()  # Requests.
        encoder_full = False
        overdue = [self._overdue] if self._overdue else []
        for sequence in [*overdue, *self._waiting]:
            request, client = request_of(sequence), client_of(sequence)
            if request in skipped or blocked[client] >= _CLIENT_LOOKAHEAD or sequence not in self._waiting:
                continue
            if started[request] >= (_POOLED_STARTS_PER_STEP if sequence.request.pooling else _STARTS_PER_STEP):
                self.deferred = True
                continue
            hit = self._cache.match(sequence)
            fetches = sequence.fetches_from(hit.end)
            if pages := [fetch.size for fetch in fetches if fetch.is_page]:
                sequence.pages_ahead = self.limits.pages_ahead(max(pages))
                if not self._may_await_pages(sum(pages)):
                    skipped.add(request)
                    continue
            wanted = sequence.most_in_flight(fetches)
            if wanted and (encoder_full or not self._fits_embeddings(wanted, load)):
                encoder_full = True  # Prompts with media wait for the budget in order. Text passes them.
                if not self._may_use_spare_embeddings(sequence, wanted, load):
                    skipped.add(request)
                    continue
            if (victims := self._room_for(sequence, hit, load, step)) is None:
                skipped.add(request)
                blocked[client] += 1
                if blocked.total() >= _LOOKAHEAD:
                    return
                continue
            yield Start(sequence, hit, fetches, victims)
            started[request] += 1
            if victims:
                load = self._load()
            else:
                load.add(sequence)

    def streams_outweigh_a_waiter(self) -> bool:
        """Whether running sequences hold so many blocks that a waiting one may preempt them. Cheaper than `starts`."""
        blocks = self._load().blocks
        firsts = (sequences[0] for sequences in grouped(self._waiting, request_of)[:_LOOKAHEAD])
        return any(blocks.is_outweighed(first, self._cache.blocks_needed(first)) for first in firsts)

    def victim(self) -> Sequence:
        """The sequence to preempt when blocks run out.

        It is the youngest, unless another client or request holds far more blocks than the youngest's does.
        """
        youngest = next((s for s in reversed(self._running) if s is not self._overdue), self._running[-1])
        return next(self._load().blocks.victims(youngest, 0), youngest)

    def forget(self, sequence: Sequence) -> None:
        """Call this when a sequence has ended or left."""
        self._ahead_of_overdue.discard(sequence)
        if sequence is self._overdue:
            self._overdue = None
            self._ahead_of_overdue.clear()

    def _load(self) -> "_Load":
        return _Load(self.limits, self._cache, self._running, self._overdue)

    def _may_await_pages(self, tokens: int) -> bool:
        """A PDF reserves KV blocks for all its pages, so slow PDFs must not together fill the cache."""
        awaited = [tokens, *(sum(f.size for f in other.fetches if f.is_page) for other in self._running)]
        # The largest does not count, so that it holds up no other. It can be preempted, like any large prompt.
        return not self.limits.awaited_pages or sum(awaited) - max(awaited) <= self.limits.awaited_pages

    def _fits_embeddings(self, wanted: int, load: "_Load") -> bool:
        """A prompt that exceeds the budget runs alone. PDFs' pages count as spare, so that it need not wait for one."""
        held = load.embeddings - min(load.pages, self.limits.spare_embeddings)
        return not held or held + wanted <= self.limits.embeddings

    def _may_use_spare_embeddings(self, sequence: Sequence, wanted: int, load: "_Load") -> bool:
        spare = self.limits.spare_embeddings
        if wanted > spare or next(load.fetches.victims(sequence, wanted), None) is None:
            return False
        # One prompt is let past the budget, so the spare part begins where the largest ends.
        largest = max(other.embeddings_in_flight for other in self._running)
        return load.embeddings + wanted <= max(self.limits.embeddings, largest) + spare

    def _room_for(self, sequence: Sequence, hit: PrefixHit, load: "_Load", step: int) -> list[Sequence] | None:
        """The sequences to preempt so that this one fits, or None if it has to wait."""
        victims: list[Sequence] = []
        if len(self._running) >= load.most_running:
            victims += itertools.islice(load.places.victims(sequence, 1), 1)
            if not victims:
                return None
        if self._leaves_room_for_overdue(sequence) and self._find_blocks(sequence, hit, load, victims):
            return victims
        sequence.blocked_since = sequence.blocked_since or step
        if not self._overdue and step - sequence.blocked_since >= self.limits.patience:
            self._overdue = sequence
            self._ahead_of_overdue = set(self._running)
        return None

    def _leaves_room_for_overdue(self, sequence: Sequence) -> bool:
        overdue = self._overdue
        cache = self._cache
        if not overdue or overdue is sequence or overdue not in self._waiting:
            return True
        later = [other for other in self._running if other not in self._ahead_of_overdue]
        return sum(map(cache.blocks_needed, [*later, sequence, overdue])) <= cache.pool.size

    def _find_blocks(self, sequence: Sequence, hit: PrefixHit, load: "_Load", victims: list[Sequence]) -> bool:
        """Whether the KV cache has room for the sequence once `victims` are preempted. It may append more victims."""
        pool = self._cache.pool
        needed = self._cache.blocks_needed(sequence, hit.end)
        missing = needed - sum(map(pool.is_held, hit.blocks)) + load.reserved - pool.available
        saturated = 0 < self.limits.saturating <= len(self._running)
        if missing + (saturated and load.growth + load.growth_of(sequence)) <= 0:
            return True
        # The sequence fits now, but not everyone's growth would. It starts anyway if another client or request claims
        # far more blocks, because that one will be preempted when they run out.
        if missing <= 0 and load.claims.is_outweighed(sequence, needed + load.growth_of(sequence)):
            return True
        larger = load.blocks.victims(sequence, needed)
        if not victims:
            if (first := next(larger, None)) is None:
                return False
            if missing <= 0:
                return True
            victims.append(first)
        shared = set(hit.blocks)
        released = Counter[int]()
        for victim in itertools.chain(list(victims), (other for other in larger if other not in victims)):
            if victim not in victims:
                victims.append(victim)
            released.update(blocks := victim.blocks)
            missing -= sum(released[block] == pool.holders(block) and block not in shared for block in blocks)
            missing -= self._cache.reserved([victim])
            if missing <= 0:
                return True
        return False


class _Load:
    """What the running sequences hold. Each `Holdings` is computed lazily, when a sequence does not fit."""

    def __init__(
        self, limits: SchedulerLimits, cache: KVCacheManager, running: list[Sequence], spared: Sequence | None
    ) -> None:
        self._limits = limits
        self._cache = cache
        self._running = running
        self._spared = spared  # The overdue sequence, which is not offered as a victim.
        self.most_running = min(limits.sequences, limits.step_tokens)
        self.reserved = cache.reserved(running)
        self.embeddings = sum([sequence.embeddings_in_flight for sequence in running if sequence.fetches])

    def add(self, sequence: Sequence) -> None:
        """Count a sequence that has just joined the running ones."""
        self.reserved += self._cache.reserved([sequence])
        self.embeddings += sequence.embeddings_in_flight
        if "growth" in vars(self):
            self.growth += self.growth_of(sequence)
        for outdated in ("places", "blocks", "claims", "fetches", "pages"):
            vars(self).pop(outdated, None)

    @cached_property
    def pages(self) -> int:
        """The part of `embeddings` that is for the pages of PDFs."""
        return sum(s.most_in_flight([f for f in s.fetches if f.is_page]) for s in self._running if s.fetches)

    @cached_property
    def growth(self) -> int:
        return sum(map(self.growth_of, self._running))

    def growth_of(self, sequence: Sequence) -> int:
        """The extra KV blocks for its next `_GROWTH_TOKENS` tokens."""
        soon = min(_GROWTH_TOKENS, sequence.max_tokens - sequence.generated)
        return self._cache.blocks_needed(sequence, extra_tokens=soon) - self._cache.blocks_needed(sequence)

    @cached_property
    def places(self) -> Holdings:
        """Places in the batch, of which there are --max-num-seqs."""
        return Holdings({s: 1 for s in self._running if s is not self._spared}, self.most_running)

    @cached_property
    def blocks(self) -> Holdings:
        needed = {s: self._cache.blocks_needed(s, s.computed) for s in self._running if s is not self._spared}
        return Holdings(needed, self._cache.pool.size)

    @cached_property
    def claims(self) -> Holdings:
        """KV blocks, with those that each sequence will soon grow into."""
        claimed = {s: self._cache.blocks_needed(s, s.computed) + self.growth_of(s) for s in self._running}
        return Holdings(claimed, self._cache.pool.size)

    @cached_property
    def fetches(self) -> Holdings:
        """Embeddings that have been requested from the encoder and are not yet prefilled."""
        return Holdings({s: s.embeddings_in_flight for s in self._running}, self._limits.embeddings)
