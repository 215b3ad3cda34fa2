"""Whether the engine takes requests."""

import asyncio
from http import HTTPStatus

from draftline.gateway.errors import ApiError
from draftline_client import AsyncClient, RequestError

_SECONDS_OF_PATIENCE, _SECONDS_FOR_A_PROBE = 0.2, 5


class Health:
    """A probe queues behind any crowd of new requests. While one is late, the verdict of the last one stands."""

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._probe: asyncio.Task[None] | None = None
        self._problem: str | None = "the server is starting"

    async def check(self) -> None:
        """Raises the cause if it does not."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self.refresh())
        await asyncio.wait([self._probe], timeout=_SECONDS_OF_PATIENCE)
        if self._problem is not None:
            raise ApiError(self._problem, status=HTTPStatus.SERVICE_UNAVAILABLE)

    async def refresh(self) -> None:
        try:
            await self._client.status(_SECONDS_FOR_A_PROBE)
            self._problem = None
        except RequestError as error:
            self._problem = str(error)
