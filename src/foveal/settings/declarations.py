"""Every setting, declared once. Its flag, its FOVEAL_* variable and its help come from here."""

import argparse
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from foveal.settings import pooling_values, values

HTTP_PORT = 8000
GRPC_PORTS = {"gateway": 50050, "renderer": 50051, "encoder": 50052, "llm": 50053}
MIB = 2**20
# The launcher sets these four variables for its children.
LIFELINE = "FOVEAL_EXIT_WITH_STDIN"  # Exit when stdin closes. The launcher holds its other end.
SIBLINGS = "FOVEAL_SIBLING_METRICS"  # JSON with the other services' roles and metrics addresses.
HEARTBEAT = "FOVEAL_HEARTBEAT_FD"  # A pipe. The launcher restarts a child that stops writing to it.
LISTENER = "FOVEAL_LISTENER_FD"  # The HTTP socket. The launcher keeps it open, so clients wait out a restart.


def setting(default: Any, users: str, help: str, parse: Callable[[str], Any] = str) -> Any:
    """Declare a field of `Settings`. `users` lists the commands that take its flag, with spaces between."""
    return field(default_factory=lambda: default, metadata={"users": users.split(), "help": help, "type": parse})


_count = values.within(int, 1)
_size = values.within(int, 0)
_port = values.within(int, 0, 65535)
_seconds = values.within(float, 0, 86_400)
_ALL = "serve gateway renderer encoder llm"
_TEXT = "serve gateway renderer"
_MODELS = "serve encoder llm"
_MEDIA = "serve gateway encoder"


@dataclass(frozen=True)
class Settings:
    """The settings of one process. A field `max_model_len` is the flag --max-model-len and FOVEAL_MAX_MODEL_LEN."""

    model: str
    revision: str | None = setting(None, _ALL, "a branch, tag or commit of MODEL on the hub (default: main)")
    tokenizer: str | None = setting(
        None, _ALL, "for a GGUF model, the hub id or folder of its base model, which supplies the config and tokenizer"
    )
    model_impl: str = setting(
        "auto",
        _ALL,
        "foveal (or vllm) for Foveal's own model families only, transformers for that library's processor and vision "
        "modules, or auto to use those where there is no family",
        values.one_of("auto", "foveal", "vllm", "transformers"),
    )
    runner: str = setting(
        "auto",
        _ALL,
        "generate for chat, pooling for embeddings or scores, or auto to choose by the model's files",
        values.one_of("auto", "generate", "pooling"),
    )
    convert: str = setting(
        "auto",
        _ALL,
        "embed or classify, to get vectors or scores from a model whose files do not ask for them",
        values.one_of("auto", "none", "embed", "classify"),
    )
    task: str = setting(
        "auto",
        _ALL,
        "vLLM's older form of --runner and --convert: generate, embed, score or classify",
        values.one_of("auto", "generate", "embed", "embedding", "score", "classify"),
    )
    pooler_config: dict[str, Any] = setting(
        {}, _ALL, """how to pool, as in '{"pooling_type": "MEAN"}'""", pooling_values.pooler_config
    )
    hf_overrides: dict[str, Any] = setting(
        {},
        _ALL,
        """config.json's keys for pooling, as in '{"classifier_from_token": ["no", "yes"]}'""",
        pooling_values.hf_overrides,
    )
    served_model_name: list[str] = setting(
        [],
        _ALL,
        "the model's names in the API, the first of which is used in responses (default: MODEL)",
        values.strings,
    )
    host: str = setting("127.0.0.1", _ALL, "the address to listen on")
    port: int | None = setting(
        None, _ALL, "the port to listen on (default: 8000 for HTTP, 50051 renderer, 50052 encoder, 50053 llm)", _port
    )
    grpc_port: int | None = setting(
        None, "serve gateway", "the gateway's gRPC port (default: 50050, or any free one under serve)", _port
    )
    metrics_port: int | None = setting(
        None, "renderer encoder llm", "a port for Prometheus to read /metrics on (default: none)", _port
    )
    health_port: int | None = setting(
        None, "gateway renderer encoder llm", "a port for gRPC health checks only, without TLS (default: none)", _port
    )
    log_level: str = setting(
        "info", _ALL, "debug, info, warning or error", values.one_of("debug", "info", "warning", "error")
    )

    encoders: int | None = setting(
        None, "serve", "encoder replicas to start, each on its own GPU if there are enough", _count
    )
    llms: int | None = setting(None, "serve", "LLM replicas to start, each on its own GPU if there are enough", _count)
    renderer: str = setting("127.0.0.1:50051", "gateway", "the renderers' addresses or DNS names", values.addresses)
    llm: str = setting("127.0.0.1:50053", "gateway", "the LLMs' addresses or DNS names", values.addresses)
    encoder: str = setting("127.0.0.1:50052", "gateway llm", "the encoders' addresses or DNS names", values.addresses)
    silence_timeout: float = setting(
        5.0, "serve gateway llm", "seconds after which a silent replica counts as lost", values.within(float, 1, 86_400)
    )
    stall_timeout: float = setting(
        300.0, _MODELS, "seconds of work without progress after which an encoder or LLM exits, or 0 for never", _seconds
    )
    replica_wait: float = setting(
        120.0, "serve gateway llm", "seconds that requests wait once a role has no replica", _seconds
    )
    shutdown_delay: float = setting(
        0.0, "serve gateway", "seconds after SIGTERM in which the gateway is not ready, but takes requests", _seconds
    )
    shutdown_timeout: float = setting(30.0, _ALL, "seconds that requests get to finish after SIGTERM", _seconds)

    ssl_certfile: str | None = setting(None, "serve gateway", "a PEM certificate, for TLS on HTTP and gRPC")
    ssl_keyfile: str | None = setting(
        None, "serve gateway", "the certificate's private key, unless that is in the same file"
    )
    peer_tls: str | None = setting(
        None, _ALL, "a folder with tls.crt, tls.key and ca.crt, for mutual TLS between services", values.folder
    )

    tokenizer_mode: str = setting(
        "auto",
        _TEXT,
        "hf, mistral, or auto to choose by the model's tokenizer files",
        values.one_of("auto", "hf", "mistral"),
    )
    skip_tokenizer_init: bool = setting(False, _TEXT, "accept and return token ids only, with no text", values.switch)
    chat_template: str | None = setting(
        None, _TEXT, "a Jinja template, or its file, in place of the model's", values.template
    )
    tool_call_parser: str | None = setting(
        None,
        _TEXT,
        "the model's tool call format: hermes, mistral, llama3_json, qwen3_xml (or qwen3_coder), gemma4 or glm45 "
        "(or glm47) (default: what its chat format shows)",
        values.one_of("hermes", "mistral", "llama3_json", "qwen3_xml", "qwen3_coder", "gemma4", "glm45", "glm47"),
    )
    enable_auto_tool_choice: bool = setting(
        False, "serve gateway", "always on; accepted for compatibility with vLLM", values.switch
    )
    mm_processor_kwargs: dict[str, Any] = setting(
        {}, "serve renderer encoder llm", "defaults for the family's options, as a JSON object", values.json_object
    )
    enable_mm_embeds: bool = setting(
        False, "serve gateway", "let clients send embeddings in place of media", values.switch
    )
    uuid_cache_mb: int = setting(256, "serve gateway", "MiB of media kept under clients' uuids", _size)

    api_key: tuple[str, ...] = setting(
        (), "serve gateway", "comma-separated API keys; a request must have one of them", values.words
    )
    allowed_origins: tuple[str, ...] = setting(
        (), "serve gateway", "origins whose web pages may call the API (CORS), with commas between", values.origins
    )
    share_across_tenants: bool = setting(
        False, "serve gateway", "let requests with different keys share caches and uuids", values.switch
    )
    max_concurrent_requests: int = setting(
        512, "serve gateway", "requests in progress or queued, past which more get a 429", _count
    )
    max_buffered_mb: int = setting(1024, "serve gateway", "MiB of bodies and fetched media over all requests", _count)
    max_reply_mb: int = setting(512, "serve gateway", "MiB over all replies that are buffered until they end", _count)
    max_sessions: int = setting(32, "serve gateway", "open live sessions, past which more get a 429", _count)
    max_session_mb: int = setting(64, "serve gateway", "MiB of images and text that a live session holds", _count)
    client_timeout: float = setting(
        60.0, "serve gateway", "seconds that a client may stop sending or reading", values.within(float, 1, 86_400)
    )
    request_timeout: float = setting(
        3600.0, "serve gateway", "seconds that a request may take", values.within(float, 0.001)
    )
    max_request_mb: int = setting(128, "serve gateway", "MiB in a request's body", values.within(int, 1, 1024))
    max_fetch_mb: int | None = setting(
        None,
        "serve gateway",
        "MiB of media fetched for one request (default: --max-request-mb)",
        values.within(int, 1, 1024),
    )
    max_json_depth: int = setting(
        200, "serve gateway", "levels of nesting in a request's JSON", values.within(int, 16, 200)
    )
    max_schema_chars: int = setting(MIB, "serve gateway", "characters in a schema or a grammar", _count)
    max_choices: int = setting(
        256, "serve gateway", "choices in a request: n times the number of prompts", values.within(int, 1, 4096)
    )
    max_image_pixels: int = setting(120_000_000, _MEDIA, "pixels in an image or a frame", _count)
    max_video_frames: int = setting(250_000, _MEDIA, "frames in a video, before sampling", _count)
    max_decoded_pixels: int = setting(10**11, "serve encoder", "pixels decoded to reach the sampled frames", _count)
    max_audio_samples: int = setting(2**27, _MEDIA, "samples in a sound", _count)
    max_media_seconds: int = setting(10**7, _MEDIA, "seconds in a video or a sound", values.within(int, 1, 10**9))
    max_pdf_pages: int = setting(256, _MEDIA, "pages in a PDF, each of which also counts as an image", _count)
    pdf_page_pixels: int = setting(
        2048, "serve gateway", "pixels along the longer side of a PDF's page", values.within(int, 64, 8192)
    )
    pdf_timeout: float = setting(
        20.0, "serve encoder", "seconds to open a PDF, or to read or draw one page", values.within(float, 0.001, 86_400)
    )
    limit_mm_per_prompt: dict[str, int] = setting(
        {},
        "serve gateway encoder llm",
        """items in a prompt, as in '{"image": 8}' (default: 256 of each)""",
        values.counts,
    )
    fetch_timeout: float = setting(20.0, "serve gateway", "seconds to fetch a media URL", values.within(float, 0.001))
    allowed_media_domains: tuple[str, ...] = setting(
        (),
        "serve gateway",
        "comma-separated hosts that media URLs may name even though their addresses are not public",
        values.names,
    )
    allowed_local_media_path: str | None = setting(
        None, "serve gateway", "a folder in which file:// URLs may name media", values.folder
    )

    device: str = setting("auto", _MODELS, "cpu, cuda or cuda:N")
    dtype: str = setting("auto", _MODELS, "float32, bfloat16, float16, or auto for the fastest", values.dtype)
    kernels: str = setting("auto", _MODELS, "the kernel back end, such as reference, triton, avx2 or avx512")
    quantization: str | None = setting(
        None,
        _MODELS,
        "int4, int8 or fp8, to quantize weights as they load; a checkpoint that is quantized needs no flag",
        values.quantization,
    )
    kv_cache_dtype: str = setting(
        "auto",
        "serve llm",
        "int8 (vLLM's fp8 means the same) to keep keys and values in 8 bits, or auto for --dtype",
        values.kv_cache_dtype,
    )
    cache_dir: str | None = setting(
        None, _ALL, "where quantized weights and start-up results are kept (default: ~/.cache/foveal)"
    )
    gpu_memory_utilization: float = setting(0.9, _MODELS, "the share of a GPU to use", values.within(float, 0.01, 1))
    tensor_parallel_size: int = setting(
        1, _MODELS, "processes among which to split the decoder, each with a GPU of its own", values.within(int, 1, 64)
    )
    enforce_eager: bool = setting(False, "serve llm", "capture no CUDA graphs", values.switch)
    share_cores: str | None = setting(
        None, "encoder llm", "a folder through which the encoders and LLMs on one machine divide its cores"
    )
    share_device: dict[str, int] = setting(
        {},
        "encoder llm",
        """the replicas that divide this device's memory, as in '{"encoder": 2, "llm": 1}'""",
        values.replica_counts,
    )

    redis: str | None = setting(None, "serve encoder", "a Redis URL, for a cache that encoders share")
    redis_timeout: float = setting(
        0.06, "serve encoder", "seconds that a request waits for Redis to respond", values.within(float, 0.001)
    )
    encoder_cache_mb: int = setting(256, "serve encoder", "MiB of embeddings cached in memory", _size)
    pdf_cache_mb: int = setting(256, "serve encoder", "MiB of PDFs kept in memory, to draw their pages from", _size)
    encoder_batch_tokens: int | None = setting(
        None, _MODELS, "embedding tokens in one encoder batch (default: 32 per thread, 4096 on CUDA)", _count
    )

    max_model_len: int | None = setting(
        None, _MODELS, "tokens in a prompt and its answer (default: the model's, or what fits)", values.context_length
    )
    lora_modules: dict[str, str] = setting(
        {}, "serve llm", "PEFT adapters, which requests pick by name", values.adapters
    )
    speculative: str | None = setting(
        None, "serve llm", "ngram, for speculative decoding with drafts looked up in the prompt", values.one_of("ngram")
    )
    stream_interval_ms: int | None = setting(
        None,
        "serve llm",
        "milliseconds over which a stream's tokens are grouped, or 0 for none (default: 50 to 100 on a CPU)",
        values.within(int, 0, 10_000),
    )
    max_num_seqs: int = setting(256, "serve llm", "sequences that run at once", _count)
    max_num_batched_tokens: int | None = setting(
        None, "serve llm", "tokens in a step (default: 512 on a CPU, 2048 on a GPU, 8192 from 70 GiB)", _count
    )
    state_cache_mb: int | None = setting(
        None,
        "serve llm",
        "MiB of recurrent state and its prefix-cache snapshots, for models such as Qwen3.5 "
        "(default: up to 2048 on a CPU, and up to half of the cache's memory on CUDA)",
        _count,
    )
    kv_cache_mb: int | None = setting(
        None,
        "serve llm",
        "MiB of KV cache (default: 512 or one whole context on a CPU, most free memory on CUDA)",
        _count,
    )

    one_process: bool = False  # Not a flag: `foveal.LLM` sets it.

    @property
    def names(self) -> list[str]:
        """The names by which a request may ask for the model."""
        return list(dict.fromkeys(self.served_model_name)) or [self.model]

    @property
    def name(self) -> str:
        return self.names[0]

    def limit(self, modality: str) -> int:
        """The most items of this modality that one prompt may have."""
        return self.limit_mm_per_prompt.get(modality, 256)


def variable(name: str) -> str:
    """The environment variable of a setting."""
    return f"FOVEAL_{name.upper()}"


def add_flags(parser: argparse.ArgumentParser, command: str) -> None:
    """Add a command's flags. An absent flag falls back to its variable, then to None, which selects the default."""
    defaults = Settings("")
    for item in fields(Settings):
        flag = dict(item.metadata)
        if command in flag.pop("users", ()):
            if default := getattr(defaults, item.name):
                flag["help"] += f" (default: {default})"
            name = f"--{item.name.replace('_', '-')}"
            given = os.environ.get(variable(item.name)) or None
            if flag["type"] is values.switch:
                # A switch takes no value, but its variable has one to parse.
                parser.add_argument(name, action="store_true", default=given, help=flag["help"]).type = values.switch
            elif flag["type"] is values.words:
                parser.add_argument(name, action=values.Join, nargs="+", metavar="KEY", default=given, **flag)
            elif flag["type"] is values.strings:
                parser.add_argument(name, action=values.Flatten, nargs="+", metavar="NAME", default=given, **flag)
            elif flag["type"] is values.adapters:
                parser.add_argument(name, action=values.Merge, nargs="+", metavar="NAME=PATH", default=given, **flag)
            else:
                parser.add_argument(name, default=given, **flag)


def as_variables(settings: Settings) -> dict[str, str]:
    """The environment that passes these settings to a child process. Flags would show passwords in `ps`."""
    written: dict[type, Callable[[Any], str]] = {
        dict: json.dumps,
        list: json.dumps,
        tuple: ",".join,
        type(None): lambda _: "",
    }
    return {variable(name): written.get(type(value), str)(value) for name, value in vars(settings).items()}
