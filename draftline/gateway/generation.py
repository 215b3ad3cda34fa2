"""A chat or a completion, from its body to its last event."""

import asyncio
import json
from collections.abc import Coroutine
from contextlib import suppress
from http import HTTPStatus
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from draftline.config import Settings
from draftline.gateway.admission import Admission
from draftline.gateway.errors import ApiError, as_api_error
from draftline.gateway.prompts import Prompt, chat_prompt, check_model, completion_prompts
from draftline.gateway.replies import ChatReply, CompletionReply, Json, Reply
from draftline.gateway.requests import ChatRequest, CompletionRequest
from draftline_client import AsyncClient, RequestError

Result = TypeVar("Result")

_LARGEST_BODY_ON_THE_LOOP = 2**16
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# Escaped, since some clients take U+2028 and its like for the end of a line.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class GenerationRoute:
    """An ASGI application. What may take long for one request goes to a thread."""

    def __init__(
        self, kind: type[ChatRequest | CompletionRequest], client: AsyncClient, settings: Settings, admission: Admission
    ) -> None:
        self._kind = kind
        self._client = client
        self._settings = settings
        self._admission = admission
        limits = settings.limits
        self._max_body = limits.max_prompt_bytes + max(limits.max_embedding_bytes, limits.max_image_bytes) * 4 // 3

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await self._read_body(Request(scope, receive))
        with suppress(TimeoutError):
            async with self._admission.admit(), asyncio.timeout(None) as lifetime:
                watcher = asyncio.create_task(_end_on_disconnect(receive, lifetime))
                try:
                    prompts, reply = await self._parse(body)
                    if reply.request.stream:
                        await self._stream(prompts, reply, _Events(send))
                    else:
                        await (await self._whole(prompts, reply))(scope, receive, send)
                finally:
                    watcher.cancel()

    async def _read_body(self, http: Request) -> bytearray:
        self._check_body_size(int(http.headers.get("content-length", 0)))
        body = bytearray()
        async for part in http.stream():
            body += part
            self._check_body_size(len(body))
        if body.startswith(b"\xef\xbb\xbf"):
            del body[:3]
        return body

    def _check_body_size(self, size: int) -> None:
        if size > self._max_body:
            problem = f"the body is above {self._max_body} bytes, which follows from limits.max_embedding_bytes"
            raise ApiError(problem, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

    async def _parse(self, body: bytearray) -> tuple[list[Prompt], Reply]:
        parse, settings = self._kind.model_validate_json, self._settings
        is_large = len(body) > _LARGEST_BODY_ON_THE_LOOP
        request = await asyncio.to_thread(parse, body) if is_large else parse(body)
        body.clear()
        check_model(request.model, settings)
        if isinstance(request, ChatRequest):
            prompt = await asyncio.to_thread(chat_prompt, request) if is_large else chat_prompt(request)
            return [prompt], ChatReply(request, settings.model)
        assert isinstance(request, CompletionRequest)
        if request.prompt_embeds:  # A small file may unpack to a large tensor.
            prompts = await asyncio.to_thread(completion_prompts, request, settings)
        else:
            prompts = completion_prompts(request, settings)
        echoes = [prompt["prompt"] if request.echo else "" for prompt in prompts]
        return prompts, CompletionReply(request, settings.model, echoes)

    async def _whole(self, prompts: list[Prompt], reply: Reply) -> JSONResponse:
        options = reply.request.options()
        answers = await _all([self._client.generate(**prompt, **options) for prompt in prompts])

        def response() -> JSONResponse:
            return JSONResponse(reply.whole(answers))

        return response() if reply.request.top_log_probs is None else await asyncio.to_thread(response)

    async def _stream(self, prompts: list[Prompt], reply: Reply, events: "_Events") -> None:
        options = reply.request.options()

        async def relay(number: int, prompt: Prompt) -> None:
            async with await self._client.stream(**prompt, **options) as stream:
                async for chunk in stream:
                    await events.send(_event(reply.event(number, chunk)))

        try:
            await _all([relay(number, prompt) for number, prompt in enumerate(prompts)])
        except RequestError as error:
            if not events.have_begun:
                raise
            await events.send(_event(as_api_error(error).body), is_last=True)
        else:
            usage = _event(reply.usage_event()) if reply.request.stream_options.include_usage else ""
            await events.send(f"{usage}data: [DONE]\n\n", is_last=True)


class _Events:
    """The headers wait for the first event. Until then, a refusal can still have its own HTTP status."""

    def __init__(self, send: Send) -> None:
        self.have_begun = False
        self._send = send
        self._sending = asyncio.Lock()

    async def send(self, text: str, is_last: bool = False) -> None:
        async with self._sending:
            if not self.have_begun:
                self.have_begun = True
                await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})


def _event(value: Json) -> str:
    return f"data: {_encode(value)}\n\n"


async def _end_on_disconnect(receive: Receive, lifetime: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    lifetime.reschedule(0)


async def _all(work: list[Coroutine[Any, Any, Result]]) -> list[Result]:
    """One failed prompt ends the others."""
    if len(work) == 1:
        return [await work[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(item) for item in work]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
