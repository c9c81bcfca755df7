"""Accepts vLLM's flags and spellings, so that the command on a model card works as it is written."""

import argparse
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from foveal.settings import values


@dataclass(frozen=True, slots=True)
class IgnoredFlag:
    """One of vLLM's flags that Foveal accepts and has no use for."""

    reason: str
    takes_value: bool = False
    # If not empty, any other value is refused, because it asks for something that Foveal does not do.
    choices: tuple[str, ...] = ()


def _switches(reason: str, *names: str) -> dict[str, IgnoredFlag]:
    return dict.fromkeys(names, IgnoredFlag(reason))


def _options(reason: str, *names: str, choices: tuple[str, ...] = ()) -> dict[str, IgnoredFlag]:
    return dict.fromkeys(names, IgnoredFlag(reason, True, choices))


_INTERNAL = "it tunes a part of vLLM that Foveal does not have"
_LOGGING = "--log-level decides what is logged"
_ADAPTERS = "--lora-modules is all that adapters need"
_THINKING = "the reasoning format is found from the chat template"
_LAYOUT = "the checkpoint's files show its layout"
_ENCODER_CACHE = "--encoder-cache-mb sizes the cache of embeddings"
_NGRAM_BAN = "vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor"

IGNORED: dict[str, IgnoredFlag] = {
    **_switches("no code from a checkpoint is run", "trust_remote_code"),
    **_switches("the prefix cache is always on", "enable_prefix_caching", "no_enable_prefix_caching"),
    **_switches("prefill is always chunked", "enable_chunked_prefill", "no_enable_chunked_prefill"),
    **_switches("it is always on", "enable_prompt_tokens_details", "enable_request_id_headers"),
    **_switches(_ADAPTERS, "enable_lora"),
    **_options(_ADAPTERS, "max_loras", "max_cpu_loras", "max_lora_rank"),
    **_switches(_THINKING, "enable_reasoning"),
    **_options(_THINKING, "reasoning_parser", choices=("qwen3", "deepseek_r1", "gemma4", "glm45", "mistral")),
    **_switches(_ENCODER_CACHE, "disable_mm_preprocessor_cache"),
    **_options(_ENCODER_CACHE, "mm_processor_cache_gb", "mm_processor_cache_type"),
    **_switches(_LOGGING, "disable_log_stats", "disable_log_requests", "enable_log_requests"),
    **_switches(_LOGGING, "no_enable_log_requests", "disable_uvicorn_access_log"),
    **_options(_LOGGING, "uvicorn_log_level", "max_log_len"),
    **_switches(_INTERNAL, "async_scheduling", "no_async_scheduling", "skip_mm_profiling"),
    **_switches(_INTERNAL, "disable_custom_all_reduce", "disable_frontend_multiprocessing"),
    **_switches(_INTERNAL, "disable_cascade_attn", "use_v2_block_manager"),
    **_switches("that is the default", "no_enforce_eager"),
    **_options(_INTERNAL, "swap_space", "block_size", "compilation_config", "max_seq_len_to_capture"),
    **_options(_INTERNAL, "attention_backend", "guided_decoding_backend", "mm_encoder_tp_mode", "api_server_count"),
    **_options(_INTERNAL, "distributed_executor_backend", choices=("mp", "uni")),
    **_options("the n-gram ban is built in, and vllm_xargs turns it on", "logits_processors", choices=(_NGRAM_BAN,)),
    **_options("a request's own seed makes its answer repeat", "seed"),
    **_options("the family decides how its template reads a message", "chat_template_content_format"),
    **_options(_LAYOUT, "config_format", choices=("auto", "hf", "mistral")),
    **_options(_LAYOUT, "load_format", choices=("auto", "safetensors", "mistral", "gguf")),
    **_options("that is the default", "pipeline_parallel_size", "data_parallel_size", choices=("1",)),
    **_options("that is the default", "generation_config", choices=("auto",)),
    **_options("that is the default", "cpu_offload_gb", choices=("0",)),
}
_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
}


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_ignored_flags(parser: argparse.ArgumentParser) -> None:
    for name, flag in IGNORED.items():
        if flag.takes_value:
            parse = values.one_of(*flag.choices) if flag.choices else str
            parser.add_argument(as_flag(name), type=parse, help=argparse.SUPPRESS)
        else:
            parser.add_argument(as_flag(name), action="store_true", default=None, help=argparse.SUPPRESS)


def respell(arguments: Sequence[str]) -> list[str]:
    """Rewrite vLLM's spellings in the arguments of a command, whose name comes first.

    They are `--model MODEL`, `--max_model_len`, `-tp`, and `--limit-mm-per-prompt.video 0`, which sets one key of a
    JSON object.
    """
    respelled: list[str] = []
    objects: dict[str, dict[str, object]] = {}
    words = iter(arguments)
    for word in words:
        name, equals, value = word.partition("=")
        if name == "--model":  # It goes first, where no flag that takes several values can claim it.
            respelled[1:1] = [value] if equals else islice(words, 1)
        elif name in _SHORT:
            respelled.append(_SHORT[name] + equals + value)
        elif match := re.fullmatch(r"--([\w-]+)(?:\.(\w+))?", name):
            flag, key = as_flag(match[1]), match[2]
            if key:
                objects.setdefault(flag, {})[key] = _json_value(value if equals else next(words, ""))
            else:
                respelled.append(flag + equals + value)
        else:
            respelled.append(word)
    return respelled + [f"{flag}={json.dumps(given)}" for flag, given in objects.items()]


def _json_value(text: str) -> object:
    with suppress(ValueError):
        return json.loads(text)
    return text
