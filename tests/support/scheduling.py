"""A stand-in model for the scheduler to drive. Each of its tokens depends on all that its KV blocks hold."""

from collections import defaultdict
from dataclasses import replace

from foveal.records import GenerateRequest, Media, Modality, Plan, Prompt, Run, Sampling, Span
from foveal.services.llm.scheduling.scheduler import Scheduler, SchedulerLimits
from foveal.services.llm.sequence import Sequence

BLOCK, SLOT = 4, 9


def sequence(*parts, max_tokens=4, scope=b"", stops=(), client=b"", group=b"", n=1):
    """A part is a list of tokens, or a letter for an image with 10 embeddings and a separator among them.

    A capital letter's two runs each attend bidirectionally. A string of digits is that page of a PDF.
    """
    tokens, spans, media = [], [], []
    for part in parts:
        if isinstance(part, str):
            runs = Run(len(tokens), 5), Run(len(tokens) + 6, 5)
            spans.append(Span(len(media), Plan(10), len(tokens), 11, runs, runs if part.isupper() else ()))
            media.append(Media(Modality.IMAGE, part.encode(), page=int(part) if part.isdigit() else 0))
            part = [SLOT] * 5 + [0] + [SLOT] * 5
        tokens += part
    request = GenerateRequest(Prompt(tuple(tokens), tuple(spans)), tuple(media), Sampling(stop_token_ids=stops), scope)
    first = Sequence(replace(request, client=client, group=group), max_tokens, BLOCK)
    first.followers = [Sequence(first.request, max_tokens, BLOCK, i, shared=first.shared) for i in range(1, n)]
    return first


def inputs(seq, end, draft=()):
    values = [(seq.request.cache_scope, token) for token in (*seq.token_ids[:end], *draft)]
    for span in seq.request.prompt.spans:
        for index in range(span.embeddings_before(end)):
            values[span.position_of(index)] = (seq.request.media[span.media_index].content_hash, index)
    return values


def next_token(context):
    """It mostly counts in a circle, so that drafts are often right, and often right only in part."""
    noise = sum(index * sum(map(ord, repr(value))) for index, value in enumerate(context, 1)) % 23
    return noise if noise < 4 else context[-1][1] % 3 + 1


def answer(seq):
    """What the stand-in says with no scheduler."""
    context, tokens = inputs(seq, seq.prompt_length), []
    while len(tokens) < seq.max_tokens and not set(tokens) & set(seq.request.sampling.stop_token_ids):
        tokens.append(next_token(context))
        context.append((seq.request.cache_scope, tokens[-1]))
    return tokens


class Simulation:
    def __init__(
        self, blocks=100, sequences=8, step_tokens=16, beside_streams=6, embeddings=100, drafts=0, overhead=50, **more
    ):
        self.plans_ahead, self.ahead = False, None
        self.fetches, self.memory, self.batches, self.sent = [], {}, [], defaultdict(list)
        more |= {"ngram_drafts": bool(drafts), "draft_streams": drafts}
        limits = SchedulerLimits(blocks, sequences, step_tokens, beside_streams, embeddings, drafts, overhead, **more)
        self.scales = limits.scales or (1,) * len(limits.windows)
        self.scheduler = Scheduler(limits, lambda _, fetch: self.fetches.append(fetch))

    def add(self, *sequences):
        for seq in sequences:
            self.scheduler.add(seq)

    def deliver(self, count=10):
        for fetch in self.fetches:
            fetch.arrived = min(fetch.arrived + count, fetch.span.plan.tokens)

    def step(self):
        scheduler = self.scheduler
        batch, sampled = self.take_queued() or self.launch()
        if self.plans_ahead:
            scheduler.advance(batch)
            self.ahead = self.launch(sampled)
            outputs = scheduler.resolve(batch, sampled)
        else:
            outputs = scheduler.record(batch, sampled)
        for seq, response in outputs:
            self.sent[seq] += response.token_ids
        for seq in scheduler.running:
            for table, scale in zip(seq.block_tables, self.scales, strict=False):
                assert (len(table) - 1) * scale * BLOCK < len(seq.token_ids)
        scheduler.pool.check(block for seq in scheduler.running for block in seq.blocks)
        if scheduler.limits.state_slots:
            scheduler.cache.states.pool.check(slot for seq in scheduler.running for slot in seq.states.values())
        self.batches.append(list(batch))
        return self.batches[-1]

    def take_queued(self):
        """The step that was planned ahead, less the sequences that have left since."""
        if not self.ahead:
            return None
        (batch, sampled), self.ahead = self.ahead, None
        kept = batch.only(lambda seq: bool(seq.block_tables))
        return kept and (kept, [token for seq, token in zip(batch.sampling, sampled, strict=True) if seq.block_tables])

    def launch(self, unresolved=()):
        """Schedule a batch and compute it. Its placeholders stand for tokens in `unresolved`."""
        scheduler = self.scheduler
        batch = list(scheduled := scheduler.schedule())
        if scheduled.repeats and unresolved:
            assert [chunk.sequence.token_ids[-1] for chunk in batch] == [~row for row in range(len(unresolved))]
        lone_run = (
            batch and Run(batch[-1].start, batch[-1].end - batch[-1].start) in batch[-1].sequence.bidirectional_runs
        )
        lone_run = lone_run and all(chunk.sequence.streaming for chunk in batch[:-1])
        tokens = sum(chunk.end - chunk.start + len(chunk.draft) for chunk in batch)
        assert tokens <= scheduler.limits.step_tokens or lone_run
        assert sum(len(chunk.draft) for chunk in batch) <= scheduler.limits.draft_tokens
        assert len(scheduler.running) <= scheduler.limits.sequences
        spare = scheduler.limits.spare_embeddings
        spare += spare and max((s.embeddings_in_flight for s in scheduler.running), default=0)
        assert sum(bool(s.fetches) for s in scheduler.running) <= 1 or (
            sum(fetch.size for fetch in self.fetches if not fetch.dropped) <= scheduler.limits.embeddings + spare
        )
        for source, target in scheduler.cache.copies:
            self.memory |= {(target, i): self.memory.get((source, i)) for i in range(BLOCK * max(self.scales))}
        scheduler.cache.copies.clear()
        return scheduled, [token for chunk in batch for token in self.compute(chunk, unresolved)]

    def compute(self, chunk, unresolved=()):
        seq = chunk.sequence
        assert not any(
            run.offset < edge < run.end for run in seq.bidirectional_runs for edge in (chunk.start, chunk.end)
        )
        for span in seq.request.prompt.spans:
            first, last = span.embeddings_before(chunk.start), span.embeddings_before(chunk.end)
            assert first == last or any(f.span is span and f.start <= first and last <= f.arrived for f in seq.fetches)
        end = chunk.end + len(chunk.draft)
        assert end < seq.prompt_length + seq.max_tokens
        expected = inputs(seq, chunk.end, chunk.draft)
        if (last := seq.token_ids[chunk.end - 1]) < 0:
            expected[-1] = seq.request.cache_scope, unresolved[~last]
        for group, (window, table) in enumerate(zip(self.scheduler.limits.windows, seq.block_tables, strict=True)):
            size = self.scales[group] * BLOCK
            slots = [(table[i // size], i % size) for i in range(end)]
            for i in range(chunk.start, end):
                assert self.scheduler.pool.holders(slots[i][0]) == 1, "A shared block is written"
                self.memory[slots[i]] = group, i, expected[i]
            seen = range(max(chunk.start - window + 1, 0) if window else 0, end)
            assert [self.memory[slots[i]] for i in seen] == [(group, i, expected[i]) for i in seen]
        if self.scheduler.limits.state_slots:
            assert chunk.start == 0 or self.memory["state", seq.states[chunk.start]] == expected[: chunk.start]
            for position, slot in seq.states.items():
                if chunk.start < position <= end:
                    assert self.scheduler.cache.states.pool.holders(slot) == 1, "A shared state is written"
                    self.memory["state", slot] = expected[:position]
        return [next_token(expected[:i]) for i in range(chunk.end, end + 1)] if chunk.samples else []

    def finish(self):
        for _ in range(5000):
            self.deliver()
            if not self.step() and all(fetch.arrived == fetch.span.plan.tokens for fetch in self.fetches):
                break
        assert not self.scheduler.running
        assert not self.scheduler.waiting
        assert self.scheduler.pool.available == self.scheduler.pool.size
        assert all(fetch.dropped for fetch in self.fetches)
