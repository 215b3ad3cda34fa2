"""The gateway's routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from http import HTTPStatus
from pathlib import PurePath
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from draftline.config import Settings
from draftline.gateway.errors import ApiError, as_api_error
from draftline.gateway.generation import Generation
from draftline.gateway.prompts import Prompt, chat_prompt, completion_prompts
from draftline.gateway.replies import ChatReply, CompletionReply, Json, Reply
from draftline.gateway.requests import ChatRequest, CompletionRequest, GenerationRequest
from draftline_client import Chunk, Client, RequestError

Body = TypeVar("Body", bound=GenerationRequest)


def create_app(client: Client, settings: Settings, api_key: str) -> FastAPI:
    gateway = Gateway(client, settings, api_key)
    api = APIRouter(prefix="/v1", dependencies=[Depends(gateway.check_key)])
    api.get("/models")(gateway.models)
    api.get("/models/{name:path}")(gateway.model)
    api.post("/chat/completions")(gateway.chat)
    api.post("/completions")(gateway.complete)
    app = FastAPI(openapi_url=None)
    app.include_router(api)
    app.get("/health")(gateway.health)
    for kind in (ApiError, RequestError, ValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


class Gateway:
    def __init__(self, client: Client, settings: Settings, api_key: str) -> None:
        self._client = client
        self._settings = settings
        self._api_key = api_key
        self._started = int(time.time())
        limits = settings.limits
        self._max_body = limits.max_prompt_bytes + max(limits.max_embedding_bytes, limits.max_image_bytes) * 4 // 3
        self._watchers: set[asyncio.Task[None]] = set()

    async def check_key(self, http: Request) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        is_right = scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), self._api_key.encode())
        if self._api_key and not is_right:
            problem = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            raise ApiError(problem, status=HTTPStatus.UNAUTHORIZED, code="invalid_api_key")

    def health(self) -> Json:
        self._client.status(timeout=5)
        return {"status": "ready"}

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self._settings.model)]}

    async def model(self, name: str) -> Json:
        self._check_model(name)
        return {"id": self._settings.model, "object": "model", "created": self._started, "owned_by": "draftline"}

    async def chat(self, http: Request) -> Response:
        request = await self._read(http, ChatRequest)
        return await self._answer(http, request, [chat_prompt(request)], ChatReply(request, self._settings.model))

    async def complete(self, http: Request) -> Response:
        request = await self._read(http, CompletionRequest)
        prompts = await run_in_threadpool(completion_prompts, request, self._settings)
        echoes = [prompt["prompt"] if request.echo else "" for prompt in prompts]
        return await self._answer(http, request, prompts, CompletionReply(request, self._settings.model, echoes))

    def _check_model(self, name: str | None) -> None:
        served = self._settings.model
        if name and name not in (served, PurePath(served).name):
            problem = f"this server has the model {served!r}, not {name!r:.100}"
            raise ApiError(problem, "model", HTTPStatus.NOT_FOUND, "model_not_found")

    async def _read(self, http: Request, kind: type[Body]) -> Body:
        self._check_body_size(int(http.headers.get("content-length", 0)))
        body = bytearray()
        async for part in http.stream():
            body += part
            self._check_body_size(len(body))
        request = await run_in_threadpool(kind.model_validate_json, body.removeprefix(b"\xef\xbb\xbf"))
        self._check_model(request.model)
        return request

    def _check_body_size(self, size: int) -> None:
        if size > self._max_body:
            problem = f"the body is above {self._max_body} bytes, which follows from limits.max_embedding_bytes"
            raise ApiError(problem, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

    async def _answer(self, http: Request, request: GenerationRequest, prompts: list[Prompt], reply: Reply) -> Response:
        options = request.options()
        # Always as streams, since only those can be cancelled.
        streams = await run_in_threadpool(lambda: [self._client.stream(**prompt, **options) for prompt in prompts])
        generation = Generation(streams, request.n)
        watcher = asyncio.create_task(_cancel_on_disconnect(http, generation))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        chunks = generation.chunks()
        if not request.stream:
            return JSONResponse(reply.whole([chunk async for chunk in chunks]))
        first = await anext(chunks, None)  # Until then, a refusal can still have its own HTTP status.
        events = _events(reply, first, chunks, bool(request.stream_options.include_usage))
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, media_type="text/event-stream", headers=headers)


async def _cancel_on_disconnect(http: Request, generation: Generation) -> None:
    """A finished response counts as a disconnect too, so one failed prompt ends the others."""
    try:
        while (await http.receive())["type"] != "http.disconnect":
            pass
    finally:
        generation.cancel()


async def _events(reply: Reply, first: Chunk | None, rest: AsyncIterator[Chunk], usage: bool) -> AsyncIterator[str]:
    try:
        if first:
            yield _event(reply.event(first))
        async for chunk in rest:
            yield _event(reply.event(chunk))
    except RequestError as error:
        yield _event(as_api_error(error).body)
        return
    if usage:
        yield _event(reply.usage_event())
    yield "data: [DONE]\n\n"


def _event(value: Json) -> str:
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"


async def _error_response(_: Request, error: Exception) -> Response:
    api_error = as_api_error(error)
    return JSONResponse(api_error.body, api_error.status)
