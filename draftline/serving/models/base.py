"""What all the Python models share."""

import logging
import traceback
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from draftline.config import Settings
from draftline.errors import SetupError
from draftline.serving.environment import Notices, check_numpy, settings_from_environment
from draftline.serving.heap import HeapTrimmer
from draftline.serving.protocol.entries import Values
from draftline.serving.protocol.wire import TritonChannel, error_response, read_tensors, write_tensors


class Model(ABC):
    def initialize(self, args: dict[str, str]) -> None:
        self.name = args["model_name"]
        self.notices = Notices.from_environment()
        self._heap = HeapTrimmer()
        _show_our_log()
        try:
            check_numpy(np.__version__)
            self.settings = settings_from_environment()
            self.load(self.settings)
        except Exception as error:
            self.report_failure(error)
            raise

    def finalize(self) -> None:
        self._heap.close()

    @abstractmethod
    def load(self, settings: Settings) -> None: ...

    def report_failure(self, error: BaseException) -> None:
        """Gives the launcher one line to print."""
        first_line = (str(error) or repr(error)).splitlines()[0]
        if isinstance(error, SetupError):
            line = " ".join(str(error).split())
        elif "out of memory" in first_line.lower():
            line = (
                f"{self.name} ran out of GPU memory; free some, or choose a smaller model or a lower "
                f"engine.kv_cache_gib ({first_line:.160})"
            )
        else:
            traceback.print_exception(error)
            line = f"{self.name} failed: {type(error).__name__}: {first_line}"
        self.notices.post("failed", line)


def _show_our_log() -> None:
    handler, log = logging.StreamHandler(), logging.getLogger("draftline")
    handler.setFormatter(logging.Formatter("draftline: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)


class CallModel(Model):
    """Answers each request before it takes the next."""

    def execute(self, requests: list[Any]) -> list[Any] | None:
        self._heap.note_call()
        return [self._respond(request) for request in requests]

    @abstractmethod
    def answer(self, inputs: Values) -> Values: ...

    def _respond(self, request: Any) -> Any:
        try:
            return pb_utils.InferenceResponse(write_tensors(self.answer(read_tensors(request.inputs()))))
        except Exception as error:
            return error_response(error)


class ChannelModel(Model):
    """Takes each request at once, and answers it later from another thread."""

    def execute(self, requests: list[Any]) -> None:
        self._heap.note_call()
        for request in requests:
            channel = self.channel_for(request)
            try:
                self.accept(request, channel)
            except Exception as error:
                channel.fail(error)

    def channel_for(self, request: Any) -> TritonChannel:
        return TritonChannel(request)

    @abstractmethod
    def accept(self, request: Any, channel: TritonChannel) -> None:
        """May raise only while the request is unanswered."""
