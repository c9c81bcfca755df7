"""The flags of `chat` and `batch`. They are apart from the commands so that `--help` imports none of them."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from foveal.settings import values
from foveal.settings.declarations import HTTP_PORT, variable

_URL = f"http://127.0.0.1:{HTTP_PORT}/v1"
_CONSTRAINTS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


def add_chat_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("question", nargs="?", help="answer this and exit (default: read a question from each line)")
    parser.add_argument(
        "-i", "--input", nargs="+", action="append", default=[], metavar="FILE", help="images, videos, sounds or PDFs"
    )
    _add_request_flags(parser, parser)


def add_batch_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="INPUT", help="an OpenAI batch file, or a folder of media and PDFs")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="the JSONL file to write, or to resume"
    )
    parser.add_argument("--prompt", type=non_empty, help="what to ask of each file or page in a folder")
    parser.add_argument("--schema", type=_schema, help="a JSON Schema, or its file, that a folder's answers follow")
    parser.add_argument(
        "--table", type=_table, metavar="FILE", help="also write a .csv or .xlsx file, with a row for each item"
    )
    parser.add_argument(
        "--redo",
        action="store_true",
        help="run the items that failed, were cut short or do not fit the schema again, with this command's flags",
    )
    add_sender_flags(parser, concurrency=256)
    server = parser.add_mutually_exclusive_group()
    server.add_argument(
        "--model",
        type=non_empty,
        help="start a server with this model just for the batch, configured by the FOVEAL_* variables",
    )
    _add_request_flags(parser, server)


def add_sender_flags(parser: argparse.ArgumentParser, concurrency: int) -> None:
    parser.add_argument(
        "--concurrency",
        type=values.within(int, 1),
        default=concurrency,
        metavar="N",
        help=f"requests at once (default: {concurrency})",
    )
    parser.add_argument(
        "--wait",
        type=values.within(float, 0),
        default=120,
        metavar="SECONDS",
        help="how long to wait for a server that has gone away (default: 120)",
    )


def add_address_flags(parser: argparse.ArgumentParser, server: Any, default_url: bool = True) -> None:
    """Add --api-key to `parser`, and --url to `server`, which is the parser or one of its groups."""
    url = (os.environ.get(variable("url")) or _URL) if default_url else None
    default = f"(default: FOVEAL_URL, or {_URL})" if default_url else f"such as {_URL}"
    key = os.environ.get(variable("api_key"), "")
    server.add_argument("--url", type=_url, default=url, help=f"a running server {default}")
    parser.add_argument(
        "--api-key", type=_key, default=key, metavar="KEY", help="the server's API key (default: FOVEAL_API_KEY)"
    )


def _add_request_flags(parser: argparse.ArgumentParser, server: Any) -> None:
    add_address_flags(parser, server)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--detail", choices=("auto", "low"), help="low spends few tokens on each image or video")
    parser.add_argument("--max-tokens", type=values.within(int, 1), metavar="N", help="tokens in an answer, at most")
    parser.add_argument(
        "--fields",
        type=values.json_object,
        default={},
        metavar="JSON",
        help="""fields to set in every request, as in '{"temperature": 0.7}'. By default answers are greedy, """
        "unless the model's generation_config.json sets do_sample",
    )


def non_empty(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def _table(text: str) -> Path:
    if Path(text).suffix.lower() not in (".csv", ".xlsx"):
        raise argparse.ArgumentTypeError("must end in .csv or .xlsx")
    return Path(text)


def _url(text: str) -> str:
    """The server's root, whether or not it is given with /v1."""
    try:
        parts = urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not re.search(r"[\s?#]", text):
            return text.rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a URL such as {_URL}")


def _key(text: str) -> str:
    """The first key in the text. FOVEAL_API_KEY is also the server's variable, and may list several."""
    if not (text.isascii() and text.strip().isprintable()):
        raise argparse.ArgumentTypeError("must be printable ASCII")
    return next(iter(text.replace(",", " ").split()), "")


def _schema(text: str) -> dict[str, Any]:
    try:
        schema = json.loads(text if text.lstrip().startswith("{") else Path(text).read_bytes())
    except OSError as error:
        raise argparse.ArgumentTypeError(f"must be a JSON object, or its file: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"must be plain JSON, with no comments or trailing commas: {error}") from None
    if not isinstance(schema, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    # JSON Schema ignores the keys that it does not know, so a wrapper or a sample answer would allow anything.
    for wrapper in ("response_format", "json_schema", "schema"):
        if isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if schema and not schema.keys() & _CONSTRAINTS:
        raise argparse.ArgumentTypeError(
            'must be a JSON Schema such as {"type": "object", "properties": {...}}, and not a sample answer'
        )
    return schema
