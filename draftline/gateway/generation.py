"""A request that generates, from its body to its last event, whatever its protocol."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from draftline.gateway.accounting import note_error
from draftline.gateway.admission import Admission
from draftline.gateway.bodies import Body, read_body
from draftline.gateway.errors import as_api_error
from draftline.gateway.protocols.base import Job, Keywords
from draftline.gateway.protocols.request import GenerationRequest
from draftline.gateway.served_model import ServedModel

Result = TypeVar("Result")

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationRoute:
    """An ASGI application."""

    def __init__(self, kind: type[GenerationRequest], model: ServedModel, admission: Admission) -> None:
        self._kind = kind
        self._model = model
        self._admission = admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await read_body(Request(scope, receive), self._model.settings.limits)
        with suppress(TimeoutError):
            async with self._admission.admit(), asyncio.timeout(None) as lifetime:
                watcher = asyncio.create_task(_end_on_disconnect(receive, lifetime))
                try:
                    job = await self._job(body)
                    if job.is_streamed:
                        await self._stream(job, _Events(send))
                    else:
                        await (await self._whole(job))(scope, receive, send)
                finally:
                    watcher.cancel()

    async def _job(self, body: Body) -> Job:
        request = await body.parse(self._kind.model_validate_json)
        self._model.resolve(request.model)  # Before any other complaint.
        return await request.job(self._model)

    async def _whole(self, job: Job) -> JSONResponse:
        answers = await _all([self._model.client.generate(**prompt, **job.options) for prompt in job.prompts])

        def response() -> JSONResponse:
            return JSONResponse(job.reply.whole(answers))

        is_scored = job.options.keys() & {"return_log_probs", "prompt_logprobs"}
        return await asyncio.to_thread(response) if is_scored else response()

    async def _stream(self, job: Job, events: "_Events") -> None:
        reply = job.reply

        async def relay(number: int, prompt: Keywords) -> None:
            async with await self._model.client.stream(**prompt, **job.options) as stream:
                async for chunk in stream:
                    await events.send(reply.events(number, chunk))

        try:
            await _all([relay(number, prompt) for number, prompt in enumerate(job.prompts)])
        except Exception as error:
            if not events.have_begun:
                raise
            note_error(error)
            await events.send(reply.failure(as_api_error(error)), is_last=True)
        else:
            await events.send(reply.end(), is_last=True)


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
