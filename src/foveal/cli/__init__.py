"""The `foveal` command. Heavy modules are imported only after the arguments are parsed, so `--help` is quick."""

import argparse
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version

from foveal.cli.convert.flags import add_convert_flags
from foveal.cli.errors import CommandError
from foveal.cli.flags import add_batch_flags, add_chat_flags
from foveal.cli.terminal import escape_controls
from foveal.cli.watch.flags import add_watch_flags
from foveal.errors import StartupError
from foveal.settings import Settings, vllm_flags
from foveal.settings.declarations import LIFELINE, add_flags
from foveal.telemetry.logs import start_log

log = logging.getLogger(__name__)

_SERVICES = {
    "serve": "start all four services on this machine",
    "check": "say whether `serve` would start with these flags, and with how much memory, without fetching weights",
    "gateway": "start the gateway, which takes OpenAI-style requests",
    "renderer": "start the renderer, which applies chat templates",
    "encoder": "start the encoder, which runs towers and caches embeddings",
    "llm": "start the LLM, which decodes",
}
_CLIENTS = {
    "chat": ("ask a running server, once or in a conversation", add_chat_flags),
    "convert": ("turn PDFs, TIFFs and pictures into Markdown, HTML or JSON", add_convert_flags),
    "batch": ("answer a file of requests, or a folder of images and PDFs", add_batch_flags),
    "watch": ("ask a running server about a camera, a stream or a video, as it plays", add_watch_flags),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="foveal", description="A server for vision-language models.")
    parser.add_argument("--version", action="version", version=f"foveal {version('foveal')}")
    commands = parser.add_subparsers(dest="command", required=True)
    # No abbreviations, or a new flag could break a command line that works today.
    for name, summary in _SERVICES.items():
        epilog = "Each flag has a variable too: --max-model-len is FOVEAL_MAX_MODEL_LEN."
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        model = command.add_argument("model", metavar="MODEL", help="a Hugging Face id or a folder")
        model.required = False  # `_parse` checks for it.
        add_flags(command, "serve" if name == "check" else name)
        vllm_flags.add_ignored_flags(command)
    for name, (summary, add) in _CLIENTS.items():
        add(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    arguments = sys.argv[1:] if arguments is None else arguments
    is_service = bool(arguments) and arguments[0] in _SERVICES
    parser = _parser()
    flags, unknown = parser.parse_known_args(vllm_flags.respell(arguments) if is_service else arguments)
    if unknown:  # argparse would quote an unknown flag's value too, which may be a key or a password.
        names = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        if flags.command == "watch" and not names:  # The extra word may be a URL with a password.
            parser.error("watch takes one SOURCE and one QUESTION. Put each in quotes")
        parser.error(f"unrecognized arguments: {' '.join(names or unknown)}")
    if is_service and flags.model is None:
        # In `--served-model-name NAME MODEL`, argparse takes MODEL for a second name.
        from_flag = any(word.startswith("--served") for word in arguments)
        if not (from_flag and len(flags.served_model_name) > 1):
            parser.error("the following arguments are required: MODEL")
        flags.model = flags.served_model_name.pop()
    return flags


def parse_arguments(arguments: list[str] | None = None) -> tuple[str, Settings]:
    """Parse the command line of `serve` or of one service into the command's name and its settings."""
    flags = _parse(arguments)
    return flags.command, _settings(flags)


def _settings(flags: argparse.Namespace) -> Settings:
    given = {name: value for name, value in vars(flags).items() if value is not None}
    return Settings(**{name: given[name] for name in given.keys() - {"command", *vllm_flags.IGNORED}})


def main(arguments: list[str] | None = None) -> None:
    flags = _parse(arguments)
    try:
        if flags.command in _CLIENTS:
            _run_client(flags)
        elif flags.command == "check":
            import_module("foveal.cli.check").run(_settings(flags))
        else:
            _run_server(flags)
    except (StartupError, CommandError) as error:
        sys.exit(escape_controls(f"foveal {flags.command}: {error}"))
    except KeyboardInterrupt:
        sys.exit(130)


def _run_client(flags: argparse.Namespace) -> None:
    module = f"{flags.command}.command" if flags.command in ("convert", "watch") else flags.command
    try:
        import_module(f"foveal.cli.{module}").run(flags)
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        raise CommandError(f"{error.filename}: {error.strerror}." if error.filename else str(error)) from None


def _run_server(flags: argparse.Namespace) -> None:
    command = flags.command
    settings = _settings(flags)
    start_log(command, settings.log_level)
    for name, ignored in vllm_flags.IGNORED.items():
        if getattr(flags, name) is not None:
            log.info("%s has no effect: %s", vllm_flags.as_flag(name), ignored.reason)
    if command == "serve":
        from foveal.launcher.serve import launch

        _when_orphaned(lambda: os.kill(os.getpid(), signal.SIGTERM))
        launch(settings)
    else:
        _when_orphaned(lambda: os._exit(1))
        import_module("foveal.cli.service").run(command, settings)


def _when_orphaned(leave: Callable[[], None]) -> None:
    """Call `leave` when stdin closes, so that this process ends even if its parent is killed with SIGKILL."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        leave()

    if os.environ.get(LIFELINE):
        threading.Thread(target=watch, daemon=True).start()
