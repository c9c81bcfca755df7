"""The pool of KV blocks, with their reference counts and the prefix cache's index."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence


class BlockPool:
    """Each block is free, held by sequences, or idle: held by none, but kept in case its prefix comes again."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))  # A stack, so that memory is touched only when it is needed.
        self._idle: OrderedDict[int, None] = OrderedDict()  # The next to be evicted comes first.
        self._holders = [0] * size
        self._block_of: dict[Hashable, int] = {}
        self._hashes_of: dict[int, list[Hashable]] = {}  # A block may also be cached for prefixes that end in it.
        self.recent: list[Hashable] = []  # The hashes that `withdraw_recent` would remove. Its owner clears this.

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def __getitem__(self, block_hash: Hashable) -> int:
        return self._block_of[block_hash]

    def find(self, block_hash: Hashable) -> int | None:
        return self._block_of.get(block_hash)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def is_held(self, block: int) -> bool:
        return self._holders[block] > 0

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            for block_hash in self._hashes_of.pop(block):
                del self._block_of[block_hash]
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] += 1

    def publish(self, block: int, block_hash: Hashable) -> None:
        """Add a block to the prefix cache."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hashes_of.setdefault(block, []).append(block_hash)
            self.recent.append(block_hash)

    def withdraw_recent(self) -> None:
        """Take what was recently published out of the prefix cache again."""
        while self.recent:
            block_hash = self.recent.pop()
            if (block := self._block_of.pop(block_hash, None)) is None:  # It has been evicted.
                continue
            self._hashes_of[block].remove(block_hash)
            if not self._hashes_of[block]:
                del self._hashes_of[block]
                if block in self._idle:
                    del self._idle[block]
                    self._free.append(block)

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        for block in reversed(blocks):  # A prefix's end is evicted first: it is no use without its start.
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._hashes_of:
                    self._idle[block] = None
                    self._idle.move_to_end(block, last=not evict_first)
                else:
                    self._free.append(block)

    def check(self, held: Iterable[int]) -> None:
        """For tests: assert that the counts and the index agree with the blocks that sequences hold."""
        counts = Counter(held)
        assert self._holders == [counts[block] for block in range(self.size)]
        assert sorted([*counts, *self._free, *self._idle]) == list(range(self.size))
        assert {each: block for block, hashes in self._hashes_of.items() for each in hashes} == self._block_of
        assert self._idle.keys() == self._hashes_of.keys() - counts.keys()
