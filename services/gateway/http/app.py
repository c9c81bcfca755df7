"""The HTTP routes."""

import os
import re
import time
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi import Request as HttpRequest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response

from foveal.errors import FovealError, InvalidRequest
from foveal.services.gateway.admission import Admission
from foveal.services.gateway.auth import tenant_of
from foveal.services.gateway.backend import GrpcBackend
from foveal.services.gateway.dialects import Body
from foveal.services.gateway.dialects.anthropic.body import MessagesBody, MessagesPrompt
from foveal.services.gateway.dialects.openai.bodies import ChatBody, CompletionBody
from foveal.services.gateway.dialects.openai.tokenization import DetokenizeBody, TokenizeBody
from foveal.services.gateway.dialects.responses.body import ResponsesBody, ResponsesPrompt
from foveal.services.gateway.dialects.search.embeddings import EmbeddingsBody, PoolingBody
from foveal.services.gateway.dialects.search.scoring import RerankBody, ScoreBody
from foveal.services.gateway.http.openapi import add_openapi
from foveal.services.gateway.http.playground import add_playground
from foveal.services.gateway.http.routes import Routes
from foveal.services.gateway.http.search_routes import SearchRoutes
from foveal.services.gateway.http.streaming import Handler, error_response, handle_post
from foveal.services.gateway.model_kinds import kind_name
from foveal.services.gateway.outputs.markup import markup_of
from foveal.services.gateway.pipeline import Pipeline

_EXPOSED_HEADERS = ("x-request-id", "server-timing", "retry-after", "x-should-retry")


def public_name(model: str) -> str:
    """What clients are told of MODEL: its hub id or, of a local path, only the last name.

    `foveal serve` gives its children a hub model's folder in the cache.
    """
    if cached := re.search(r"(?:^|/)models--([^/]+)/snapshots/", model):
        return cached[1].replace("--", "/")
    return os.path.basename(os.path.abspath(model)) if os.path.exists(model) else model


def create_app(
    pipeline: Pipeline,
    backend: GrpcBackend,
    admission: Admission,
    check: Callable[[], Awaitable[None]],
    do_sample: bool = False,
    model_type: str = "",
) -> FastAPI:
    """Build the FastAPI app.

    `check` is the health check, and raises unless a request would work. `do_sample` is the value in the model's
    generation_config.json, and `model_type` the one in its config.json.
    """
    # Without an `openapi_url`, FastAPI also leaves out its documentation pages, which need a CDN.
    app = FastAPI(title="Foveal", version=version("foveal"), openapi_url=None)
    settings = pipeline.settings
    routes = Routes(pipeline, backend)
    search = SearchRoutes(pipeline, backend, routes.fetcher)
    started = int(time.time())
    root = public_name(settings.model)
    markup = markup_of(pipeline.tokenizer.get_vocab())
    bodies: dict[str, type[Body]] = {}

    def post(path: str, kind: type[Body], handler: Handler) -> None:
        async def route(http: HttpRequest) -> Response:
            return await handle_post(http, kind, handler, routes.prompt_limits, admission, settings)

        bodies[path] = kind
        app.post(path, name=path.removeprefix("/v1").strip("/").replace("/", "_"))(route)

    post("/v1/chat/completions", ChatBody, routes.generate)
    post("/v1/completions", CompletionBody, routes.generate)
    post("/v1/responses", ResponsesBody, routes.generate)
    post("/v1/responses/input_tokens", ResponsesPrompt, routes.count)
    post("/v1/messages", MessagesBody, routes.generate)
    post("/v1/messages/count_tokens", MessagesPrompt, routes.count)
    post("/tokenize", TokenizeBody, routes.tokenize)
    post("/detokenize", DetokenizeBody, routes.detokenize)
    post("/v1/embeddings", EmbeddingsBody, search.embed)
    post("/pooling", PoolingBody, search.embed)
    for path in ("/v1/rerank", "/rerank", "/v2/rerank"):
        post(path, RerankBody, search.score)
    for path in ("/score", "/v1/score"):
        post(path, ScoreBody, search.score)

    @app.get("/v1/models")
    async def models(http: HttpRequest) -> dict[str, Any]:
        return {"object": "list", "data": [await model(http, name) for name in await backend.models()]}

    @app.get("/v1/models/{name:path}")
    async def model(http: HttpRequest, name: str) -> dict[str, Any]:
        tenant_of(http.headers, settings.api_key)
        parent = settings.name if await backend.adapter(name) else None
        modalities = backend.media_modalities()
        return {
            "id": name or settings.name,
            "object": "model",
            "created": started,
            "owned_by": "foveal",
            "root": root,
            "parent": parent,
            "model_type": model_type,
            "kind": kind_name(pipeline.pooling),
            "max_model_len": await backend.max_model_len(),
            "modalities": modalities and [modality for modality in modalities if settings.limit(modality)],
            "do_sample": do_sample,
            "markup": markup,
        }

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        await check()
        return {"status": "ok"}

    @app.exception_handler(FovealError)
    async def refused(_: HttpRequest, error: FovealError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(_: HttpRequest, error: HTTPException) -> Response:
        return JSONResponse(Body.refusal(InvalidRequest(error.detail))[1], error.status_code, error.headers)

    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=_EXPOSED_HEADERS,
        )
    add_playground(app)
    add_openapi(app, bodies)
    return app
