"""`foveal chat`: one question or a conversation, streamed from a running server."""

import io
import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import httpx

from foveal.cli.errors import CommandError
from foveal.cli.sampling import doctags_hint, prediction_field, with_defaults
from foveal.cli.server import EventSplitter, Refused, ServerClient, message_of
from foveal.cli.terminal import say, show

Json = dict[str, Any]

_ROUTE = "/v1/chat/completions"
_HELP = "/add FILE attaches a file, /clear starts afresh, and /exit or Ctrl-D leaves. Ctrl-C stops an answer."
_ENDINGS = {
    "length": "(Cut short by --max-tokens, or by the end of the context.)",
    "repetition": "(Cut short, because it kept repeating itself.)",
}


class ChatSession:
    """A conversation's history, and the files that are attached to its next question."""

    def __init__(self, server: ServerClient, flags: Namespace) -> None:
        self.server = server
        self.flags = flags
        self._hint: str | None = None
        self.clear()

    def clear(self) -> None:
        self.messages: list[Json] = [{"role": "system", "content": self.flags.system}] if self.flags.system else []
        self.attached: list[Json] = []
        self.attached_text: list[str] = []  # The text layers of the attached pages.
        # Keyed by the part's path in the request, which is how the server's errors name it.
        self.file_names: dict[str, str] = {}

    def attach(self, name: str) -> None:
        from foveal.cli.files import attachments  # Imported late: the media decoders are slow to load.

        found = attachments(Path(name))
        for index, attachment in enumerate(found, len(self.attached)):
            place = f"messages[{len(self.messages)}].content[{index}]"
            self.file_names[place] = f"{name} (page {attachment.page})" if attachment.page else name
        self.attached += [attachment.part(self.flags.detail) for attachment in found]
        self.attached_text += filter(None, (attachment.text() for attachment in found))

    def detach(self) -> None:
        self.attached = []
        self.attached_text = []

    def ask(self, question: str) -> None:
        """Stream an answer. If Ctrl-C stops it, the partial answer joins the history. A failed answer does not."""
        message = {"role": "user", "content": [*self.attached, {"type": "text", "text": question}]}
        answer = ""
        thinking = False
        reason = None
        try:
            with closing(self._choices([*self.messages, message])) as choices:
                for choice in choices:
                    delta = choice.get("delta") or {}
                    reason = choice.get("finish_reason") or reason
                    if thought := delta.get("reasoning"):
                        thinking = True
                        show(thought, sys.stderr)
                    if text := delta.get("content"):
                        if thinking:
                            thinking = False
                            say("")
                        answer += text
                        show(text, sys.stdout)
        except KeyboardInterrupt:
            if answer:
                self._remember(message, answer)
            raise
        finally:
            if thinking:
                say("")
            if answer or reason:
                show("\n", sys.stdout)
        self._remember(message, answer)
        if reason in _ENDINGS:
            say(_ENDINGS[reason])

    def _remember(self, message: Json, answer: str) -> None:
        self.messages += [message, {"role": "assistant", "content": answer}]
        self.detach()

    def _cards(self) -> list[Json]:
        """The served models. They are fetched for each question, since a restart may change them."""
        try:
            cards = self.server.cards()
        except CommandError:
            return []  # A proxy may pass only chat completions. If the server is at fault, the question will say so.
        if (hint := doctags_hint(cards)) and hint != self._hint:
            say(hint)
        self._hint = hint
        return cards

    def _naming_files(self, error: str) -> str:
        """Reword "The image at messages[0].content[1] ..." to name the file as the user gave it."""
        return re.sub(r"^The \w+ at (\S+)", lambda subject: self.file_names.get(subject[1], subject[0]), error)

    def _choices(self, messages: list[Json]) -> Generator[Json, None, None]:
        limit = {"max_tokens": self.flags.max_tokens} if self.flags.max_tokens else {}
        prediction = prediction_field("\n".join(self.attached_text))
        fields = with_defaults(_ROUTE, limit | prediction | self.flags.fields, self._cards())
        body = json.dumps(fields | {"messages": messages, "stream": True})
        url = self.server.root + _ROUTE
        begun = False
        try:
            with self.server.client() as client, client.stream("POST", url, content=body) as response:
                if not response.is_success:
                    response.read()
                    self.server.check_key(response)
                    message = self._naming_files(message_of(response))
                    raise Refused(response, message) if response.is_client_error else CommandError(message)
                begun = True
                splitter = EventSplitter()
                for data in (data for chunk in response.iter_bytes() for data in splitter.feed(chunk)):
                    if data == b"[DONE]":
                        return
                    if error := (event := json.loads(data)).get("error"):
                        raise CommandError(self._naming_files(error["message"]))
                    yield from (choice for choice in event["choices"] if not choice.get("index"))
        except httpx.HTTPError as error:
            if not begun:
                raise self.server.unreachable(error) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise CommandError(f"What answers at {self.server} is not a Foveal server. Check --url.") from None
        raise CommandError("The server stopped before the answer was complete.")


def run(flags: Namespace) -> None:
    # Input may be cut in the middle of a character, and the output's encoding may lack one that the model writes.
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    names = [name for group in flags.input for name in group]
    question = flags.question
    if question is None and flags.input and len(flags.input[-1]) > 1 and not _names_a_file(names[-1]):
        question = names.pop()  # `-i` takes all the words after it.
    conversation = ChatSession(ServerClient(flags.url, flags.api_key), flags)
    for name in names:
        conversation.attach(name)
    if question is not None:
        conversation.ask(question)
    elif sys.stdin.isatty():
        _converse(conversation)
    else:
        for line in sys.stdin:
            if not _handle_line(conversation, line.strip()):
                break


def _names_a_file(word: str) -> bool:
    """Whether a word is or looks like a file name, so that a missing file is not mistaken for the question."""
    with suppress(OSError):
        return Path(word).exists() or bool(re.fullmatch(r"\S+\.\w{2,5}", word))
    return False


def _converse(conversation: ChatSession) -> None:
    models = [card["id"] for card in conversation.server.cards()]
    with suppress(ImportError):
        import readline  # noqa: F401  With it, `input` has editing and history.
    say(f"Talking to {conversation.flags.fields.get('model') or next(iter(models), conversation.server)}.\n{_HELP}")
    while True:
        try:
            line = input("> ")
        except EOFError:
            return say("")
        try:
            if not _handle_line(conversation, line.strip()):
                return None
        except KeyboardInterrupt:
            say("(Stopped.)")
        except CommandError as error:
            say(error.message)
            if isinstance(error, Refused) and conversation.attached:
                conversation.detach()  # Or every later question would be refused too.
                say("The files of that question are no longer attached.")


def _handle_line(conversation: ChatSession, line: str) -> bool:
    """Run one line of input, which is a slash command or a question. Returns False on /exit."""
    word, _, rest = line.partition(" ")
    if word == "/add" and rest:
        conversation.attach(os.path.expanduser(rest.strip().strip("'\"")))  # Terminals quote a file that is dropped.
    elif line == "/clear":
        conversation.clear()
    elif re.fullmatch(r"/[a-z]+", line) and line != "/exit":
        say(_HELP)
    elif line and line != "/exit":
        conversation.ask(line)
    return line != "/exit"
