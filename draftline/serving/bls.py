"""Calls from one model to another. Any thread may make them, once the server has loaded all models."""

from collections.abc import Sequence
from typing import Any

import triton_python_backend_utils as pb_utils

from draftline.errors import DraftlineError
from draftline.serving.channel import ERRORS_BY_STATUS
from draftline.serving.rows import Values
from draftline.serving.wire import read_tensors, write_tensors
from draftline_client.errors import split_status


def call(model: str, inputs: Values, outputs: Sequence[str]) -> Values:
    """Waits without the GIL. Outputs are NumPy arrays, or torch tensors if on a GPU or in bfloat16."""
    request = pb_utils.InferenceRequest(
        model_name=model, inputs=write_tensors(inputs), requested_output_names=list(outputs)
    )
    return read_tensors(_outputs(model, request.exec()))


def call_decoupled(model: str, tensors: list[Any], outputs: Sequence[str], request_id: str) -> list[Any]:
    """Passes Triton's tensors on as they are, and returns those of all responses."""
    request = pb_utils.InferenceRequest(
        model_name=model, inputs=tensors, requested_output_names=list(outputs), request_id=request_id
    )
    responses = list(request.exec(decoupled=True))
    return [tensor for response in responses for tensor in _outputs(model, response)]


def _outputs(model: str, response: Any) -> list[Any]:
    if not response.has_error():
        return response.output_tensors()
    status, text = split_status(response.error().message())
    if status in ERRORS_BY_STATUS:
        raise ERRORS_BY_STATUS[status](text)
    raise DraftlineError(f"{model} failed: {text}")
