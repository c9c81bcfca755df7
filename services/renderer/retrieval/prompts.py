"""Turning a request to embed or score into a prompt that fits."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.pooling import Kind, Pooling
from foveal.errors import ContextTooLong, InvalidRequest
from foveal.formats.surrogates import well_formed, well_formed_chat
from foveal.placeholders.budget import prompt_budget
from foveal.records import Chat, Media, Message, Part, Prompt, Retrieval
from foveal.services.renderer.chat.escaping import Escaper
from foveal.services.renderer.retrieval.choice import choose_recipe, is_late_interaction
from foveal.services.renderer.retrieval.recipe import JOINED, Recipe
from foveal.services.renderer.retrieval.requests import token_limit
from foveal.services.renderer.retrieval.template import RetrievalTemplate
from foveal.services.renderer.retrieval.truncation import Truncator, shares
from foveal.services.renderer.tokens import HfPromptTokenizer, UnexpandedPrompt

# The renderer's steps that retrieval shares with chat. Each takes a context length last.
RenderChat = Callable[[Chat, Sequence[Media], int], tuple[UnexpandedPrompt, list[int]]]
Finish = Callable[[UnexpandedPrompt, Sequence[int], bool, int], Prompt]  # It also takes the order and `add_special`.

_EXACT_ATTEMPTS = 4  # At cutting just as many tokens as a prompt has too many.


class RetrievalPrompts:
    """Makes the prompts of one embedding model or reranker."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        pooling: Pooling,
        tokens: HfPromptTokenizer,
        template_from_flag: bool,
        render_chat: RenderChat,
    ) -> None:
        self._tokens = tokens
        self.ending = tokens.codec.after  # The tokens that the tokenizer appends. An embedder pools the last.
        self._render_chat = render_chat
        self._scores = pooling.kind is Kind.SCORE
        self._text_is_query = is_late_interaction(pooling)
        chat_format = tokens.format
        self.recipe = choose_recipe(checkpoint, pooling, chat_format.template, template_from_flag, tokens.has_processor)
        recipe = self.recipe or Recipe()
        added = checkpoint.tokenizer.added_tokens_decoder.values()
        written = " ".join([recipe.template, *recipe.variables.values(), *recipe.instructions.values()])
        own = {
            token.content for token in added if token.special or (token.content in written and _is_tag(token.content))
        }
        escaper = Escaper({token for token in own if token.strip()} | chat_format.control_tokens)
        self._truncator = Truncator(tokens.codec, escaper)
        shared = escaper, chat_format.placeholders, chat_format.variables
        # A reranker's single input, as /pooling may send, is left as it is.
        self._single = RetrievalTemplate(Recipe() if self._scores else recipe, ["user"], *shared)
        self._pair = RetrievalTemplate(recipe, ["query", "document"], *shared) if self._scores else None

    def render(self, request: Retrieval, media: Sequence[Media], context: int, finish: Finish) -> Prompt:
        """Make a prompt of at most `context` tokens. `request` has passed `check_retrieval`."""
        request = _with_instruction(request)
        most = token_limit(request, context)
        sides = self._sides(request)
        limits = [request.max_query_tokens] * bool(request.query) + [request.max_document_tokens]
        limits = [min(filter(None, (limit, most)), default=0) for limit in limits]
        cuts = [
            self._truncator.cut(side, limit, request.truncate_left) if limit else None
            for side, limit in zip(sides, limits, strict=False)
        ]
        messages = [
            message for side, cut in zip(sides, cuts, strict=True) for message in (cut.messages if cut else side)
        ]
        if not most:
            return self._prompt(request, messages, media, context + 1, finish)

        kept = [cut for cut in cuts if cut]
        total = sum(cut.tokens for cut in kept)
        # Tokens can merge with the prompt's own words at a text's ends, so each attempt is measured. A template may
        # also leave a text out, and cutting that gains nothing, so later attempts cut more and more.
        attempts = 0
        while True:
            prompt = self._prompt(request, messages, media, len(kept) * most + context + 1, finish)
            if (excess := len(prompt.token_ids) - most) <= 0:
                return prompt
            attempts += 1
            total -= excess << max(attempts - _EXACT_ATTEMPTS, 0)
            if total < sum(cut.tokens > 0 and not _has_media(cut.messages) for cut in kept):
                raise ContextTooLong(
                    f"The prompt cannot be cut to {most} tokens: its media, its instruction and the model's own words "
                    "leave no room for its text, and they are never cut. Allow more tokens, or send smaller media.",
                    "truncate_prompt_tokens",
                )
            lengths = shares([cut.tokens for cut in kept], total)
            kept = [
                self._truncator.cut(cut.messages, n, request.truncate_left)
                for cut, n in zip(kept, lengths, strict=True)
            ]
            messages = [message for cut in kept for message in cut.messages]

    def _sides(self, request: Retrieval) -> list[tuple[Message, ...]]:
        """The messages of the input, or those of each side of a pair."""
        if request.chat is not None:
            return [well_formed_chat(Chat(request.chat.messages)).messages]
        if request.query and request.document:
            if not self._scores:
                raise InvalidRequest("This model embeds a query and a document separately. Give one of them.")
            return [_said("query", request.query), _said("document", request.document)]
        if self._scores and not request.input:
            raise InvalidRequest("This model is a reranker. Give both a query and a document.")
        return [_said("user", request.input or request.query or request.document)]

    def _prompt(
        self, request: Retrieval, messages: Sequence[Message], media: Sequence[Media], limit: int, finish: Finish
    ) -> Prompt:
        with prompt_budget(limit):
            unexpanded, order, usual = self._unexpanded(request, messages, media, limit)
            has_bos = isinstance(unexpanded, list) and self._tokens.starts_with_bos(unexpanded)
            asked = request.add_special_tokens
            return finish(unexpanded, order, usual and not has_bos if asked is None else asked, limit)

    def _unexpanded(
        self, request: Retrieval, messages: Sequence[Message], media: Sequence[Media], limit: int
    ) -> tuple[UnexpandedPrompt, list[int], bool]:
        """The prompt with its placeholders, the order of its media, and whether it usually gets special tokens."""
        template = self._pair if self._pair and request.query else self._single
        instruction = template.tidy(well_formed(request.instruction or ""))
        chat = request.chat
        if chat and self.recipe and not self._scores and request.add_special_tokens is None and _is_one_input(chat):
            instruction = "".join(part.text or "" for message in messages[:-1] for part in message.parts) or instruction
            chat, messages = None, messages[-1:]
        # Without a prompt of its own for media, a model knows them only as a chat has them.
        if not chat and media and template is self._single and template.recipe.template == JOINED:
            chat = Chat((), add_generation_prompt=False)
        if chat:
            if instruction and not any(message.role == "system" for message in messages):
                messages = [Message("system", (Part(instruction),)), *messages]
            usual = self._tokens.has_processor or bool(self.ending)
            return *self._render_chat(replace(chat, messages=tuple(messages)), media, limit), usual

        task = (
            "" if request.input or request.chat or template is self._pair else "query" if request.query else "document"
        )
        if self._text_is_query and not task:
            task = "document" if media else "query"
        return *template.render(messages, media, task, instruction), template.recipe.add_special_tokens


def _with_instruction(request: Retrieval) -> Retrieval:
    """vLLM's clients also give an instruction as a template's variable, which a chat template would ignore."""
    chat = request.chat
    if not chat or not isinstance(instruction := chat.template_variables.get("instruction"), str):
        return request
    plain = replace(chat, template_variables={k: v for k, v in chat.template_variables.items() if k != "instruction"})
    return replace(request, chat=plain, instruction=instruction) if _is_one_input(plain) else request


def _said(role: str, parts: Sequence[Part]) -> tuple[Message, ...]:
    return (Message(role, tuple(replace(part, text=well_formed(part.text)) for part in parts)),)


def _has_media(messages: Sequence[Message]) -> bool:
    return any(part.media_index is not None for message in messages for part in message.parts)


def _is_tag(token: str) -> bool:
    return token[:1] + token[-1:] in ("<>", "[]")


def _is_one_input(chat: Chat) -> bool:
    """Whether a chat is only a user's message, perhaps after an instruction, and says nothing of how it is rendered."""
    if chat.add_generation_prompt or chat.continue_final_message or chat.template_variables or chat.tools:
        return False
    roles = [message.role for message in chat.messages]
    return roles in (["user"], ["system", "user"]) and not _has_media(chat.messages[:-1])
