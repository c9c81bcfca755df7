"""The base class of every JSON object in a request, and the parsing of a body into one."""

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from foveal.errors import InvalidRequest
from foveal.formats.surrogates import well_formed_body
from foveal.services.gateway.inputs.bounds import check_json
from foveal.settings import Settings

# Unsupported fields that would change the answer, each with the values at which it changes nothing.
# Any other unknown field is accepted.
_NOT_SERVED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "prompt_logprobs": (),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    **dict.fromkeys(
        (
            *("functions", "audio", "web_search_options", "echo", "suffix"),
            *("media_io_kwargs", "chat_template", "documents", "use_beam_search"),
            *("bad_words", "allowed_token_ids", "include_stop_str_in_output", "truncate_prompt_tokens"),
            "return_tokens_as_token_ids",
        ),
        (),
    ),
}
# Lists with these names hold unions. In an error's path, pydantic puts the name of the union's member after the index,
# and `parse` removes it.
_UNIONS = ("content", "prompt", "input", "output")
# The tags of unions whose member is chosen by the shape of the JSON. `parse` removes these from a path too.
FORMS = TEXT, TOKENS, MESSAGES, OBJECT, LIST = "<text>", "<tokens>", "<messages>", "<object>", "<list>"


class or_string:
    """An annotation that lets a field also take a bare string, which `expand` turns into the field's full form."""

    def __init__(self, expand: Callable[[str], Any]) -> None:
        self.expand = expand

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return BeforeValidator(self._expanded).__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        return {"anyOf": [{"type": "string"}, handler(schema)]}

    def _expanded(self, value: Any) -> Any:
        return self.expand(value) if isinstance(value, str) else value


def not_served(remedy: str) -> AfterValidator:
    """Refuse this field, unless it is false or empty."""

    def check(value: Any) -> None:
        if value:
            raise PydanticCustomError("not_served", "This is not supported. {remedy}", {"remedy": remedy})

    return AfterValidator(check)


class Object(BaseModel):
    """Treats null as an absent field. Unknown fields are accepted, except for those in `_NOT_SERVED`."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Any:
        for name, value in (self.model_extra or {}).items():
            if name in _NOT_SERVED and value is not False and value not in ("", [], {}, *_NOT_SERVED[name]):
                raise InvalidRequest(f"The field {name} is not supported.", param=name)
        return self


B = TypeVar("B", bound=Object)


def parse(kind: type[B], body: bytes, max_depth: int = Settings("").max_json_depth) -> B:
    """Validate a JSON body. Errors name the field and never echo its value, which may be megabytes of base64."""
    check_json(body, max_depth)
    try:
        return kind.model_validate_json(body)
    except ValidationError as failure:
        errors = failure.errors(include_input=False)
    error = errors[0]
    if error["type"] == "json_invalid" and (mended := well_formed_body(body)) != body:
        return parse(kind, mended, max_depth)
    for each in errors:
        if isinstance(cause := each.get("ctx", {}).get("error"), InvalidRequest):  # pydantic wraps every ValueError.
            raise cause
    # The values of mm_processor_kwargs are unions too, so its path ends at the key.
    path = error["loc"][: 2 if error["loc"][:1] == ("mm_processor_kwargs",) else None]
    steps = [s for i, s in enumerate(path) if not (i > 1 and path[i - 2] in _UNIONS and isinstance(path[i - 1], int))]
    steps = [step for step in steps if step not in FORMS]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    raise InvalidRequest(f"{param or 'The body'}: {error['msg'][:300]}", param=param or None)
