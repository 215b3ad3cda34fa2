"""The unary fronts. They pass tensors on to the orchestrator untouched, and load no torch."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from draftline.config import Settings
from draftline.errors import DraftlineError, Overloaded
from draftline.serving import bls
from draftline.serving.models.base import ChannelModel
from draftline.serving.monitoring.calls import RecordedChannel
from draftline.serving.protocol.catalog import CALLS_PER_FRONT
from draftline.serving.protocol.channel import Cancelled
from draftline.serving.protocol.entries import empty_answer
from draftline.serving.protocol.wire import TritonChannel, refuse_parameters, write_tensors
from draftline.serving.relay import new_request_id, relay
from draftline_client.tensors import DTYPES, INPUTS

_SECONDS_BETWEEN_POLLS = 0.05


@dataclass(eq=False)
class _Call:
    channel: TritonChannel
    callers_id: str
    own_id: str = field(default_factory=new_request_id)
    is_sent: bool = False
    is_stopped: bool = False


class UnaryFront(ChannelModel):
    layer = "triton"

    def load(self, settings: Settings) -> None:
        self._calls: set[_Call] = set()
        self._pool = ThreadPoolExecutor(CALLS_PER_FRONT, "call")
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def finalize(self) -> None:
        self._stopping.set()
        self._watcher.join()
        self._pool.shutdown(cancel_futures=True)
        super().finalize()

    def added_inputs(self, given: set[str]) -> dict[str, Any]:
        return {"single_response": True}

    def accept(self, request: Any, channel: RecordedChannel) -> None:
        refuse_parameters(channel.parameters)
        tensors = {tensor.name(): tensor for tensor in request.inputs()}
        if "stop" in tensors and tensors["stop"].as_numpy().any():
            channel.record.is_housekeeping = True
            for call in list(self._calls):
                if call.callers_id and call.callers_id == request.request_id():
                    call.is_stopped = True
            channel.send(empty_answer(), is_last=True)
            return
        depth = self.settings.limits.max_queue_depth
        if len(self._calls) >= CALLS_PER_FRONT + depth:
            raise Overloaded(f"the queue is full: limits.max_queue_depth is {depth}; try again later")
        entry_count = max((tensor.shape()[0] for tensor in tensors.values()), default=1)
        added = _scalars(self.added_inputs(set(tensors)), entry_count)
        call = _Call(channel, request.request_id())
        self._calls.add(call)
        self._pool.submit(copy_context().run, self._relay, call, list((tensors | added).values()))

    def _relay(self, call: _Call, tensors: list[Any]) -> None:
        try:
            if call.is_stopped:
                raise Cancelled("the request was cancelled")
            call.is_sent = True
            outputs = relay(tensors, call.own_id, call.channel)
        except Exception as error:
            self._calls.discard(call)
            call.channel.fail(error)
        else:
            self._calls.discard(call)
            call.channel.forward(outputs, is_last=True)

    def _watch(self) -> None:
        while not self._stopping.wait(_SECONDS_BETWEEN_POLLS):
            self._pass_on_cancellations()  # Not inline, where the last call's tensors would stay in a variable.

    def _pass_on_cancellations(self) -> None:
        """Triton does not cancel calls between models. A stop may overtake its call, so it is repeated."""
        for call in list(self._calls):
            if call.channel.is_cancelled():
                call.is_stopped = True
            if call.is_stopped and call.is_sent:
                stop = list(_scalars({"stop": True}, entry_count=1).values())
                with suppress(DraftlineError):  # The server is stopping, which ends the call too.
                    bls.call_decoupled("orchestrator", stop, ["text_output"], call.own_id)


class TokenFront(UnaryFront):
    def added_inputs(self, given: set[str]) -> dict[str, Any]:
        runs_past_the_end = "input_ids" in given and "end_id" not in given
        return super().added_inputs(given) | ({"end_id": -1} if runs_past_the_end else {})


class DraftFront(TokenFront):
    def added_inputs(self, given: set[str]) -> dict[str, Any]:
        return super().added_inputs(given) | {"use_draft_model": True}


def _scalars(values: dict[str, Any], entry_count: int) -> dict[str, Any]:
    arrays = {name: np.full((entry_count, 1), value, DTYPES[INPUTS[name].datatype]) for name, value in values.items()}
    return dict(zip(arrays, write_tensors(arrays), strict=True))
