"""Rendering an input, a query, a document or a pair with a retriever's template."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from foveal.errors import ContextTooLong, InvalidRequest, StartupError
from foveal.records import Media, Message, Modality, Part
from foveal.services.renderer.chat.escaping import Escaper, Piece, split_literals
from foveal.services.renderer.chat.template_limits import bound_template
from foveal.services.renderer.retrieval.recipe import Recipe

# Words that no template has, by which a probe finds each message in the output.
_PROBES = {"system": "quagga", "user": "okapi", "query": "okapi", "document": "zebu"}


class RetrievalTemplate:
    """Follows one recipe, and keeps control tokens that a caller typed as plain text."""

    def __init__(
        self,
        recipe: Recipe,
        roles: Sequence[str],
        escaper: Escaper,
        placeholders: Mapping[Modality, str],
        variables: Mapping[str, Any],
    ) -> None:
        """`roles` are those of the messages that `render` will get. `variables` has the special tokens."""
        self.recipe = recipe
        self._escaper = escaper
        self._placeholders = placeholders
        self._variables = {**variables, **recipe.variables}
        messages = [Message(role, (Part(_PROBES[role]),)) for role in roles]
        # Content is a list of parts for some templates and a string for others. The wrong form may fail, be dropped,
        # or be printed as Python.
        self._instruction_is_variable = False
        for takes_parts in (True, False):
            self._takes_parts = takes_parts
            text = self._probe(messages, "")
            if all(_PROBES[role] in text for role in roles) and not re.search("""["']type["']: """, text):
                break
        else:
            raise StartupError(
                f"The model's template fails on, or leaves out, a message with the role {' or '.join(roles)}. "
                "--chat-template gives another."
            )
        self._roles = sorted(roles, key=lambda role: text.index(_PROBES[role]))
        # vLLM's templates read a variable. Those in Qwen's rerankers set one of that name, from the system message.
        for is_variable in (True, False):
            self._instruction_is_variable = is_variable
            instructed = self._probe(messages, _PROBES["system"])
            self._has_place = all(_PROBES[role] in instructed for role in ("system", *roles))
            if self._has_place:
                break

    def render(
        self, messages: Sequence[Message], media: Sequence[Media], task: str, instruction: str | None
    ) -> tuple[list[Piece], list[int]]:
        """Return the prompt, and the media's indices in the order of their placeholders."""
        recipe = self.recipe
        if instruction:
            if not (self._has_place and recipe.takes_instruction):
                raise InvalidRequest(
                    "This model's prompt has no place for an instruction. Leave it out.", "instruction"
                )
            before, after = recipe.around_instruction
            following = after + "".join(part.text or "" for part in messages[0].parts[:1])
            instruction = before + self._escaper.escape(instruction, following) + after
        elif self._has_place:
            instruction = recipe.instructions.get(task) or recipe.instructions.get("")
        try:
            text = self._run(messages, media, task, instruction)
        except ContextTooLong:
            raise
        except Exception as error:  # A template can raise anything.
            reason = "".join(piece.text for piece in split_literals(str(error)))[:500]  # It may quote the input.
            raise InvalidRequest(f"The model's template refuses this input: {reason}") from None
        in_order = sorted(messages, key=lambda message: self._roles.index(message.role))
        order = [part.media_index for message in in_order for part in message.parts if part.media_index is not None]
        return split_literals(text), order

    def tidy(self, instruction: str) -> str:
        """Write an instruction as the model's own code does."""
        if not self.recipe.ends_instruction or not (instruction := instruction.strip()):
            return instruction
        return instruction if unicodedata.category(instruction[-1]).startswith("P") else instruction + "."

    def _probe(self, messages: Sequence[Message], instruction: str) -> str:
        with suppress(Exception):
            return self._run(messages, (), "query", instruction)
        return ""

    def _run(self, messages: Sequence[Message], media: Sequence[Media], task: str, instruction: str | None) -> str:
        """`instruction` is escaped already."""
        chat: list[dict[str, Any]] = []
        variables = self._variables | ({"task": task} if task else {})
        if instruction and self._instruction_is_variable:
            variables["instruction"] = instruction
        elif instruction:
            chat.append({"role": "system", "content": self._content([instruction])})
        following = ""  # A template may join a query to its document, and no control token must form there.
        escaped: list[dict[str, Any]] = []
        for message in reversed(messages):
            items = _joined(message.parts, media) or [self.recipe.empty]
            content = [self._escaper.escape(item, following) if isinstance(item, str) else item for item in items]
            escaped.append({"role": message.role, "content": self._content(content)})
            following = items[0] if isinstance(items[0], str) else ""
        bound_template(self.recipe.template)
        (text,), _ = render_jinja_template(
            [chat + escaped[::-1]],
            chat_template=self.recipe.template,
            add_generation_prompt=self.recipe.add_generation_prompt,
            **variables,
        )
        return str(text)

    def _content(self, items: Sequence[str | Modality]) -> str | list[dict[str, str]]:
        if self._takes_parts:
            return [{"type": "text", "text": item} if isinstance(item, str) else {"type": item.word} for item in items]
        return "".join(item if isinstance(item, str) else self._placeholders[item] for item in items)


def _joined(parts: Sequence[Part], media: Sequence[Media]) -> list[str | Modality]:
    """The parts, with neighbouring texts as one and empty ones left out."""
    items: list[str | Modality] = []
    for is_text, group in groupby(parts, lambda part: part.media_index is None):
        if not is_text:
            items += [media[part.media_index or 0].modality for part in group]
        elif text := "".join(part.text or "" for part in group):
            items.append(text)
    return items
