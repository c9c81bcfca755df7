"""The slots that hold recurrent state, and the snapshots among them. Pure Python, with no tensors.

A slot holds the state of all recurrent layers after some number of a sequence's tokens. A step reads one slot and
writes others, so a state never changes once it is written. That lets a failed step run again, a wrong draft be dropped,
and any state become a snapshot in the prefix cache without a copy.
"""

from collections import defaultdict
from collections.abc import Iterable, Sized
from typing import NamedTuple

from foveal.services.llm.cache.block_pool import BlockPool
from foveal.services.llm.sequence import Sequence

SLOTS_PER_SEQUENCE = 2  # The state that a step reads, and the one that it writes.


class SnapshotKey(NamedTuple):
    """Identifies a prefix of any length, and not only one that ends with a block."""

    blocks: bytes  # The hash of its full blocks.
    tail_length: int
    tail: bytes  # The hash of the tokens after those.

    @classmethod
    def of(cls, sequence: Sequence, position: int) -> "SnapshotKey":
        full, tail_length = divmod(position, sequence.block_size)
        return cls(sequence.prefix_hash(full), tail_length, sequence.tail_hash(position))


class StateManager:
    """Edits `Sequence.states`. Each running sequence is guaranteed two slots, and snapshots use the rest."""

    def __init__(self, slots: int, running: Sized) -> None:
        self.pool = BlockPool(slots)
        self._running = running
        self._extra: dict[Sequence, int] = {}  # The slots that a sequence holds beyond its two, during a step.
        self._extra_total = 0
        self._key_of: dict[int, SnapshotKey] = {}  # By slot.
        self._tails = defaultdict[bytes, set[SnapshotKey]](set)  # Snapshots, by the hash of their full blocks.

    @property
    def spare(self) -> int:
        """The slots that this step may still take for snapshots or for drafts."""
        return self.pool.size - SLOTS_PER_SEQUENCE * len(self._running) - self._extra_total

    def snapshots_in_block(self, sequence: Sequence, index: int) -> list[int]:
        """The positions in one of its blocks at which a snapshot matches the sequence, the latest first."""
        tail_lengths = {key.tail_length for key in self._tails.get(sequence.prefix_hash(index), ())}
        positions = (index * sequence.block_size + length for length in sorted(tail_lengths, reverse=True))
        return [p for p in positions if p < len(sequence.token_ids) and self._find(sequence, p) is not None]

    def attach(self, sequence: Sequence, position: int) -> None:
        """Move the sequence on to the snapshot at a position."""
        slot = self.pool[SnapshotKey.of(sequence, position)]
        self.pool.share(slot)
        self.keep_only(sequence, ())
        sequence.states[position] = slot

    def allocate(self, sequence: Sequence, positions: Iterable[int]) -> None:
        """Give the sequence a slot for its state after each of these numbers of tokens."""
        for position in positions:
            if position not in sequence.states:
                sequence.states[position] = slot = self.pool.allocate()
                self._forget(slot)
        self._count_extra(sequence)

    def publish(self, sequence: Sequence, position: int) -> SnapshotKey:
        """Make a snapshot of a state that a step has written."""
        key = SnapshotKey.of(sequence, position)
        if self.pool.find(key) is None:
            slot = sequence.states[position]
            self.pool.publish(slot, key)
            self._key_of[slot] = key
            self._tails[key.blocks].add(key)
        return key

    def withdraw_recent(self) -> None:
        for key in self.pool.recent:
            if (slot := self.pool.find(key)) is not None:
                self._forget(slot)
        self.pool.withdraw_recent()

    def keep_only(self, sequence: Sequence, positions: Iterable[int]) -> None:
        """Release the sequence's other states. Those that are snapshots stay until they are evicted."""
        dropped = sequence.states.keys() - positions
        self.pool.release([sequence.states.pop(position) for position in sorted(dropped)])
        self._count_extra(sequence)

    def _forget(self, slot: int) -> None:
        """Drop the snapshot that a slot held, if any."""
        if key := self._key_of.pop(slot, None):
            self._tails[key.blocks].remove(key)
            if not self._tails[key.blocks]:
                del self._tails[key.blocks]

    def _find(self, sequence: Sequence, position: int) -> int | None:
        return self.pool.find(SnapshotKey.of(sequence, position))

    def _count_extra(self, sequence: Sequence) -> None:
        extra = max(len(sequence.states) - SLOTS_PER_SEQUENCE, 0)
        self._extra_total += extra - self._extra.pop(sequence, 0)
        if extra:
            self._extra[sequence] = extra
