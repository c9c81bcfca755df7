"""One choice of an answer: from its token ids to its text, its reasoning and its tool calls."""

from collections.abc import Mapping
from dataclasses import replace

from llguidance import LLTokenizer

from foveal.formats.calls.xml import ParameterTypes
from foveal.formats.tokenizer import DecodingTokenizer
from foveal.records import Chat, FinishReason, GenerateRequest, GenerateResponse, Logprob, Syntax
from foveal.services.gateway.outputs.detokenizer import Detokenizer
from foveal.services.gateway.outputs.doctags import tag_of, writes_doctags
from foveal.services.gateway.outputs.parser import OutputParser, ParsedOutput
from foveal.services.gateway.outputs.stop_strings import StopStrings
from foveal.services.gateway.request import Delta, Request, Usage


class Choice:
    """Passes one choice's tokens through the detokenizer, the stop strings and the output parser."""

    def __init__(
        self,
        request: Request,
        generate: GenerateRequest,
        syntax: Syntax | None,
        tokenizer: DecodingTokenizer,
        vocabulary: LLTokenizer | None,
        tool_types: Mapping[str, ParameterTypes] | None = None,
    ) -> None:
        chat = request.prompt if isinstance(request.prompt, Chat) else None
        prompt_ids = generate.prompt.token_ids
        before = () if chat and not chat.continue_final_message else prompt_ids
        self._detokenizer = Detokenizer(tokenizer, request.skip_special_tokens, before)
        self._stops = StopStrings(request.stop, request.keeps_stop)
        self._tokenizer = tokenizer
        self._restores_tags = request.skip_special_tokens and writes_doctags(tokenizer)
        self._stop_tokens = generate.sampling.stop_token_ids
        self._prompt_tokens = len(prompt_ids)
        self._vocabulary = vocabulary
        self._parser = None
        self._marks = {}
        if chat and syntax and request.tool_choice:
            tools = request.tool_choice if chat.tools else None
            self._parser = OutputParser(syntax, tools, "grammar" in request.sampling, tool_types)
            self._marks = self._parser.mark_texts()
        self._accepted = self._rejected = 0
        self.generated = 0

    def add(self, response: GenerateResponse, cached_tokens: int) -> Delta:
        """Process a response token by token, so that text and counts do not depend on how tokens are grouped."""
        texts = list[str]()
        reason = None
        parser = self._parser
        for count, token in enumerate(response.token_ids, 1):
            reason = response.finish_reason if count == len(response.token_ids) else None
            texts.append(self._stops.add(self._text(token, reason), last=bool(reason)))
            if parser:
                parser.add(texts[-1], last=bool(reason or self._stops.found))
            if self._stops.found or (parser and parser.done):
                reason = FinishReason.STOP
                break
        if reason is FinishReason.STOP and parser and parser.calls:
            reason = FinishReason.TOOL_CALLS
        self.generated += len(texts)
        self._accepted += response.accepted_prediction_tokens
        self._rejected += response.rejected_prediction_tokens
        accepted = min(self._accepted, self.generated)  # A stop string may cut a draft short.
        reasoning_tokens = parser.reasoning_tokens if parser else 0
        parsed = parser.take() if parser else ParsedOutput("".join(texts))
        return Delta(
            parsed.text,
            response.token_ids[: len(texts)],
            reason,
            Usage(self._prompt_tokens, self.generated, cached_tokens, reasoning_tokens, accepted, self._rejected),
            response.choice,
            parsed.reasoning,
            tuple(parsed.calls),
            tuple(
                replace(
                    position, chosen=self._with_bytes(position.chosen), top=tuple(map(self._with_bytes, position.top))
                )
                for position in response.logprobs[: len(texts)]
            ),
            self._stops.found,
        )

    def _text(self, token: int, reason: FinishReason | None) -> str:
        if reason and token in self._stop_tokens:
            text = ""
        elif token in self._marks:
            text = self._detokenizer.add_mark(self._marks[token])
        elif self._restores_tags and (tag := tag_of(token, self._tokenizer)):
            text = self._detokenizer.add_mark(tag)
        else:
            text = self._detokenizer.add(token)
        return text + self._detokenizer.pending() if reason else text

    def _with_bytes(self, logprob: Logprob) -> Logprob:
        """The logprob with its token's bytes filled in, if the vocabulary has the token."""
        if self._vocabulary is None or logprob.token_id >= self._vocabulary.vocab_size:
            return logprob
        return Logprob(logprob.token_id, logprob.logprob, self._vocabulary.decode_bytes([logprob.token_id]))
