"""Keeps a crowd of new requests from stalling the streams that run, or using up the process's files."""

import asyncio
import resource
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

from draftline.config import Settings
from draftline.gateway.errors import ApiError

_STARTS_PER_TURN = 8


def raise_open_files_limit() -> None:
    """Each connection is a file, and the usual soft limit of 1,024 is below what the queue holds."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class Admission:
    def __init__(self, settings: Settings) -> None:
        places = settings.engine.max_batch_size + settings.limits.max_queue_depth
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # The other files are for probes, and for the connections that are about to be refused.
        self._most = min(places, files * 3 // 4)
        self._cause = "limits.max_queue_depth" if self._most == places else f"the limit of {files} open files"
        self._in_flight = 0
        self._turns = asyncio.Semaphore(_STARTS_PER_TURN)

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[None]:
        """Refuses at once what the server would have no room for."""
        if self._in_flight >= self._most:
            problem = f"the queue is full: {self._most} requests are in flight ({self._cause}); try again later"
            raise ApiError(problem, status=HTTPStatus.SERVICE_UNAVAILABLE)
        self._in_flight += 1
        try:
            async with self._turns:  # The event loop sees to its sockets between one few and the next.
                await asyncio.sleep(0)
            yield
        finally:
            self._in_flight -= 1
