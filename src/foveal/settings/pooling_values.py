"""Reading vLLM's --pooler-config and --hf-overrides, of which Foveal takes the keys that describe pooling."""

import argparse
from collections.abc import Callable
from typing import Any

from foveal.settings.values import json_object

Rule = tuple[Callable[[Any], bool], str]  # A test of a value, and what the value must be.


def _one_of(*choices: str) -> Rule:
    return lambda value: value in choices, f"one of {', '.join(choices)}"


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _are_words(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


_SWITCH: Rule = lambda value: isinstance(value, bool), "true or false"
_POOLER: dict[str, Rule] = {
    "task": _one_of("embed", "classify", "token_embed"),
    "pooling_type": _one_of("LAST", "CLS", "MEAN", "ALL"),
    "seq_pooling_type": _one_of("LAST", "CLS", "MEAN"),
    "tok_pooling_type": _one_of("ALL"),
    "use_activation": _SWITCH,
    "dimensions": (_is_count, "a positive integer"),
}
_OVERRIDES: dict[str, Rule] = {
    "architectures": (_are_words, "a list of class names"),
    "classifier_from_token": (lambda value: _are_words(value) and len(value) == 2, 'two tokens, as in ["no", "yes"]'),
    "is_original_qwen3_reranker": _SWITCH,
    "is_matryoshka": _SWITCH,
    "matryoshka_dimensions": (lambda value: isinstance(value, list) and all(map(_is_count, value)), "a list of sizes"),
}


def pooler_config(text: str) -> dict[str, Any]:
    """Older model cards write `normalize` for `use_activation`."""
    given = {"use_activation" if key == "normalize" else key: value for key, value in json_object(text).items()}
    return _checked(given, _POOLER)


def hf_overrides(text: str) -> dict[str, Any]:
    given = _checked(json_object(text), _OVERRIDES)
    if not all(name.endswith("ForSequenceClassification") for name in given.get("architectures", ())):
        raise argparse.ArgumentTypeError("can set architectures only to a class for sequence classification")
    return given


def _checked(given: dict[str, Any], rules: dict[str, Rule]) -> dict[str, Any]:
    given = {key: value for key, value in given.items() if value is not None}
    for key, value in given.items():
        if key not in rules:
            raise argparse.ArgumentTypeError(f"cannot set {key!r}; it takes {', '.join(rules)}")
        is_valid, wanted = rules[key]
        if not is_valid(value):
            raise argparse.ArgumentTypeError(f"must have a {key} that is {wanted}")
    return given
