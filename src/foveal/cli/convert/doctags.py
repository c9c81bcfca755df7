"""Reads DocTags, the markup of granite-docling and SmolDocling.

docling-core parses and writes each element. It takes any `<word>` for a tag, as in `#include <stdio.h>`, and drops an
element that is unclosed, unknown to it, or nested where it expects none. So an answer is first taken apart here, and
docling-core gets one well-formed element at a time.
"""

import re
from dataclasses import dataclass, field
from itertools import groupby

from docling_core.transforms.serializer.html import HTMLDocSerializer
from docling_core.transforms.serializer.markdown import MarkdownDocSerializer, MarkdownParams
from docling_core.types.doc import CodeItem, DoclingDocument, DocTagsDocument, FormulaItem, ListItem

from foveal.cli.convert.markdown import escape, escape_formula
from foveal.cli.convert.pages import Box, PageBlock

MARGINS = ("page_header", "page_footer")

_GRID = 500  # Coordinates run from 0 to this.
_TEXTS = "title|section_header_level_[1-6]|text|caption|footnote|formula|code|list_item|checkbox_(?:un)?selected"
_OTHER_TEXTS = r"paragraph|references?|smiles|(?:key|value)_\d+"  # These are read as plain text.
_LEAF = re.compile(f"{_TEXTS}|{_OTHER_TEXTS}|{'|'.join(MARGINS)}")
_FRAMES = ("otsl", "document_index", "picture", "chart")  # These may have cells and a caption.
_LISTS = ("ordered_list", "unordered_list")
_FILLED_CELLS = ("fcel", "ched", "rhed", "srow")
_CELLS = (*_FILLED_CELLS, "ecel", "lcel", "ucel", "xcel", "nl")
_CHECKBOXES = {"checkbox_selected": "☑", "checkbox_unselected": "☐"}
_TAG = re.compile(r"<(/?)([a-z][a-z_\d]*)>")
_ELEMENT_FOLLOWS = re.compile(r"\s*(\Z|</doctag>|</(un)?ordered_list>|(<(un)?ordered_list>)?<\w+><loc_)")
_LANGUAGE = re.compile(r"\s*<_([^<>\n]{1,30})_>")
_LIST_MARKER = re.compile(r"(?:(\d{1,9})[.)]|[•◦▪■●·*\u2013-])\s+")
_HIDDEN_BRACKET = "\ufdd0"  # A noncharacter, which stands for the text's own "<" while docling-core parses.


@dataclass(slots=True)
class _Element:
    tag: str
    text: str = ""
    coordinates: list[int] = field(default_factory=list)
    cells: list[list[str]] = field(default_factory=list)  # The tag and the text of each.
    list_tag: tuple[str, int] | None = None  # For a list's item, the tag that opened the list, and its offset.


class _Parser:
    """Makes a flat list of elements, whatever the tags' nesting, and loses no text."""

    def __init__(self, text: str) -> None:
        self.elements: list[_Element] = []
        self._leaf: _Element | None = None
        self._frame: _Element | None = None
        self._list_tag: tuple[str, int] | None = None
        position = 0
        for tag in _TAG.finditer(text):
            if self._is_markup(tag, text[position : tag.start()]):
                self._add_text(text[position : tag.start()])
                self._add_tag(tag[2], bool(tag[1]), tag.start())
                position = tag.end()
        self._add_text(text[position:])

    def _is_markup(self, tag: re.Match[str], pending: str) -> bool:
        """Whether something that looks like a tag is one. It may be the page's own text, such as HTML in a listing."""
        is_closing, name = bool(tag[1]), tag[2]
        if re.fullmatch(r"(loc|link)_\d{1,4}|doctag|end_of_utterance|page_break", name):
            return True
        if not is_closing and tag.string.startswith("<loc_", tag.end()):
            return True
        is_last = _ELEMENT_FOLLOWS.match(tag.string, tag.end()) is not None
        if not is_closing and name in _LISTS and is_last:
            return True
        if self._leaf:
            return is_closing and (is_last or name == self._leaf.tag != "code")
        if self._frame and self._frame.cells:
            return name in _CELLS or name in ("caption", "footnote") or (is_closing and name in _FRAMES)
        return is_closing or not pending.strip() or name in _CELLS or bool(_LEAF.fullmatch(name))

    def _add_text(self, text: str) -> None:
        if self._leaf:
            self._leaf.text += text
        elif self._frame and self._frame.cells:
            self._frame.cells[-1][1] += text
        elif text.strip():
            self._open_leaf("text").text = text

    def _add_tag(self, name: str, is_closing: bool, offset: int) -> None:
        if name.startswith("loc_"):
            self._add_coordinate(int(name[4:]) if name[4:].isdecimal() else 0)
            return
        if name.startswith("link_"):
            return
        self._leaf = None
        if name in _LISTS:
            self._list_tag = None if is_closing else (name, offset)
        elif name in _FRAMES:
            self._frame = None if is_closing else self._open(name)
        elif name in _CELLS and not is_closing:
            self._frame = self._frame or self._open("otsl")
            self._frame.cells.append([name, ""])
        elif _LEAF.fullmatch(name) and not is_closing:
            self._open_leaf(name)

    def _add_coordinate(self, value: int) -> None:
        if self._leaf and self._leaf.text.strip():
            self._open_leaf(self._leaf.tag)
        element = self._leaf or self._frame or self._open_leaf("text")
        if len(element.coordinates) < 4:
            element.coordinates.append(value)

    def _open(self, tag: str) -> _Element:
        self.elements.append(_Element(tag))
        return self.elements[-1]

    def _open_leaf(self, tag: str) -> _Element:
        leaf = self._leaf = _Element(tag)
        if tag == "list_item":
            leaf.list_tag = self._list_tag or ("unordered_list", -1)
        is_table_caption = tag == "caption" and self._frame is not None and self._frame.tag == "otsl"
        self.elements.insert(len(self.elements) - is_table_caption, leaf)
        return leaf


def margin_texts(answer: str) -> list[str]:
    """The text of each page header and page footer."""
    return [element.text.strip() for element in _Parser(answer).elements if element.tag in MARGINS]


def blocks(answer: str, as_html: bool, without: frozenset[str] = frozenset()) -> list[PageBlock]:
    """A block for each element or list. `without` are the texts of page headers and footers to leave out."""
    found = []
    elements = [
        element
        for element in _Parser(answer).elements
        if (element.text.strip() or element.cells or element.tag in ("picture", "chart") or "checkbox" in element.tag)
        and not (element.tag in MARGINS and element.text.strip() in without)
    ]
    for _, grouped in groupby(elements, lambda element: element.list_tag or id(element)):
        group = list(grouped)
        found.append(PageBlock(_label(group[0]), _write(group, as_html), _box(group)))
    return found


def _label(element: _Element) -> str:
    if element.cells and element.tag != "chart":
        return "table"
    if element.list_tag:
        return "list"
    return "text" if re.fullmatch(_OTHER_TEXTS, element.tag) else element.tag.partition("_level_")[0]


def _box(group: list[_Element]) -> Box | None:
    if not (boxes := [element.coordinates for element in group if len(element.coordinates) == 4]):
        return None
    xs = [min(value / _GRID, 1) for box in boxes for value in box[::2]]
    ys = [min(value / _GRID, 1) for box in boxes for value in box[1::2]]
    return min(xs), min(ys), max(xs), max(ys)


def _write(group: list[_Element], as_html: bool) -> str:
    first = group[0]
    if first.tag in _FRAMES and not first.cells:
        return "<!-- image -->"
    language = ""
    if first.tag == "code" and (named := _LANGUAGE.match(first.text)):
        language = re.sub(r"[^\w+#]|^unknown$", "", named[1].lower())
        first.text = first.text[named.end() :]
    document = _load(group, as_html)
    if as_html:
        return "\n".join(part.text for part in HTMLDocSerializer(doc=document).get_parts())
    params = MarkdownParams(escape_html=False, escape_underscores=False)  # `_load` has escaped what must be.
    text = MarkdownDocSerializer(doc=document, params=params).serialize().text
    return text.replace("\n", f"{language}\n", 1)  # The first line of code is its fence.


def _load(group: list[_Element], as_html: bool) -> DoclingDocument:
    tags = DocTagsDocument.from_doctags_and_image_pairs([_well_formed(group)], None)
    document = DoclingDocument.load_from_doctags(tags)
    for item, element in zip(document.texts, group, strict=False):
        item.text = element.text.strip()
        if isinstance(item, ListItem) and (marker := _LIST_MARKER.match(item.text)):
            item.text = item.text[marker.end() :]
            item.marker = f"{marker[1]}." if marker[1] else item.marker  # The list may have begun on an earlier page.
        if isinstance(item, CodeItem):
            item.text = element.text.strip("\n").rstrip() if "\n" in item.text else item.text
        elif not as_html:
            item.text = escape_formula(item.text) if isinstance(item, FormulaItem) else escape(item.text)
        elif element.tag in _CHECKBOXES:
            item.text = f"{_CHECKBOXES[element.tag]} {item.text}"
    tags_with_text = (tag for tag, text in group[0].cells if text.strip())
    for cell in (cell for table in document.tables for cell in table.data.table_cells):
        tag = next(tags_with_text, "") if cell.text else ""
        cell.column_header = as_html and tag == "ched"  # Markdown has one header row, and would merge several.
        cell.row_header = as_html and tag in ("rhed", "srow")
        cell.text = cell.text.replace(_HIDDEN_BRACKET, "<")
        cell.text = cell.text if as_html else escape(cell.text, is_cell=True)
    return document


def _well_formed(group: list[_Element]) -> str:
    """The elements' DocTags. Only cells have their text: `_load` gives the rest theirs, exactly as it was written."""
    first = group[0]
    if first.list_tag:
        return f"<{first.list_tag[0]}>{'<list_item></list_item>' * len(group)}</{first.list_tag[0]}>"
    if not first.cells:
        tag = first.tag if re.fullmatch(_TEXTS, first.tag) else "text"
        return f"<{tag}></{tag}>"
    rows: list[list[str]] = [[]]
    for tag, text in first.cells:
        text = text.strip().replace("<", _HIDDEN_BRACKET)
        if tag == "nl":
            rows.append([])
        if text:
            rows[-1].append(f"<fcel>{text}")
        elif tag != "nl":
            rows[-1].append("<ecel>" if tag in _FILLED_CELLS else f"<{tag}>")
    width = max(map(len, rows))
    return "<otsl>" + "".join("".join(row) + "<ecel>" * (width - len(row)) + "<nl>" for row in rows if row) + "</otsl>"
