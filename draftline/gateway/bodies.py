"""Reads a request's body. What may take long for one request goes to a thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import TypeVar

from starlette.requests import Request

from draftline.config.limits import Limits
from draftline.gateway.body_budget import BodyBudget
from draftline.gateway.errors import ApiError

Parsed = TypeVar("Parsed")

_LARGEST_BODY_ON_THE_LOOP = 2**16
_MANY_VALUES = 2**15
# One thread, since each more would take a share of the GIL from the event loop, and memory for its own body.
_dense_lane = ThreadPoolExecutor(1, "dense-body")


@dataclass(frozen=True)
class Body:
    data: bytearray
    limits: Limits
    is_dense: bool

    async def parse(self, validate: Callable[..., Parsed]) -> Parsed:
        """Empties `data`, which would otherwise stay in memory for as long as the answer takes."""
        parse = partial(validate, self.data, context=self.limits)
        if len(self.data) > _LARGEST_BODY_ON_THE_LOOP:
            lane = _dense_lane if self.is_dense else None
            parsed = await asyncio.get_running_loop().run_in_executor(lane, copy_context().run, parse)
        else:
            parsed = parse()
        self.data.clear()
        return parsed


async def read_body(http: Request, limits: Limits) -> Body:
    most = limits.max_prompt_bytes + max(limits.max_embedding_bytes, limits.max_image_bytes) * 4 // 3
    _check_size(int(http.headers.get("content-length", 0)), most)
    data, budget, size, counted = bytearray(), BodyBudget(limits), 0, 0
    async for part in http.stream():
        _check_size(size := size + len(part), most)
        if budget.refusal():
            data.clear()  # Reading goes on, since a client that is cut off while it sends never sees the reason.
            continue
        data += part
        if size > _LARGEST_BODY_ON_THE_LOOP:
            budget.spend(data[counted:])
            counted = size
    if refusal := budget.refusal():
        raise refusal
    if data.startswith(b"\xef\xbb\xbf"):
        del data[:3]
    return Body(data, limits, is_dense=budget.values + budget.ids > _MANY_VALUES)


def _check_size(size: int, most: int) -> None:
    if size > most:
        problem = f"the body is above {most} bytes, which follows from limits.max_embedding_bytes"
        raise ApiError(problem, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
