"""Tokenizing prompts with a Hugging Face tokenizer or with Mistral's own, each paired with its chat format."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from foveal.checkpoint import Checkpoint
from foveal.errors import StartupError
from foveal.families.prompter import Prompter
from foveal.formats import marks
from foveal.placeholders.budget import current_budget, uncounted
from foveal.placeholders.codec import Codec
from foveal.placeholders.expansion import expand_ids, expand_text
from foveal.placeholders.rules import BoundRule, Content, Expanded, Ids, Replacement
from foveal.records import Chat, Media
from foveal.services.renderer.chat.escaping import Piece
from foveal.services.renderer.chat.jinja import JinjaFormat
from foveal.services.renderer.chat.tool_messages import uses_tools
from foveal.settings import Settings

if TYPE_CHECKING:
    from foveal.services.renderer.chat.mistral import MistralFormat

# A prompt that still has its placeholders: raw text, token ids, or the pieces of a chat that Jinja rendered.
UnexpandedPrompt = str | Ids | list[Piece]


class HfPromptTokenizer:
    """A transformers tokenizer with a Jinja chat template.

    `chat` applies the template, and `expand` replaces the placeholders and tokenizes.
    """

    def __init__(self, checkpoint: Checkpoint, prompter: Prompter, settings: Settings) -> None:
        tokenizer = checkpoint.tokenizer
        self.codec = Codec(tokenizer)
        self.vocabulary: dict[str, int] = tokenizer.get_vocab()
        self.eos_token_id: int | None = tokenizer.eos_token_id
        self.bos = tokenizer.bos_token
        self.has_processor = bool(prompter.placeholders)
        placeholders = {modality: self.codec.text(target) for modality, target in prompter.placeholders.items()}
        self.format = JinjaFormat(checkpoint, prompter, placeholders, settings)
        # Mistral's templates may lack tools although the model knows Mistral's format for them. Only chats that use
        # tools are then rendered another way, and all others keep the prompt that transformers makes.
        self.tool_format: JinjaFormat | MistralFormat = self.format
        if self._lacks_mistrals_tools(settings):
            from foveal.services.renderer.chat import mistral  # Imported late, because that takes a second.

            if file_format := mistral.format_from_tokenizer_file(checkpoint, self.vocabulary):
                self.tool_format = file_format
            else:
                template = mistral.template_with_tools(self.format.template, self.vocabulary)
                self.tool_format = JinjaFormat(
                    checkpoint, prompter, placeholders, replace(settings, chat_template=template)
                )
        self.calls = self.tool_format.calls or "hermes"
        parser = settings.tool_call_parser
        if parser and not self.calls.startswith(marks.PARSER_ALIASES.get(parser, parser)):
            raise StartupError(
                f"--tool-call-parser {parser} cannot be used, because the chat template has no place for such calls. "
                "Give a template that has one with --chat-template, or leave the flag out."
            )

    def _lacks_mistrals_tools(self, settings: Settings) -> bool:
        """Whether the model knows Mistral's tool-call format although its template cannot render tools.

        The answer is no for a template that the user gave, which is always obeyed, and for one without [INST], which is
        a fine-tune's own format.
        """
        if self.format.calls or settings.chat_template or settings.tool_call_parser not in (None, "mistral"):
            return False
        return marks.MISTRAL_CALLS in self.vocabulary and "[INST]" in self.format.template

    def chat(self, chat: Chat, media: Sequence[Media]) -> tuple[UnexpandedPrompt, list[int]]:
        if not uses_tools(chat):
            return self.format.render(chat, media)
        chat = self.tool_format.adapt(chat)
        if isinstance(self.tool_format, JinjaFormat):
            return self.tool_format.render(chat, media)
        token_ids, order = self.tool_format.render(chat, media)
        return tuple(token_ids), order

    def starts_with_bos(self, pieces: Sequence[Piece]) -> bool:
        return bool(self.bos and pieces[0].text.startswith(self.bos))

    def expand(
        self, unexpanded: UnexpandedPrompt, bound_rules: Sequence[BoundRule], add_special: bool | None
    ) -> Expanded:
        """`add_special` is None for a chat that gets the special tokens that transformers would give it."""
        if isinstance(unexpanded, tuple):
            return expand_ids(unexpanded, bound_rules, self.codec)
        if isinstance(unexpanded, str):
            return expand_text([unexpanded], bound_rules, self.codec, bool(add_special))
        # In transformers, a processor adds the BOS that a template left out, and a tokenizer alone does not.
        if add_special is None:
            add_special = self.has_processor and not self.starts_with_bos(unexpanded)
        literal_ids = cache(lambda text: self.codec.encode(text, literal=True).ids)
        pieces = [literal_ids(piece.text) if piece.literal else piece.text for piece in unexpanded]
        current_budget().spend_tokens(sum(len(piece) for piece in pieces if isinstance(piece, tuple)))
        return expand_text(pieces, bound_rules, self.codec, add_special)


class MistralPromptTokenizer:
    """Mistral's own tokenizer and chat format, with the same methods as `HfPromptTokenizer`.

    mistral_common renders a chat straight to token ids, so placeholders are replaced as ids and not as text.
    """

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        from foveal.formats.mistral import MistralTokenizer  # Imported late, because that takes a second.
        from foveal.services.renderer.chat.mistral import MistralFormat

        self.tokenizer = MistralTokenizer(checkpoint)
        self.format = MistralFormat(self.tokenizer, settings.tool_call_parser)
        self.calls = self.format.calls or "hermes"
        if (parser := settings.tool_call_parser) and not self.calls.startswith(parser):
            reason = f"version {self.tokenizer.version} of Mistral's tokenizer has no such format for calls"
            raise StartupError(f"--tool-call-parser {parser} cannot be used, because {reason}. Leave the flag out.")
        self.vocabulary = self.tokenizer.get_vocab()
        self.eos_token_id = self.tokenizer.eos_token_id

    def chat(self, chat: Chat, media: Sequence[Media]) -> tuple[UnexpandedPrompt, list[int]]:
        token_ids, order = self.format.render(self.format.adapt(chat) if uses_tools(chat) else chat, media)
        return tuple(token_ids), order

    def expand(
        self, unexpanded: UnexpandedPrompt, bound_rules: Sequence[BoundRule], add_special: bool | None
    ) -> Expanded:
        assert not isinstance(unexpanded, list)
        # The rules do not count against the prompt's budget: a placeholder is not in the final prompt, and a
        # replacement may be in the given text already.
        with uncounted():
            bound_rules = [self._tokenize_rule(each) for each in bound_rules]
        return expand_ids(self._ids(unexpanded, bool(add_special)), bound_rules, None)

    def _tokenize_rule(self, rule: BoundRule) -> BoundRule:
        replacements = [
            Replacement(
                self._ids(each.content), self.vocabulary[each.slot] if isinstance(each.slot, str) else each.slot
            )
            for each in rule.replacements
        ]
        return BoundRule(rule.modality, self._ids(rule.target), replacements)

    def _ids(self, content: Content, add_special: bool = False) -> Ids:
        return tuple(self.tokenizer.encode(content, add_special)) if isinstance(content, str) else content
