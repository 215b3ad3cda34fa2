"""The gateway's routes."""

import secrets
from collections.abc import Callable
from http import HTTPStatus

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Lifespan, Receive, Scope, Send

from draftline.config import Settings
from draftline.gateway.accounting import ID_HEADER, Accounting, note_error
from draftline.gateway.admission import Admission
from draftline.gateway.errors import ApiError, as_api_error
from draftline.gateway.generation import GenerationRoute
from draftline.gateway.health import Health
from draftline.gateway.protocols.chat import ChatRequest
from draftline.gateway.protocols.completions import CompletionRequest
from draftline.gateway.protocols.messages.request import MessagesRequest
from draftline.gateway.protocols.responses.request import ResponsesRequest
from draftline.gateway.served_model import ServedModel
from draftline.gateway.tokens import TokenRoutes
from draftline_client import AsyncClient, RequestError

_MESSAGES = "/v1/messages"


def create_app(
    client: AsyncClient, settings: Settings, api_key: str, health: Health, lifespan: Lifespan[Starlette]
) -> ASGIApp:
    admission, model = Admission(settings), ServedModel(client, settings)
    tokens = TokenRoutes(model, admission)

    async def list_models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": await model.cards()})

    async def get_model(http: Request) -> Response:
        return JSONResponse(await model.card(http.path_params["name"]))

    async def get_health(_: Request) -> Response:
        await health.check()
        return JSONResponse({"status": "ready"})

    def api(method: str, path: str, endpoint: Callable[..., object]) -> Route:
        return Route(path, endpoint, methods=[method], middleware=[Middleware(_KeyCheck, api_key)])

    routes = [
        api("POST", "/v1/chat/completions", GenerationRoute(ChatRequest, model, admission)),
        api("POST", "/v1/completions", GenerationRoute(CompletionRequest, model, admission)),
        api("POST", "/v1/responses", GenerationRoute(ResponsesRequest, model, admission)),
        api("POST", _MESSAGES, GenerationRoute(MessagesRequest, model, admission)),
        api("POST", f"{_MESSAGES}/count_tokens", tokens.count_tokens),
        api("POST", "/tokenize", tokens.tokenize),
        api("POST", "/detokenize", tokens.detokenize),
        api("GET", "/tokenizer_info", tokens.tokenizer_info),
        api("GET", "/v1/models", list_models),
        api("GET", "/v1/models/{name:path}", get_model),
        Route("/health", get_health),
    ]
    errors = (ApiError, RequestError, ValidationError, HTTPException, ClientDisconnect, Exception)
    starlette = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _error_response), lifespan=lifespan)
    app = Accounting(starlette, routes)
    if origins := settings.server.cors_origins:  # Around the whole, so that a browser may read every error too.
        return CORSMiddleware(
            app, origins, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=[ID_HEADER]
        )
    return app


class _KeyCheck:
    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app = app
        self._api_key = api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._api_key:
            headers = Request(scope).headers
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            keys = headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""
            if not any(secrets.compare_digest(key.encode("latin-1"), self._api_key) for key in keys):
                problem = "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as x-api-key"
                raise ApiError(problem, status=HTTPStatus.UNAUTHORIZED, code="invalid_api_key")
        await self._app(scope, receive, send)


async def _error_response(http: Request, error: Exception) -> Response:
    note_error(error)
    api_error = as_api_error(error)
    body = api_error.anthropic_body if http.scope["path"].startswith(_MESSAGES) else api_error.openai_body
    return JSONResponse(body, api_error.status, api_error.headers)
