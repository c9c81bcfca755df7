"""The KV cache manager, which alone edits block tables. Pure Python, with no tensors.

Layers that keep the same tokens form a group, and a sequence has one block table for each group. All groups take their
blocks from one pool. A group with a sliding window releases the blocks that have fallen behind it, and leaves
`NULL_BLOCK` in their place, so that entry i of a table always covers the same tokens.

In a group with a scale of n, a block holds n times `Sequence.block_size` tokens (see `layout.py`). It joins the prefix
cache under the hash of each of its n parts, so hits are as fine as in any other model. A hit that ends inside such a
block gets a copy of it.

A hit may also end exactly where a media item does, with a copy of each block that it ends inside. So another question
on an image needs none of its embeddings.
"""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest

from foveal.services.llm.cache.block_pool import BlockPool
from foveal.services.llm.sequence import NULL_BLOCK, Sequence


@dataclass(frozen=True, slots=True)
class PrefixHit:
    """The cached blocks that let a sequence skip ahead."""

    end: int  # The tokens before this position need not be computed.
    tables: tuple[list[int], ...] = ()  # For each group, the whole blocks that it needs before `end`.
    tails: tuple[tuple[int, int], ...] = ()  # The group and the block, for each block that `end` falls inside.

    @property
    def blocks(self) -> list[int]:
        """The blocks that the sequence will share."""
        return [block for table in self.tables for block in table]


def peak_blocks(
    windows: tuple[int, ...], tokens: int, chunk: int, block_size: int, scales: tuple[int, ...] = ()
) -> int:
    """The most blocks that a sequence of so many tokens holds at once, if a step computes at most `chunk` of them."""
    blocks = 0
    for window, scale in zip_longest(windows, scales, fillvalue=1):
        size = scale * block_size
        whole = -(-tokens // size)
        # A window and a chunk may begin and end in the middle of a block, which takes one more.
        blocks += min(whole, -(-(window - 1 + chunk) // size) + 1) if window else whole
    return blocks


class KVCacheManager:
    def __init__(self, blocks: int, windows: tuple[int, ...], step_tokens: int, scales: tuple[int, ...] = ()) -> None:
        """`windows` has each group's sliding window in tokens, or 0 for a group that keeps all of them."""
        self.pool = BlockPool(blocks)
        # Blocks to copy, as (source, target) and in this order, before the next step writes to the cache.
        self.copies: list[tuple[int, int]] = []
        self._windows = windows
        self._scales = scales or (1,) * len(windows)
        self._groups = list(zip(windows, self._scales, strict=True))
        self._step_tokens = step_tokens
        self._sliding = {window for window in windows if window}

    def match(self, sequence: Sequence) -> PrefixHit:
        """The longest hit past what the sequence has computed. It never ends inside a bidirectional run."""
        if sequence.needs_every_state:
            return PrefixHit(sequence.computed)
        size = sequence.block_size
        end = sequence.reusable_blocks
        for group, window in enumerate(self._windows):
            if not window:
                end = self._first_missing(sequence, group, self._needed(sequence, group, end * size), end)
        while (position := self._cached_item_end(sequence, end) or end * size) > sequence.computed:
            if run := sequence.run_around(position):
                end = run.offset // size
            elif (gap := self._gap_near(sequence, position)) < end:
                end = gap
            else:
                hit = self._hit(sequence, position)
                # Admission finds room for a waiting sequence's copies. A running one does without a hit if it must.
                if not (hit.tails and sequence.block_tables) or self._blocks_taken(hit) <= self.pool.available:
                    return hit
                break
        return PrefixHit(sequence.computed)

    def attach(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Give the sequence the blocks of a hit, and count their tokens as computed."""
        if not hit.tables:
            return
        # A tail is held until its turn, so that another tail's copy does not overwrite it.
        for block in (*hit.blocks, *(block for _, block in hit.tails)):
            self.pool.share(block)
        size = sequence.block_size
        tables = self._tables(sequence)
        for table, cached, scale in zip(tables, hit.tables, self._scales, strict=True):
            first, end = sequence.computed // (scale * size), hit.end // (scale * size)
            self.pool.release(table[first:])
            table[first:] = array("i", [NULL_BLOCK] * (end - first - len(cached)) + cached)
        for group, source in hit.tails:
            tables[group].append(target := self._copy(source))
            end = hit.end // size
            for index in range(end - end % self._scales[group], end):
                self.pool.publish(target, (group, sequence.block_hash(index)))
            if hit.end % size:
                self.pool.publish(target, (group, _partial_hash(sequence, hit.end)))
        self._advance(sequence, hit.end)

    def allocate(self, sequence: Sequence, end: int) -> bool:
        """Give the sequence slots for its tokens up to `end`. If the pool has too few blocks, it gets none."""
        missing = self.missing_blocks(sequence, end)
        if missing > self.pool.available:
            return False
        if missing:
            for group, table in enumerate(self._tables(sequence)):
                while len(table) * self._scales[group] * sequence.block_size < end:
                    table.append(self.pool.allocate())
        return True

    def outgrown(self, running: Iterable[Sequence]) -> list[Sequence]:
        """The sequences that may have no slot for one more token. The others need no call to `allocate` to decode."""
        return [sequence for sequence in running if not sequence.computed % sequence.block_size]

    def awaiting_snapshots(self, running: Iterable[Sequence]) -> set[Sequence]:
        """The prompts that should wait, because an older one is about to make a snapshot of a prefix of theirs."""
        return set()

    def can_speculate(self, tokens: int) -> bool:
        """Whether there is recurrent state for this many draft tokens. KV blocks are checked apart."""
        return True

    def commit(self, sequence: Sequence, computed: int) -> None:
        """Count the sequence's tokens up to `computed` as done. Full blocks and items' ends join the prefix cache."""
        size = sequence.block_size
        if not sequence.needs_every_state:
            self._publish_chunk(sequence, computed)
        for table, scale in zip(sequence.block_tables, self._scales, strict=True):
            # Blocks past the last token held only a draft that was wrong.
            if len(table) > (needed := -(-len(sequence.token_ids) // (scale * size))):
                self.pool.release(table[needed:])
                del table[needed:]
        self._advance(sequence, computed)

    def commit_tokens(self, streams: list[Sequence]) -> None:
        """`commit` one more token of each stream. Most neither fill a block nor move a window out of one."""
        sliding = self._sliding
        for sequence in streams:
            computed = sequence.computed + 1
            if not computed % sequence.block_size:
                self._publish_block(sequence, computed // sequence.block_size - 1)
            if sliding and self._leaves_a_block(sequence):
                self._advance(sequence, computed)
            sequence.computed = computed

    def free(self, sequence: Sequence) -> None:
        # Position by position, so that eviction takes the end of every group's prefix before the start of any.
        entries = zip_longest(*map(_spread, sequence.block_tables, self._scales), fillvalue=NULL_BLOCK)
        self.pool.release([block for blocks in entries for block in blocks if block != NULL_BLOCK])
        sequence.block_tables = []
        sequence.computed = 0

    def confirm(self) -> None:
        """All that has joined the prefix cache so far is sound."""
        self.pool.recent.clear()

    def withdraw(self) -> None:
        """Remove all that has joined the prefix cache since `confirm`."""
        self.pool.withdraw_recent()

    def missing_blocks(self, sequence: Sequence, end: int) -> int:
        """The blocks that `allocate` would take."""
        missing = 0
        for group, scale in enumerate(self._scales):
            held = len(sequence.block_tables[group]) if sequence.block_tables else 0
            if (needed := -(-end // (scale * sequence.block_size))) > held:
                missing += needed - held
        return missing

    def blocks_needed(self, sequence: Sequence, computed: int = 0, extra_tokens: int = 0) -> int:
        """The most blocks that the sequence holds at once, from `computed` to `extra_tokens` past its last token."""
        tokens = len(sequence.token_ids)
        chunk = min(tokens - computed, max(self._step_tokens, sequence.longest_run))
        return peak_blocks(self._windows, tokens + extra_tokens, chunk, sequence.block_size, self._scales)

    def can_ever_hold(self, sequence: Sequence) -> bool:
        """Whether the sequence could run to its last token with the whole pool to itself."""
        chunk = max(self._step_tokens, sequence.longest_run)
        tokens = sequence.prompt_length + sequence.max_tokens
        return peak_blocks(self._windows, tokens, chunk, sequence.block_size, self._scales) <= self.pool.size

    def blocks_held(self, sequence: Sequence) -> int:
        behind = (_first_kept(window, sequence.computed, scale * sequence.block_size) for window, scale in self._groups)
        return sum(map(len, sequence.block_tables)) - sum(behind)

    def reserved(self, running: Iterable[Sequence]) -> int:
        """The blocks that prompts in the middle of their prefill have yet to take."""
        prompts = (sequence for sequence in running if not sequence.streaming)
        return sum(max(self.blocks_needed(s, s.computed) - self.blocks_held(s), 0) for s in prompts)

    def _publish_chunk(self, sequence: Sequence, computed: int) -> None:
        size = sequence.block_size
        for end in sequence.item_ends(sequence.computed, computed) if sequence.fetches else ():
            if end % size:  # Later tokens go to other slots of these blocks, so their starts stay valid.
                key = _partial_hash(sequence, end)
                for group, table in enumerate(sequence.block_tables):
                    self.pool.publish(table[end // (self._scales[group] * size)], (group, key))
        for index in range(sequence.computed // size, computed // size):
            self._publish_block(sequence, index)

    def _publish_block(self, sequence: Sequence, index: int) -> None:
        block_hash = sequence.block_hash(index)
        for group, table in enumerate(sequence.block_tables):
            self.pool.publish(table[index // self._scales[group]], (group, block_hash))

    def _leaves_a_block(self, sequence: Sequence) -> bool:
        """Whether a window may start in a new block once the sequence has computed one more token."""
        return 0 in [(sequence.computed + 2 - window) % sequence.block_size for window in self._sliding]

    def _tables(self, sequence: Sequence) -> "list[array[int]]":
        sequence.block_tables = sequence.block_tables or [array("i") for _ in self._windows]
        return sequence.block_tables

    def _find(self, sequence: Sequence, group: int, index: int) -> int | None:
        return self.pool.find((group, sequence.block_hash(index)))

    def _needed(self, sequence: Sequence, group: int, position: int) -> range:
        """The blocks that a group needs for the hashes before a hit's end, each as the index of its last hash.

        The last block's index is past the hit if the hit ends inside that block.
        """
        window, scale = self._groups[group]
        size = scale * sequence.block_size
        first = max(sequence.computed // size, _first_kept(window, position, size))
        return range((first + 1) * scale - 1, position // sequence.block_size + scale - 1, scale)

    def _first_missing(self, sequence: Sequence, group: int, needed: range, end: int) -> int:
        """The index of the first hash that is needed and not cached, or `end` if there is none."""
        for index in needed:
            if self._find(sequence, group, last := min(index, end - 1)) is None:
                return last
        return end

    def _gap_near(self, sequence: Sequence, position: int) -> int:
        """Like `_first_missing`, for what depends on where a hit ends: each window, and each group's last block."""
        end = position // sequence.block_size
        for group, window in enumerate(self._windows):
            needed = self._needed(sequence, group, position)
            if (gap := self._first_missing(sequence, group, needed[::-1] if window else needed[-1:], end)) < end:
                return gap
        return end

    def _cached_item_end(self, sequence: Sequence, index: int) -> int:
        """The last end of an item inside block `index` up to which every group has that block, or 0 if none has."""
        start = index * sequence.block_size
        last = min(start + sequence.block_size, len(sequence.token_ids)) - 1
        for end in reversed(sequence.item_ends(max(start, sequence.computed), last)):
            key = _partial_hash(sequence, end)
            if all(self.pool.find((group, key)) is not None for group in range(len(self._groups))):
                return end
        return 0

    def _hit(self, sequence: Sequence, position: int) -> PrefixHit:
        def block(group: int, index: int) -> int:
            return self.pool[group, sequence.block_hash(index)]

        end = position // sequence.block_size
        groups = range(len(self._groups))
        tables = tuple([block(g, i) for i in self._needed(sequence, g, position) if i < end] for g in groups)
        if position % sequence.block_size:
            tails = tuple((g, self.pool[g, _partial_hash(sequence, position)]) for g in groups)
        else:
            tails = tuple((g, block(g, end - 1)) for g in groups if end % self._scales[g])
        return PrefixHit(position, tables, tails)

    def _blocks_taken(self, hit: PrefixHit) -> int:
        """The available blocks that attaching the hit would take."""
        return sum(not self.pool.is_held(block) for block in hit.blocks) + len(hit.tails)

    def _copy(self, source: int) -> int:
        """Exchange a hold on a block for a new block with the same contents."""
        self.pool.release([source])
        target = self.pool.allocate()  # This may evict the source, and is then the same block.
        if target != source:
            self.copies.append((source, target))
        return target

    def _advance(self, sequence: Sequence, computed: int) -> None:
        """Move the sequence on, and release the blocks that its next token no longer sees."""
        for group, (window, scale) in enumerate(self._groups):
            if window:
                table = sequence.block_tables[group]
                size = scale * sequence.block_size
                start, end = (_first_kept(window, each, size) for each in (sequence.computed, computed))
                for index in range(start, end):
                    if table[index] != NULL_BLOCK:
                        useful = _may_serve_a_hit(sequence, index * size, size, window)
                        self.pool.release([table[index]], evict_first=not useful)
                table[start:end] = array("i", [NULL_BLOCK]) * (end - start)
        sequence.computed = computed


def _partial_hash(sequence: Sequence, end: int) -> bytes:
    """The prefix-cache key of the tokens before a position that is inside a block."""
    return sequence.prefix_hash(end // sequence.block_size) + sequence.tail_hash(end)


def _spread(table: "array[int]", scale: int) -> "array[int]":
    """A table with `NULL_BLOCK`s after each block, so that it lines up with a table whose scale is 1."""
    spread = array("i", [NULL_BLOCK]) * (scale * len(table))
    spread[::scale] = table
    return spread


def _may_serve_a_hit(sequence: Sequence, start: int, size: int, window: int) -> bool:
    """Whether a later request is likely to need a window's block. The rest of a long prompt would flush the cache."""
    reach = window + size + sequence.block_size  # A hit ends up to `block_size` tokens before a branch point.
    return start >= sequence.prompt_length or any(0 <= p - start < reach for p in sequence.shared.branch_points)


def _first_kept(window: int, computed: int, block_size: int) -> int:
    """The index of the first block that the token at position `computed` attends to."""
    return max(computed - window + 1, 0) // block_size if window else 0
