"""Rendering a chat with the checkpoint's Jinja template."""

import json
import re
from collections.abc import Mapping, Sequence
from inspect import signature
from itertools import pairwise
from typing import Any

from jinja2 import Environment, TemplateError
from transformers.utils.chat_template_utils import _compile_jinja_template, render_jinja_template

from foveal.checkpoint import Checkpoint
from foveal.errors import ContextTooLong, InvalidRequest, StartupError
from foveal.families.prompter import Prompter
from foveal.formats import marks
from foveal.records import Chat, Media, Message, Modality, ToolCall
from foveal.services.renderer.chat import tool_messages
from foveal.services.renderer.chat.capabilities import BLANK_TOOL, ROLES, TemplateCapabilities
from foveal.services.renderer.chat.control_tokens import find_control_tokens
from foveal.services.renderer.chat.escaping import Escaper, Piece, split_literals, unescapable
from foveal.services.renderer.chat.template_limits import bound_template
from foveal.settings import Settings

# Names that chat_template_kwargs cannot set: the template's own variables and the render function's arguments.
_RESERVED = {"messages", "add_generation_prompt", *signature(render_jinja_template).parameters}
_LOOKAHEAD = 256  # How much following text is checked for a split control token. No token is this long.
Content = list[str | int]  # Texts, and items by their index in the request's media.


class JinjaFormat:
    """Renders chats with a Jinja template, and keeps control tokens that were typed in messages as plain text."""

    def __init__(
        self, checkpoint: Checkpoint, prompter: Prompter, placeholders: Mapping[Modality, str], settings: Settings
    ) -> None:
        """`placeholders` has the prompter's placeholder for each modality, as text."""
        self.template = settings.chat_template or prompter.chat_template or checkpoint.chat_template or ""
        named = checkpoint.tokenizer.chat_template  # Some checkpoints have a second template, for chats with tools.
        for_tools = isinstance(named, dict) and not settings.chat_template and named.get("tool_use")
        self.tool_template = for_tools or self.template
        self.has_system = "system" in self.template
        try:
            has_tools = reads_variable(self.tool_template, "tools") and "tool_calls" in self.tool_template
            if settings.chat_template:
                _compile_jinja_template(self.template)
        except TemplateError as error:
            raise StartupError(
                f"The chat template is not valid Jinja: {error}. --chat-template gives another."
            ) from None
        self.placeholders = {modality: text for modality, text in placeholders.items() if text}
        self.variables = checkpoint.tokenizer.special_tokens_map
        capabilities = TemplateCapabilities(self.tool_template, self.variables, prompter.template_takes_parts)
        if settings.chat_template:  # The family declares the content format of its own template, and not of a user's.
            capabilities.detect_content_formats()
        # The template's tool-call format, as in `Syntax.calls`. None if it has no usable one.
        self.calls = _call_syntax(self.tool_template, settings.tool_call_parser, capabilities) if has_tools else None
        # Gemma 4's reasoning is parsed only together with its calls, even if the template has no place for those.
        if marks.CHANNEL in self.template:
            self.calls = "gemma4"
        self.refuses_tools = bool(self.calls) and not has_tools
        self.may_think = (
            marks.reasoning_marks(self.calls, checkpoint.tokenizer.get_added_vocab()).start in self.template
        )
        self.takes_one_call = bool(self.calls) and capabilities.takes_one_call()
        self.refuses_text_beside_calls = bool(self.calls) and capabilities.refuses_text_beside_calls()
        self.takes_parts = capabilities.takes_parts
        self.needs_complete_tools = bool(self.calls) and capabilities.needs_complete_tools()
        self.reads_one_part = set(filter(capabilities.reads_one_part, ROLES))
        controls = find_control_tokens(checkpoint, prompter, self.template + self.tool_template, capabilities)
        structure = controls.structure | {*self.placeholders.values()}
        self.escaper = Escaper(structure)
        self.control_tokens = structure | controls.calls_and_thinking
        self.user_escaper = Escaper(self.control_tokens)  # For user and tool messages.
        # For JSON values, such as a call's arguments, which Gemma 4's template puts between its quote tokens.
        self.value_escaper = Escaper(structure | (controls.calls_and_thinking & {marks.GEMMA_QUOTE}))

    def adapt(self, chat: Chat) -> Chat:
        """Rewrite a chat that uses tools into a form that the template can render."""
        if self.refuses_tools:
            raise InvalidRequest("The chat template has no place for tools. --chat-template gives another.", "tools")
        # The template for chats without tools would drop the calls made so far.
        if not self.calls or (not chat.tools and self.template != self.tool_template):
            return tool_messages.as_text(chat, self.has_system, unescapable)
        if self.refuses_text_beside_calls:
            chat = tool_messages.without_text_beside_calls(chat)
        if self.takes_one_call:
            chat = tool_messages.one_call_per_turn(chat)
        return tool_messages.for_mistral(chat) if self.calls.startswith("mistral") else chat

    def render(self, chat: Chat, media: Sequence[Media]) -> tuple[list[Piece], list[int]]:
        """Return the rendered prompt, and the media's indices in the order of their placeholders."""
        if not (template := self.tool_template if chat.tools else self.template):
            raise InvalidRequest("This model has no chat template. Use /v1/completions.", param="messages")
        for item in media:
            if item.modality not in self.placeholders:
                raise item.refuse("cannot be used in a chat: the model's tokenizer lacks its placeholder.")
        lines = [self._lines(message, media) for message in chat.messages]
        messages = [self._message(*pair, media) for pair in zip(chat.messages, lines, strict=True)]
        tools = [self._tool(tool) for tool in chat.tools]
        if taken := chat.template_variables.keys() & {*_RESERVED, *self.variables}:
            raise InvalidRequest(f"chat_template_kwargs cannot set {taken.pop()}.", "chat_template_kwargs")
        try:
            bound_template(template)
            (text,), _ = render_jinja_template(
                [messages],
                tools=tools or None,
                chat_template=template,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **self.variables,
                **self._escaped(chat.template_variables),
            )
        except ContextTooLong:  # It is also a ValueError, which the next clause would catch.
            raise
        except (TemplateError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            # Some templates need alternating roles, so retry with same-role neighbours merged.
            if len((merged := tool_messages.alternating(chat)).messages) < len(chat.messages):
                return self.render(merged, media)
            reason = "".join(piece.text for piece in split_literals(str(error)))[:500]  # It may quote the chat.
            raise InvalidRequest(f"The model's chat template refuses these messages: {reason}", "messages") from None
        order = [part for message in lines for line in message for part in line if isinstance(part, int)]
        return split_literals(text), order

    def _lines(self, message: Message, media: Sequence[Media]) -> list[Content]:
        """Return a message's content, with one list for each part.

        If the message's text has exactly one typed placeholder for each item of a modality, those items move to where
        the placeholders are.
        """
        parts: Content = [(part.text or "") if part.media_index is None else part.media_index for part in message.parts]
        texts = [part for part in parts if isinstance(part, str)]
        inline_items: dict[str, list[int]] = {}
        for modality, placeholder in self.placeholders.items():
            items = [part for part in parts if isinstance(part, int) and media[part].modality is modality]
            if items and len(items) == sum(text.count(placeholder) for text in texts):
                inline_items[placeholder] = items
        if not inline_items:
            return [[part] for part in parts]
        typed = re.compile(f"({'|'.join(map(re.escape, inline_items))})")
        queues = {placeholder: iter(items) for placeholder, items in inline_items.items()}
        return [
            [next(queues[bit]) if bit in queues else bit for bit in typed.split(part) if bit]
            if isinstance(part, str)
            else [part]
            for part in parts
            if isinstance(part, str) or self.placeholders[media[part].modality] not in inline_items
        ]

    def _message(self, message: Message, lines: list[Content], media: Sequence[Media]) -> dict[str, Any]:
        escaper = self.user_escaper if message.role in ("user", "tool") else self.escaper
        content: str | list[dict[str, str]]
        if self.takes_parts[message.role] and message.role not in self.reads_one_part:
            content = _parts([part for line in lines for part in line] or [""], escaper, media)
            if message.tool_calls:  # A template would mistake a list of empty texts for text before the calls.
                content = [part for part in content if part.get("text") != ""]
        else:
            text = "\n".join("".join(self._text(part, escaper, media) for part in line) for line in lines)
            content = [{"type": "text", "text": text}] if self.takes_parts[message.role] else text
        names = {"name": message.name, "tool_call_id": message.tool_call_id, "reasoning_content": message.reasoning}
        extra: dict[str, Any] = {name: escaper.escape(value) for name, value in names.items() if value}
        if message.tool_calls:
            extra["tool_calls"] = [self._call(call) for call in message.tool_calls]
        return {"role": message.role, "content": content} | extra

    def _text(self, part: str | int, escaper: Escaper, media: Sequence[Media]) -> str:
        return escaper.escape(part) if isinstance(part, str) else self.placeholders[media[part].modality]

    def _tool(self, definition: str) -> dict[str, Any]:
        tool = self._definition(definition)
        if self.needs_complete_tools and isinstance(function := tool.get("function"), dict):
            function |= {name: blank for name, blank in BLANK_TOOL.items() if function.get(name) is None}
        return tool

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = self._escaped(tool_messages.arguments_object(call.arguments))
        function = {"name": self._escaped(call.name), "arguments": arguments}
        return {"id": self._escaped(call.id), "type": "function", "function": function}

    def _definition(self, text: str) -> dict[str, Any]:
        try:
            if isinstance(value := json.loads(text), dict):
                return self._escaped(value)
        except ContextTooLong:
            raise
        except (ValueError, RecursionError):
            pass
        raise InvalidRequest("A tool's definition must be a JSON object.", "tools")

    def _escaped(self, value: Any) -> Any:
        """Escape control tokens in every string of a JSON value, keys included."""
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        return self.value_escaper.escape(value) if isinstance(value, str) else value


def _parts(content: Content, escaper: Escaper, media: Sequence[Media]) -> list[dict[str, str]]:
    """Build a message's list of content parts, with control tokens escaped.

    A control token must not form across neighbouring texts either, whether or not the template trims each of them.
    """
    parts = []
    following = ""
    trimmed = ""
    for part in reversed(content):
        if isinstance(part, int):
            parts.append({"type": media[part].modality.word})
            following = trimmed = ""
            continue
        body = part.rstrip()
        if not escaper.joins(body, trimmed):
            parts.append({"type": "text", "text": escaper.escape(part, following)})
        else:
            parts.append({"type": "text", "text": escaper.escape(body, trimmed) + part[len(body) :]})
        following = part[:_LOOKAHEAD] + following[:_LOOKAHEAD]
        trimmed = body.lstrip()[:_LOOKAHEAD] + trimmed[:_LOOKAHEAD]
    return parts[::-1]


def _call_syntax(template: str, parser: str | None, capabilities: TemplateCapabilities) -> str | None:
    """Name the tool-call format of a template that takes tools. Returns None for a format that Foveal cannot parse."""
    if parser == "mistral" or (not parser and marks.MISTRAL_CALLS in template):
        return "mistral-args" if marks.MISTRAL_ARGUMENTS in template else "mistral"
    if parser:
        return marks.PARSER_ALIASES.get(parser, parser)
    if marks.GEMMA_CALL in template:
        return "gemma4"
    if capabilities.calls_in_xml():
        return "qwen3_xml"
    if capabilities.calls_like_glm():
        return "glm45"
    if capabilities.calls_like_llama():
        return "llama3_json"
    return "hermes" if marks.CALL in template and capabilities.calls_in_json() else None


def reads_variable(template: str, variable: str) -> bool:
    """Whether the template uses a variable. The same word in its plain text, or as an attribute, does not count."""
    words = [(kind, text) for _, kind, text in Environment().lex(template) if kind != "whitespace"]
    return any(word == ("name", variable) and before != ("operator", ".") for before, word in pairwise(words))
