"""`target_model` and `draft_model`."""

from typing import Literal

from draftline.config import Settings
from draftline.errors import InvalidRequest
from draftline.serving.models.base import CallModel
from draftline.serving.protocol.entries import Values


class WorkerModel(CallModel):
    role: Literal["target", "draft"]

    def load(self, settings: Settings) -> None:
        self._host = None
        if not settings.colocate:  # A bare tritonserver loads these two whatever the settings say.
            from draftline.serving.split.workers import WorkerHost

            self._host = WorkerHost(settings, self.role)

    def answer(self, inputs: Values) -> Values:
        if self._host is None:
            raise InvalidRequest(f"{self.name} holds no weights, since the server is colocated")
        return {"reply": self._host.handle(inputs["control"])}
