"""A sequence: the prompt and the generated tokens of one choice of a request, and its state in the engine."""

import hashlib
import heapq
import struct
from array import array
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from foveal.records import FinishReason, GenerateRequest, Logprobs, Run, Span, digest, item_id
from foveal.services.llm.speculation.selection import Proposer

if TYPE_CHECKING:
    from foveal.services.llm.repetition import LoopDetector, NgramBanner
    from foveal.services.llm.sampling.grammars.lookahead import Lookahead

NULL_BLOCK = -1  # In a block table, it takes the place of a block that has fallen behind a sliding window.
_HASH_HEADER = struct.Struct("3q")  # The sizes of what a block's hash covers, so that its parts' boundaries count.
_BRANCHING_ITEMS = 3  # How many of a prompt's last media items are followed by a snapshot of recurrent state.


@dataclass(eq=False, slots=True)
class PendingEmbeddings:
    """The embeddings of one span, from `start` on, as they arrive from the encoder."""

    span: Span
    start: int  # The first embedding that is needed. The prefix cache covers those before it.
    arrived: int  # One past the last embedding that has arrived.
    place: int = 0  # Its index among the fetches requested with it, by which the encoder takes turns between prompts.
    is_page: bool = False  # Of a PDF.
    requested: bool = False
    embeddings: Any = None  # [span's tokens - start, streams, hidden]. The scheduler never looks inside.
    dropped: bool = False

    @property
    def size(self) -> int:
        return self.span.plan.tokens - self.start

    def drop(self) -> None:
        self.dropped = True
        self.embeddings = None


class SharedState:
    """What is worked out once for a request, and not again for each of its choices or steps."""

    def __init__(self, request: GenerateRequest) -> None:
        sampling = request.sampling
        self.prompt_ids = array("q", request.prompt.token_ids)
        self.stop_token_ids = frozenset(sampling.stop_token_ids)
        self.bidirectional_runs = [run for span in request.prompt.spans for run in span.two_way]
        self.longest_run = max((run.length for run in self.bidirectional_runs), default=0)
        self.prompt_hashes: list[bytes] = []  # The hashes of the prompt's full blocks, computed as they are needed.
        self.span_starts = [span.embedded[0].offset for span in request.prompt.spans]
        self.span_ends = [span.embedded[-1].end for span in request.prompt.spans]
        # In `SchedulerLimits`' unit. Logprobs, a bias, a ban or a grammar cost about as much as a small model's token.
        restricted = bool(sampling.logit_bias or sampling.grammar or sampling.ngram_ban)
        self.sampling_cost = int(sampling.logprobs is not None or restricted)
        self.decode_offset = request.prompt.positions.decode_offset if request.prompt.positions else 0
        # Whether a bias, a penalty or a ban changes its logits at every step.
        self.penalized = bool(
            sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.logit_bias
            or sampling.ngram_ban
        )
        # Whether sampling needs only `draw_settings`, unless a grammar is attached.
        self.plain = not (self.penalized or sampling.min_tokens) and sampling.logprobs is None
        # A row of the device sampler's table.
        self.draw_settings = struct.pack("4d", sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        self.adjustments: Any = None  # The sampler's arrays. The scheduler never looks inside.

    @cached_property
    def branch_points(self) -> list[int]:
        """The positions at which later requests are likeliest to diverge from this prompt, the likeliest first.

        Another question follows one of the last items. The next turn of a chat follows the last message, since
        templates may rewrite what comes after it. Another choice needs all but the last token, and another chat shares
        the first message. A message ends with a stop token.
        """
        ends = [index + 1 for index, token in enumerate(self.prompt_ids) if token in self.stop_token_ids]
        items = self.span_ends[::-1][:_BRANCHING_ITEMS]
        return [*items[:1], *ends[-1:], len(self.prompt_ids) - 1, *ends[:1], *items[1:]]


@dataclass(eq=False, slots=True)
class Sequence:
    """There is no prefill or decode phase, only known tokens, of which the first `computed` are in the cache."""

    request: GenerateRequest
    max_tokens: int
    block_size: int
    choice: int = 0
    followers: list["Sequence"] = field(default_factory=list)  # Other choices, which start once its prompt is cached.
    shared: SharedState = None  # type: ignore[assignment]  # Shared by a request's choices. The default is a new one.
    awaits_mask: bool = False  # Its grammar's next mask is being computed on another thread, so it sits out steps.
    matcher: Any = None  # Its grammar's `Matcher`, under structured output.
    logprobs: list[Logprobs] = field(default_factory=list)  # For the last step's tokens, if they were requested.
    admitted: float = 0.0  # When it first ran, by the monotonic clock.
    # Not a list, so that NumPy can read it whole. While a step's tokens are on the device, the last is a placeholder:
    # see `Scheduler.advance`.
    token_ids: "array[int]" = field(init=False)
    prompt_length: int = field(init=False)
    seed_key: bytes = field(init=False)  # A format, which takes a token's index in the answer. See `sampler.uniforms`.
    max_length: int = field(init=False)  # Of the prompt and the answer together.
    computed: int = 0  # The tokens whose keys and values are in the cache, or will be before any later step runs.
    block_tables: "list[array[int]]" = field(default_factory=list)  # One for each cache group, while it runs.
    # With recurrent layers: the slot of its state after each number of tokens, from `computed` on.
    states: dict[int, int] = field(default_factory=dict)
    fetches: list[PendingEmbeddings] = field(default_factory=list)  # For the items that it has yet to prefill.
    pages_ahead: int = 0  # How many of the fetches that are PDF pages may be requested at a time.
    cached_tokens: int = 0  # Prompt tokens that came from the prefix cache.
    turn: int = 0  # A ticket from when it last ran in a contended step. The lowest has waited longest.
    blocked_since: int = 0  # The step at which it first had to wait for KV blocks.
    leads: bool = False  # It is its request's first choice, and has yet to finish its prefill.
    preempted: bool = False
    proposer: Proposer | None = None  # With a prediction, or under --speculative.
    lookahead: "Lookahead | None" = None  # Under a grammar, the guesses from its last token on.
    loop_detector: "LoopDetector | None" = None  # Under `repetition_detection`.
    ngram_banner: "NgramBanner | None" = None  # Under an n-gram ban.
    # It is pooled from the hidden state of every token. The prefix cache has none, so it neither reads nor fills that.
    needs_every_state: bool = False
    gathered: Any = None  # What the pooling head has of its earlier chunks. The scheduler never looks inside.
    _answer_hashes: list[bytes] = field(default_factory=list)  # For the blocks after the prompt's full ones.

    def __post_init__(self) -> None:
        self.shared = self.shared or SharedState(self.request)
        self.token_ids = self.shared.prompt_ids[:]
        self.prompt_length = len(self.token_ids)
        self.seed_key = b"%d %d %%d" % (self.request.sampling.seed, self.choice)
        self.max_length = self.prompt_length + self.max_tokens
        for emitted in self.request.resume:
            if emitted.choice == self.choice:
                self.token_ids.extend(emitted.token_ids)

    @property
    def generated(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def streaming(self) -> bool:
        """Whether it is decoding: its prompt is computed, and one more token's work gives its next token."""
        return self.prompt_length <= self.computed == len(self.token_ids) - 1

    @property
    def bidirectional_runs(self) -> list[Run]:
        return self.shared.bidirectional_runs

    @property
    def longest_run(self) -> int:
        return self.shared.longest_run

    @property
    def blocks(self) -> list[int]:
        """All the KV blocks that it holds."""
        return [block for table in self.block_tables for block in table if block != NULL_BLOCK]

    @property
    def embeddings_in_flight(self) -> int:
        return self.most_in_flight(self.fetches)

    def most_in_flight(self, fetches: list[PendingEmbeddings]) -> int:
        """The most embeddings of these fetches that it will ever have asked for and not yet prefilled."""
        pages = heapq.nlargest(self.pages_ahead, (fetch.size for fetch in fetches if fetch.is_page))
        return sum(pages) + sum(fetch.size for fetch in fetches if not fetch.is_page)

    @property
    def reusable_blocks(self) -> int:
        """The blocks that may come from the prefix cache. The last token is always computed, for its logits."""
        return 0 if self.needs_every_state else (len(self.token_ids) - 1) // self.block_size

    def computable(self) -> int:
        """How far it can be computed now: up to its first missing embedding, or the bidirectional run around that."""
        for fetch in self.fetches:
            missing = max(fetch.arrived, fetch.span.embeddings_before(self.computed))
            if missing < fetch.span.plan.tokens:
                position = fetch.span.position_of(missing)
                return run.offset if (run := self.run_around(position)) else position
        return len(self.token_ids)

    def is_just_before_awaited_item(self, tokens: int) -> bool:
        """Whether at most so many tokens lie before an item that has been requested, and of which nothing has come.

        They are not worth a step of their own, and go with the item's first embeddings.
        """
        if not (self.fetches and (fetch := self.fetches[0]).requested) or fetch.arrived:
            return False
        return 0 < fetch.span.embedded[0].offset - self.computed <= tokens

    def item_ends(self, start: int, end: int) -> list[int]:
        """The positions after `start`, up to and including `end`, at which an item's embeddings end."""
        ends = self.shared.span_ends
        return ends[bisect_right(ends, start) : bisect_right(ends, end)]

    def run_around(self, position: int) -> Run | None:
        """The bidirectional run that a chunk or a cache hit would cut if it ended at a position."""
        return next((run for run in self.bidirectional_runs if run.offset < position < run.end), None)

    def horizons(self, start: int, end: int) -> list[int]:
        """For each token from `start` to `end`: one past the last position that it attends to."""
        horizons = list(range(start + 1, end + 1))
        for run in self.bidirectional_runs:
            if start <= run.offset < end:
                horizons[run.offset - start : run.end - start] = [run.end] * run.length
        return horizons

    def run_starts(self, start: int, end: int) -> list[int]:
        """For each token from `start` to `end`: where its bidirectional run begins, or its own position."""
        starts = list(range(start, end))
        for run in self.bidirectional_runs:
            if start <= run.offset < end:
                starts[run.offset - start : run.end - start] = [run.offset] * run.length
        return starts

    def fetches_from(self, position: int) -> list[PendingEmbeddings]:
        """The embeddings that it needs from the encoder, to be computed from a position on."""
        starts = ((span, span.embeddings_before(position)) for span in self.request.prompt.spans)
        wanted = ((span, start) for span, start in starts if start < span.plan.tokens)
        return [
            PendingEmbeddings(span, start, start, is_page=bool(self.request.media[span.media_index].page))
            for span, start in wanted
        ]

    def take_due_fetches(self) -> list[PendingEmbeddings]:
        """The fetches to request now: all that have not been, except for pages that are too far ahead."""
        later = {*[fetch for fetch in self.fetches if fetch.is_page][self.pages_ahead :]}
        due = [fetch for fetch in self.fetches if not fetch.requested and fetch not in later]
        for place, fetch in enumerate(due):
            fetch.place, fetch.requested = place, True
        return due

    def drop_used_fetches(self) -> None:
        while self.fetches and self.fetches[0].span.embedded[-1].end <= self.computed:
            self.fetches.pop(0).drop()

    def positions(self, start: int, end: int, axes: int) -> list[int]:
        """Some tokens' rotary positions: [tokens, axes], row-major."""
        given = self.request.prompt.positions
        if not given and axes == 1:
            return list(range(start, end))
        listed = list(given.values[start * axes : end * axes]) if given else []
        offset = self.shared.decode_offset
        return listed + [index + offset for index in range(start + len(listed) // axes, end) for _ in range(axes)]

    def block_hash(self, index: int) -> bytes:
        """A full block's prefix-cache key. It covers the earlier blocks, the adapter, tokens, positions and items."""
        in_prompt = self.prompt_length // self.block_size
        of_prompt, of_answer = self.shared.prompt_hashes, self._answer_hashes
        while (known := len(of_prompt) + len(of_answer)) <= index:
            last = of_answer or of_prompt or [self.prefix_hash(0)]
            start = known * self.block_size
            block_hash = self._hash_tokens(start, start + self.block_size, last[-1])
            (of_prompt if known < in_prompt else of_answer).append(block_hash)
        return of_prompt[index] if index < in_prompt else of_answer[index - in_prompt]

    def prefix_hash(self, blocks: int) -> bytes:
        """The hash of so many first blocks, which may be none."""
        if blocks:
            return self.block_hash(blocks - 1)
        return digest(self.request.cache_scope, self.request.adapter.encode())

    def tail_hash(self, end: int) -> bytes:
        """The hash of the tokens before `end` that fill no whole block."""
        return self._hash_tokens(end - end % self.block_size, end, b"")

    def _hash_tokens(self, start: int, end: int, previous: bytes) -> bytes:
        prompt = self.request.prompt
        axes = prompt.positions.axes if prompt.positions else 0
        tokens = self.token_ids[start:end].tobytes()
        data = _HASH_HEADER.pack(len(previous), len(tokens), axes) + previous + tokens
        if axes:  # Otherwise, positions follow from the number of blocks before.
            data += array("q", self.positions(start, end, axes)).tobytes()
        # An item is hashed into the block where it starts, and later blocks inherit that through `previous`.
        if starts := self.shared.span_starts:
            for span in prompt.spans[bisect_left(starts, start) : bisect_left(starts, end)]:
                runs = repr((span.embedded, span.two_way)).encode()
                data += digest(item_id(self.request.media[span.media_index], span.plan), runs)
        return hashlib.sha256(data).digest()

    def accept(self, token: int) -> FinishReason | None:
        """Put a sampled token in its placeholder's place, and return `finish_reason`."""
        token_ids = self.token_ids
        token_ids[-1] = token
        if token in self.shared.stop_token_ids:
            return FinishReason.STOP
        if self.loop_detector is not None:
            self.loop_detector.add(token)
        if self.ngram_banner is not None:
            self.ngram_banner.add(token)
        if self.matcher is not None:
            self.matcher.consume(token)
            self.lookahead = None
        elif len(token_ids) < self.max_length and self.loop_detector is None:
            return None
        return self.finish_reason()

    def constrain(self, matcher: Any) -> None:
        """Attach a grammar's matcher, and advance it over any tokens that are already generated."""
        self.matcher = matcher
        for token in self.token_ids[self.prompt_length :]:
            if token not in self.shared.stop_token_ids:
                matcher.consume(token)

    def finish_reason(self) -> FinishReason | None:
        if self.token_ids[-1] in self.shared.stop_token_ids:
            return FinishReason.STOP
        if self.matcher is not None and self.matcher.complete:
            return FinishReason.STOP
        if self.generated >= self.max_tokens:
            return FinishReason.LENGTH
        if self.loop_detector and self.generated >= self.request.sampling.min_tokens and self.loop_detector.found:
            return FinishReason.REPETITION
        return None
