"""`foveal batch`: a file of requests or a folder of media, to a file of answers and a table."""

from argparse import Namespace
from collections import Counter

from foveal.cli.batch.items import Batch, Json, Lines, Question, folder_batch
from foveal.cli.batch.ledger import Ledger
from foveal.cli.batch.results import Results
from foveal.cli.batch.running import record_faults, run_items
from foveal.cli.batch.spreadsheet import write_spreadsheet
from foveal.cli.batch.table import rows
from foveal.cli.errors import CommandError
from foveal.cli.sampling import doctags_hint
from foveal.cli.server import connect
from foveal.cli.terminal import say


def run(flags: Namespace) -> None:
    flags.input.stat()  # Raises a clear error if the input is missing.
    if flags.table:
        _check_table(flags)
    batch = _files(flags) if flags.prompt else _lines(flags)
    with Results.open(flags.output) as results:
        ledger = Ledger(results, batch, flags.redo)
        if any(entry.is_due and not entry.is_faulty for entry in ledger.entries):
            _answer(ledger, flags)
        elif ledger.due:
            record_faults(ledger)
        _finish(ledger, flags)


def _answer(ledger: Ledger, flags: Namespace) -> None:
    with connect(flags.model, flags.url, flags.api_key) as server:
        cards = server.cards()
        _check_model(ledger.results, cards, flags.redo)
        if flags.schema is not None:
            server.check_format(_format(flags.schema))
        elif hint := doctags_hint(cards):
            say(hint)
        try:
            run_items(ledger, server, cards, flags)
        except CommandError as error:
            _finish(ledger, flags)
            raise CommandError(f"{error.message}\n{_what_is_left(ledger)}") from None
        except KeyboardInterrupt:
            say(_what_is_left(ledger))
            raise


def _what_is_left(ledger: Ledger) -> str:
    return f"{ledger.due} of {len(ledger.entries)} items are left. The same command resumes."


def _check_model(results: Results, cards: list[Json], redo: bool) -> None:
    if results.models and results.models.isdisjoint(card["id"] for card in cards):
        mismatch = f"{results.path} has answers from {min(results.models)}, which is not what is served."
        if not redo:
            raise CommandError(f"{mismatch} Serve that model, or give another --output.")
        say(f"{mismatch} With --redo, the served model's answers join them.")


def _finish(ledger: Ledger, flags: Namespace) -> None:
    ledger.tidy()
    _print_summary(ledger)
    if flags.table:
        write_spreadsheet(flags.table, rows(ledger))
        say(f"{flags.table}: {len(ledger.entries) + len(ledger.gone)} row(s).")


def _print_summary(ledger: Ledger) -> None:
    if ledger.gone:
        say(f"{len(ledger.gone)} answer(s) are kept for items that have left the input, or been replaced.")
    if first := next((entry for entry in ledger.entries if entry.verdict.status == "failed"), None):
        name = "" if first.custom_id is None else f"{first.custom_id!r}: "
        say(f"The first failure: {name}{first.verdict.problem}")
    names: dict[str, list[str]] = {}
    for entry in ledger.entries:
        if entry.verdict.status in ("cut", "invalid"):
            names.setdefault(entry.verdict.problem, []).append(repr(entry.custom_id))
    for problem, named in names.items():
        say(f"{problem}: {', '.join(named)}")
    if names:
        say("Add --redo to run only the failed and cut items again, with new flags such as a larger token limit.")
    count = Counter(entry.verdict.status for entry in ledger.entries)
    cut = f"{count['cut']} cut short, " if count["cut"] else ""
    invalid = f"{count['invalid']} not fitting the schema, " if count["invalid"] else ""
    say(f"{ledger.results.path}: {count['ok']} answered, {cut}{invalid}{count['failed']} failed.")


def _check_table(flags: Namespace) -> None:
    """Refuse now what would otherwise fail, or do harm, only after every item has run."""
    table = flags.table.resolve()
    if table in (flags.output.resolve(), flags.input.resolve()):
        raise CommandError(f"--table would overwrite {flags.table}, the input or the output. Give it another name.")
    if not table.parent.is_dir() or (table.exists() and not table.is_file()):
        raise CommandError(f"--table must name a plain file in a folder that exists, and {flags.table} does not.")


def _format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def _files(flags: Namespace) -> Batch:
    fields = {"max_tokens": flags.max_tokens} if flags.max_tokens else {}
    if flags.schema is not None:
        fields["response_format"] = _format(flags.schema)
    question = Question(flags.prompt, flags.system, flags.detail, fields | flags.fields)
    batch = folder_batch(flags.input, question, [path for path in (flags.output, flags.table) if path])
    is_emptied_inbox = flags.input.is_dir() and flags.output.exists()
    if not (batch.items or is_emptied_inbox):
        remedy = "" if flags.input.is_dir() else " If it is a batch file, leave out --prompt."
        raise CommandError(f"{flags.input} has no images, videos, sounds or PDFs.{remedy}")
    return batch


def _lines(flags: Namespace) -> Batch:
    if flags.input.is_dir():
        raise CommandError(f"{flags.input} is a folder. Say what to ask of each file with --prompt.")
    if not flags.input.is_file():
        raise CommandError(f"{flags.input} is not a plain file, which the input must be so that it can be read twice.")
    for name in ("schema", "system", "detail", "max_tokens"):
        if getattr(flags, name) is not None:
            raise CommandError(f"--{name.replace('_', '-')} goes with --prompt. For a batch file, use --fields.")
    lines = Lines(flags.input, flags.fields)
    if lines.is_one_document():
        raise CommandError(
            f"{flags.input} is a JSON array or indented JSON, and a batch file has one request on each line. "
            "jq -c '[.] | flatten[]' converts it."
        )
    if all(item.fault for item in lines):
        fault = next((item.fault for item in lines), "It is empty.")
        raise CommandError(f"{flags.input} is not a batch file, with one request on each line. {fault}")
    return lines.batch()
