"""/v1/rerank, whose one reply serves the clients of Cohere, Jina and vLLM, and vLLM's /score."""

import secrets
import time
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import Discriminator, Field, Tag

from foveal.errors import InvalidRequest
from foveal.services.gateway.dialects import Json
from foveal.services.gateway.dialects.objects import LIST, not_served
from foveal.services.gateway.dialects.openai.parts import TextPart
from foveal.services.gateway.dialects.search.body import SearchBody, SearchJob, usage
from foveal.services.gateway.dialects.search.inputs import Document, Inputs, ObjectForm, TextForm, each_input, form_of
from foveal.services.gateway.http.json_pieces import EncodedJson, encode
from foveal.services.gateway.pooling_request import Results, Score
from foveal.services.gateway.request import MAX_INPUTS

_SIDES = (("queries", "documents"), ("queries", "items"), ("data_1", "data_2"), ("text_1", "text_2"))
_BY_FORM = Discriminator(
    form_of,
    custom_error_type="input_form",
    custom_error_message="A query or a document is a string, or an object with text, image or content",
)
_One = Annotated[TextForm | ObjectForm, _BY_FORM]
_Many = Annotated[list[_One], Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True), Tag(LIST)]
_Side = Annotated[TextForm | ObjectForm | _Many, _BY_FORM]
_Count = Annotated[int, Field(ge=0, lt=2**31)]  # Zero is no limit.


class PairsBody(SearchBody):
    reply_fields: ClassVar[tuple[str, ...]] = ("model", "job")
    max_tokens_per_query: _Count = 0
    max_tokens_per_doc: _Count = 0

    def pairs(self, queries: list[tuple[Any, str]], documents: list[tuple[Any, str]]) -> SearchJob:
        request = self.request()
        retrieval = replace(
            request.retrieval, max_query_tokens=self.max_tokens_per_query, max_document_tokens=self.max_tokens_per_doc
        )
        return SearchJob(replace(request, retrieval=retrieval), Inputs.read(queries + documents), len(queries))

    def reply(self, model: str, results: Results[Score]) -> Json:
        """The bulk of a reply is `EncodedJson`."""
        raise NotImplementedError


class ScoreBody(PairsBody):
    """vLLM has four pairs of names for the two sides."""

    queries: _Side | None = None
    documents: _Side | None = None
    items: _Side | None = None
    data_1: _Side | None = None
    data_2: _Side | None = None
    text_1: _Side | None = None
    text_2: _Side | None = None

    def translate(self) -> SearchJob:
        given = {name for names in _SIDES for name in names if getattr(self, name) is not None}
        for first, second in _SIDES:
            if given == {first, second}:
                return self.pairs(each_input(getattr(self, first), first), each_input(getattr(self, second), second))
        raise InvalidRequest("Give queries and documents, or data_1 and data_2, or text_1 and text_2.", "queries")

    def reply(self, model: str, results: Results[Score]) -> Json:
        data = [{"index": index, "object": "score", "score": each.score} for index, each in enumerate(results.items)]
        head = {"id": f"score-{secrets.token_hex(16)}", "object": "list", "created": int(time.time()), "model": model}
        return head | {"data": encode(data), "usage": usage(results)}


class RerankBody(PairsBody):
    reply_fields = (*PairsBody.reply_fields, "top_n", "echoes")
    query: _One
    documents: _Side
    top_n: _Count = 0
    return_documents: bool = True
    rank_fields: Annotated[Any, not_served("Put the fields to rank by in each document's text.")] = None
    max_chunks_per_doc: Annotated[Any, not_served("Cut long documents with max_tokens_per_doc.")] = None

    def translate(self) -> SearchJob:
        return self.pairs([(self.query, "query")], each_input(self.documents, "documents"))

    def echoed(self) -> Json:
        """Only a document's text is sent back. Its pictures would make the reply as large as the request."""
        documents = each_input(self.documents, "documents") if self.return_documents else []
        return {"documents": [{"text": _text(document)} for document, _ in documents]}

    @cached_property
    def echoes(self) -> list[EncodedJson]:
        return [*map(encode, self.echoed()["documents"])]

    def reply(self, model: str, results: Results[Score]) -> Json:
        ranked = sorted(enumerate(results.items), key=lambda entry: -entry[1].score)[: self.top_n or None]
        best = [
            {"index": index, "relevance_score": each.score} | ({"document": self.echoes[index]} if self.echoes else {})
            for index, each in ranked
        ]
        return {
            "id": f"rerank-{secrets.token_hex(16)}",
            "model": model,
            "results": encode(best),
            "usage": usage(results),
        }


def _text(document: str | Document) -> str | None:
    if isinstance(document, str):
        return document
    texts = [] if document.text is None else [document.text]
    texts += (part.text for part in document.content if isinstance(part, TextPart))
    return "".join(texts) if texts else None
