"""Finds models whose answers are marked up with special tokens, which the default `skip_special_tokens` strips."""

from collections.abc import Container

# A token of each notation: DocTags, and the boxes of DeepSeek-OCR, Qwen2-VL, and MiniCPM-V or InternVL.
_NOTATIONS = {"<doctag>": "doctags", "<|det|>": "boxes", "<|box_start|>": "boxes", "<box>": "boxes"}


def markup_of(vocabulary: Container[str]) -> str | None:
    return next((name for token, name in _NOTATIONS.items() if token in vocabulary), None)
