"""The one model behind the gateway."""

import time
from http import HTTPStatus
from pathlib import PurePath
from typing import Any

from draftline.config import Settings
from draftline.gateway.errors import ApiError
from draftline_client import AsyncClient, UnavailableError


class ServedModel:
    def __init__(self, client: AsyncClient, settings: Settings) -> None:
        self.client = client
        self.settings = settings
        self.name = settings.model
        self._created = int(time.time())
        self._info: dict[str, Any] | None = None

    def check_name(self, name: str | None) -> None:
        if name and name != self.name and name != PurePath(self.name).name:
            problem = f"this server has the model {self.name!r}, not {name!r:.100}"
            raise ApiError(problem, "model", HTTPStatus.NOT_FOUND, "model_not_found")

    async def info(self) -> dict[str, Any]:
        if self._info is None:
            self._info = await self.client.model_info()
        return self._info

    async def card(self) -> dict[str, Any]:
        card = {"id": self.name, "object": "model", "created": self._created, "owned_by": "draftline"}
        try:
            return card | {"max_model_len": (await self.info())["max_context"]}
        except UnavailableError:  # The model is listed before it has loaded, too.
            return card | {"max_model_len": None}
