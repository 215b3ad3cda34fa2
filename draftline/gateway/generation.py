"""Brings the client's blocking streams into the event loop."""

import asyncio
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from draftline_client import Chunk, Stream


class Generation:
    """The chunks of all of a request's prompts, as they come. `sequence_index` becomes OpenAI's choice index."""

    def __init__(self, streams: Sequence[Stream], choices_per_prompt: int) -> None:
        self._streams = streams
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Chunk | Exception | None] = asyncio.Queue()
        for number, stream in enumerate(streams):
            # Not a pool: its size would cap the server's batch.
            threading.Thread(target=self._read, args=[stream, number * choices_per_prompt], daemon=True).start()

    async def chunks(self) -> AsyncIterator[Chunk]:
        for _ in self._streams:
            while (event := await self._events.get()) is not None:
                if isinstance(event, Exception):
                    raise event
                yield event

    def cancel(self) -> None:
        for stream in self._streams:
            stream.cancel()

    def _read(self, stream: Stream, first_index: int) -> None:
        try:
            for chunk in stream:
                chunk.sequence_index += first_index
                self._post(chunk)
        except Exception as error:
            self._post(error)
        self._post(None)

    def _post(self, event: Chunk | Exception | None) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)
