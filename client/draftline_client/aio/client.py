"""The asynchronous gRPC client."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping
from contextvars import copy_context
from functools import cached_property, partial
from typing import Any

import grpc
from typing_extensions import Self, Unpack

from draftline_client import queries
from draftline_client.aio.call import Receiver, call
from draftline_client.aio.feed import Feed
from draftline_client.aio.stream import AsyncStream, Inbox
from draftline_client.answer import Answer, wanted_outputs
from draftline_client.connection import (
    SECONDS_BETWEEN_PROBES,
    SECONDS_FOR_A_PROBE,
    Attempts,
    Connection,
    Packed,
    encode_inputs,
    read_encoded,
    stream_infer,
)
from draftline_client.errors import CancelledError, RequestError
from draftline_client.inputs import Arrays, generation_inputs
from draftline_client.options import Array, Options, PromptOptions
from draftline_client.tensors import CHAT

_LIGHT_OPTIONS = {"messages", "input_ids", "add_special_tokens", *(tensor.name for tensor in CHAT)}
_BULKY_OPTIONS = PromptOptions.__annotations__.keys() - _LIGHT_OPTIONS | {"draft_logits"}
_MOST_IDS_ON_THE_LOOP = 8192


class AsyncClient(Connection):
    """`Client` for the tasks of one event loop, with the same arguments, options, answers and errors."""

    _feed: Feed | None = None

    async def generate(self, prompt: str | None = None, **options: Unpack[Options]) -> Answer:
        async with await self._start(prompt, options, is_streamed=False) as stream:
            return await stream.answer()

    async def stream(self, prompt: str | None = None, **options: Unpack[Options]) -> AsyncStream:
        """Sends the request at once; errors from the server are raised while iterating."""
        return await self._start(prompt, options, is_streamed=True)

    async def encode(self, prompt: str | None = None, **options: Unpack[PromptOptions]) -> dict[str, Any]:
        """The prompt's `input_ids` and `input_embeds`, to edit and pass on as `generate(**encoded)`."""
        request = await self._packed(lambda: self._pack("encode", encode_inputs(prompt, options), []), options)
        return read_encoded(await self._ask(request, self._timeout))

    async def status(self, timeout: float | None = None) -> dict[str, Any]:
        """The model, its sizes, the requests in flight and the engine's counters."""
        return await self._query(queries.STATUS, timeout)

    async def tokenize(self, prompt: str | None = None, **options: Unpack[PromptOptions]) -> list[int]:
        """The ids that `generate` would read, even if the context could not hold them."""
        if _is_bulky(options):
            return await self._query(await asyncio.to_thread(queries.tokenize, prompt, options))
        return await self._query(queries.tokenize(prompt, options))

    async def detokenize(self, ids: Array, skip_special_tokens: bool = False) -> str:
        return await self._query(queries.detokenize(ids, skip_special_tokens))

    async def model_info(self) -> dict[str, Any]:
        """The context length, the tokenizer's facts, the formats and the checkpoint's sampling defaults."""
        return await self._query(queries.MODEL_INFO)

    async def is_ready(self) -> bool:
        try:
            return bool(await self.status(SECONDS_FOR_A_PROBE))
        except RequestError:
            return False

    async def wait_until_ready(self, timeout: float = 600) -> None:
        deadline = time.monotonic() + timeout
        while not await self.is_ready():
            if time.monotonic() > deadline:
                raise self._not_ready(timeout)
            await asyncio.sleep(SECONDS_BETWEEN_PROBES)

    async def close(self) -> None:
        """Requests in flight raise `CancelledError`."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*self._releases)
        await self._channel.close()
        await asyncio.to_thread(self._disconnect)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def _front_door(self) -> str:
        """The model for feeds and queries."""
        return "frontend" if self._model == "frontend" else "orchestrator"

    @cached_property
    def _channel(self) -> Any:
        """Made on first use, since it belongs to the loop that is running then."""
        return self._open_channel(grpc.aio)

    @cached_property
    def _start_rpc(self) -> Callable[..., Any]:
        return stream_infer(self._channel)

    @cached_property
    def _tasks(self) -> set[asyncio.Task[None]]:
        return set()

    @cached_property
    def _releases(self) -> set[asyncio.Future[None]]:
        return set()

    async def _start(self, prompt: str | None, options: Options, is_streamed: bool) -> AsyncStream:
        # An ensemble would not pass the request's id on.
        feed = self._open_feed() if is_streamed and self._model == self._front_door else None
        request_id = options.get("request_id") or ""
        if feed:  # Previews are told apart by id, and the caller's may come twice.
            request_id = f"{request_id}.{secrets.token_hex(8)}" if request_id else secrets.token_hex(8)

        def pack() -> Packed:
            inputs = generation_inputs(prompt, options, is_streamed) | ({"feed": feed.id} if feed else {})
            return self._pack(self._model, inputs, wanted_outputs(inputs, options), request_id)

        request, inbox = await self._packed(pack, options), Inbox()
        task = self._spawn(request, self._timeout, inbox)
        if feed:
            feed.inboxes[request_id] = inbox
            task.add_done_callback(lambda _: feed.inboxes.pop(request_id))
        return AsyncStream(inbox, task)

    async def _packed(self, pack: Callable[[], Packed], options: Mapping[str, Any]) -> Packed:
        """A thread reads files and copies large arrays. For a text, the hop would cost more than the work."""
        if not (self._regions or _is_bulky(options)):
            return pack()
        packing = asyncio.get_running_loop().run_in_executor(None, copy_context().run, pack)
        try:
            return await asyncio.shield(packing)
        except asyncio.CancelledError:
            packing.add_done_callback(lambda done: None if done.exception() else self._release(done.result()))
            raise

    def _open_feed(self) -> Feed:
        """The server ends a feed that is not in use. Without one, requests stream on their own calls."""
        if self._feed is None:
            self._feed = Feed()
            request = self._pack(self._front_door, {"open_feed": self._feed.id}, ["previews"])
            self._spawn(request, None, self._feed).add_done_callback(self._forget_feed)
        return self._feed

    def _forget_feed(self, task: asyncio.Task[None]) -> None:
        self._feed = None
        if not task.cancelled():
            task.exception()  # Whatever broke the feed reaches each request on its own call, if it concerns it.

    async def _query(self, query: queries.Query, timeout: float | None = None) -> Any:
        model = "orchestrator" if query is queries.STATUS else self._front_door
        request = await self._packed(partial(self._pack, model, query.inputs, [query.output]), {})
        return query.read((await self._ask(request, timeout or self._timeout))[query.output])

    async def _ask(self, request: Packed, timeout: float | None) -> Arrays:
        answer = _OneResponse()
        task = self._spawn(request, timeout, answer)
        try:
            await asyncio.wait([task])  # Unlike awaiting the task, this tells the caller's cancellation from `close`.
        finally:
            task.cancel()
        if task.cancelled():
            raise CancelledError("the client was closed")
        task.result()
        return answer.outputs

    def _spawn(self, request: Packed, timeout: float | None, receiver: Receiver) -> asyncio.Task[None]:
        attempts = Attempts(self.url, timeout, self._retries)
        task = asyncio.create_task(call(partial(self._start_rpc, request.data), attempts, receiver))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if request.release:
            task.add_done_callback(lambda _: self._release(request))
        return task

    def _release(self, request: Packed) -> None:
        if request.release:
            self._releases.add(releasing := asyncio.get_running_loop().run_in_executor(None, request.release))
            releasing.add_done_callback(self._releases.discard)


class _OneResponse:
    has_begun = False
    outputs: Arrays

    def add_response(self, outputs: Arrays) -> None:
        self.has_begun, self.outputs = True, outputs


def _is_bulky(options: Mapping[str, Any]) -> bool:
    ids = options.get("input_ids")
    is_long = isinstance(ids, list | tuple) and len(ids) > _MOST_IDS_ON_THE_LOOP
    return is_long or any(options[name] is not None for name in options.keys() & _BULKY_OPTIONS)
