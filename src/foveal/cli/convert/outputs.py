"""Writes a document as Markdown, HTML or JSON, a page at a time."""

import html
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from foveal.cli.convert import markdown
from foveal.cli.convert.documents import Document
from foveal.cli.convert.pages import Page, PageBlock
from foveal.cli.convert.recipes import Markup
from foveal.cli.replacing import replacing
from foveal.cli.terminal import escape_controls

_JSON_VERSION = 1
_PAGE_NUMBER = (
    r"(?:[-\u2013] ?)?(?:page )?(?:(?P<page>\d{1,4})|[ivx]{1,6})"
    r"(?: ?(?:/|of) ?(?P<count>\d{1,4}))?(?: ?[-\u2013])?"
)
_MOST_OFFSET = 40  # Between a page's place in the file and its printed number, as after a book's front matter.
_FROM_LAYER = "The rest of the page is the PDF's own text, without its layout."
_HTML_HEAD = """<!DOCTYPE html>
<html>
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { max-width: 50rem; margin: 2rem auto; padding: 0 1rem; font: 1rem/1.5 system-ui, sans-serif; }
table { border-collapse: collapse; margin: 1rem 0; }
td, th { border: 1px solid #bbb; padding: 0.2rem 0.5rem; }
pre { overflow-x: auto; padding: 0.5rem; background: #f4f4f4; }
section + section { border-top: 1px solid #ddd; }
.failure { padding: 0.5rem; background: #fdd; }
</style>
"""


@dataclass(frozen=True)
class Output:
    """A document whose pages have all been read. `load` gives one by its number."""

    document: Document
    model: str
    markup: Markup
    load: Callable[[int], Page]

    def write(self, path: Path) -> None:
        """The suffix chooses the format. The file appears whole or not at all."""
        pieces = {".md": self._markdown, ".html": self._html, ".json": self._json}[path.suffix]()
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(pieces)

    def _markdown(self) -> Iterator[str]:
        separator = ""
        for number in self.document.pages:
            page = self.load(number)
            texts = [block.text for block in self._blocks(page, as_html=False, without=self._running_texts[number])]
            if page.failure:
                texts.append(f"> **Page {number} failed.** {markdown.escape(_note(page), is_cell=True)}")
                texts.append(markdown.plain_block("text_layer", page.text_layer, as_html=False).text)
            if page.failure or self.document.page_count > 1:
                texts.insert(0, f"<!-- page {number}{': failed' if page.failure else ''} -->")
            for text in filter(None, texts):
                yield f"{separator}{escape_controls(text)}\n"
                separator = "\n"

    def _html(self) -> Iterator[str]:
        yield f"{_HTML_HEAD}<title>{html.escape(escape_controls(self.document.path.name))}</title>\n</head>\n<body>\n"
        for number in self.document.pages:
            page = self.load(number)
            texts = [block.text for block in self._blocks(page, as_html=True, without=self._running_texts[number])]
            if page.failure:
                texts.append(f'<p class="failure"><b>Page {number} failed.</b> {html.escape(_note(page))}</p>')
                texts.append(markdown.plain_block("text_layer", page.text_layer, as_html=True).text)
            yield "\n".join([f'<section id="page-{number}">', *map(escape_controls, texts), "</section>\n"])
        yield "</body>\n</html>\n"

    def _json(self) -> Iterator[str]:
        head = {"version": _JSON_VERSION, "source": self.document.relative.as_posix(), "model": self.model}
        yield json.dumps(head, ensure_ascii=False).removesuffix("}") + ', "pages": ['
        for index, number in enumerate(self.document.pages):
            page = self.load(number)
            blocks = list(self._blocks(page, as_html=False))
            if page.text_layer:
                blocks.append(markdown.plain_block("text_layer", page.text_layer, as_html=False))
            entries = [{"label": block.label, "box": block.box, "markdown": block.text} for block in blocks]
            entry = {"page": number, "failure": page.failure or None, "blocks": entries}
            yield f"{',' if index else ''}\n{json.dumps(entry, ensure_ascii=False)}"
        yield "\n]}\n"

    def _blocks(self, page: Page, as_html: bool, without: frozenset[str] = frozenset()) -> Iterable[PageBlock]:
        for transcript in page.transcripts:
            if self.markup == "doctags":
                from foveal.cli.convert import doctags  # Imported late: docling-core takes seconds to load.

                blocks = doctags.blocks(transcript.text, as_html, without)
            elif self.markup == "grounded":
                blocks = markdown.grounded_blocks(transcript.text, as_html)
            else:
                blocks = markdown.blocks(transcript.text, as_html)
            for block in blocks:
                yield _on_page(block, transcript.top, transcript.bottom)

    @cached_property
    def _running_texts(self) -> dict[int, frozenset[str]]:
        """For each page, its number as printed, and the headers and footers that an earlier page has had."""
        running = dict.fromkeys(self.document.pages, frozenset[str]())
        if self.markup != "doctags":
            return running
        from foveal.cli.convert import doctags

        seen = {""}
        for number in running:
            texts = [text for each in self.load(number).transcripts for text in doctags.margin_texts(each.text)]
            rests = {text: _without_page_number(text, number, self.document.page_count) for text in texts}
            running[number] = frozenset(text for text, rest in rests.items() if rest in seen)
            seen.update(rests.values())
        return running


def _without_page_number(text: str, page: int, page_count: int) -> str:
    """Only a number at either end that is near the page's own counts, since an invoice's number or a sum must stay."""

    def strip(found: re.Match[str]) -> str:
        is_near = abs(int(found["page"] or page) - page) <= _MOST_OFFSET
        return "" if is_near and int(found["count"] or 0) <= page_count + _MOST_OFFSET else found[0]

    text = " ".join(text.lower().split())
    return re.sub(rf" {_PAGE_NUMBER}$", strip, re.sub(rf"^{_PAGE_NUMBER}($| )", strip, text))


def _on_page(block: PageBlock, band_top: float, band_bottom: float) -> PageBlock:
    if not block.box:
        return block
    left, top, right, bottom = block.box
    top, bottom = (band_top + share * (band_bottom - band_top) for share in (top, bottom))
    return replace(block, box=(round(left, 4), round(top, 4), round(right, 4), round(bottom, 4)))


def _note(page: Page) -> str:
    return " ".join([*page.failure.split(), *([_FROM_LAYER] if page.text_layer else [])])
