"""One request on `grpc.aio`, with its retries."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import grpc

from draftline_client.connection import Attempts, reported_error
from draftline_client.errors import UnavailableError
from draftline_client.inputs import Arrays
from draftline_client.messages import read_response


class Receiver(Protocol):
    has_begun: bool
    """Once part of the answer has come, the request is not sent again."""

    def add_response(self, outputs: Arrays) -> None: ...


async def call(start: Callable[..., Any], attempts: Attempts, receiver: Receiver) -> None:
    """Cancelling the task cancels the call."""
    while True:
        try:
            return await _attempt(start(timeout=attempts.seconds_left), attempts, receiver)
        except UnavailableError:
            if receiver.has_begun or (pause := attempts.next_pause()) is None:
                raise
        await asyncio.sleep(pause)


async def _attempt(rpc: Any, attempts: Attempts, receiver: Receiver) -> None:
    is_answered = False
    try:
        async for message in rpc:
            if message.error_message:
                # The server ends the stream next, and Triton 2.51 leaks a call whose cancellation meets that end.
                with suppress(grpc.RpcError):
                    await rpc.code()
                raise reported_error(message.error_message)
            receiver.add_response(read_response(message.infer_response))
            is_answered = True
    except grpc.RpcError as error:
        raise attempts.broken(error) from None
    finally:
        rpc.cancel()
    if not is_answered:
        raise attempts.unanswered()
