"""Reads a request's body. What may take long for one request goes to a thread."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

from starlette.requests import Request

from draftline.config import Settings
from draftline.gateway.errors import ApiError

Parsed = TypeVar("Parsed")

_LARGEST_BODY_ON_THE_LOOP = 2**16


async def read_body(http: Request, settings: Settings) -> bytearray:
    limits = settings.limits
    most = limits.max_prompt_bytes + max(limits.max_embedding_bytes, limits.max_image_bytes) * 4 // 3
    _check_size(int(http.headers.get("content-length", 0)), most)
    body = bytearray()
    async for part in http.stream():
        body += part
        _check_size(len(body), most)
    if body.startswith(b"\xef\xbb\xbf"):
        del body[:3]
    return body


async def parse_body(body: bytearray, parse: Callable[[bytearray], Parsed]) -> Parsed:
    """Empties `body`, which would otherwise stay in memory for as long as the answer takes."""
    parsed = await asyncio.to_thread(parse, body) if len(body) > _LARGEST_BODY_ON_THE_LOOP else parse(body)
    body.clear()
    return parsed


def _check_size(size: int, most: int) -> None:
    if size > most:
        problem = f"the body is above {most} bytes, which follows from limits.max_embedding_bytes"
        raise ApiError(problem, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
