"""The description of a retriever's prompt, and the prompts that models' authors published outside their checkpoints."""

from dataclasses import dataclass, field

# Every message's content, with nothing between them. So an instruction is a prefix.
JOINED = "{% for message in messages %}{{ message.content }}{% endfor %}"


@dataclass(frozen=True, slots=True)
class Recipe:
    """A Jinja template, and how it is called.

    It gets Sentence Transformers' messages: the instruction as `system`, and then one from `user`, or a pair with the
    roles `query` and `document`. The variable `task` is "query" or "document", if that is known.
    """

    template: str = JOINED
    variables: dict[str, str] = field(default_factory=dict)
    add_generation_prompt: bool = True
    add_special_tokens: bool = True
    # The default instruction for a "query", for a "document", and under "" for anything else.
    instructions: dict[str, str] = field(default_factory=dict)
    around_instruction: tuple[str, str] = ("", "")  # What goes before and after a caller's instruction.
    ends_instruction: bool = False  # Whether a caller's instruction must end in punctuation.
    takes_instruction: bool = True  # False if the model was trained with none, whatever its template would do.
    empty: str = ""  # The text that stands for an empty input.


_WEB_SEARCH = "Given a web search query, retrieve relevant passages that answer the query"
_JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)

QWEN3_EMBEDDING = Recipe(
    instructions={"query": f"Instruct: {_WEB_SEARCH}\nQuery:"}, around_instruction=("Instruct: ", "\nQuery:")
)
# It is used with the checkpoint's chat template.
QWEN3_VL_EMBEDDING = Recipe(instructions={"": "Represent the user's input."}, ends_instruction=True, empty="NULL")
# Jinja drops a template's last newline, so the rerankers' endings are variables.
QWEN3_RERANKER = Recipe(
    _JUDGE + "<Instruct>: {{ instruction }}\n<Query>: {{ messages[0].content }}\n"
    "<Document>: {{ messages[1].content }}<|im_end|>\n{{ ending }}",
    {"ending": "<|im_start|>assistant\n<think>\n\n</think>\n\n"},
    add_special_tokens=False,
    instructions={"": _WEB_SEARCH},
)
QWEN3_VL_RERANKER = Recipe(
    _JUDGE + "<Instruct>: {{ instruction }}<Query>:{{ messages[0].content }}\n"
    "<Document>:{{ messages[1].content }}<|im_end|>\n{{ ending }}",
    {"ending": "<|im_start|>assistant\n"},
    add_special_tokens=False,
    instructions={"": "Given a search query, retrieve relevant candidates that answer the query."},
    empty="NULL",
)

_LATE_INTERACTION = (
    "{% for part in messages[-1].content %}"
    "{% if part.type == 'image' %}{{ image }}"
    "{% elif part.type == 'video' %}{{ video }}"
    "{% elif task == 'query' %}{{ before_query + part.text + after_query }}"
    "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}"
)
_AUGMENTATION_TOKENS = 10  # They follow a query, and each gives it one more vector to match with.


def colqwen2(padding: str, ending: str, before_query: str | None, page: str | None) -> Recipe:
    """ColQwen2's and ColQwen2.5's prompts. `before_query` and `page` replace the usual ones."""
    page = page or (
        "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>Describe the image.<|im_end|><|endoftext|>"
    )
    variables = {
        "image": page,
        "video": page.replace("<|image_pad|>", "<|video_pad|>"),
        "before_query": before_query or "Query: ",
        "after_query": padding * _AUGMENTATION_TOKENS + ending,
    }
    return Recipe(_LATE_INTERACTION, variables, takes_instruction=False)


COLSMOL = Recipe(
    _LATE_INTERACTION,
    {
        "image": "<|im_start|>User: Describe the image.<image><end_of_utterance>",
        "video": "<|im_start|>User: Describe the image.<video><end_of_utterance>",
        "before_query": "Query: ",
        "after_query": "<end_of_utterance>" * _AUGMENTATION_TOKENS + "\n",
    },
    takes_instruction=False,
)
