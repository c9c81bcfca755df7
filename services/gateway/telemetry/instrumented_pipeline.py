"""The pipeline with metrics and tracing added. Requests in every wire format pass through it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from prometheus_client import CollectorRegistry, Counter, Histogram

from foveal.checkpoint import Checkpoint
from foveal.records import Chat, FinishReason, GenerateResponse
from foveal.services.gateway.pipeline import Backend, Pipeline, Prepared
from foveal.services.gateway.request import Delta, Request
from foveal.services.gateway.telemetry.request_stats import PHASES, GatewayRequestStats, current_request_stats
from foveal.settings import Settings
from foveal.telemetry.monitor import SECONDS

_SAME_NAMES = ("max_tokens", "temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "seed")
# Maps our sampling fields to their names in OpenTelemetry's GenAI conventions.
_GENAI_NAMES = {name: name for name in _SAME_NAMES} | {"n": "choice.count"}
_TOKEN_SECONDS = (0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.025, 0.04, 0.07, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)


class InstrumentedPipeline(Pipeline):
    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, backend: Backend, registry: CollectorRegistry
    ) -> None:
        super().__init__(checkpoint, settings, backend)
        self._first_token = Histogram(
            "foveal_first_token_seconds",
            "From a request's arrival to its first token.",
            registry=registry,
            buckets=SECONDS,
        )
        self._inter_token = Histogram(
            "foveal_inter_token_seconds",
            "The time between tokens. Tokens that arrive together share their wait equally.",
            registry=registry,
            buckets=_TOKEN_SECONDS,
        )
        phases = Histogram(
            "foveal_phase_seconds", "Where an answer's time went.", ["phase"], registry=registry, buckets=SECONDS
        )
        self._phases = {name: phases.labels(name) for name in PHASES}
        answers = Counter(
            "foveal_answers", "Answers that ended, by their reason.", ["finish_reason"], registry=registry
        )
        self._answers = {reason: answers.labels(reason.name.lower()) for reason in FinishReason}
        self._pooled = Counter("foveal_pooled_prompts", "Prompts that were embedded or scored.", registry=registry)

    def _begin(self, operation: str, adapter: str, items: int) -> GatewayRequestStats:
        stats = current_request_stats.get()
        stats.model = adapter or self.settings.name
        stats.items += items
        stats.span.note(
            {
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": "foveal",
                "gen_ai.request.model": stats.model,
            }
        )
        return stats

    def begin_pooling(self, operation: str, adapter: str, items: int) -> None:
        self._begin(operation, adapter, items)

    async def pool(self, prepared: Prepared) -> GenerateResponse:
        response = await super().pool(prepared)
        stats = current_request_stats.get()
        if stats.first_token is None:  # The first result stands for it in the log and the trace.
            stats.first_token = stats.seconds
        stats.prompt_tokens += len(prepared.generate.prompt.token_ids)
        stats.cached_tokens += response.cached_tokens
        stats.timings = response.timings
        self._pooled.inc()
        for name, seconds in stats.phases().items():
            if name != "decode":
                self._phases[name].observe(seconds)
        return response

    async def prepare(self, request: Request) -> Prepared:
        operation = "chat" if isinstance(request.prompt, Chat) else "text_completion"
        stats = self._begin(operation, request.adapter, len(request.media))
        prepared = await super().prepare(request)
        # Record the sampling values only after validation, because OTLP cannot carry an integer wider than 64 bits.
        given = {name: value for name, value in request.sampling.items() if name in _GENAI_NAMES and value is not None}
        stats.span.note({f"gen_ai.request.{_GENAI_NAMES[name]}": value for name, value in given.items()})
        return prepared

    async def answer(self, request: Request, prepared: Prepared) -> AsyncGenerator[Delta, None]:
        stats = current_request_stats.get()
        arrivals = dict[int, float]()
        async with aclosing(super().answer(request, prepared)) as deltas:
            async for delta in deltas:
                self._record(delta, stats, arrivals)
                yield delta

    def _record(self, delta: Delta, stats: GatewayRequestStats, arrivals: dict[int, float]) -> None:
        """`arrivals` has the time of each choice's latest delta."""
        now = stats.seconds
        tokens = len(delta.token_ids)
        if stats.first_token is None:
            stats.first_token = now
            self._first_token.observe(now)
        if not arrivals:
            stats.prompt_tokens += delta.usage.prompt_tokens
            stats.cached_tokens += delta.usage.cached_tokens
        if delta.choice in arrivals:
            for _ in range(tokens):
                self._inter_token.observe((now - arrivals[delta.choice]) / tokens)
        arrivals[delta.choice] = now
        stats.generated_tokens += tokens
        stats.timings = delta.timings or stats.timings
        if delta.finish_reason:
            self._answers[delta.finish_reason].inc()
            stats.finish_reasons.append(delta.finish_reason.name.lower())
            for name, seconds in stats.phases().items():
                self._phases[name].observe(seconds)
