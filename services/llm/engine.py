"""The LLM's core. It is synchronous, and one thread drives it."""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise

from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.context import check_context
from foveal.errors import ContextTooLong, FovealError, InvalidRequest, NotFound
from foveal.families import Family
from foveal.families.worst_case import worst_items
from foveal.kernels.layout import BLOCK_SIZE
from foveal.kernels.transfer import upload
from foveal.layers.shard import Share
from foveal.records import Array, FinishReason, GenerateRequest, GenerateResponse, Sampling
from foveal.resources.budget import memory_budget
from foveal.resources.cores import CoreShare
from foveal.resources.liveness import Progress, check_device
from foveal.services.llm.execution.executor import ExecutorConfig, ModelExecutor, integers
from foveal.services.llm.execution.loading import kernels_for, load_decoder
from foveal.services.llm.execution.lora import load_adapter, unload_adapter
from foveal.services.llm.execution.model_runner import ModelRunner
from foveal.services.llm.execution.tensor_parallel import TensorParallelExecutor, WorkerLost
from foveal.services.llm.repetition import LoopDetector, NgramBanner
from foveal.services.llm.sampling.device_sampler import FAILED
from foveal.services.llm.sampling.head import SamplingHead
from foveal.services.llm.sampling.pooling_head import PoolingHead
from foveal.services.llm.scheduling.batch import ScheduledBatch
from foveal.services.llm.scheduling.limits import with_fair_shares
from foveal.services.llm.scheduling.scheduler import Scheduler
from foveal.services.llm.sequence import PendingEmbeddings, Sequence
from foveal.services.llm.sizing import cache_layout, graph_rows, size_engine
from foveal.settings import Settings

log = logging.getLogger(__name__)

# A step makes and frees several objects for each stream. At Python's default of 700, every step would be scanned.
_COLLECTION_THRESHOLD = 10_000
_NOT_FINITE = "The logits are not finite"

Output = tuple[Sequence, GenerateResponse | Exception]


class Engine:
    """A step is: the scheduler plans a batch, the runner gives its hidden states, and a head samples or pools them."""

    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, fetch: Callable[[Sequence, PendingEmbeddings], None]
    ) -> None:
        """`fetch` starts asking for embeddings, which come back through `deliver`."""
        prompter = Family.of(checkpoint).sizing_prompter()
        ranks = settings.tensor_parallel_size
        self.kernels = kernels_for(settings)
        on_cpu = self.kernels.device.type == "cpu"
        self.cores = CoreShare(settings.share_cores if on_cpu else None, "llm", ranks)
        self._tensor_parallel = TensorParallelExecutor(checkpoint, settings, self.kernels.device) if ranks > 1 else None
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            with self.cores.loading():
                self.kernels.pace = self.cores.pace
                self.decoder = load_decoder(checkpoint, self.kernels, settings, Share(0, ranks))
            budgets = self._tensor_parallel.budgets() if self._tensor_parallel else []
            budget = min([*budgets, memory_budget("llm", checkpoint, self.kernels, settings)])
            limits, self.max_model_len = size_engine(self.decoder, worst_items(prompter, settings), budget, settings)
            self.cache_layout = cache_layout(self.decoder, settings)
            config = ExecutorConfig(
                self.cache_layout,
                limits.blocks,
                limits.step_tokens,
                graph_rows=graph_rows(self.decoder, limits.sequences, settings),
                context=self.max_model_len,
                warm_up=self.kernels.queued,
                state_slots=limits.state_slots,
                samples=not self.decoder.pooler,
            )
            if self._tensor_parallel:
                self._tensor_parallel.start(self.decoder, config)
            executor = self._tensor_parallel or ModelExecutor(self.decoder, config)
            self.runner = ModelRunner(self.decoder, executor, self.cache_layout.windows)
            on_failure.pop_all()
        self.head = SamplingHead(self.decoder)
        self.pooling_head = PoolingHead(self.decoder.pooler) if self.decoder.pooler else None
        self._generates = not self.decoder.pooler or self.decoder.pooler.pooling.generates
        self.adapters = list(settings.lora_modules)
        self.scheduler = Scheduler(with_fair_shares(limits, on_cpu, self.decoder.config.hidden), fetch)
        self.progress = Progress()
        self.kernels.pace = self._pace
        # The next step's batch and hidden states, if its forward pass is already queued.
        self._ahead: tuple[ScheduledBatch, Tensor] | None = None
        self.steps = 0
        if self.kernels.queued and not settings.one_process:  # Under `foveal.LLM`, the process is the user's.
            gc.set_threshold(_COLLECTION_THRESHOLD)

    def close(self) -> None:
        self.cores.claim(False)
        if self._tensor_parallel:
            self._tensor_parallel.close()

    def add_adapter(self, name: str, folder: str) -> None:
        """Load one more LoRA adapter between two steps. After a failure, no part of it stays in this process."""
        if name in self.adapters:
            return
        try:
            load_adapter(self.decoder, name, folder)
            if self._tensor_parallel:
                self._tensor_parallel.add_adapter(name, folder)
        except Exception:
            check_device(self.kernels.device)
            unload_adapter(self.decoder, name)
            raise
        self.adapters.append(name)

    def step(self) -> list[Output] | None:
        """Run one batch. None means that nothing can run until a sequence or an embedding arrives."""
        batch, hidden = self._take_queued() or (self._schedule(), None)
        self.cores.claim(bool(batch))
        if not batch:
            return None
        self._pace()
        self.steps += 1
        if self.pooling_head:
            if all(chunk.sequence.request.pooling for chunk in batch):
                return self._pool(self.pooling_head, batch, hidden, plans_ahead=self.kernels.queued)
            return self._sample_and_pool(self.pooling_head, batch)
        # `kernels.queued` means that kernels run asynchronously, as on CUDA. The step after a draft depends on how
        # much of it is accepted, so it cannot be planned ahead.
        if self.kernels.queued and not any(chunk.draft for chunk in batch.chunks):
            return self._run_overlapped(batch, hidden)
        return self._run(batch)

    def _pace(self) -> None:
        self.progress.tick()
        self.cores.pace()

    def _schedule(self, drafts: bool = True) -> ScheduledBatch:
        batch = self.scheduler.schedule(drafts)
        if copies := self.scheduler.cache.copies:
            self.runner.copy_blocks(copies)
            copies.clear()
        return batch

    def _run(self, batch: ScheduledBatch) -> list[Output]:
        try:
            sampled = self._sample(batch)
        except Exception as error:
            self._raise_if_fatal(error)
            first, *others = batch
            if not (others or first.draft):
                return [self._fail(first.sequence, error)]
        else:
            return [*self.scheduler.record(batch, sampled)]
        # Retry outside `except`, because the traceback keeps the batch's tensors alive.
        return self._run_each_alone(batch)

    def _sample(self, batch: ScheduledBatch) -> list[int]:
        hidden = self.runner.run(batch)
        if not self.kernels.queued:
            return self.head.sample(hidden, batch)
        if FAILED in (sampled := self.head.start(hidden, batch).read()):
            raise ArithmeticError(_NOT_FINITE)
        return sampled

    def _run_each_alone(self, batch: ScheduledBatch) -> list[Output]:
        """Run each sequence alone and without its draft, so that only the one at fault fails."""
        alone = [ScheduledBatch.of([replace(chunk, draft=())]) for chunk in batch]
        return [output for each in alone for output in self._run(each)]

    def _raise_if_fatal(self, error: Exception) -> None:
        if isinstance(error, WorkerLost):
            raise error
        check_device(self.kernels.device)

    def _fail(self, sequence: Sequence, error: Exception) -> Output:
        self.scheduler.remove(sequence)
        if isinstance(error, InvalidRequest):
            return sequence, error.with_traceback(None)
        log.error("A sequence failed", exc_info=error)
        return sequence, FovealError("The LLM failed on this request. Its log has the reason.")

    # Pooling.

    def _pool(
        self, head: PoolingHead, batch: ScheduledBatch, hidden: Tensor | None = None, plans_ahead: bool = False
    ) -> list[Output]:
        """A step of a model that pools. With `plans_ahead`, the next pass is queued before its rows are read."""
        try:
            pending = head.start(self.runner.run(batch) if hidden is None else hidden, batch)
        except Exception as error:
            self._raise_if_fatal(error)
            if len(batch) == 1:
                return [self._fail(batch.chunks[0].sequence, error)]
            pending = None
        if pending is None:
            return [output for chunk in batch for output in self._pool(head, ScheduledBatch.of([chunk]))]
        self.scheduler.advance(batch)
        if plans_ahead:
            self._queue_next(None)
        try:
            results = pending.results()
        except Exception as error:  # The step counts as computed, so it cannot run again.
            self._raise_if_fatal(error)
            self.scheduler.distrust()
            return [self._fail(chunk.sequence, error) for chunk in batch.chunks]
        if None in results.values():
            self.scheduler.distrust()
        return [self._pooled(sequence, result) for sequence, result in results.items()]

    def _sample_and_pool(self, head: PoolingHead, batch: ScheduledBatch) -> list[Output]:
        """A reranker may also generate. Those sequences then have a pass of their own."""
        outputs = self._run(batch.only(lambda sequence: not sequence.request.pooling))
        pooled = batch.only(lambda sequence: bool(sequence.request.pooling))
        return outputs + self._pool(head, pooled) if pooled else outputs

    def _pooled(self, sequence: Sequence, result: Array | None) -> Output:
        if result is None:
            return self._fail(sequence, ArithmeticError("The pooled vectors are not finite"))
        return sequence, GenerateResponse((), FinishReason.STOP, sequence.cached_tokens, pooled=result)

    # Overlapping steps, so that the device does not idle while the host works.

    def _run_overlapped(self, batch: ScheduledBatch, hidden: Tensor | None) -> list[Output]:
        """Queue this step's sampling and the next step's forward pass, and only then wait for this step's tokens.

        The next step's sampling is left to the next call. By then the host knows every token before it, which
        penalties and grammars need, and the device has had the forward pass to work on meanwhile.

        A draft needs the last token too. So if drafts would have paid in this step, the next is not queued.
        """
        try:
            pending = self.head.start(self.runner.run(batch) if hidden is None else hidden, batch)
        except Exception as error:
            self._raise_if_fatal(error)
            pending = None
        if pending is None:
            return self._run_each_alone(batch)
        drafts_next = hidden is not None and self.scheduler.would_draft(batch)
        self.scheduler.advance(batch)
        if not drafts_next:
            self._queue_next(pending.tokens)
        try:
            sampled = pending.read()
        except Exception as error:  # The step counts as computed, so it cannot run again.
            self._raise_if_fatal(error)
            log.exception("A step's tokens could not be read")
            sampled = [FAILED] * len(pending.tokens)
        if FAILED in sampled:
            return self._resolve_with_failures(batch, sampled)
        return [*self.scheduler.resolve(batch, sampled)]

    def _resolve_with_failures(self, batch: ScheduledBatch, sampled: list[int]) -> list[Output]:
        tokens = dict(zip(batch.sampling, sampled, strict=True))
        failures = [self._fail(s, ArithmeticError(_NOT_FINITE)) for s, token in tokens.items() if token == FAILED]
        self.scheduler.distrust()
        sound = batch.only(lambda sequence: tokens.get(sequence) != FAILED)
        return [*failures, *self.scheduler.resolve(sound, [token for token in sampled if token != FAILED])]

    def _queue_next(self, sampled: Tensor | None) -> None:
        """If the forward pass fails, its batch is dropped. The next step schedules it again, and finds the fault."""
        if batch := self._schedule(drafts=False):
            try:
                self._ahead = batch, self.runner.run(batch, sampled)
            except Exception as error:
                self._raise_if_fatal(error)

    def _take_queued(self) -> tuple[ScheduledBatch, Tensor] | None:
        """The queued step, less the sequences that have since ended or left, and those whose mask is not ready."""
        if self._ahead is None:
            return None
        batch, hidden = self._ahead
        self._ahead = None
        # Nothing has been admitted since the batch was scheduled, so a sequence that has blocks still has the same.
        sequences = batch.streams.sequences + [chunk.sequence for chunk in batch.chunks]
        if not (gone := {s for s in sequences if s.awaits_mask or not s.block_tables}):
            return batch, hidden
        if len(gone) == len(batch):
            return None
        rows = [row for row, sequence in enumerate(batch.output_owners) if sequence not in gone]
        return batch.only(lambda sequence: sequence not in gone), hidden[integers(rows, self.kernels.device)]

    def deliver(self, fetch: PendingEmbeddings, embeddings: Tensor) -> None:
        """Take the next [tokens, streams, hidden] embeddings of a fetch."""
        if fetch.dropped:
            return
        if fetch.embeddings is None:
            fetch.embeddings = self.decoder.norm.new_empty(fetch.size, *embeddings.shape[1:])
        first = fetch.arrived - fetch.start
        fetch.embeddings[first : first + len(embeddings)] = upload(embeddings, self.kernels.device)
        fetch.arrived += len(embeddings)

    def prepare(self, request: GenerateRequest) -> Sequence:
        """Check a request, and make its first choice's sequence. Any thread may call this."""
        token_ids = request.prompt.token_ids
        spans = request.prompt.spans
        if not token_ids:
            raise InvalidRequest("The prompt is empty.", param="prompt")
        if request.pooling or not self._generates:
            request = self._for_pooling(request)
            most = 0
        else:
            check_context(len(token_ids), request.sampling.max_tokens, self.max_model_len)
            most = request.sampling.max_tokens or self.max_model_len - len(token_ids)
        if not 0 <= min(token_ids) <= max(token_ids) < self.decoder.vocabulary:
            raise InvalidRequest(f"Token ids must be between 0 and {self.decoder.vocabulary - 1}.", param="prompt")
        if max(request.sampling.logit_bias, default=0) >= self.decoder.vocabulary:
            raise InvalidRequest(f"Token ids must be between 0 and {self.decoder.vocabulary - 1}.", param="logit_bias")
        edges = [
            0,
            *(edge for span in spans for run in span.embedded for edge in (run.offset, run.end)),
            len(token_ids),
        ]
        if any(a > b for a, b in pairwise(edges)) or not all(
            span.media_index < len(request.media) and 0 < span.plan.tokens == sum(run.length for run in span.embedded)
            for span in spans
        ):
            raise InvalidRequest("Spans must be in order, within the prompt, and match their items and plans.", "spans")
        for span in spans:
            inside = (any(e.offset <= run.offset < run.end <= e.end for e in span.embedded) for run in span.two_way)
            if any(a.end > b.offset for a, b in pairwise(span.two_way)) or not all(inside):
                raise InvalidRequest("Bidirectional runs must be in order, each within a run of embeddings.", "spans")
        given = request.prompt.positions
        axes = self.decoder.config.axes
        if given and (given.axes, len(given.values)) != (axes, axes * len(token_ids)):
            raise InvalidRequest(f"Positions must have {axes} axes for each token of the prompt.", param="positions")
        if request.adapter and request.adapter not in self.adapters:
            known = ", ".join(self.adapters) or "none"
            raise NotFound(f"There is no adapter {request.adapter[:100]!r}. --lora-modules gave: {known}.", "model")
        resumed = {emitted.choice for emitted in request.resume}
        if len(resumed) < len(request.resume) or not all(
            choice < request.sampling.n and len(ids) <= most and max(ids, default=0) < self.decoder.vocabulary
            for choice, ids in ((emitted.choice, emitted.token_ids) for emitted in request.resume)
        ):
            raise InvalidRequest("Each choice may be resumed once, from tokens that it could have emitted.", "resume")
        first = Sequence(request, most, BLOCK_SIZE)
        if self.pooling_head and request.pooling:
            first.needs_every_state = self.pooling_head.needs_every_state(request.pooling)
        if not self.scheduler.cache.can_ever_hold(first):  # Sizing covers only runs that the family makes.
            raise InvalidRequest("A bidirectional run is too long for the KV cache. Raise --kv-cache-mb.", "spans")
        if self.cache_layout.states or any(self.cache_layout.windows):
            first.shared.branch_points  # noqa: B018  It scans the prompt, which no step should wait for.
        others = range(1, request.sampling.n)
        first.followers = [Sequence(request, most, BLOCK_SIZE, choice, shared=first.shared) for choice in others]
        for sequence in (first, *first.followers):
            _watch_for_repeats(sequence)
        if (full_blocks := len(token_ids) // BLOCK_SIZE) and not first.needs_every_state:
            first.block_hash(full_blocks - 1)  # Hash now, so that no step waits for a long prompt.
        return first

    def _for_pooling(self, request: GenerateRequest) -> GenerateRequest:
        """Check that both the model and the request pool, and drop what only generation uses."""
        if not self.pooling_head:
            raise InvalidRequest(
                "This model generates text, and gives no embeddings or scores. Serve an embedding model or a "
                "reranker, or start this one with --runner pooling.",
                param="model",
            )
        if not request.pooling:
            raise InvalidRequest(
                "This model gives embeddings or scores, and generates no text. Use /v1/embeddings, /v1/rerank, /score "
                "or /pooling, or serve a chat model.",
                param="model",
            )
        self.pooling_head.check(request.pooling)
        if (tokens := len(request.prompt.token_ids)) > self.max_model_len:  # It needs no room for an answer.
            raise ContextTooLong(
                f"The input is too long: it has {tokens} tokens, and the maximum context length is "
                f"{self.max_model_len} tokens (--max-model-len). Shorten it, or set truncate_prompt_tokens."
            )
        return replace(request, sampling=Sampling(), resume=(), prediction="")

    def counters(self) -> dict[str, int]:
        scheduler = self.scheduler
        return {
            "steps": self.steps,
            "preemptions": scheduler.preemptions,
            "prompt_tokens": scheduler.prompt_tokens,
            "cached_tokens": scheduler.cached_tokens,
            "generated_tokens": scheduler.generated_tokens,
            "tokens_drafted": scheduler.tokens_drafted,
            "tokens_accepted": scheduler.tokens_accepted,
            "sequences_running": len(scheduler.running),
            "sequences_waiting": len(scheduler.waiting),
            "blocks": scheduler.pool.size,
            "kv_tokens": self.cache_layout.tokens_in(scheduler.pool.size, BLOCK_SIZE),
            "blocks_in_use": scheduler.pool.size - scheduler.pool.available,
        }


def _watch_for_repeats(sequence: Sequence) -> None:
    sampling = sequence.request.sampling
    resumed = sequence.token_ids[sequence.prompt_length :]
    if sampling.repetition_detection and sampling.repetition_detection.max_pattern_size:
        sequence.loop_detector = LoopDetector(sampling.repetition_detection, resumed)
    if sampling.ngram_ban:
        sequence.ngram_banner = NgramBanner(sampling.ngram_ban, resumed)
