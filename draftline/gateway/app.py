"""The gateway's routes."""

import secrets
import time
from collections.abc import Callable
from http import HTTPStatus

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Lifespan, Receive, Scope, Send

from draftline.config import Settings
from draftline.gateway.admission import Admission
from draftline.gateway.errors import ApiError, as_api_error
from draftline.gateway.generation import GenerationRoute
from draftline.gateway.health import Health
from draftline.gateway.prompts import check_model
from draftline.gateway.requests import ChatRequest, CompletionRequest
from draftline_client import AsyncClient, RequestError


def create_app(
    client: AsyncClient, settings: Settings, api_key: str, health: Health, lifespan: Lifespan[Starlette]
) -> Starlette:
    admission = Admission(settings)
    model = {"id": settings.model, "object": "model", "created": int(time.time()), "owned_by": "draftline"}

    async def list_models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [model]})

    async def get_model(http: Request) -> Response:
        check_model(http.path_params["name"], settings)
        return JSONResponse(model)

    async def get_health(_: Request) -> Response:
        await health.check()
        return JSONResponse({"status": "ready"})

    def api(method: str, path: str, endpoint: Callable[..., object]) -> Route:
        return Route(f"/v1{path}", endpoint, methods=[method], middleware=[Middleware(_KeyCheck, api_key)])

    routes = [
        api("POST", "/chat/completions", GenerationRoute(ChatRequest, client, settings, admission)),
        api("POST", "/completions", GenerationRoute(CompletionRequest, client, settings, admission)),
        api("GET", "/models", list_models),
        api("GET", "/models/{name:path}", get_model),
        Route("/health", get_health),
    ]
    errors = (ApiError, RequestError, ValidationError, HTTPException, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _error_response), lifespan=lifespan)


class _KeyCheck:
    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app = app
        self._api_key = api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._api_key:
            scheme, _, key = Request(scope).headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), self._api_key):
                problem = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
                raise ApiError(problem, status=HTTPStatus.UNAUTHORIZED, code="invalid_api_key")
        await self._app(scope, receive, send)


async def _error_response(_: Request, error: Exception) -> Response:
    api_error = as_api_error(error)
    return JSONResponse(api_error.body, api_error.status, api_error.headers)
