"""Gives each of the gateway's requests an id and an outcome."""

from collections.abc import Awaitable, Sequence
from http import HTTPStatus

from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftline.gateway.errors import as_api_error
from draftline.serving.monitoring.requests import (
    Outcome,
    RequestRecord,
    RouteCounts,
    current_request,
    inner_call_parameters,
)
from draftline_client import AsyncClient

ID_HEADER = "x-request-id"
_ID_HEADER = ID_HEADER.encode()


class Accounting:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, routes: Sequence[Route]) -> None:
        self._app = app
        self._routes = [(route.path_regex, RouteCounts("gateway", route.path_format)) for route in routes]
        self._other = RouteCounts("gateway", "other")  # A label for each path asked for would have no bound.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        route = next((counts for pattern, counts in self._routes if pattern.match(scope["path"])), self._other)
        record = RequestRecord(route, next((value for name, value in scope["headers"] if name == _ID_HEADER), b""))
        outcome: Outcome = "cancelled"  # Unless the response reaches its end.

        def send_and_watch(message: Message) -> Awaitable[None]:
            nonlocal outcome
            if message["type"] == "http.response.start":
                record.figures["status"] = message["status"]
                message = {**message, "headers": [*message["headers"], (_ID_HEADER, record.id.encode())]}
            elif not message.get("more_body"):
                outcome = "answered"
            return send(message)

        token = current_request.set(record)
        try:
            await self._app(scope, receive, send_and_watch)
        except Exception as error:  # Starlette has sent a 500, and uvicorn would log it again without the id.
            note_error(error)
        finally:
            record.end(outcome)
            current_request.reset(token)


class InnerClient(AsyncClient):
    """Its calls carry the id of the request that they serve."""

    def _parameters(self) -> dict[str, str]:
        return inner_call_parameters()


def note_error(error: Exception) -> None:
    """Ends the present request's record. A stream that has begun keeps its status."""
    record = current_request.get()
    assert record
    if isinstance(error, ClientDisconnect):
        record.end("cancelled")
        return
    status = as_api_error(error).status
    record.figures.setdefault("status", int(status))
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        record.end("overloaded", error)
    else:
        record.end("refused" if status < HTTPStatus.INTERNAL_SERVER_ERROR else "server_fault", error)
