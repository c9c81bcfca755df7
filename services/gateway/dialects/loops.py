"""vLLM's fields against answers that loop, which every wire format and `foveal.LLM` take."""

from typing import Annotated, Any, Self

from pydantic import Field, StrictInt, model_validator

from foveal.records import MAX_REPETITION_TOKENS, NgramBan, RepetitionDetection
from foveal.services.gateway.dialects import TokenId
from foveal.services.gateway.dialects.objects import Object

_Size = Annotated[int, Field(ge=1, le=MAX_REPETITION_TOKENS, strict=True)]


class _Closed(Object):
    """An object whose every field changes the answer, so that an unknown one is refused."""

    @model_validator(mode="after")
    def _all_are_known(self) -> Self:
        if unknown := next(iter(self.model_extra or {}), None):
            raise ValueError(f"{unknown[:100]!r} is not supported. The keys are {', '.join(type(self).model_fields)}.")
        return self


class RepetitionOptions(_Closed):
    max_pattern_size: StrictInt = 0
    min_pattern_size: StrictInt = 0
    min_count: StrictInt = 0

    def detection(self) -> RepetitionDetection:
        return RepetitionDetection(self.max_pattern_size, self.min_pattern_size, self.min_count)


class ExtraArgs(_Closed):
    """`vllm_xargs`, which vLLM passes to custom logits processors. Foveal takes those of DeepSeek-OCR's n-gram ban."""

    ngram_size: _Size | None = None
    window_size: _Size = 100
    whitelist_token_ids: Annotated[list[TokenId], Field(max_length=MAX_REPETITION_TOKENS, fail_fast=True)] = []

    @model_validator(mode="after")
    def _has_a_size(self) -> Self:
        if self.model_fields_set and not self.ngram_size:
            raise ValueError("window_size and whitelist_token_ids need ngram_size.")
        return self

    def ban(self) -> NgramBan | None:
        return NgramBan(self.ngram_size, self.window_size, (*self.whitelist_token_ids,)) if self.ngram_size else None


class LoopControls(Object):
    repetition_detection: RepetitionOptions | None = None
    vllm_xargs: ExtraArgs | None = None

    def loop_sampling(self) -> dict[str, Any]:
        """The fields of `Sampling` that these set."""
        fields = {
            "repetition_detection": self.repetition_detection and self.repetition_detection.detection(),
            "ngram_ban": self.vllm_xargs and self.vllm_xargs.ban(),
        }
        return {name: value for name, value in fields.items() if value}
