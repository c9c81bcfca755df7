"""`foveal convert`: finds the documents, gets a server if any page is unread, and reports how it went."""

import sys
from argparse import Namespace
from pathlib import Path

from foveal.cli.convert.conversion import Conversion
from foveal.cli.convert.documents import Document, find_documents
from foveal.cli.convert.flags import DEFAULT_MODEL
from foveal.cli.convert.model import ServedModel
from foveal.cli.convert.recipes import PLAIN, OcrRecipe, find_recipe
from foveal.cli.convert.store import Store
from foveal.cli.errors import CommandError
from foveal.cli.sender import Sender
from foveal.cli.server import ServerClient, connect
from foveal.cli.terminal import say

_ENCODER_CACHE_MB = 32  # No page comes twice, so the cache need only keep blank tiles and the pages in flight.


def run(flags: Namespace) -> None:
    for path in flags.inputs:
        path.stat()  # Raises a clear error if an input is missing.
    documents, errors = find_documents(flags.inputs, flags.output, flags.pages, flags.password)
    for error in errors:
        say(error)
    if not documents:
        raise CommandError("There is no page to convert. Give PDFs, TIFFs or pictures, or folders of them.")
    with Store.open(flags.output) as store:
        conversion = _convert(documents, store, flags)
    done = conversion.total_pages - conversion.failed_pages
    summary = f"{flags.output}: {done} page(s) of {len(documents)} file(s) converted, {conversion.failed_pages} failed."
    if errors:
        summary += f" {len(errors)} file(s) could not be read."
    if conversion.failed_pages:
        summary += " The same command tries the failed pages again."
    say(summary)
    if errors or conversion.failed_pages:
        sys.exit(1)


def _convert(documents: list[Document], store: Store, flags: Namespace) -> Conversion:
    formats = list(dict.fromkeys(flags.format or ["md"]))
    own_model = None if flags.url else flags.model or DEFAULT_MODEL
    known = find_recipe(own_model) if own_model else None
    if own_model and known:  # A run that has nothing left to read starts no server.
        conversion = Conversion(documents, formats, store, _checkpoint(own_model), known)
        if not conversion.unread_pages:
            conversion.write_finished()
            return conversion
    with connect(own_model, flags.url, flags.api_key, _server_settings(known)) as server:
        model = ServedModel.find(server, None if own_model else flags.model)
        if own_model:
            say("The server is ready.")
        if model.recipe is PLAIN:
            say(f"{model.name} is not a known OCR model, so it gets a plain prompt for Markdown.")
        checkpoint = _checkpoint(own_model) if own_model else model.checkpoint
        conversion = Conversion(documents, formats, store, checkpoint, model.recipe)
        for document, name in conversion.names.items():
            if name != (usual := (document.relative.parent / document.relative.stem).as_posix()):
                say(f"{document.path} gives {name}.{formats[0]}, since {usual}.{formats[0]} could be another file's.")
        conversion.write_finished()
        _read(conversion, server, model, flags)
    return conversion


def _checkpoint(model: str) -> str:
    """A folder's path is made absolute, since the same relative one may be another model from elsewhere."""
    return str(Path(model).resolve()) if Path(model).exists() else model


def _server_settings(recipe: OcrRecipe | None) -> dict[str, str]:
    template = {"chat_template": recipe.chat_template} if recipe and recipe.chat_template else {}
    return {"encoder_cache_mb": str(_ENCODER_CACHE_MB)} | template


def _read(conversion: Conversion, server: ServerClient, model: ServedModel, flags: Namespace) -> None:
    try:
        if conversion.unread_pages:
            conversion.read(Sender(server, flags.concurrency, flags.wait), model)
    except (CommandError, KeyboardInterrupt) as error:
        rest = f"{conversion.unread_pages} of {conversion.total_pages} pages are left. The same command resumes."
        if isinstance(error, CommandError):
            raise CommandError(f"{error.message}\n{rest}") from None
        say(rest)
        raise
