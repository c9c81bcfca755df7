"""Keep a screenshot agent's history short without losing the prefix cache at every step.

Start `foveal serve HuggingFaceTB/SmolVLM-256M-Instruct` first. This prints the tokens that are prefilled at each step,
for an agent that drops one screenshot at a time, and for one that drops them in groups.
"""

import argparse
import base64
import io
import secrets
from collections.abc import Iterator
from typing import Any

from openai import OpenAI
from PIL import Image, ImageDraw

KEPT = 3  # The model always sees at least the last three screenshots.


def screenshot(step: int) -> dict[str, Any]:
    """A stand-in for a real screen, of which one corner changes."""
    screen = Image.new("RGB", (1280, 720), "white")
    ImageDraw.Draw(screen).text((40, 40), f"Form, page {step + 1}", "black", font_size=40)
    screen.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def run(client: OpenAI, steps: int, group: int, salt: str) -> Iterator[tuple[int, int]]:
    """Yield each step's prompt tokens, and how many of them were prefilled."""
    model = client.models.list().data[0].id
    messages: list[Any] = []
    shown: list[dict[str, Any]] = []  # The messages that still have their screenshot.
    for step in range(steps):
        shown.append({"role": "user", "content": [screenshot(step), {"type": "text", "text": "Which page is open?"}]})
        messages.append(shown[-1])
        if len(shown) >= KEPT + group:  # Every token after the first change is prefilled again, so change seldom.
            for message in shown[:-KEPT]:
                message["content"][0] = {"type": "text", "text": "(An earlier screenshot.) "}
            del shown[:-KEPT]
        reply = client.chat.completions.create(
            model=model, messages=messages, temperature=0, max_tokens=8, extra_body={"cache_salt": salt}
        )
        messages.append({"role": "assistant", "content": (reply.choices[0].message.content or "").strip()})
        usage = reply.model_dump()["usage"]
        yield usage["prompt_tokens"], usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--steps", type=int, default=13)
    given = parser.parse_args()
    client = OpenAI(base_url=given.url, api_key="none")
    for group in (1, 5):
        # Each run has its own salt, so that it finds nothing of another in the caches.
        prompts, prefilled = zip(*run(client, given.steps, group, secrets.token_hex()), strict=True)
        print(f"Groups of {group}: {sum(prefilled)} of {sum(prompts)} tokens prefilled. By step:", *prefilled)


if __name__ == "__main__":
    main()
