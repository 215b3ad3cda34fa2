"""Sends a load to an OpenAI port. While the clock runs it only notes when bytes arrive; it parses them afterwards."""

import asyncio
import gc
import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import cycle, takewhile
from typing import Any

import aiohttp

from draftline.bench.measures import Reply, Run
from draftline.errors import DraftlineError


class LoadError(DraftlineError):
    """A request was refused, or its answer is not whole."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes
    tokens: int | None = None
    """How many the answer must have."""
    delay: float = 0
    """Seconds that its client waits before sending it."""


@dataclass(frozen=True)
class Load:
    requests: Sequence[Request]
    clients: int
    """They take the requests from the one list."""
    leave_after: float | None = None
    """Each client hangs up this many seconds after its first token."""
    bystanders: Sequence[Sequence[Request]] = ()
    """Further clients, each with its own list. They send for as long as the others do, and are not measured."""


@dataclass
class Recording:
    request: Request
    sent: float = 0
    reads: list[tuple[float, bytes]] = field(default_factory=list)
    has_left: bool = False

    def reply(self) -> Reply:
        arrivals: list[float] = []
        usage: dict[str, Any] = {}
        texts, is_done = [], False
        for arrival, data in self._events():
            if is_done := data == b"[DONE]":
                break
            event = json.loads(data)
            if "error" in event:
                raise LoadError(f"a stream ended with {event['error']}")
            for choice in event["choices"]:
                delta = choice.get("delta", {})
                texts.append(choice.get("text") or delta.get("content") or "")
                texts += [call["function"].get("arguments", "") for call in delta.get("tool_calls") or ()]
                if arrivals[-1:] != [arrival]:
                    arrivals.append(arrival)
            usage = event.get("usage") or usage
        if not arrivals or not (self.has_left or (is_done and usage)):
            raise LoadError("a stream ended without its tokens, its usage or [DONE]")
        tokens, details = usage.get("completion_tokens", 0), usage.get("completion_tokens_details") or {}
        if self.request.tokens not in (None, tokens):
            raise LoadError(f"an answer has {tokens} tokens instead of {self.request.tokens}")
        return Reply(self.sent, arrivals, "".join(texts), tokens, details.get("accepted_prediction_tokens") or 0)

    def _events(self) -> Iterator[tuple[float, bytes]]:
        unfinished = b""
        for arrival, data in self.reads:
            *lines, unfinished = (unfinished + data).split(b"\n")
            yield from ((arrival, line[5:].strip()) for line in lines if line.startswith(b"data:"))


def send(url: str, load: Load, patience: float) -> Run:
    """Gives up when the server says nothing to a request for `patience` seconds."""
    gc.disable()  # A full collection would show as a gap in every stream.
    try:
        return asyncio.run(_send(url, load, patience))
    except* (aiohttp.ClientError, LoadError, TimeoutError, json.JSONDecodeError) as errors:
        error = errors.exceptions[0]
    finally:
        gc.enable()
    if isinstance(error, aiohttp.ClientResponseError):
        raise LoadError("the answer is not HTTP") from error
    raise LoadError(str(error) or type(error).__name__, getattr(error, "status", None)) from error


async def _send(url: str, load: Load, patience: float) -> Run:
    measured = [Recording(request) for request in load.requests]
    unmeasured: list[Recording] = []
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("DRAFTLINE_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=patience)

    async def client(recordings: Iterable[Recording]) -> None:
        for recording in recordings:
            await _record(session, recording, load.leave_after)

    def while_others_send(requests: Sequence[Request]) -> Iterator[Recording]:
        for request in takewhile(lambda _: not all(task.done() for task in clients), cycle(requests)):
            unmeasured.append(Recording(request))
            yield unmeasured[-1]

    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout, headers=headers) as session:
        start, cpu_start, shared = time.perf_counter(), time.thread_time(), iter(measured)
        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(client(shared)) for _ in range(load.clients)]
            for requests in load.bystanders:
                group.create_task(client(while_others_send(requests)))
        cpu_share = (time.thread_time() - cpu_start) / (time.perf_counter() - start)
    for recording in unmeasured:
        recording.reply()  # A bystander whose streams fail would cost the others nothing.
    return Run([recording.reply() for recording in measured], cpu_share)


async def _record(session: aiohttp.ClientSession, recording: Recording, leave_after: float | None) -> None:
    if recording.request.delay:
        await asyncio.sleep(recording.request.delay)
    recording.sent = time.perf_counter()
    async with session.post(recording.request.path, data=recording.request.body) as response:
        if response.status != HTTPStatus.OK:
            raise LoadError(f"HTTP {response.status}: {await response.text():.300}", response.status)
        reads = recording.reads
        while data := await response.content.readany():
            reads.append((now := time.perf_counter(), data))
            if leave_after is not None and now - reads[0][0] >= leave_after:
                recording.has_left = True
                response.close()
                return
