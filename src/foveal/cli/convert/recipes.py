"""How to ask each OCR model for a page, and which markup it answers in. docs/documents.md gives the sources."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

Markup = Literal["doctags", "grounded", "markdown"]

_BARE_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] %}{{ '<image>' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %}{% endif %}{% endfor %}"
)


@dataclass(frozen=True, slots=True)
class OcrRecipe:
    name: str
    prompt: str
    pixels: int  # The longer side of the page's picture.
    markup: Markup = "markdown"
    model_names: str = ""  # A regular expression that finds this model in a hub id or a path.
    model_type: str = ""  # Set if every checkpoint of this type is this model.
    fields: dict[str, Any] = field(default_factory=dict)  # Added to each request. Answers are otherwise greedy.
    prompt_first: bool = False  # Whether the prompt goes before the picture.
    ngram_ban: dict[str, Any] = field(default_factory=dict)  # `vllm_xargs`, for pages known not to repeat.
    chat_template: str = ""  # For a server that `convert` starts, if the model was trained without a template.


DOCLING = OcrRecipe(
    "docling",
    "Convert this page to docling.",
    2048,
    "doctags",
    model_names=r"granite.docling.258m|smoldocling",
    fields={"skip_special_tokens": False, "stop": ["</doctag>"]},
)
PLAIN = OcrRecipe(
    "plain",
    "Transcribe this page as Markdown, in reading order and with nothing left out. Write tables as Markdown tables, "
    "formulas as LaTeX between dollar signs, and code in fenced blocks. Answer with the Markdown alone.",
    1540,
    fields={"chat_template_kwargs": {"enable_thinking": False}},
)
_RECIPES = (
    DOCLING,
    OcrRecipe(
        "DeepSeek-OCR",
        "<image>\n<|grounding|>Convert the document to markdown.",
        1600,
        "grounded",
        model_names=r"deepseek.ocr",
        model_type="deepseek_ocr2",
        fields={"skip_special_tokens": False},
        ngram_ban={"ngram_size": 20, "window_size": 50, "whitelist_token_ids": [128821, 128822]},  # <td> and </td>.
        chat_template=_BARE_TEMPLATE,
    ),
    OcrRecipe("GLM-OCR", "Text Recognition:", 1600, model_names=r"glm.ocr", model_type="glm_ocr"),
    OcrRecipe("PaddleOCR-VL", "OCR:", 1600, model_names=r"paddleocr.vl", model_type="paddleocr_vl"),
    OcrRecipe("LightOnOCR", "", 1540, model_names=r"lightonocr", model_type="lighton_ocr"),
    OcrRecipe(
        "olmOCR",
        "Attached is one page of a document that you must process. Just return the plain text representation of this "
        "document as if you were reading it naturally. Convert equations to LateX and tables to HTML.\n"
        "If there are any figures or charts, label them with the following markdown syntax "
        "![Alt text describing the contents of the figure](page_startx_starty_width_height.png)\n"
        "Return your output as markdown, with a front matter section on top specifying values for the "
        "primary_language, is_rotation_valid, rotation_correction, is_table, and is_diagram parameters.",
        1288,
        model_names=r"olmocr.2",
        prompt_first=True,
    ),
    OcrRecipe(
        "Nanonets-OCR",
        "Extract the text from the above document as if you were reading it naturally. Return the tables in html "
        "format. Return the equations in LaTeX representation. If there is an image in the document and image caption "
        "is not present, add a small description of the image inside the <img></img> tag; otherwise, add the image "
        "caption inside <img></img>. Watermarks should be wrapped in brackets. Ex: <watermark>OFFICIAL COPY"
        "</watermark>. Page numbers should be wrapped in brackets. Ex: <page_number>14</page_number> or "
        "<page_number>9/22</page_number>. Prefer using ☐ and ☑ for check boxes.",
        1600,
        model_names=r"nanonets.ocr2",
    ),
    OcrRecipe(
        "MiniCPM-OCR", "Convert this page to markdown.", 1600, model_names="minicpm.ocr", model_type="minicpm_ocr"
    ),
)


def find_recipe(name: str, model_type: str = "") -> OcrRecipe | None:
    by_type = (recipe for recipe in _RECIPES if model_type and recipe.model_type == model_type)
    by_name = (recipe for recipe in _RECIPES if re.search(recipe.model_names, name, re.IGNORECASE))
    return next(by_type, None) or next(by_name, None)
