"""What the bodies of all the search routes have in common."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from foveal.errors import InvalidRequest
from foveal.records import PoolingParams, Retrieval
from foveal.services.gateway.dialects import Body, Json, Sources
from foveal.services.gateway.dialects.search.inputs import Inputs
from foveal.services.gateway.inputs.screening import screen_search
from foveal.services.gateway.pooling_request import PoolingRequest, Results
from foveal.services.gateway.request import Request


@dataclass(frozen=True, slots=True)
class SearchJob:
    request: PoolingRequest
    inputs: Inputs
    queries: int = 0  # For scores, so many first inputs are the queries, and the rest are the documents.


class SearchBody(Body):
    screen = staticmethod(screen_search)
    runs_model: ClassVar[bool] = True
    instruction: str | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    truncation_side: Literal["right", "left"] = "right"
    use_activation: bool | None = None
    normalize: bool | None = None  # vLLM's older name for it.
    padding: Literal["do_not_pad"] | None = None  # vLLM can also pad, which would change the result.
    cache_salt: str = ""
    mm_processor_kwargs: Annotated[dict[str, bool | int | float], Field(max_length=64)] = {}
    chat_template_kwargs: Annotated[Json, Field(max_length=64)] = {}

    @cached_property
    def job(self) -> SearchJob:
        return self.translate()

    def translate(self) -> SearchJob:
        raise NotImplementedError

    def requests(self) -> list[tuple[Request, Sources]]:
        """Nothing is generated. The work is in `job`, which every search body keeps for its reply."""
        return []

    def request(self, has_chat: bool = False) -> PoolingRequest:
        """The options that every route has. Only a conversation has a template to take `chat_template_kwargs`."""
        variables = self.chat_template_kwargs
        instruction = variables.get("instruction", self.instruction)
        if (variables.keys() - {"instruction"} and not has_chat) or not isinstance(instruction, str | None):
            message = (
                "chat_template_kwargs takes an instruction, which is a string. Its other keys are only for messages "
                "with no input_type."
            )
            raise InvalidRequest(message, "chat_template_kwargs")
        return PoolingRequest(
            PoolingParams(use_activation=self.normalize if self.use_activation is None else self.use_activation),
            Retrieval(
                instruction=instruction,
                truncate_prompt_tokens=self.truncate_prompt_tokens,
                truncate_left=self.truncation_side == "left",
            ),
            dict(self.mm_processor_kwargs),
            self.cache_salt,
        )


def usage(results: Results[Any]) -> Json:
    tokens = results.prompt_tokens
    details = {"cached_tokens": results.cached_tokens}
    return {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": details}
