"""Both ends of a unary front's call to the orchestrator.

Triton 2.51 never frees its record of a decoupled call that ends in an error. So on this route an error
travels as an answer, in the `status` output.
"""

import uuid
from typing import Any

from draftline.serving import bls
from draftline.serving.monitoring.calls import RecordedChannel
from draftline.serving.protocol.entries import strings
from draftline.serving.protocol.wire import TritonChannel, report

_ID_PREFIX = "draftline-relay-"


def new_request_id() -> str:
    return _ID_PREFIX + uuid.uuid4().hex


def relay(tensors: list[Any], request_id: str, caller: TritonChannel) -> list[Any]:
    outputs = bls.call_decoupled("orchestrator", tensors, [*caller.wanted | {"status"}], request_id, caller)
    for tensor in outputs:
        if tensor.name() == "status" and not (text := tensor.as_numpy().item()).startswith(b"{"):
            raise bls.error_from("orchestrator", text.decode())
    return outputs


def is_relayed(request: Any) -> bool:
    return request.request_id().startswith(_ID_PREFIX)


class RelayedChannel(RecordedChannel):
    def send_error(self, error: BaseException) -> None:
        self.send({"status": strings(report(error)[1])[None]}, is_last=True)
