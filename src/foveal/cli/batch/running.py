"""Sends the items that are due, and records the outcome of each."""

import asyncio
import json
from argparse import Namespace

import httpx

from foveal.cli.batch.items import Item, Json
from foveal.cli.batch.ledger import Entry, Ledger
from foveal.cli.errors import CommandError
from foveal.cli.progress import progress_bar, say_above_bar
from foveal.cli.sampling import with_defaults
from foveal.cli.sender import Job, Sender, ServerFailure
from foveal.cli.server import Refused, ServerClient, message_of


def record_faults(ledger: Ledger) -> None:
    """Finish a batch whose due items are all faulty, which takes no server."""
    for item, entry in ledger.begin():
        ledger.record(entry, *ledger.identify(item, entry), *_invalid(item.fault))


def run_items(ledger: Ledger, server: ServerClient, cards: list[Json], flags: Namespace) -> None:
    """Raises `CommandError` if the server failed, so that some items are still due."""
    sender = Sender(server, flags.concurrency, flags.wait)
    due = ledger.begin()
    bar = progress_bar(len(ledger.entries), len(ledger.entries) - ledger.due, "item")
    failed = sum(entry.verdict.status == "failed" and not entry.is_due for entry in ledger.entries)
    last_failure = ""

    def job(item: Item, entry: Entry) -> Job:
        """This runs in the sender's thread, since it reads the item's file."""
        key, asked = ledger.identify(item, entry)
        route = item.url
        fault = item.fault
        content = b""
        try:
            # The defaults are in the body but not in the id, so an output resumes whatever they were.
            content = json.dumps(with_defaults(route, item.body(), cards)).encode()
        except CommandError as error:
            fault = error.message

        async def run() -> None:
            nonlocal failed, last_failure
            try:
                response, error = _invalid(fault) if fault else _outcome(await sender.post(route, content))
            except Refused as refusal:
                response, error = _outcome(refusal.response)
            except ServerFailure as failure:
                last_failure = f"{entry.custom_id!r}: {failure.message}"
                return
            if not ledger.record(entry, key, asked, response, error) and error:
                say_above_bar(f"{entry.custom_id!r} keeps its earlier answer, since it failed now: {error['message']}")
            failed += bool(error)
            bar.set_postfix(failed=failed, refresh=False)
            bar.update()

        return Job(len(content), run)

    with bar:
        asyncio.run(sender.run(job(item, entry) for item, entry in due))
    if last_failure:
        raise CommandError(f"The server kept failing, last on {last_failure} A lower --concurrency may help.")


def _invalid(fault: str) -> tuple[Json | None, Json | None]:
    return None, {"code": "invalid_input", "message": fault}


def _outcome(response: httpx.Response) -> tuple[Json | None, Json | None]:
    """The `response` and `error` fields of an output line."""
    try:
        body = response.json()
    except ValueError:
        body = None
    reply = {"status_code": response.status_code, "request_id": response.headers.get("x-request-id", ""), "body": body}
    if not response.is_success:
        code = "server_error" if response.is_server_error else "invalid_request"
        return reply, {"code": code, "message": message_of(response)}
    if not isinstance(body, dict):
        return reply, {"code": "server_error", "message": "The answer is not a JSON object."}
    return reply, None
