"""The one model behind the gateway, and its adapters."""

import time
from http import HTTPStatus
from pathlib import PurePath
from typing import Any

from draftline.config import Settings
from draftline.gateway.errors import ApiError
from draftline.models.adapters.folders import adapter_folder, adapter_names
from draftline_client import AsyncClient, UnavailableError


class ServedModel:
    def __init__(self, client: AsyncClient, settings: Settings) -> None:
        self.client = client
        self.settings = settings
        self.name = settings.model
        self._own_names = self.name, PurePath(self.name).name
        self._created = int(time.time())
        self._info: dict[str, Any] | None = None

    def resolve(self, name: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the model itself. Any other name is an error."""
        if not name or name in self._own_names:
            return None
        if adapter_folder(self.settings.lora.adapter_dir, name):
            return name
        adapters = f" and the adapters {names[:20]}" if (names := self._adapters()) else ""
        problem = f"this server has the model {self.name!r}{adapters}, not {name!r:.100}"
        raise ApiError(problem, "model", HTTPStatus.NOT_FOUND, "model_not_found")

    def name_in_reply(self, options: dict[str, Any]) -> str:
        return options.get("lora", self.name)

    async def info(self) -> dict[str, Any]:
        if self._info is None:
            self._info = await self.client.model_info()
        return self._info

    async def cards(self) -> list[dict[str, Any]]:
        own = await self._own_card()
        return [own, *(self._adapter_card(own, name) for name in self._adapters())]

    async def card(self, name: str) -> dict[str, Any]:
        adapter, own = self.resolve(name), await self._own_card()
        return self._adapter_card(own, adapter) if adapter else own

    def _adapter_card(self, own: dict[str, Any], name: str) -> dict[str, Any]:
        return own | {"id": name, "parent": self.name}

    def _adapters(self) -> list[str]:
        return [name for name in adapter_names(self.settings.lora.adapter_dir) if name not in self._own_names]

    async def _own_card(self) -> dict[str, Any]:
        card = {"id": self.name, "object": "model", "created": self._created, "owned_by": "draftline"}
        try:
            return card | {"max_model_len": (await self.info())["max_context"]}
        except UnavailableError:  # The model is listed before it has loaded, too.
            return card | {"max_model_len": None}
