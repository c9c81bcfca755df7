"""Finds out which model a server has, and writes the requests for it."""

import json
from dataclasses import dataclass
from typing import Any

import pybase64

from foveal.cli.convert.pictures import View
from foveal.cli.convert.recipes import DOCLING, PLAIN, OcrRecipe, find_recipe
from foveal.cli.errors import CommandError
from foveal.cli.sampling import prediction_field
from foveal.cli.server import ServerClient

_MOST_TOKENS = 16384  # For one page, where the context would allow far more.


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str  # As a request gives it.
    checkpoint: str  # The hub id or the folder, if the server says. Otherwise the name.
    recipe: OcrRecipe
    max_model_len: int

    @classmethod
    def find(cls, server: ServerClient, name: str | None) -> "ServedModel":
        """The model of this name, or else the server's base model."""
        cards = server.cards()
        if not (card := next((card for card in cards if name in (None, card["id"])), None)):
            names = ", ".join(card["id"] for card in cards) or "no model"
            raise CommandError(f"The server at {server} has {names}. Give one of its names in --model, or none.")
        if "image" not in (["image"] if card.get("modalities") is None else card["modalities"]):
            raise CommandError(f"{card['id']} takes no images. Give a vision model, or leave out --model and --url.")
        root = str(card.get("root") or card["id"])
        recipe = find_recipe(f"{root} {card['id']}", card.get("model_type") or "")
        recipe = recipe or (DOCLING if card.get("markup") == "doctags" else PLAIN)
        checkpoint = f"{root} with {card['id']}" if card.get("parent") else root
        return cls(card["id"], checkpoint, recipe, card.get("max_model_len") or 0)

    def request(self, view: View, text_layer: str, begun: str, fields: dict[str, Any]) -> bytes:
        """A request to transcribe the view. The answer goes on from `begun`, if that is not empty."""
        recipe = self.recipe
        url = "data:image/png;base64," + pybase64.b64encode_as_string(view.png)
        content: list[dict[str, Any]] = [{"type": "image_url", "image_url": {"url": url}}]
        if recipe.prompt:
            content.insert(0 if recipe.prompt_first else 1, {"type": "text", "text": recipe.prompt})
        messages: list[dict[str, Any]] = [{"role": "user", "content": content}]
        body = {"model": self.name, "messages": messages, "stream": True, "temperature": 0} | recipe.fields
        if begun:
            messages.append({"role": "assistant", "content": begun})
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        body |= prediction_field(text_layer)
        if self.max_model_len >= 2 * _MOST_TOKENS:
            body["max_tokens"] = _MOST_TOKENS
        return json.dumps(body | fields).encode()
