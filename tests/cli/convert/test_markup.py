import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from foveal.cli.convert import doctags, markdown
from support.ocr_server import element, table

CODE = '#include <stdio.h>\nint a_b = c < d && e > *f;\n    puts("<text>x</text> </code> ```");'


def written(answer, as_html=False):
    return "\n\n".join(block.text for block in doctags.blocks(answer, as_html))


def shown(text):
    """What a reader of the Markdown sees."""
    return html.unescape(re.sub(r"<[^>]*>", "", MarkdownIt().enable(["table", "strikethrough"]).render(text))).strip()


def test_code_arrives_intact_with_its_language():
    assert written(element("code", f"<_C++_>{CODE}")) == f"````c++\n{CODE}\n````"
    assert written(element("code", "<_unknown_>  a\n    b")) == "```\n  a\n    b\n```"
    assert written(element("code", CODE), as_html=True) == f"<pre><code>{html.escape(CODE, quote=False)}</code></pre>"


def test_a_formula_arrives_intact():
    formula = r"a_{i} <b \cdot c> \frac{x_1}{y_2}"
    assert written(element("formula", formula)) == f"$${formula.replace('<b', '< b')}$$"
    assert "<mfrac>" in written(element("formula", formula), as_html=True)
    assert written(element("text", r"Let $x_{1} <y_{2}$ hold")) == r"Let $x_{1} < y_{2}$ hold"
    assert r"$\vert{}x\vert{}$" in written(table(["$|x|$"]))
    assert "<img" not in written(element("text", "$<img src=x>$"))


@pytest.mark.parametrize(
    "text",
    [
        "Use <file> or <title>, as in <b>this</b>",
        "__init__ and *ptr or **argv",
        "# not a heading",
        "- 5 degrees",
        "* Prices exclude VAT",
        "a ~~b~~ c",
        "Set $HOME/<user>/bin:$PATH",
        "&lt; is ![an](http://entity) `quoted' `twice'",
        r"C:\*.txt and \\host",
        "$5 <script>alert(1)</script> $ each",
    ],
)
def test_text_shows_as_it_was_written(text):
    assert shown(written(element("text", text))) == text
    assert shown(written(table(["Head"], [text]))).split("\n")[-1] == text
    assert html.escape(text, quote=False) in written(element("text", text), as_html=True)


def test_ordinary_text_is_not_escaped():
    text = "Call asn1_read_value(a, *b) if x < y & z > 2 [1]"
    assert written(element("text", text)) == text


def test_a_table_keeps_its_cells_spans_and_caption():
    cells = "<ched>Name<ched>Limits<lcel><nl><fcel>a|b<fcel><5<fcel>x > 1<nl><fcel><fcel>0.10<nl>"
    answer = element("otsl", cells + element("caption", "Table 1"))
    caption, _, head, _, *rows = written(answer).splitlines()
    assert caption == "Table 1"
    assert [[cell.strip() for cell in row.split("|")[1:-1]] for row in (head, *rows)] == [
        ["Name", "Limits", "Limits"],
        ["a&#124;b", "<5", "x > 1"],
        ["", "0.10", ""],
    ]
    assert '<th colspan="2">Limits</th></tr><tr><td>' in written(answer, as_html=True)


def test_html_shows_which_boxes_are_ticked():
    answer = element("checkbox_selected", "Yes") + element("checkbox_unselected", "No")
    assert written(answer, as_html=True) == "<p>☑ Yes</p>\n\n<p>☐ No</p>"


def test_a_markdown_model_s_formula_of_several_lines_stays_whole_in_html():
    formula = "$$\na\n=\nc\n- b\n$$"
    assert markdown.blocks(f"So\n{formula}\nholds", True)[0].text == f"<p>So</p>\n<p>{formula}</p>\n<p>holds</p>"


def test_lists_keep_their_numbers_and_what_is_nested_in_them():
    items = element("list_item", "3. Third") + element("list_item", "4. Fourth")
    nested = f"<unordered_list>{element('list_item', '• Inner')}</unordered_list>{element('code', 'make')}"
    answer = f"<ordered_list>{items}{nested}{element('list_item', 'Last')}</ordered_list>"
    assert written(answer) == "3. Third\n4. Fourth\n\n- Inner\n\n```\nmake\n```\n\n- Last"


@pytest.mark.parametrize(
    "answer",
    [
        "<doctag><text><loc_1><loc_2><loc_3><loc_4>kept",
        "<text><loc_1><loc_2><loc_3><loc_4>kept</section_header_level_1>\n</doctag>",
        "<otsl><loc_1><loc_2><loc_3><loc_4><fcel>kept<fcel>",
        "<unordered_list><list_item>kept",
        "<paragraph>kept</paragraph>",
        "<key_value_region><loc_1><loc_2><loc_3><loc_4><key_0><loc_1><loc_2><loc_3><loc_4>kept<link_1></key_0>",
        "<picture><loc_1><loc_2><loc_3><loc_4><logo><caption>kept</caption></picture>",
        "<chart><loc_1><loc_2><loc_3><loc_4><bar_chart><fcel>kept<nl></chart>",
        "<loc_1><loc_2><loc_3><loc_4>kept",
        "kept",
    ],
)
def test_no_text_is_dropped_however_it_is_tagged(answer):
    assert re.findall(r"\w+", written(answer).replace("<!-- image -->", "")) == ["kept"]


PIECES = ["otsl", "text", "code", "list_item", "ordered_list", "picture", "caption", "formula", "page_header", "title"]
TAGS = [*PIECES, *(f"/{name}" for name in PIECES), "fcel", "ecel", "lcel", "ucel", "xcel", "nl", "loc_7", "loc_x"]


@given(st.lists(st.sampled_from([*(f"<{tag}>" for tag in TAGS), "word", " ", "<", "\n"]), max_size=25), st.booleans())
def test_any_jumble_of_tags_is_read(pieces, as_html):
    assert ("word" in written("".join(pieces), as_html)) == ("word" in pieces) or "<formula>" in pieces


def test_a_wrapping_fence_and_olmocr_s_notes_are_removed_and_an_open_fence_is_closed():
    assert markdown.blocks("```markdown\n# Title\n```", False)[0].text == "# Title"
    assert markdown.blocks("---\nprimary_language: en\nis_table: False\n---\nText", False)[0].text == "Text"
    assert markdown.blocks("Run:\n```sh\nmake", False)[0].text == "Run:\n```sh\nmake\n```"
    assert markdown.blocks("```sh\nmake\n```", False)[0].text == "```sh\nmake\n```"


def test_a_markdown_model_s_html_keeps_tables_and_formulas_and_nothing_active():
    answer = (
        '<table onclick="x()"><tr><td colspan=2 style="y">1 &lt; 2</td></tr></table>\n\n<script>z()</script>\n\n'
        r"\(a_1 * b_2 * c\) <img src=x onerror=z()> ![a chart](http://example.com/a.png) [link](javascript:z())"
    )
    text = markdown.blocks(answer, as_html=True)[0].text
    assert text.startswith('<table><tr><td colspan="2">1 &lt; 2</td></tr></table>')
    assert r"\(a_1 * b_2 * c\)" in text
    assert set(re.findall(r"<(\w+)", text)) == {"table", "tr", "td", "p"}
