"""One request's chunks, from wherever they arrive."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from typing_extensions import Self

from draftline_client.answer import Answer, Chunk, ToolCall, join_chunks, read_chunks
from draftline_client.errors import CancelledError
from draftline_client.inputs import Arrays


class Inbox:
    """The request's own call carries the whole answer. A feed may show its beginning sooner, which is not repeated."""

    def __init__(self) -> None:
        self.chunks: deque[Chunk] = deque()
        self.has_begun = self.has_ended = False
        self.error: BaseException | None = None
        self._takes_previews = True
        self._previewed_characters = self._previewed_tokens = self._previewed_reasoning = self._previewed_calls = 0
        self._waiter: asyncio.Future[None] | None = None

    def add_preview(
        self, start: int, text: str, token_ids: list[int], reasoning: str = "", calls: Sequence[list[str]] = ()
    ) -> None:
        if not self._takes_previews or start != self._previewed_tokens:  # A retry starts over.
            return
        self._previewed_characters += len(text)
        self._previewed_tokens += len(token_ids)
        if self.chunks:  # A reader that has fallen behind catches up in one step.
            self.chunks[-1].text += text
            self.chunks[-1].token_ids += token_ids
        else:
            self._add(Chunk(text, token_ids))
        if reasoning or calls:
            self._previewed_reasoning += len(reasoning)
            self._previewed_calls += len(calls)
            self.chunks[-1].reasoning += reasoning
            self.chunks[-1].tool_calls += [ToolCall(*call) for call in calls]

    def add_response(self, outputs: Arrays) -> None:
        for chunk in read_chunks(outputs):
            if self._takes_previews:  # The first response holds all that was previewed.
                self._takes_previews = False
                chunk.text = chunk.text[self._previewed_characters :]
                chunk.reasoning = chunk.reasoning[self._previewed_reasoning :]
                del chunk.token_ids[: self._previewed_tokens], chunk.tool_calls[: self._previewed_calls]
            self._add(chunk)

    def end(self, call: asyncio.Task[None]) -> None:
        error = CancelledError("the request was cancelled") if call.cancelled() else call.exception()
        if not self.has_ended:
            self.has_ended, self._takes_previews, self.error = True, False, error
            self._wake()

    def discard(self) -> None:
        self.has_ended, self._takes_previews, self.error = True, False, None
        self.chunks.clear()
        self._wake()

    def change(self) -> asyncio.Future[None]:
        if self._waiter and not self._waiter.done():
            raise RuntimeError("another task is already reading this stream")
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _add(self, chunk: Chunk) -> None:
        if not self.has_ended:
            self.has_begun = True
            self.chunks.append(chunk)
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class AsyncStream:
    """The chunks of one request. Leaving its `async with` block, or dropping it, cancels what is left."""

    def __init__(self, inbox: Inbox, call: asyncio.Task[None]) -> None:
        self._inbox = inbox
        self._call = call
        self._read: list[Chunk] = []
        call.add_done_callback(inbox.end)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        inbox = self._inbox
        while not inbox.chunks:
            if inbox.has_ended:
                error, inbox.error = inbox.error, None
                raise error or StopAsyncIteration
            await inbox.change()
        self._read.append(chunk := inbox.chunks.popleft())
        return chunk

    async def answer(self) -> Answer:
        """Reads to the end and joins all chunks. After `cancel`, its `finish_reason` is None."""
        async for _ in self:
            pass
        return join_chunks(self._read or [Chunk("", [])])

    def cancel(self) -> None:
        """Stops the server's work and ends the iteration. Call it on the event loop's thread."""
        self._inbox.discard()
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        if not self._call.done():
            with suppress(RuntimeError):  # The loop has closed.
                self._call.get_loop().call_soon_threadsafe(self._call.cancel)
