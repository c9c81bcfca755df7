"""Reading a setting's value from the text of a flag or a variable."""

import argparse
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any


def within(kind: Callable[[str], Any], low: float, high: float = float("inf")) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"must be between {low} and {high}")
        return value

    return number


def one_of(*choices: str) -> Callable[[str], str]:
    """Unlike argparse's `choices`, this checks a value from a variable too."""

    def choice(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"must be one of {', '.join(choices)}")
        return text

    return choice


def words(text: str) -> tuple[str, ...]:
    if not (found := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("must not be empty")
    return tuple(found)


def names(text: str) -> tuple[str, ...]:
    return tuple(text.lower().replace(",", " ").split())


def strings(text: str) -> list[str]:
    """A JSON list of strings. Any other text is one string, commas and spaces included."""
    with suppress(ValueError):
        if isinstance(given := json.loads(text), list) and all(isinstance(each, str) for each in given):
            return given
    return [text] if text else []


def origins(text: str) -> tuple[str, ...]:
    """CORS origins, comma-separated or as vLLM's JSON list, normalized to the form that a browser sends."""
    found = [origin.removesuffix("/") for each in strings(text) for origin in names(each)]
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#*@]+", origin) for origin in found):
        raise argparse.ArgumentTypeError("must be * or origins such as https://app.example.com, with no path")
    return tuple(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in found)


def dtype(text: str) -> str:
    return one_of("auto", "float32", "bfloat16", "float16")({"half": "float16", "float": "float32"}.get(text, text))


def kv_cache_dtype(text: str) -> str:
    """vLLM's names for an 8-bit cache all mean int8, which has the same size but for its scales."""
    return "int8" if one_of("auto", "int8", "fp8", "fp8_e4m3", "fp8_e5m2")(text) != "auto" else "auto"


# vLLM's names for the formats of quantized checkpoints, and for its kernels that run them.
_CHECKPOINT_FORMATS = (
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "marlin", "moe_wna16", "compressed-tensors", "compressed_tensors"),
    *("gguf", "modelopt", "modelopt_fp4", "fbgemm_fp8"),
)


def quantization(text: str) -> str | None:
    """A format's name asks for nothing, because a quantized checkpoint says how it is quantized."""
    if text in (*_CHECKPOINT_FORMATS, "None"):
        return None
    if text not in ("int4", "int8", "fp8"):
        raise argparse.ArgumentTypeError("must be int4, int8 or fp8 (a checkpoint that is quantized needs no flag)")
    return text


def context_length(text: str) -> int | None:
    """As in vLLM, 32k is 32,000, 32K is 32,768, and auto or -1 is as much as fits."""
    if text in ("auto", "-1"):
        return None
    if scale := {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}.get(text[-1:]):
        text = str(round(within(float, 0, 2**31)(text[:-1]) * scale))
    return within(int, 2)(text)


def addresses(text: str) -> str:
    found = words(text)
    for word in found:
        if not re.fullmatch(r"([\w-]{1,63}(\.[\w-]{1,63})*\.?|\[[\w:.%]+\]):\d{1,5}", word, re.ASCII):
            raise argparse.ArgumentTypeError("must be host:port, or several with commas between")
    return ",".join(found)


def folder(text: str) -> str:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError("must be a folder")
    return str(Path(text).resolve())


def template(text: str) -> str:
    """A chat template, given either inline or as the path of a file."""
    try:
        return text if "{" in text else Path(text).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"is neither a template nor a file that can be read: {error}") from None


def counts(text: str) -> dict[str, int]:
    """From a JSON object, or from `image=8,video=1`, as older model cards write it for vLLM."""
    try:
        pairs = (pair.split("=") for pair in text.split(","))
        given = {name.strip(): int(count) for name, count in pairs} if "=" in text else json.loads(text)
        if all(name in ("image", "video", "audio") and type(n) is int and n >= 0 for name, n in given.items()):
            return given
    except (ValueError, AttributeError):
        pass
    raise argparse.ArgumentTypeError("""must be JSON such as '{"image": 8}'""")


def replica_counts(text: str) -> dict[str, int]:
    given = json_object(text)
    if not all(role in ("encoder", "llm") and type(n) is int and n >= 0 for role, n in given.items()):
        raise argparse.ArgumentTypeError("""must be JSON such as '{"encoder": 2, "llm": 1}'""")
    return given


def json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError("must be a JSON object")


def switch(text: str) -> bool:
    return one_of("1", "true", "0", "false")(text.lower()) in ("1", "true")


def adapters(text: str) -> dict[str, str]:
    """From name=path pairs, or a JSON object of them."""
    if text.startswith("{"):
        return json_object(text)
    name, _, path = text.partition("=")
    if not (name and path):
        raise argparse.ArgumentTypeError("must be name=path")
    return {name: path}


class Join(argparse.Action):
    """Concatenates the tuples from every use of a flag, and replaces the default from its variable."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        before = getattr(namespace, self.dest)
        setattr(namespace, self.dest, sum(values, before if isinstance(before, tuple) else ()))


class Flatten(argparse.Action):
    """Flattens the lists that a flag's values were parsed into. The last use of the flag wins."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, [each for group in values for each in group])


class Merge(argparse.Action):
    """Merges the dicts from every use of a flag, and refuses a repeated key."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        before = getattr(namespace, self.dest)
        merged = dict(before) if isinstance(before, dict) else {}
        for pairs in values:
            if twice := merged.keys() & pairs.keys():
                raise argparse.ArgumentError(self, f"names {twice.pop()} twice")
            merged |= pairs
        setattr(namespace, self.dest, merged)
