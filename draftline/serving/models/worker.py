"""`target_model` and `draft_model`."""

from typing import Any, Literal

from draftline.config import Settings
from draftline.errors import InvalidRequest
from draftline.serving.models.base import CallModel
from draftline.serving.monitoring.calls import end_in_error, open_record
from draftline.serving.protocol.entries import Values
from draftline.serving.protocol.wire import error_response


class WorkerModel(CallModel):
    role: Literal["target", "draft"]

    def load(self, settings: Settings) -> None:
        self._host = None
        if not settings.colocate:  # A bare tritonserver loads these two whatever the settings say.
            from draftline.serving.split.workers import WorkerHost

            self._host = WorkerHost(settings, self.role)

    def respond(self, request: Any) -> Any:
        """Its calls are rounds, so only a failed one gets a record."""
        try:
            return self.response_to(request)
        except Exception as error:
            end_in_error(open_record(self.counts, request, {}), error)
            return error_response(error)

    def answer(self, inputs: Values) -> Values:
        if self._host is None:
            raise InvalidRequest(f"{self.name} holds no weights, since the server is colocated")
        return {"reply": self._host.handle(inputs["control"])}
