"""Turning a request into a prompt: apply the chat template, plan each media item, and expand its placeholder.

An item's plan says how it will be resized and how many tokens it takes. It is made from the item's header alone, so the
renderer never decodes media.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise

from foveal.checkpoint import Checkpoint
from foveal.checkpoint.context import check_context, model_context
from foveal.errors import ContextTooLong, InvalidRequest, StartupError
from foveal.families import Family
from foveal.formats import marks
from foveal.formats.surrogates import well_formed, well_formed_chat
from foveal.formats.tokenizer_files import TokenizerFiles
from foveal.placeholders.budget import current_budget, prompt_budget
from foveal.placeholders.expansion import expand_ids
from foveal.placeholders.rules import BoundRule, Expanded, Rule, apply_rules
from foveal.records import (
    Chat,
    Media,
    Modality,
    Options,
    Plan,
    Prompt,
    RenderRequest,
    RenderResponse,
    Retrieval,
    Span,
    Syntax,
)
from foveal.services.renderer.retrieval.prompts import RetrievalPrompts
from foveal.services.renderer.retrieval.requests import check_retrieval, field_of, parts_of, token_limit
from foveal.services.renderer.retrieval.truncation import cut_ids
from foveal.services.renderer.tokens import HfPromptTokenizer, MistralPromptTokenizer, UnexpandedPrompt
from foveal.settings import Settings

_ROLES = ("system", "user", "assistant", "tool")
# Rendering costs, in bytes of text that take as long: for one token, and for one message, content part or tool call.
_TOKEN_COST = 16
_PART_COST = 64
_ONLY_TOKEN_IDS = "This model was started with --skip-tokenizer-init, so it takes token ids, and no text or chat."


class Renderer:
    """Renders prompts for one model, without gRPC. It keeps no state between calls, so any thread may call it."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings = Settings("")) -> None:
        checkpoint = checkpoint.in_mode(settings.tokenizer_mode)
        self.checkpoint = checkpoint
        self.settings = settings
        self.prompter = Family.of(checkpoint).prompter()
        self.options = self.prompter.default_options(settings.mm_processor_kwargs)
        self.context = settings.max_model_len or model_context(checkpoint.text_config)

        eos = checkpoint.generation.get("eos_token_id")
        self._tokenizer_files = TokenizerFiles(checkpoint) if settings.skip_tokenizer_init else None
        if settings.skip_tokenizer_init:
            added = checkpoint.json("tokenizer.json").get("added_tokens", ())
            vocabulary = {token["content"]: token["id"] for token in added}
            eos = checkpoint.text_config.get("eos_token_id") if eos is None else eos
            eos_token = checkpoint.json("tokenizer_config.json").get("eos_token")
            tokenizer_eos = vocabulary.get(eos_token["content"] if isinstance(eos_token, dict) else eos_token)
        else:
            vocabulary = self.tokens.vocabulary
            tokenizer_eos = self.tokens.eos_token_id
        self.longest_token = max(map(len, vocabulary), default=1)
        self.marks = {mark: vocabulary[mark] for mark in marks.ALL if mark in vocabulary}
        stops = [
            *(eos if isinstance(eos, list) else [eos]),
            tokenizer_eos,
            *map(vocabulary.get, self.prompter.stop_tokens),
        ]
        self.stop_token_ids = tuple(sorted({stop for stop in stops if stop is not None}))
        self.retrieval: RetrievalPrompts | None = None
        if checkpoint.pooling and not settings.skip_tokenizer_init:
            if not isinstance(self.tokens, HfPromptTokenizer):
                raise StartupError("An embedding model or a reranker needs --tokenizer-mode hf.")
            from_flag = bool(settings.chat_template)
            self.retrieval = RetrievalPrompts(checkpoint, checkpoint.pooling, self.tokens, from_flag, self._chat)

    @cached_property
    def tokens(self) -> HfPromptTokenizer | MistralPromptTokenizer:
        """The tokenizer with its chat format. Under --skip-tokenizer-init it is loaded only if an item needs it."""
        files = self._tokenizer_files
        with files.restored() if files else nullcontext(self.checkpoint) as checkpoint:
            if not checkpoint.uses_mistral_tokenizer:
                prompter = Family.of(checkpoint).prompter() if files else self.prompter  # It may read the template.
                return HfPromptTokenizer(checkpoint, prompter, self.settings)
            if self.settings.chat_template:
                raise StartupError("Mistral's tokenizer has no template. Use --chat-template with --tokenizer-mode hf.")
            return MistralPromptTokenizer(checkpoint, self.settings)

    def hidden_cost(self, request: RenderRequest) -> int:
        """Estimate the work that a request's size in bytes does not show, in bytes of text that take as long.

        For example, a short media header can expand to many tokens.
        """
        messages = request.chat.messages if request.chat else ()
        parts = sum(1 + len(message.parts) + len(message.tool_calls) for message in messages)
        tokens = len(request.token_ids)
        if request.retrieval:
            parts += len(parts_of(request.retrieval))
            tokens += len(request.retrieval.token_ids)
        for media in request.media:
            with suppress(InvalidRequest):  # `render` reports the bad item later.
                if media.modality in self.prompter.placeholders:
                    _check_header(media)
                    tokens += self.prompter.plan_item(media, self.options | request.processor_options).tokens
        # A prompt that cannot fit is refused before its tokens are made, so they cost nothing.
        fits = tokens < (request.max_model_len or self.context)
        return _PART_COST * parts + (_TOKEN_COST * tokens if fits else 0)

    def render(self, request: RenderRequest) -> RenderResponse:
        limit = request.max_model_len or self.context
        with prompt_budget(limit):
            return self._render(request, limit)

    def _render(self, request: RenderRequest, limit: int) -> RenderResponse:
        given = (request.chat, request.text, request.token_ids or None, request.retrieval)
        if sum(each is not None for each in given) != 1:
            raise InvalidRequest("Give one of a chat, a text and token ids.", param="prompt")
        for media in request.media:
            if media.modality not in self.prompter.placeholders:
                raise media.refuse(f"cannot be used: {self.prompter.other_modalities.format(media.modality.word)}.")
            _check_header(media)
        options = self.options | self.prompter.check_options(request.processor_options)
        if self.prompter.needs_expansions and any(item.header.width and not item.expansion for item in request.media):
            return RenderResponse(Prompt(()), (), needs_expansions=True)

        syntax = None
        if request.retrieval:
            prompt = self._retrieval_prompt(request, request.retrieval, options, limit)
            if not prompt.token_ids:
                raise InvalidRequest("The input is empty. Give some text or media.", field_of(request.retrieval))
        else:
            unexpanded, order = self._unexpanded(request, limit)
            add_special = None if request.chat else request.add_special_tokens
            prompt = self._finish(request, options, unexpanded, order, add_special, limit)
            syntax = self._syntax(unexpanded) if request.chat else None
        prompt = replace(prompt, positions=self.prompter.positions(prompt, request.media))
        layouts = tuple(self.prompter.layout(span.plan) for span in prompt.spans)
        return RenderResponse(prompt, self.stop_token_ids, layouts, syntax)

    def _retrieval_prompt(self, request: RenderRequest, retrieval: Retrieval, options: Options, limit: int) -> Prompt:
        """Make the prompt of an embedding model or a reranker. It may fill the context, since no answer follows."""
        if not self.checkpoint.pooling:
            raise InvalidRequest("This model writes text. To embed or score with it, serve it with --runner pooling.")
        check_retrieval(retrieval, request.media, limit)
        finish = partial(self._finish, request, options)
        most = token_limit(retrieval, limit)
        try:
            if retrieval.token_ids:
                token_ids = retrieval.token_ids
                if most and not request.media:
                    ending = self.retrieval.ending if self.retrieval else ()
                    token_ids = cut_ids(token_ids, most, retrieval.truncate_left, ending)
                check_context(len(token_ids), None, limit + 1)
                with prompt_budget(limit + 1):
                    return finish(token_ids, range(len(request.media)), False, limit + 1)
            if not self.retrieval:
                raise InvalidRequest(_ONLY_TOKEN_IDS, field_of(retrieval))
            if not (most or retrieval.max_query_tokens or retrieval.max_document_tokens):
                self._check_size([part.text or "" for part in parts_of(retrieval)], limit + 1)
            self._check_size([retrieval.instruction or ""], limit + 1)
            return self.retrieval.render(retrieval, request.media, limit, finish)
        except ContextTooLong as error:
            if error.param:
                raise
            # The shared steps speak of room for an answer.
            remedy = "Send fewer or smaller media." if most else "Shorten it, or set truncate_prompt_tokens to -1."
            reason = f"The input is too long: the maximum context length is {limit} tokens (--max-model-len). {remedy}"
            raise ContextTooLong(reason, field_of(retrieval)) from None

    def _finish(
        self,
        request: RenderRequest,
        options: Options,
        unexpanded: UnexpandedPrompt,
        order: Sequence[int],
        add_special: bool | None,
        limit: int,
    ) -> Prompt:
        """Plan the media, expand their placeholders, and refuse a prompt of `limit` tokens or more."""
        plans = {index: self.prompter.plan_item(request.media[index], options) for index in order}
        check_context(sum(plans[index].tokens for index in order), None, limit, exact=False)
        try:
            prompt = self._prompt(unexpanded, request.media, order, plans, add_special)
        except InvalidRequest as error:
            if not isinstance(error, ContextTooLong):  # That names no field, wherever it is found.
                error.param = error.param or _field(request)
            raise
        check_context(len(prompt.token_ids), None, limit)
        return prompt

    def _syntax(self, unexpanded: UnexpandedPrompt) -> Syntax:
        """Describe how the answer marks tool calls and reasoning.

        A template may end the prompt with <think>, which starts the answer inside its reasoning, or with </think>,
        which turns reasoning off. Gemma 4's does the same with its thought channel.
        """
        chat_format = self.tokens.format
        ending = unexpanded[-1].text.rstrip() if isinstance(unexpanded, list) else ""
        reasoning = marks.reasoning_marks(self.tokens.calls, self.marks)
        may_think = chat_format.may_think and not ending.endswith(reasoning.end)
        thinking = may_think and ending.endswith(reasoning.start + reasoning.label)
        return Syntax(self.tokens.calls, self.marks, may_think, thinking)

    def _unexpanded(self, request: RenderRequest, limit: int) -> tuple[UnexpandedPrompt, Sequence[int]]:
        """Return the prompt with its placeholders still in it, and the media's indices in order of appearance."""
        if request.token_ids:
            check_context(len(request.token_ids), None, limit, exact=not request.media)
            return tuple(request.token_ids), range(len(request.media))
        if self.settings.skip_tokenizer_init:
            raise InvalidRequest(_ONLY_TOKEN_IDS, _field(request))
        if request.chat is not None:
            return self._chat(request.chat, request.media, limit)
        self._check_size([request.text or ""], limit)
        return well_formed(request.text or ""), range(len(request.media))

    def _chat(self, chat: Chat, media: Sequence[Media], limit: int) -> tuple[UnexpandedPrompt, list[int]]:
        """Check a chat against the limits, and then apply the chat format. The result is as for `_unexpanded`."""
        parts = [part for message in chat.messages for part in message.parts]
        if not chat.messages or any(message.role not in _ROLES for message in chat.messages):
            raise InvalidRequest(f"Give at least one message, with roles among {', '.join(_ROLES)}.", "messages")
        if any(part.media_index is not None and part.media_index >= len(media) for part in parts):
            raise InvalidRequest(f"A part refers to an item past the request's {len(media)}.", "messages")
        if chat.continue_final_message and any(part.media_index is not None for part in chat.messages[-1].parts[-1:]):
            raise InvalidRequest("Only a message that ends in text can be continued.", "continue_final_message")
        check_context(chat.fewest_tokens, None, limit, exact=False)
        names = [message.name + message.tool_call_id + message.reasoning for message in chat.messages]
        calls = [call.id + call.name + call.arguments for message in chat.messages for call in message.tool_calls]
        self._check_size([*(part.text or "" for part in parts), *names, *calls, *chat.tools], limit)
        self._check_size([str(chat.template_variables)], limit)
        for text in (*chat.tools, *(call.arguments for message in chat.messages for call in message.tool_calls)):
            current_budget().spend_values(text)
        try:
            chat = well_formed_chat(chat)
        except RecursionError:
            raise InvalidRequest("chat_template_kwargs is nested too deeply.", "chat_template_kwargs") from None
        unexpanded, order = self.tokens.chat(chat, media)
        # At least every second piece of the prompt becomes a token.
        check_context(len(unexpanded) // 2, None, limit, exact=False)
        return unexpanded, order

    def _check_size(self, texts: Sequence[str], limit: int) -> None:
        """Refuse text that cannot fit however it tokenizes, before spending seconds on it."""
        check_context(sum(map(len, texts)) // self.longest_token, None, limit, exact=False)

    def _prompt(
        self,
        unexpanded: UnexpandedPrompt,
        media: Sequence[Media],
        order: Sequence[int],
        plans: dict[int, Plan],
        add_special: bool | None,
    ) -> Prompt:
        """Expand the placeholders and tokenize. `plans` is keyed by an item's index in `media`."""
        rules = [
            Rule(modality.word, target, lambda item, index: self.prompter.replacement(media[item], plans[item], index))
            for modality, target in self.prompter.placeholders.items()
        ]
        items = {rule.modality: [i for i in order if media[i].modality.word == rule.modality] for rule in rules}
        expanded = self._expand(unexpanded, apply_rules(rules, items), add_special)
        bidirectional = {each.word for each in self.prompter.placeholders if self.prompter.is_bidirectional(each)}
        spans = [
            Span(
                index,
                plans[index],
                found.offset,
                found.length,
                found.embedded,
                found.embedded if modality in bidirectional else (),
            )
            for modality, ranges in expanded.ranges.items()
            for index, found in zip(items[modality], ranges, strict=True)
        ]
        for span in spans:
            if (slots := sum(run.length for run in span.embedded)) != span.plan.tokens:
                reason = f"has {span.plan.tokens} embeddings, but its place in the prompt has {slots} slots for them."
                raise media[span.media_index].refuse(reason)
        return Prompt(expanded.token_ids, tuple(sorted(spans, key=lambda span: span.offset)))

    def _expand(self, unexpanded: UnexpandedPrompt, bound_rules: list[BoundRule], add_special: bool | None) -> Expanded:
        if self.settings.skip_tokenizer_init and isinstance(unexpanded, tuple):
            # Only an item whose placeholder or replacement is text is worth loading the tokenizer for.
            if not any(each.has_text and each.replacements for each in bound_rules):
                return expand_ids(unexpanded, [each for each in bound_rules if not each.has_text], None)
            if self._tokenizer_files and not self._tokenizer_files.has_tokenizer:
                raise InvalidRequest("This model's placeholders are text, so media need its tokenizer's files.")
        return self.tokens.expand(unexpanded, bound_rules, add_special)


def _field(request: RenderRequest) -> str:
    """The request field that an error about the prompt names."""
    if request.retrieval:
        return field_of(request.retrieval)
    return "prompt" if request.chat is None else "messages"


def _check_header(media: Media) -> None:
    """Refuse a header that lacks a field needed for the item's plan.

    Precomputed embeddings may leave out the size of the media that they came from.
    """
    header = media.header
    if header.embeddings and not (header.width or header.samples):
        return
    if media.modality is Modality.AUDIO:
        if not (header.samples and header.sample_rate):
            raise media.refuse("has no samples or no sample rate.")
    elif not (header.width and header.height):
        raise media.refuse("has no width or no height.")
    if media.modality is Modality.VIDEO:
        if not header.frame_times:
            raise media.refuse("has no frames.")
        if not (
            all(0 <= a <= b < math.inf for a, b in pairwise((0, *header.frame_times)))
            and 0 <= header.duration < math.inf
        ):
            raise media.refuse("needs a finite duration, and frame times that are finite and never fall.")
