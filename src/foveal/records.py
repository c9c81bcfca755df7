"""The dataclasses that the services exchange.

Each mirrors the message of the same name in protos/, where every field is documented. `rpc/wire.py` converts them.
"""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum
from typing import Any

from foveal.errors import BadMedia, InvalidRequest

Options = dict[str, Any]  # A JSON object. In protobuf it is a string of JSON.


def digest(*parts: bytes | memoryview) -> bytes:
    """SHA-256 of several byte strings. Each is prefixed with its length, so that their boundaries count too."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(memoryview(part).nbytes.to_bytes(8, "little"))
        hasher.update(part)
    return hasher.digest()


class Modality(IntEnum):
    IMAGE = 1
    VIDEO = 2
    AUDIO = 3

    @property
    def word(self) -> str:
        return self.name.lower()


@dataclass(frozen=True, slots=True)
class Array:
    """A dense tensor as raw bytes."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes | memoryview = field(repr=False)  # A memoryview only for embeddings, to or from the LLM.


@dataclass(frozen=True, slots=True)
class Header:
    """What is known of a media item without decoding it: its size, frame times or sample count."""

    width: int = 0
    height: int = 0
    frame_times: tuple[float, ...] = field(default=(), repr=False)
    duration: float = 0.0
    sampled: bool = False
    sample_rate: int = 0
    samples: int = 0
    embeddings: int = 0


@dataclass(frozen=True, slots=True)
class Media:
    """One media item: an image, a video or an audio clip. A PDF is an image until it is replaced by its pages."""

    modality: Modality
    content_hash: bytes = b""
    header: Header = Header()
    file: bytes | None = field(default=None, repr=False)
    frames: tuple[bytes, ...] = field(default=(), repr=False)
    raw: Array | None = None
    embeddings: Array | None = None
    extras: dict[str, Array] = field(default_factory=dict)
    options: Options = field(default_factory=dict)
    low_detail: bool = False
    origin: str = ""
    uuid: str = ""
    expansion: "Expansion | None" = None
    is_pdf: bool = False
    page: int = 0

    def without_payload(self) -> "Media":
        return replace(self, file=None, frames=(), raw=None, embeddings=None)

    def refuse(self, reason: str) -> BadMedia:
        """Make an error that names this item. `reason` completes the sentence "The image at <origin> ..."."""
        where = f" at {self.origin}" if self.origin else ""
        subject = f"Page {self.page} of the PDF" if self.page else f"The {'PDF' if self.is_pdf else self.modality.word}"
        error = BadMedia(f"{subject}{where} {reason}", param=self.origin or None)
        error.reason = reason
        return error


@dataclass(frozen=True, slots=True)
class Size:
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class PageSize:
    """A PDF's page as a viewer shows it, cropped and rotated.

    The unit is a point, unless the page sets /UserUnit, which PDFium does not report. So choose a picture's size with
    `fit`, which needs only the page's shape, and not from a number of dots per inch.
    """

    width: float
    height: float

    def fit(self, longer_side: int) -> Size:
        scale = longer_side / max(self.width, self.height)
        return Size(max(round(self.width * scale), 1), max(round(self.height * scale), 1))


@dataclass(frozen=True, slots=True)
class PdfPage:
    size: PageSize
    text: str = field(default="", repr=False)


@dataclass(frozen=True, slots=True)
class Plan:
    """How an item is preprocessed and how many tokens it takes. The renderer makes it and the encoder follows it."""

    tokens: int
    sizes: tuple[Size, ...] = ()
    rows: int = 0
    columns: int = 0
    frames: tuple[int, ...] = ()
    options: Options = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Expansion:
    """An image's plan and what replaces its placeholder, for a model whose own processor decides them."""

    plan: Plan
    text: str = field(repr=False)
    slots: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Layout:
    """How an image is resized, cropped and tiled for the vision tower, as reported to the client."""

    resized: Size | None = None
    cropped: Size | None = None
    rows: int = 0
    columns: int = 0
    first_cell: int = 0


@dataclass(frozen=True, slots=True)
class TileSources:
    """Which of an item's tiles were encoded for this request, and which came from the embedding cache."""

    media_index: int
    encoded: tuple[int, ...] = ()
    cached: tuple[int, ...] = ()


def item_id(media: Media, plan: Plan) -> bytes:
    """A hash of an item's content and plan. Items with equal ids have equal embeddings."""
    described = [media.modality, media.header.sample_rate, asdict(plan)]
    if media.page:  # The hash is the whole PDF's, and the file does not decide the size that a page is drawn at.
        described += [media.page, media.header.width, media.header.height]
    return digest(media.content_hash, json.dumps(described, sort_keys=True).encode())


@dataclass(frozen=True, slots=True)
class Part:
    """One content part of a message: text, or a reference to an item in the request's media."""

    text: str | None = None
    media_index: int | None = None


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    name: str = ""
    tool_call_id: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""


@dataclass(frozen=True, slots=True)
class Chat:
    messages: tuple[Message, ...]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: tuple[str, ...] = ()
    template_variables: Options = field(default_factory=dict)

    @property
    def fewest_tokens(self) -> int:
        """Each message takes at least one token of the prompt, and so does each of the assistant's tool calls."""
        return max(len(self.messages), sum(len(each.tool_calls) for each in self.messages if each.role == "assistant"))


@dataclass(frozen=True, slots=True)
class ToolChoice:
    required: bool = False
    names: tuple[str, ...] = ()
    parallel: bool = True


@dataclass(frozen=True, slots=True)
class CallPiece:
    """A streamed delta of one tool call."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(frozen=True, slots=True)
class Syntax:
    """How a model marks tool calls and reasoning in its answer."""

    calls: str = "hermes"
    marks: dict[str, int] = field(default_factory=dict)
    may_think: bool = False
    thinking: bool = False


@dataclass(frozen=True, slots=True)
class Run:
    """A range of consecutive tokens in a prompt."""

    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


def runs_of(indices: Iterable[int]) -> tuple[Run, ...]:
    """Group ascending indices into runs of consecutive ones."""
    runs = []
    start = end = 0
    for index in indices:
        if index != end:
            if end > start:
                runs.append(Run(start, end - start))
            start = index
        end = index + 1
    return (*runs, Run(start, end - start)) if end > start else ()


@dataclass(frozen=True, slots=True)
class Span:
    """The tokens that one media item takes in a prompt.

    `embedded` are those that take its embeddings, and `two_way` are those with bidirectional attention.
    """

    media_index: int
    plan: Plan
    offset: int
    length: int
    embedded: tuple[Run, ...]
    two_way: tuple[Run, ...] = ()

    def embeddings_before(self, position: int) -> int:
        """How many of the item's embeddings sit before a position in the prompt."""
        return sum(min(max(position - run.offset, 0), run.length) for run in self.embedded)

    def position_of(self, embedding: int) -> int:
        """Where one of the item's embeddings sits in the prompt."""
        for run in self.embedded:
            if embedding < run.length:
                return run.offset + embedding
            embedding -= run.length
        raise IndexError(embedding)


@dataclass(frozen=True, slots=True)
class Positions:
    """RoPE positions for a prompt, where they are not 0, 1, 2 and so on, as with M-RoPE."""

    axes: int
    values: tuple[int, ...]
    decode_offset: int


@dataclass(frozen=True, slots=True)
class Prompt:
    token_ids: tuple[int, ...]
    spans: tuple[Span, ...] = ()
    positions: Positions | None = None


MAX_REPETITION_TOKENS = 8192  # The longest pattern, n-gram or window. Each is searched at every token.
MAX_PREDICTION_CHARACTERS = 2**18
_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, 2**31 - 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "seed": (-(2**63), 2**63 - 1),
    "max_tokens": (1, math.inf),
    "n": (1, 4096),
    "min_tokens": (0, 2**31 - 1),
    "logprobs": (0, 20),
}


@dataclass(frozen=True, slots=True)
class Grammar:
    """A constraint for structured output, in exactly one of three notations."""

    json_schema: str | None = None
    regex: str | None = None
    lark: str | None = None

    def __post_init__(self) -> None:
        if sum(text is not None for text in (self.json_schema, self.regex, self.lark)) != 1:
            raise InvalidRequest("Give one schema, regular expression or grammar.", param="grammar")


@dataclass(frozen=True, slots=True)
class RepetitionDetection:
    """Ends an answer whose last tokens are one pattern, `min_count` times over."""

    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.min_pattern_size <= self.max_pattern_size <= MAX_REPETITION_TOKENS:
            sizes = f"0 <= min_pattern_size <= max_pattern_size <= {MAX_REPETITION_TOKENS}"
            raise InvalidRequest(f"repetition_detection needs {sizes}.", "repetition_detection")
        if not (2 if self.max_pattern_size else 0) <= self.min_count < 2**31:
            message = f"repetition_detection needs a min_count from 2 to {2**31 - 1}, not {self.min_count}."
            raise InvalidRequest(message, "repetition_detection")


@dataclass(frozen=True, slots=True)
class NgramBan:
    """Bans each token that would repeat an n-gram of the answer's last `window_size` tokens."""

    ngram_size: int
    window_size: int = 100
    whitelist_token_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in ("ngram_size", "window_size"):
            if not 1 <= (value := getattr(self, name)) <= MAX_REPETITION_TOKENS:
                raise InvalidRequest(f"{name} must be between 1 and {MAX_REPETITION_TOKENS}, not {value}.", name)
        ids = self.whitelist_token_ids
        if len(ids) > MAX_REPETITION_TOKENS or not all(0 <= token < 2**31 for token in ids):
            message = f"whitelist_token_ids must be at most {MAX_REPETITION_TOKENS} token ids."
            raise InvalidRequest(message, "whitelist_token_ids")


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    max_tokens: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    n: int = 1
    min_tokens: int = 0
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    grammar: Grammar | None = None
    repetition_detection: RepetitionDetection | None = None
    ngram_ban: NgramBan | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _SAMPLING_RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:  # NaN fails this too.
                bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise InvalidRequest(f"{name} must be {bounds}, not {value}.", param=name)
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise InvalidRequest(f"min_tokens must be at most max_tokens, which is {self.max_tokens}.", "min_tokens")
        if not all(0 <= token < 2**31 and -100 <= bias <= 100 for token, bias in self.logit_bias.items()):
            raise InvalidRequest("logit_bias must map token ids to numbers between -100 and 100.", "logit_bias")


class FinishReason(IntEnum):
    STOP = 1
    LENGTH = 2
    TOOL_CALLS = 3
    REPETITION = 4


@dataclass(frozen=True, slots=True)
class Logprob:
    token_id: int
    logprob: float
    piece: bytes = b""


@dataclass(frozen=True, slots=True)
class Logprobs:
    chosen: Logprob
    top: tuple[Logprob, ...] = ()
    rank: int = 0


@dataclass(frozen=True, slots=True)
class Timings:
    """The seconds that a request spent in each phase."""

    render: float = 0.0
    queue: float = 0.0
    encode: float = 0.0
    prefill: float = 0.0
    decode: float = 0.0


@dataclass(frozen=True, slots=True)
class Retrieval:
    """What to embed or score: `input`, `query`, `document`, a `query` with a `document`, `chat` or `token_ids`."""

    input: tuple[Part, ...] = ()
    query: tuple[Part, ...] = ()
    document: tuple[Part, ...] = ()
    chat: Chat | None = None
    token_ids: tuple[int, ...] = ()
    instruction: str | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int = 0
    truncate_left: bool = False
    max_query_tokens: int = 0
    max_document_tokens: int = 0


@dataclass(frozen=True, slots=True)
class RenderRequest:
    chat: Chat | None = None
    text: str | None = None
    token_ids: tuple[int, ...] = ()
    media: tuple[Media, ...] = ()
    max_model_len: int = 0
    processor_options: Options = field(default_factory=dict)
    add_special_tokens: bool = True
    client: bytes = b""
    call_formats: tuple[str, ...] = ()
    retrieval: Retrieval | None = None


@dataclass(frozen=True, slots=True)
class RenderResponse:
    prompt: Prompt
    stop_token_ids: tuple[int, ...]
    layouts: tuple[Layout, ...] = ()
    syntax: Syntax | None = None
    needs_expansions: bool = False


@dataclass(frozen=True, slots=True)
class ExpandRequest:
    media: Media
    among_others: bool = False
    cache_scope: bytes = b""
    client: bytes = b""


@dataclass(frozen=True, slots=True)
class SharedBuffer:
    """A memfd file into which an encoder on the same host writes embeddings, in place of sending them over gRPC."""

    process: int
    descriptor: int
    secret: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class EncodeRequest:
    media: Media
    plan: Plan
    cache_scope: bytes = b""
    start: int = 0
    end: int | None = None
    client: bytes = b""
    place: int = 0
    buffer: SharedBuffer | None = None
    cache_only: bool = False


@dataclass(frozen=True, slots=True)
class ProbeRequest:
    media: Media
    cache_scope: bytes = b""
    client: bytes = b""
    thumbnail: bool = False


@dataclass(frozen=True, slots=True)
class EncodeResponse:
    embeddings: Array
    tile: int | None = None
    cached: bool = False
    bytes_in_buffer: int = 0


@dataclass(frozen=True, slots=True)
class Emitted:
    """The tokens that one choice has already produced, for resuming a broken stream on another replica."""

    choice: int = 0
    token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class PoolingParams:
    """What a request may change about the checkpoint's own pooling."""

    dimensions: int | None = None
    use_activation: bool | None = None
    every_token: bool = False

    def __post_init__(self) -> None:
        if self.dimensions is not None and not 1 <= self.dimensions < 2**31:
            message = f"dimensions must be from 1 to the model's own width, not {self.dimensions}."
            raise InvalidRequest(message, "dimensions")


@dataclass(frozen=True, slots=True)
class GenerateRequest:
    prompt: Prompt
    media: tuple[Media, ...] = ()
    sampling: Sampling = Sampling()
    cache_scope: bytes = b""
    adapter: str = ""
    resume: tuple[Emitted, ...] = ()
    client: bytes = b""
    group: bytes = b""
    prediction: str = field(default="", repr=False)
    pooling: PoolingParams | None = None
    seen_media: int = 0


@dataclass(slots=True)  # A step makes one for each stream, and a frozen one takes five times as long to make.
class GenerateResponse:
    token_ids: tuple[int, ...]
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    choice: int = 0
    logprobs: tuple[Logprobs, ...] = ()
    timings: Timings | None = None
    tiles: tuple[TileSources, ...] = ()
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    pooled: Array | None = None
    pooled_start: int = 0
