"""Keeps the record of a call to a Triton model. Importable only inside a model's process."""

from typing import Any

from draftline.serving.monitoring.requests import ON_BEHALF_OF, Outcome, RequestRecord, RouteCounts
from draftline.serving.protocol.channel import describe
from draftline.serving.protocol.wire import TritonChannel, error_response, read_parameters

_OUTCOMES: dict[str, Outcome] = {
    "INVALID_ARGUMENT": "refused",
    "UNAVAILABLE": "overloaded",
    "CANCELLED": "cancelled",
    "INTERNAL": "server_fault",
}


def open_record(route: RouteCounts, request: Any, parameters: dict[str, Any]) -> RequestRecord:
    outer_id = parameters.get(ON_BEHALF_OF)
    return RequestRecord(route, str(outer_id or request.request_id()), is_inner=bool(outer_id))


def end_in_error(record: RequestRecord, error: BaseException) -> None:
    record.end(_OUTCOMES[describe(error)[0]], error)


class RecordedChannel(TritonChannel):
    def __init__(self, request: Any, route: RouteCounts) -> None:
        super().__init__(request)
        self.parameters = read_parameters(request)
        self.record = open_record(route, request, self.parameters)

    def fail(self, error: BaseException) -> None:
        end_in_error(self.record, error)
        self.send_error(error)

    def send_error(self, error: BaseException) -> None:
        self._close_with(error_response(error, self.record.id))

    def _close_with(self, response: Any) -> None:
        super()._close_with(response)
        self.record.end("answered")
