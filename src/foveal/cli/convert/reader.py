"""Has the model transcribe a page, and tries other ways when it loops or runs out of room."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from foveal.cli.convert import pictures
from foveal.cli.convert.ink import Ink
from foveal.cli.convert.loops import Loop, PageLoopDetector, has_close_repeats
from foveal.cli.convert.model import ServedModel
from foveal.cli.convert.pages import Page, Transcript
from foveal.cli.convert.pictures import View
from foveal.cli.convert.symbols import text_not_in, words
from foveal.cli.sender import Events, Sender, ServerFailure
from foveal.cli.server import Refused

_ROUTE = "/v1/chat/completions"
_LOOPED = "The model repeated itself."
_TOO_LONG = "The answer reached the end of the context."
_INCOMPLETE = "The model left out much of the page."
# This bans only a pattern of one or two tokens, once it has run for ten. Rows and cells may still repeat.
_FILLER_BAN = {"vllm_xargs": {"ngram_size": 10, "window_size": 12}}
_ONE_TOKEN_OF_A_NUMBER = {"max_tokens": 1, "structured_outputs": {"regex": " ?[0-9ivx].*"}}
_LEADER = re.compile(r"(\. ?){5} ?(\d+|[ivx]+)\b")
_MARGIN = re.compile(r"<(page_header|page_footer)>.*?</\1>", re.DOTALL)
_EMPTY_TABLE = re.compile(r"<otsl>(<loc_\d+>){4}\s*(</otsl>|<caption>)")
_FIGURE = re.compile(r"<picture>|<chart>|<\|ref\|>")
_LEAST_SHARE, _LEAST_FIRST_SHARE = 0.85, 0.7  # Of the text layer's words, in a retry and in a first reading.
_FEWEST_WORDS = 20  # A text layer with fewer may be a stamp on a scan.


@dataclass(frozen=True, slots=True)
class _Answer:
    text: str  # Without the loop, if there was one.
    failure: str = ""
    loop: Loop | None = None


class PageReader:
    """Reads one page. `on_token` is called as tokens arrive."""

    def __init__(self, sender: Sender, model: ServedModel, text_layer: str, on_token: Callable[[], None]) -> None:
        self._sender = sender
        self._model = model
        self._text_layer = text_layer
        self._on_token = on_token
        self._doubted: list[str] = []  # The readings that were stopped at a repeat which may be true.
        self._best: list[Transcript] = []  # The good text of the reading that got furthest.

    async def read(self, whole: View) -> Page:
        failure = ""
        try:
            for other_views in (None, pictures.smaller, pictures.halves):
                if failure == _TOO_LONG and other_views is pictures.smaller:
                    continue
                views = await asyncio.to_thread(other_views, whole) if other_views else [whole]
                transcripts, problem = await self._read_views(views, Ink(whole.png), is_retry=bool(failure))
                if not problem:
                    return Page(tuple(transcripts))
                failure = failure or problem
        except (Refused, ServerFailure) as error:
            failure = f"{failure} {error.message}".strip()
        rest = text_not_in(self._text_layer, " ".join(transcript.text for transcript in self._best))
        return Page(tuple(self._best), failure, rest)

    async def _read_views(self, views: list[View], ink: Ink, is_retry: bool) -> tuple[list[Transcript], str]:
        transcripts: list[Transcript] = []
        for view in views:
            answer = await self._ask(view)
            transcripts.append(Transcript(answer.text, view.top, view.bottom))
            self._keep_if_best(transcripts)
            if answer.loop and answer.loop.is_filler and answer.text.strip():
                with suppress(Refused):  # Not every chat template can continue an answer.
                    answer = await self._go_on(view, answer.text.rstrip())
                transcripts[-1] = Transcript(answer.text, view.top, view.bottom)
                self._keep_if_best(transcripts)
                is_retry = True
            if answer.failure:
                return transcripts, answer.failure
        return transcripts, _INCOMPLETE if self._lacks_much(transcripts, ink, is_retry) else ""

    async def _go_on(self, view: View, begun: str) -> _Answer:
        """Continue after endless dots. The prefix cache has the picture and the good text, so this costs no tower.

        With only the ban, a model may write a table of contents without its page numbers. Once it has been made to end
        one leader with a number, it ends the rest so too. That needs evidence, since a form's dots lead to nothing.
        """
        if not _LEADER.search(self._text_layer):
            answer = await self._ask(view, begun, _FILLER_BAN)
            if self._text_layer or not (answer.loop and answer.loop.is_filler):
                return answer
        is_in_table = begun.rfind("<otsl>") > begun.rfind("</otsl>")
        begun += " . . .<fcel>" if is_in_table else " . . ."
        return await self._ask(view, (await self._ask(view, begun, _ONE_TOKEN_OF_A_NUMBER)).text, _FILLER_BAN)

    def _keep_if_best(self, transcripts: list[Transcript]) -> None:
        self._best = max(self._best, list(transcripts), key=lambda each: word_counts(each).total())

    def _lacks_much(self, transcripts: list[Transcript], ink: Ink, is_retry: bool) -> bool:
        """A model may escape a loop by ending the page, so a retry must have most of the words that are known.

        A first reading with a figure need only have a body, since a text layer has the figure's labels too.
        No reading may have a table without cells, which granite-docling sometimes writes in place of a real one.
        """
        found = word_counts(transcripts)
        layer = Counter(words(self._text_layer))
        has_layer = layer.total() >= _FEWEST_WORDS
        text = "".join(transcript.text for transcript in transcripts)
        if _EMPTY_TABLE.search(text):
            return True
        has_body = bool(words(_MARGIN.sub("", text))) or bool(_FIGURE.search(text))
        if not has_body and (found.total() < layer.total() / 2 if has_layer else ink.has_more_than(found.total())):
            return True
        if not is_retry:
            shared = (found & layer).total()
            agrees = has_layer and shared >= _LEAST_SHARE * found.total()  # The text layer is not a poor OCR's.
            return agrees and shared < _LEAST_FIRST_SHARE * layer.total() and _is_all_text(text)
        best = word_counts(self._best)
        is_garbled = best.total() >= _FEWEST_WORDS and (best & layer).total() < best.total() / 2
        if has_layer and not is_garbled:
            return (found & layer).total() < _LEAST_SHARE * layer.total()
        return found.total() < best.total() / 2

    async def _ask(self, view: View, begun: str = "", fields: dict[str, Any] | None = None) -> _Answer:
        ban = self._model.recipe.ngram_ban
        if not fields and ban and self._text_layer and not has_close_repeats(self._text_layer):
            fields = {"vllm_xargs": ban}

        async def read(events: Events) -> _Answer:
            detector = PageLoopDetector(self._text_layer, Ink(view.png), self._doubted)
            loop = detector.add(begun)
            reason = None
            async for event in events:
                self._on_token()
                for choice in event.get("choices") or ():
                    reason = choice.get("finish_reason") or reason
                    loop = loop or detector.add((choice.get("delta") or {}).get("content") or "")
                if loop:
                    if not loop.is_certain:
                        self._doubted.append(detector.text)
                    return _Answer(detector.text[: loop.start], _LOOPED, loop)
            if reason == "stop" or fields is _ONE_TOKEN_OF_A_NUMBER:
                return _Answer(detector.text)
            return _Answer(detector.finished_text, _TOO_LONG if reason == "length" else _LOOPED)

        request = self._model.request(view, self._text_layer, begun, fields or {})
        return await self._sender.stream(_ROUTE, request, read)


def _is_all_text(text: str) -> bool:
    """Whether the answer shows that its page has no figure and no formula. Only DocTags can show that."""
    return "<doctag>" in text and "<formula>" not in text and not _FIGURE.search(text)


def word_counts(transcripts: Iterable[Transcript]) -> Counter[str]:
    return Counter(word for transcript in transcripts for word in words(transcript.text))
