"""`foveal.LLM`, the interface for offline inference."""

import itertools
import os
import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from PIL import Image
from tqdm.auto import tqdm

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.pooling import Kind, PoolingFlags
from foveal.errors import InvalidRequest
from foveal.offline.adapters import LoRARequest, resolve_adapter
from foveal.offline.arguments import to_settings
from foveal.offline.batch import run_batch
from foveal.offline.items import MediaConverter
from foveal.offline.outputs import RequestOutput
from foveal.offline.pooling_batch import Row, run_rows
from foveal.offline.pooling_inputs import InputReader, as_in_vllm, as_list
from foveal.offline.pooling_outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from foveal.offline.pooling_params import PoolingParams, to_options
from foveal.offline.prompts import from_conversation, from_prompt
from foveal.offline.runtime import Runtime
from foveal.offline.sampling import SamplingParams, prediction_text, sampling_fields, stop_strings
from foveal.services.gateway.model_kinds import check_task
from foveal.services.gateway.pooling import Pooler
from foveal.services.gateway.pooling_request import Pooled, Results, Score
from foveal.services.gateway.request import Request

PromptType = str | Mapping[str, Any]
SearchInputs = PromptType | Image.Image | Sequence[PromptType | Image.Image]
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
            pooling_flags=PoolingFlags.of(settings),
        )
        self._pooling = checkpoint.pooling
        self._request_ids = map(str, itertools.count())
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

    def embed(
        self,
        prompts: SearchInputs,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: Adapters = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        role: Literal["query", "document"] | None = None,
        instruction: str | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """One vector for each input. `role` picks the model's prompt, and `instruction` describes the task in it."""
        check_task(self._pooling, "embed")
        results = self._pool(prompts, pooling_params, lora_request, tokenization_kwargs, role, instruction, use_tqdm)
        return [
            EmbeddingRequestOutput(next(self._request_ids), EmbeddingOutput(each.values[0].tolist()), *_tokens(each))
            for each in results
        ]

    def encode(
        self,
        prompts: SearchInputs,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: Adapters = None,
        pooling_task: Literal["embed", "token_embed"] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        role: Literal["query", "document"] | None = None,
        instruction: str | None = None,
    ) -> list[PoolingRequestOutput]:
        """As `embed`, as tensors. The task "token_embed", a late-interaction model's own, has a row for each token."""
        if pooling_task not in (None, "embed", "token_embed"):
            raise InvalidRequest(f"pooling_task is 'embed' or 'token_embed', not {pooling_task!r}.", "pooling_task")
        check_task(self._pooling, "embed" if pooling_task == "embed" else "pool")
        assert self._pooling
        every_token = pooling_task == "token_embed" or self._pooling.kind is Kind.TOKENS
        results = self._pool(
            prompts, pooling_params, lora_request, tokenization_kwargs, role, instruction, use_tqdm, every_token
        )
        outputs = []
        while results:  # Each result is freed once it is copied, since all of them together may be large.
            each = results.pop(0)
            data = torch.tensor(each.values if every_token else each.values[0])
            outputs.append(PoolingRequestOutput(next(self._request_ids), PoolingOutput(data), *_tokens(each)))
        return outputs

    def score(
        self,
        data_1: SearchInputs,
        data_2: SearchInputs,
        /,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | None = None,
        lora_request: Adapters = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        instruction: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score the queries in `data_1` against the documents in `data_2`: one with each, or else pair by pair."""
        check_task(self._pooling, "score")
        if chat_template not in (None, self._settings.chat_template):
            message = "score uses the model's own prompt. Leave chat_template out, or give it to the constructor."
            raise InvalidRequest(message, "chat_template")
        sides = as_list(data_1), as_list(data_2)
        queries, documents = map(len, sides)
        if not queries or not documents or (queries != documents and 1 not in (queries, documents)):
            message = f"There are {queries} queries and {documents} documents. Give one of either, or as many of each."
            raise InvalidRequest(message, "data_2")
        count = max(queries, documents)
        shared = to_options(pooling_params, tokenization_kwargs, instruction)
        reader = InputReader(self._converter, self._runtime)
        pairs = reader.read_pairs(*sides, [replace(shared, adapter=x) for x in self._adapters(lora_request, count)])

        async def work(pooler: Pooler, rows: list[Row]) -> Results[Score]:
            return await pooler.score([query for query, _ in rows][:queries], [each for _, each in rows][:documents])

        with _progress(use_tqdm, count) as progress:
            scores = run_rows(self._runtime, pairs, work, self._settings, progress)
        return [ScoringRequestOutput(next(self._request_ids), ScoringOutput(x.score), *_tokens(x)) for x in scores]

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
        requests = map(self._with_sampling, bare, sampling, self._adapters(lora, count))
        with _progress(use_tqdm, count) as progress:
            return run_batch(self._runtime, requests, self._settings, progress)

    def _pool(
        self,
        prompts: Any,
        params: Any,
        lora: Any,
        tokenization: Any,
        role: Literal["query", "document"] | None,
        instruction: Any,
        use_tqdm: Any,
        every_token: bool = False,
    ) -> list[Pooled]:
        if role not in (None, "query", "document"):
            raise InvalidRequest(f"role is 'query' or 'document', not {role!r}.", "role")
        batch = as_list(prompts)
        if role is None and instruction is None:
            batch = [as_in_vllm(given) for given in batch]
        each_params = _one_per_prompt(params, len(batch), "pooling_params")
        options = [
            replace(to_options(each, tokenization, instruction, every_token), adapter=adapter)
            for each, adapter in zip(each_params, self._adapters(lora, len(batch)), strict=True)
        ]
        inputs = InputReader(self._converter, self._runtime).read_inputs(batch, options)

        async def work(pooler: Pooler, rows: list[Row]) -> Results[Pooled]:
            return await pooler.embed([given for (given,) in rows], role or "input")

        with _progress(use_tqdm, len(batch)) as progress:
            return run_rows(self._runtime, inputs, work, self._settings, progress)

    def _adapters(self, lora: Any, count: int) -> list[str]:
        requests = _one_per_prompt(lora, count, "lora_request")
        return [resolve_adapter(each, self._settings, self._runtime) for each in requests]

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


@contextmanager
def _progress(use_tqdm: Any, count: int) -> Iterator[Callable[[int], object]]:
    """Yield the function that advances the progress bar, if there is one."""
    if not callable(use_tqdm) and not use_tqdm:
        yield lambda _: None
        return
    make_bar = use_tqdm if callable(use_tqdm) else tqdm
    with closing(make_bar(total=count, desc="Processed prompts", dynamic_ncols=True)) as bar:
        yield bar.update


def _tokens(result: Pooled | Score) -> tuple[list[int], int]:
    return list(result.token_ids), result.cached_tokens


def _one_per_prompt(given: Any, count: int, param: str = "sampling_params") -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise InvalidRequest(f"There are {count} prompts, but {param} is a list of {len(given)}.", param)
    return given
