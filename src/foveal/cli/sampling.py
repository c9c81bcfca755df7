"""The fields that the commands add to a request, where the HTTP API's defaults would not suit them."""

from collections.abc import Sequence
from typing import Any

from foveal.records import MAX_PREDICTION_CHARACTERS

Json = dict[str, Any]

_OPENAI_ROUTES = ("/v1/chat/completions", "/v1/completions")
_GENERATING_ROUTES = (*_OPENAI_ROUTES, "/v1/responses", "/v1/messages", "/v1/realtime")
# Fields that only have an effect when sampling, each with the values at which it has none. `seed` is not among them,
# because it asks for an answer that repeats, and a greedy one does.
_NEUTRAL_VALUES = {"top_p": (1,), "top_k": (-1, 0), "min_p": (0,), "n": (1,)}


def with_defaults(route: str, body: Json, cards: Sequence[Json]) -> Json:
    """The body with a temperature and `skip_special_tokens` where it needs them. `cards` are the server's models.

    The commands decode greedily, as `transformers` does, unless the request or its model asks for sampling. They also
    keep the special tokens of a model that marks up its answers with them, or a table would lose its cells' borders.
    """
    card = next((card for card in cards if card["id"] == body.get("model")), cards[0] if cards else {})
    if route in _OPENAI_ROUTES and card.get("markup") and body.get("skip_special_tokens") is None:
        body = body | {"skip_special_tokens": False}
    if route not in _GENERATING_ROUTES or body.get("temperature") is not None or card.get("do_sample") is True:
        return body
    if any(body.get(name) not in (None, *neutral) for name, neutral in _NEUTRAL_VALUES.items()):
        return body
    return body | {"temperature": 0}


def prediction_field(text: str) -> Json:
    """The field that offers a PDF's own text as drafts. It changes no token of the answer."""
    return {"prediction": {"type": "content", "content": text[:MAX_PREDICTION_CHARACTERS]}} if text else {}


def doctags_hint(cards: Sequence[Json]) -> str | None:
    if cards and cards[0].get("markup") == "doctags":
        return f"{cards[0]['id']} writes pages in DocTags, whose tags are kept. For Markdown, use `foveal convert`."
    return None
