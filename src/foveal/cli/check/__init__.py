"""`foveal check`: run the start-up checks and the memory sizing of `foveal serve` without weights, and report."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from foveal.checkpoint import Checkpoint, hub
from foveal.checkpoint.pooling import Kind, Pooling, PoolingFlags
from foveal.checkpoint.safetensors_header import TensorEntry
from foveal.cli.check.memory import Estimate, estimate
from foveal.cli.check.shapes import shapes_from_config
from foveal.cli.errors import CommandError
from foveal.cli.terminal import escape_controls
from foveal.errors import StartupError
from foveal.families import Family
from foveal.services.renderer.renderer import Renderer
from foveal.settings import MIB, Settings


def run(settings: Settings) -> None:
    """A model with no family ends the report at once. After any other refusal, it goes on as far as it can."""
    needs_tokenizer = not settings.skip_tokenizer_init
    found = Checkpoint.find(
        settings.model,
        settings.revision,
        needs_tokenizer=needs_tokenizer,
        model_impl=settings.model_impl,
        fetch_weights=False,
        tokenizer=settings.tokenizer,
        cache_dir=settings.cache_dir,
        pooling_flags=PoolingFlags.of(settings),
    )
    family = Family.of(found)
    family.check()
    checkpoint = family.checkpoint
    _row("Model", f"{settings.model} ({checkpoint.model_type})")
    _row("Path", _path(family))
    _row("Inputs", ", ".join(["text", *(modality.word for modality in family.prompter().placeholders)]))
    if checkpoint.adapter:
        _row("Base", f"{checkpoint.adapter.base_name}, into which the adapter is merged")
    if checkpoint.pooling:
        _row("Output", _output(checkpoint.pooling))

    refusals: list[str] = []
    with _warnings() as warnings:
        if needs_tokenizer:
            with _noting(refusals):
                renderer = Renderer(checkpoint, settings)
                if checkpoint.generates:
                    _row("Chat", _chat_format(renderer))
        with _noting(refusals):
            memory = estimate(replace(checkpoint, outline=_outline(checkpoint, settings, refusals)), settings)
            _show_memory(memory)
            refusals += filter(None, [memory.refusal])
    print()
    for warning in dict.fromkeys(warnings):
        print(escape_controls(f"Warning: {warning}"))
    if refusals:
        raise CommandError(f"The server would not start. {' '.join(dict.fromkeys(refusals))}")
    print("Foveal can serve this model on this machine.")


def _path(family: Family) -> str:
    if not family.is_native:
        return "transformers' processor and vision modules on Foveal's decoder, which is slower than a family"
    parent, _, name = family.package.rpartition(".")
    return f"Foveal's own {name} family" if parent == "foveal.families" else f"the plugin {family.package}"


def _outline(checkpoint: Checkpoint, settings: Settings, refusals: list[str]) -> dict[str, TensorEntry]:
    """The tensors' shapes, from the weight files' headers. A folder with no weights is refused, but still sized."""
    if not checkpoint.has_weights and checkpoint.is_gguf:  # `find` has read the headers from the hub.
        return checkpoint.tensors
    holder = checkpoint.adapter.base_name if checkpoint.adapter else settings.model
    if not checkpoint.has_weights and not os.path.isdir(holder):
        return hub.read_headers(holder, checkpoint.weights_folder.name, checkpoint.weight_names)
    if checkpoint.adapter and not os.path.isdir(settings.model):  # The adapter's weights may not be downloaded yet.
        checkpoint = Checkpoint(checkpoint.weights_folder)
    with _noting(refusals):
        _ = checkpoint.fingerprint  # As in each service, this refuses a missing or damaged file.
        return checkpoint.tensors
    return shapes_from_config(checkpoint)


def _output(pooling: Pooling) -> str:
    if pooling.kind is Kind.SCORE:
        return "a score for a query and a document"
    if pooling.kind is Kind.TOKENS:
        return f"a vector of {pooling.width:,} for each token"
    source = "the mean of all tokens" if pooling.position == "mean" else f"the {pooling.position} token"
    return f"a vector of {pooling.dimensions or pooling.width:,}, from {source}"


def _chat_format(renderer: Renderer) -> str:
    tokens = renderer.tokens
    if not getattr(tokens.format, "template", True):
        return "no chat template, so only /v1/completions works"
    native = getattr(tokens, "tool_format", tokens.format).calls
    calls = f"tool calls in the {native.partition('-')[0]} format" if native else "no tool-call format of its own"
    return calls + ", and thinking" * tokens.format.may_think


def _show_memory(memory: Estimate) -> None:
    _row("Device", memory.device)
    _row("Context", f"{memory.context:,} tokens")
    print()
    rows = {name: size for name, size in memory.parts.items() if size}
    rows |= {"Total, with full caches": sum(rows.values()), "Free now": memory.free, "Installed": memory.total}
    print(f"{'Memory':<44}{'MiB':>10}")
    for name, size in rows.items():
        print(f"  {name:<42}{round(size / MIB):>10,}", flush=True)


def _row(name: str, text: str) -> None:
    print(escape_controls(f"{name:<9}{text}"), flush=True)


@contextmanager
def _noting(refusals: list[str]) -> Iterator[None]:
    try:
        yield
    except StartupError as refusal:
        refusals.append(str(refusal))


@contextmanager
def _warnings() -> Iterator[list[str]]:
    """Collect the warnings that the services would log as they start."""
    messages: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    log = logging.getLogger("foveal")
    log.addHandler(handler := Collector(logging.WARNING))
    try:
        yield messages
    finally:
        log.removeHandler(handler)
