"""Calls from one model to another. Any thread may make them, once the server has loaded all models."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import triton_python_backend_utils as pb_utils

from draftline.errors import DraftlineError
from draftline.serving.monitoring.requests import inner_call_parameters
from draftline.serving.protocol.channel import ERRORS_BY_STATUS
from draftline.serving.protocol.entries import Values
from draftline.serving.protocol.wire import TritonChannel, read_tensors, write_tensors
from draftline_client.errors import split_status

_kept_iterators: deque[Any] = deque(maxlen=256)


def call(model: str, inputs: Values, outputs: Sequence[str]) -> Values:
    """Waits without the GIL. Outputs are NumPy arrays, or torch tensors if on a GPU or in bfloat16."""
    request = pb_utils.InferenceRequest(
        model_name=model,
        inputs=write_tensors(inputs),
        requested_output_names=list(outputs),
        parameters=inner_call_parameters(),
    )
    return read_tensors(_outputs(model, request.exec()))


def call_decoupled(
    model: str, tensors: list[Any], outputs: Sequence[str], request_id: str, caller: TritonChannel | None = None
) -> list[Any]:
    """Passes Triton's tensors on as they are, and returns those of all responses. `caller` must be unanswered."""
    request = pb_utils.InferenceRequest(
        model_name=model,
        inputs=tensors,
        requested_output_names=list(outputs),
        request_id=request_id,
        parameters=inner_call_parameters(),
    )
    iterator = request.exec(decoupled=True)
    responses = list(iterator)
    # A thread of Triton 2.51 drops its reference to the iterator without the GIL, so ours must be the later one.
    # That thread also carries `is_cancelled`, in order: a fresh answer of False proves that it is done.
    if caller is None or caller.is_cancelled():
        _kept_iterators.append(iterator)
    return [tensor for response in responses for tensor in _outputs(model, response)]


def error_from(model: str, message: str) -> DraftlineError:
    status, text = split_status(message)
    return ERRORS_BY_STATUS[status](text) if status in ERRORS_BY_STATUS else DraftlineError(f"{model} failed: {text}")


def _outputs(model: str, response: Any) -> list[Any]:
    if response.has_error():
        raise error_from(model, response.error().message())
    return response.output_tensors()
