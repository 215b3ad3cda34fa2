"""A server's gRPC port and its OpenAI port, as two ways to send the same requests."""

import asyncio
import base64
import json
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any, Protocol
from urllib.parse import urlsplit

import grpc

from draftline.bench.http_load import Load, LoadError, Request, send
from draftline.bench.measures import Reply, Run
from draftline.bench.passes import Keywords
from draftline_client import Answer, AsyncClient, Client, InvalidRequestError

_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


class Port(Protocol):
    def generate(self, **request: Any) -> Answer:
        """Untimed, from any thread. Raises InvalidRequestError if the server refuses the request."""

    def send(self, requests: Sequence[Keywords], clients: int) -> Run:
        """Each client takes the next request as its answer ends."""


class GrpcPort:
    def __init__(self, url: str, timeout: float, credentials: grpc.ChannelCredentials | None) -> None:
        self._url, self._timeout, self._credentials = url, timeout, credentials

    def generate(self, **request: Any) -> Answer:
        with Client(self._url, timeout=self._timeout, credentials=self._credentials) as client:
            return client.generate(**request)

    def send(self, requests: Sequence[Keywords], clients: int) -> Run:
        return asyncio.run(self._send(requests, clients))

    async def _send(self, requests: Sequence[Keywords], clients: int) -> Run:
        replies: dict[int, Reply] = {}

        async def take(waiting: Iterator[tuple[int, Keywords]]) -> None:
            for number, request in waiting:
                replies[number] = await _timed(client, request)

        async with AsyncClient(self._url, timeout=self._timeout, credentials=self._credentials) as client:
            await client.status()  # Connects before the clock starts.
            start, cpu_start, shared = time.perf_counter(), time.thread_time(), enumerate(requests)
            await asyncio.gather(*(take(shared) for _ in range(clients)))
            cpu_share = (time.thread_time() - cpu_start) / (time.perf_counter() - start)
        return Run([replies[number] for number in range(len(requests))], cpu_share)


async def _timed(client: AsyncClient, request: Keywords) -> Reply:
    sent = time.perf_counter()
    async with await client.stream(**request) as stream:
        arrivals = [time.perf_counter() async for _ in stream]
        answer = await stream.answer()
    return Reply(sent, arrivals, answer.text, len(answer.token_ids), answer.accepted_draft_tokens, answer.rounds)


class OpenAiPort:
    def __init__(self, url: str, timeout: float) -> None:
        parts, self._timeout = urlsplit(url), timeout
        self._origin, self._base = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/").removesuffix("/v1")

    def generate(self, **request: Any) -> Answer:
        return Answer(self.send([request], 1).replies[0].text, [])

    def send(self, requests: Sequence[Keywords], clients: int) -> Run:
        try:
            return send(self._origin, Load([self._encoded(each) for each in requests], clients), self._timeout)
        except LoadError as error:
            if error.status in _REFUSALS:
                raise InvalidRequestError(str(error)) from error
            raise LoadError(f"{self._origin}: {error}") from error

    def _encoded(self, request: Keywords) -> Request:
        """The client's keywords have the names of OpenAI's fields, but for the images."""
        body = {name: value for name, value in request.items() if value is not None}
        images = iter(body.pop("images", ()))
        if "messages" in body:
            body["messages"] = [_with_image_urls(message, images) for message in body["messages"]]
        if next(images, None) is not None:
            raise InvalidRequestError("the OpenAI port takes no images with a raw prompt; use the gRPC port")
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        return Request(f"{self._base}/v1/{'chat/' * ('messages' in body)}completions", json.dumps(body).encode())


def _with_image_urls(message: dict[str, Any], images: Iterator[bytes | str]) -> dict[str, Any]:
    def image_part(image: bytes | str) -> dict[str, Any]:
        url = image if isinstance(image, str) else f"data:image/*;base64,{base64.b64encode(image).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": [image_part(next(images)) if part["type"] == "image" else part for part in parts]}
