"""What all the Python models share."""

import logging
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from draftline.config import Settings
from draftline.errors import SetupError, first_line_of
from draftline.logs import logging_to_stderr
from draftline.serving.environment import Notices, check_numpy, settings_from_environment
from draftline.serving.heap import HeapTrimmer
from draftline.serving.monitoring.calls import RecordedChannel, end_in_error, open_record
from draftline.serving.monitoring.requests import Layer, RouteCounts, current_request
from draftline.serving.protocol.entries import Values
from draftline.serving.protocol.wire import error_response, read_parameters, read_tensors, write_tensors

log = logging.getLogger(__name__)


class Model(ABC):
    layer: Layer = "stage"
    batches_counts = False

    def initialize(self, args: dict[str, str]) -> None:
        self.name = args["model_name"]
        self.notices = Notices.from_environment()
        self.counts = RouteCounts(self.layer, self.name, self.batches_counts)
        self._heap = HeapTrimmer()
        self._logging = ExitStack()
        try:
            check_numpy(np.__version__)
            self.settings = settings_from_environment()
            self._logging.enter_context(logging_to_stderr(self.settings.server, self.name))
            self.load(self.settings)
        except Exception as error:
            self.report_failure(error)
            raise

    def finalize(self) -> None:
        self._heap.close()
        self._logging.close()

    @abstractmethod
    def load(self, settings: Settings) -> None: ...

    def report_failure(self, error: BaseException) -> None:
        """Gives the launcher one line to print."""
        first_line = first_line_of(error)
        if isinstance(error, SetupError):
            line = " ".join(str(error).split())
        elif "out of memory" in first_line.lower():
            line = (
                f"{self.name} ran out of GPU memory; free some, or choose a smaller model or a lower "
                f"engine.kv_cache_gib ({first_line:.160})"
            )
        else:
            log.error("%s failed", self.name, exc_info=error)
            line = f"{self.name} failed: {type(error).__name__}: {first_line}"
        self.notices.post("failed", line)


class CallModel(Model):
    """Answers each request before it takes the next."""

    def execute(self, requests: list[Any]) -> list[Any] | None:
        self._heap.note_call()
        return [self.respond(request) for request in requests]

    @abstractmethod
    def answer(self, inputs: Values) -> Values: ...

    def respond(self, request: Any) -> Any:
        current_request.set(record := open_record(self.counts, request, read_parameters(request)))
        try:
            response = self.response_to(request)
        except Exception as error:
            end_in_error(record, error)
            return error_response(error, record.id)
        record.end("answered")
        return response

    def response_to(self, request: Any) -> Any:
        return pb_utils.InferenceResponse(write_tensors(self.answer(read_tensors(request.inputs()))))


class ChannelModel(Model):
    """Takes each request at once, and answers it later from another thread."""

    def execute(self, requests: list[Any]) -> None:
        self._heap.note_call()
        for request in requests:
            channel = self.channel_for(request)
            current_request.set(channel.record)
            try:
                self.accept(request, channel)
            except Exception as error:
                channel.fail(error)

    def channel_for(self, request: Any) -> RecordedChannel:
        return RecordedChannel(request, self.counts)

    @abstractmethod
    def accept(self, request: Any, channel: RecordedChannel) -> None:
        """May raise only while the request is unanswered."""
