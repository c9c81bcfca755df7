"""One page's decoding by itself, with its own text layer as the prediction, and with another page's."""

import base64
import io
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.client import Client, Failed, Reply
from benchmarks.documents import pages
from benchmarks.entrants import Setup
from benchmarks.server import serving
from foveal.media.pdf import Pdf, PdfReader

KINDS = ("none", "own", "wrong")  # Of prediction.
_TIMED_PAGES, _CANDIDATES = 3, 6
_PROMPT, _LONGER_SIDE, _MOST_TOKENS = "Convert this page to docling.", 2048, 2048


@dataclass(slots=True)
class Decoding:
    """One page's figures. The dictionaries are keyed by the kind of prediction."""

    page: str
    tokens: int
    seconds: dict[str, list[float]] = field(default_factory=dict)  # From the first token to the last, in each round.
    accepted: dict[str, int] = field(default_factory=dict)
    changed: int = 0  # How many answers had other tokens than the first.


def time_decoding(setup: Setup) -> list[Decoding]:
    """The first real pages, up to three. One that reaches the token limit is passed over, since loops are easy."""
    candidates = [*islice(pages.real_pages(), _CANDIDATES)] or [*islice(pages.drawn_pages(), _CANDIDATES)]
    images, texts = _pictures_and_texts(pages.join(candidates, setup.out / "prediction.pdf"))
    found = list[Decoding]()
    with serving(setup.foveal("prediction"), setup) as server:
        server.resume()
        for index, page in enumerate(candidates):
            predictions = dict(zip(KINDS, ("", texts[index], texts[(index + 1) % len(texts)]), strict=True))
            if decoding := _time_page(server.client, page.name, images[index], predictions, setup.rounds):
                print(decoding, flush=True)
                found.append(decoding)
            if len(found) == min(_TIMED_PAGES, setup.pages):
                break
    if not found:
        raise Failed("every page reached the token limit")
    return found


def _pictures_and_texts(path: Path) -> tuple[list[str], list[str]]:
    """Each page as a data URL, and its text layer as Foveal cleans it."""
    images, texts = [], []
    with PdfReader() as reader:
        pdf = Pdf(path)
        for number, size in enumerate(reader.sizes(pdf), 1):
            file = io.BytesIO()
            reader.draw(pdf, number, size.fit(_LONGER_SIDE)).save(file, "PNG")
            images.append(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")
            texts.append(reader.text(pdf, number))
    return images, texts


def _time_page(client: Client, name: str, image: str, predictions: dict[str, str], rounds: int) -> Decoding | None:
    def ask(prediction: str, tokens: int = _MOST_TOKENS) -> Reply:
        fields: dict[str, Any] = {"skip_special_tokens": False, "return_token_ids": True}
        if prediction:
            fields["prediction"] = {"type": "content", "content": prediction}
        return uvloop.run(client.ask({"url": image}, _PROMPT, tokens=tokens, endless=False, fields=fields))

    ask("", tokens=1)  # Every timed answer then starts from the same cached prompt.
    first = ask("")
    if first.tokens == _MOST_TOKENS:
        return None
    decoding = Decoding(name, first.tokens)
    for number in range(rounds):
        for kind in KINDS[:: -1 if number % 2 else 1]:
            reply = first if (number, kind) == (0, "none") else ask(predictions[kind])
            decoding.seconds.setdefault(kind, []).append(reply.end - reply.arrivals[0])
            decoding.accepted[kind] = reply.accepted_tokens
            decoding.changed += reply.token_ids != first.token_ids
    return decoding
