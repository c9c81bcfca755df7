"""The cache manager for a model that has layers with recurrent state beside layers with full attention.

A prefix-cache hit needs both the keys and values of the prefix and a snapshot of the state at its end. Snapshots are
too large to keep for every block, so they are taken where later requests are likely to diverge, such as right after an
image. That is seldom the end of a block, so a hit gets its own copy of the last, partly filled block.
"""

from collections.abc import Iterable, Sized

from foveal.services.llm.cache.manager import KVCacheManager, PrefixHit
from foveal.services.llm.cache.states import SLOTS_PER_SEQUENCE, SnapshotKey, StateManager
from foveal.services.llm.sequence import Sequence

_SNAPSHOT_INTERVAL = 4096  # Tokens between the snapshots in a long prompt.
_GROUP = 0  # All layers with keys and values are in one group.


class HybridCacheManager(KVCacheManager):
    def __init__(self, blocks: int, step_tokens: int, state_slots: int, running: Sized) -> None:
        super().__init__(blocks, (0,), step_tokens)
        self.states = StateManager(state_slots, running)

    def match(self, sequence: Sequence) -> PrefixHit:
        """The latest snapshot past what the sequence has computed whose keys and values are all still cached."""
        if sequence.needs_every_state:
            return PrefixHit(sequence.computed)
        size = sequence.block_size
        first = sequence.computed // size
        blocks = self._cached_blocks(sequence, first)
        for index in range(first + len(blocks), first - 1, -1):
            for position in self.states.snapshots_in_block(sequence, index):
                has_tail = position % size == 0 or self.pool.find(SnapshotKey.of(sequence, position)) is not None
                if position > sequence.computed and has_tail and not sequence.run_around(position):
                    return PrefixHit(position, (blocks[: index - first],))
        return PrefixHit(sequence.computed)

    def attach(self, sequence: Sequence, hit: PrefixHit) -> None:
        if not hit.tables:
            return
        super().attach(sequence, hit)
        self.states.attach(sequence, hit.end)
        if hit.end % sequence.block_size:
            key = SnapshotKey.of(sequence, hit.end)
            source = self.pool[key]
            self.pool.share(source)  # Holding it for a moment makes it the last to be evicted.
            sequence.block_tables[_GROUP].append(target := self._copy(source))
            self.pool.publish(target, key)

    def allocate(self, sequence: Sequence, end: int) -> bool:
        if not super().allocate(sequence, end):
            return False
        known = len(sequence.token_ids)
        if end > known:  # Draft tokens. Each needs a slot, since any may be the last accepted.
            self.states.allocate(sequence, range(known + 1, end + 1))
        else:
            self.states.keep_only(sequence, (sequence.computed, end))
            self.states.allocate(sequence, [end])
            for position in self._snapshot_positions(sequence, end):
                if self.states.spare > 0 or len(sequence.states) < SLOTS_PER_SEQUENCE:
                    self.states.allocate(sequence, [position])
        return True

    def outgrown(self, running: Iterable[Sequence]) -> list[Sequence]:
        return list(running)  # Every token's state takes a new slot.

    def awaiting_snapshots(self, running: Iterable[Sequence]) -> set[Sequence]:
        due: set[SnapshotKey] = set()
        waiting = set()
        for sequence in running:
            if sequence.computed < sequence.prompt_length and not sequence.needs_every_state:
                points = (p for p in sequence.shared.branch_points if sequence.computed < p < sequence.prompt_length)
                keys = [SnapshotKey.of(sequence, position) for position in points]
                if due.isdisjoint(keys):
                    due.update(keys)
                else:
                    waiting.add(sequence)
        return waiting

    def can_speculate(self, tokens: int) -> bool:
        return tokens <= self.states.spare

    def commit(self, sequence: Sequence, computed: int) -> None:
        # Only a snapshot has a slot inside a chunk of the prompt. The chunk's last token always has one.
        due = [p for p in sequence.states if sequence.computed < p < min(computed, sequence.prompt_length)]
        if computed in self._snapshot_positions(sequence, computed):
            due.append(computed)
        super().commit(sequence, computed)
        for position in due:
            self._publish(sequence, position)
        self.states.keep_only(sequence, (computed,))

    def commit_tokens(self, streams: list[Sequence]) -> None:
        super().commit_tokens(streams)
        for sequence in streams:
            self.states.keep_only(sequence, (sequence.computed,))

    def free(self, sequence: Sequence) -> None:
        """The last state becomes a snapshot, for the next turn of a chat or for resuming after preemption."""
        if sequence.computed and not sequence.needs_every_state:
            self._publish(sequence, sequence.computed)
        self.states.keep_only(sequence, ())
        super().free(sequence)

    def confirm(self) -> None:
        super().confirm()
        self.states.pool.recent.clear()

    def withdraw(self) -> None:
        super().withdraw()
        self.states.withdraw_recent()

    def _publish(self, sequence: Sequence, position: int) -> None:
        key = self.states.publish(sequence, position)
        if key.tail_length:  # Later tokens go to other slots of this block, so its start stays valid.
            self.pool.publish(sequence.block_tables[_GROUP][position // sequence.block_size], key)

    def _cached_blocks(self, sequence: Sequence, first: int) -> list[int]:
        blocks = []
        for index in range(first, sequence.reusable_blocks):
            if (block := self._find(sequence, _GROUP, index)) is None:
                break
            blocks.append(block)
        return blocks

    def _snapshot_positions(self, sequence: Sequence, end: int) -> list[int]:
        """Where snapshots are due in the sequence's next chunk, which ends at `end`. The most useful come first."""
        start = sequence.computed
        if start >= sequence.prompt_length or sequence.needs_every_state:
            return []
        # One is due where the prompt diverges from a cached prompt, since a third request may share that prefix too.
        first = start // sequence.block_size
        cached = len(self._cached_blocks(sequence, first))
        branch = [(first + cached) * sequence.block_size] if cached > 1 else []
        regular = range(start - start % _SNAPSHOT_INTERVAL, end + 1, _SNAPSHOT_INTERVAL)
        positions = (*sequence.shared.branch_points, *branch, *regular)
        return [position for position in positions if start < position <= min(end, sequence.prompt_length - 1)]
