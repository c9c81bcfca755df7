"""The JSON Schema that a request asks its answer to follow: whether an answer fits it, and which fields it has."""

import json
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache, cached_property
from typing import Any, NoReturn
from urllib.parse import unquote

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

Json = dict[str, Any]
Field = tuple[str, ...]  # The keys that lead to a value.

_MAX_DEPTH = 4  # An object that is nested more deeply is one field.
_MAX_REASON_CHARS = 200


class Schema:
    def __init__(self, root: Json) -> None:
        self._root = root

    def misfit(self, answer: str) -> str:
        """Why the answer does not fit, or nothing if it does."""
        try:
            value = parse_json(answer)
        except ValueError:
            return "It is not JSON"
        # The server has accepted the schema, but Python may not follow it: its `re` lacks \p{L}, for one. jsonschema
        # then raises many kinds of error, none of which is the answer's fault.
        with suppress(Exception):
            if error := best_match(self._validator.iter_errors(value)):
                return f"At {error.json_path}, {error.message}"[:_MAX_REASON_CHARS]
        return ""

    @cached_property
    def _validator(self) -> Any:
        kind = validators.extend(validators.validator_for(self._root, Draft202012Validator), {"multipleOf": _multiple})
        # With $schema, a reference to the root would go back to the stock class. Without an empty registry, jsonschema
        # would download a reference to a URL.
        return kind({name: value for name, value in self._root.items() if name != "$schema"}, registry=Registry())

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """The declared fields, in order. Those of a nested object take its place, and an array is one field."""
        return tuple(field for field in self._fields([self._root], (), frozenset()) if field)

    def _fields(self, nodes: list[Any], keys: Field, ancestors: frozenset[int]) -> Iterator[Field]:
        """`nodes` are the schemas that may describe the value at `keys`."""
        objects = [node for node in self._alternatives(nodes) if isinstance(node.get("properties"), dict)]
        members: dict[str, list[Any]] = {}
        for node in objects:
            for name, member in node["properties"].items():
                members.setdefault(name, []).append(member)
        identities = set(map(id, objects))
        if not members or identities & ancestors or len(keys) == _MAX_DEPTH:
            yield keys
            return
        for name, member in members.items():
            yield from self._fields(member, (*keys, name), ancestors | identities)

    def _alternatives(self, nodes: list[Any]) -> Iterator[Json]:
        """The nodes, and all that they lead to through $ref, allOf, anyOf and oneOf."""
        seen: set[int] = set()
        stack = nodes[::-1]
        while stack:
            if isinstance(node := stack.pop(), dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                lists = [each for name in ("allOf", "anyOf", "oneOf") if isinstance(each := node.get(name), list)]
                stack += reversed([self._resolve(node.get("$ref")), *(branch for each in lists for branch in each)])

    def _resolve(self, reference: Any) -> Any:
        """What a JSON pointer into this schema names. Any other reference gives None."""
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        node: Any = self._root
        try:
            for key in unquote(reference).split("/")[1:]:
                node = node[int(key) if isinstance(node, list) else key.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return node


def _multiple(validator: Any, step: float, value: Any, _: Json) -> Iterator[ValidationError]:
    """jsonschema's own `multipleOf` divides floats, and so finds that 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def parse_json(text: str) -> Any:
    """Strict JSON, without Python's NaN and Infinity. Raises `ValueError`."""

    def refuse(name: str) -> NoReturn:
        raise ValueError(name)

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("It is nested too deeply.") from None


def schema_of(body: Json) -> Schema | None:
    """The schema in a request's body, in any wire format. Requests with equal schemas share one object."""
    match body:
        case (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
            | {"structured_outputs": {"json": dict() | str() as schema}}
            | {"guided_json": dict() | str() as schema}
            | {"text": {"format": {"type": "json_schema", "schema": schema}}}
            | {"output_config": {"format": {"schema": schema}}}
            | {"output_format": {"schema": schema}}
        ):
            return _parsed(schema if isinstance(schema, str) else json.dumps(schema))
        case (
            {"response_format": {"type": "json_object" | "json_schema"}}
            | {"structured_outputs": {"json_object": True}}
            | {"text": {"format": {"type": "json_object"}}}
        ):
            return _parsed('{"type": "object"}')
    return None


@cache
def _parsed(text: str) -> Schema | None:
    with suppress(ValueError):
        return Schema(root) if isinstance(root := parse_json(text), dict) else None
    return None
