"""`foveal.LLM`, the interface for offline inference."""

import os
import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from tqdm.auto import tqdm

from foveal.checkpoint import Checkpoint
from foveal.errors import InvalidRequest
from foveal.offline.adapters import LoRARequest, resolve_adapter
from foveal.offline.arguments import to_settings
from foveal.offline.batch import run_batch
from foveal.offline.items import MediaConverter
from foveal.offline.outputs import RequestOutput
from foveal.offline.prompts import from_conversation, from_prompt
from foveal.offline.runtime import Runtime
from foveal.offline.sampling import SamplingParams, prediction_text, sampling_fields, stop_strings
from foveal.services.gateway.request import Request

PromptType = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Adapters = LoRARequest | str | Sequence[LoRARequest | str | None] | None


class LLM:
    """A model that runs in this process. docs/offline.md describes its arguments and inputs."""

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = 0, **arguments: Any) -> None:
        """`arguments` are the settings of `foveal serve`, such as `dtype`, `max_model_len` and `lora_modules`."""
        self._settings = settings = to_settings(os.fspath(model), arguments)
        checkpoint = Checkpoint.find(
            settings.model,
            settings.revision,
            needs_tokenizer=not settings.skip_tokenizer_init,
            model_impl=settings.model_impl,
            tokenizer=settings.tokenizer,
            cache_dir=settings.cache_dir,
        )
        self._folder = checkpoint.folder
        self._seeds = random.Random(seed)
        self._tokenizer: Any = None
        self._runtime = Runtime()
        weakref.finalize(self, self._runtime.stop)
        try:
            self._runtime.start(checkpoint, settings)
        except BaseException:
            self._runtime.stop()
            raise
        tower = self._runtime.services().encoder.tower
        self._converter = MediaConverter(tower.embedding_shape if tower else None, settings.max_image_pixels)

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Complete a prompt, or a list of them in batches. The results are in the prompts' order."""
        batch = list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping) else [prompts]
        requests = (from_prompt(prompt, self._converter) for prompt in batch)
        return self._run(requests, len(batch), sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: Adapters = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer a list of OpenAI-style messages, or a list of such lists."""
        is_batch = isinstance(messages, list | tuple) and all(isinstance(item, list | tuple) for item in messages)
        batch: Sequence[Any] = messages if is_batch else [messages]
        fields = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        requests = (from_conversation(conversation, fields, self._converter, self._runtime) for conversation in batch)
        return self._run(requests, len(batch), sampling_params, lora_request, use_tqdm)

    def get_tokenizer(self) -> Any:
        """Return the model's tokenizer.

        It is a separate copy from the renderer's, because padding or truncating with a tokenizer changes its state.
        """
        if self._settings.skip_tokenizer_init:
            raise InvalidRequest("This LLM has no tokenizer, because of skip_tokenizer_init.")
        if self._tokenizer is None and Checkpoint(self._folder, self._settings.tokenizer_mode).uses_mistral_tokenizer:
            from transformers import MistralCommonBackend

            self._tokenizer = MistralCommonBackend.from_pretrained(self._folder)
        elif self._tokenizer is None:
            self._tokenizer = Checkpoint(self._folder).tokenizer
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """The parameters for a call that gives none: generation_config.json, over the defaults of SamplingParams."""
        return SamplingParams(**self._runtime.services().pipeline.defaults)

    def close(self) -> None:
        """Stop the threads and free the weights now. Dropping the last reference does the same in the background."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, bare: Iterator[Request], count: int, sampling: Any, lora: Any, use_tqdm: Any) -> list[RequestOutput]:
        sampling = _one_per_prompt(self.get_default_sampling_params() if sampling is None else sampling, count)
        if not all(isinstance(params, SamplingParams) for params in sampling):
            raise InvalidRequest("sampling_params must be a SamplingParams, or a list of them.", "sampling_params")
        adapters = [
            resolve_adapter(each, self._settings, self._runtime)
            for each in _one_per_prompt(lora, count, "lora_request")
        ]
        requests = map(self._with_sampling, bare, sampling, adapters)
        make_bar = use_tqdm if callable(use_tqdm) else tqdm if use_tqdm else None
        bar = make_bar(total=count, desc="Processed prompts", dynamic_ncols=True) if make_bar else None
        try:
            return run_batch(self._runtime, requests, self._settings, (lambda _: None) if bar is None else bar.update)
        finally:
            if bar is not None:
                bar.close()

    def _with_sampling(self, request: Request, params: SamplingParams, adapter: str) -> Request:
        return replace(
            request,
            sampling={"seed": self._seeds.getrandbits(63), **sampling_fields(params)},
            stop=stop_strings(params),
            ignore_eos=params.ignore_eos,
            skip_special_tokens=params.skip_special_tokens,
            adapter=adapter,
            grammar_field="structured_outputs",
            prediction=prediction_text(params),
            keeps_stop=params.include_stop_str_in_output,
        )


def _one_per_prompt(given: Any, count: int, param: str = "sampling_params") -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise InvalidRequest(f"There are {count} prompts, but {param} is a list of {len(given)}.", param)
    return given
