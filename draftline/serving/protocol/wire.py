"""Converts between Triton's objects and plain arrays. Importable only inside a model's process."""

import difflib
import json
import shutil
import threading
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import c_python_backend_utils
import numpy as np
import triton_python_backend_utils as pb_utils

from draftline.errors import InvalidRequest, Overloaded
from draftline.serving.monitoring.requests import ON_BEHALF_OF
from draftline.serving.protocol.channel import describe
from draftline.serving.protocol.entries import Value, Values
from draftline_client.tensors import INPUTS

_LARGE_RESPONSE = 2**20


def read_tensors(tensors: Iterable[Any]) -> Values:
    return {tensor.name(): _read(tensor) for tensor in tensors}


def write_tensors(values: Values) -> list[Any]:
    return [_write(name, value) for name, value in values.items()]


def _read(tensor: Any) -> Value:
    try:
        return tensor.as_numpy()
    except pb_utils.TritonModelException:  # It is on a GPU, or in bfloat16.
        return _read_by_dlpack(tensor)


def _read_by_dlpack(tensor: Any) -> Value:
    if 0 in tensor.shape():
        return np.empty(tensor.shape())
    import torch

    return torch.from_dlpack(tensor.to_dlpack())


def _write(name: str, value: Value) -> Any:
    if isinstance(value, np.ndarray):
        return pb_utils.Tensor(name, value)
    import torch

    value = value.contiguous()
    if value.is_cuda:
        # Triton copies on a stream of its own, which would not wait for the kernels that fill the tensor.
        torch.cuda.current_stream(value.device).synchronize()
    elif value.dtype != torch.bfloat16:
        return pb_utils.Tensor(name, value.numpy())
    return pb_utils.Tensor.from_dlpack(name, torch.utils.dlpack.to_dlpack(value))


def report(error: BaseException, request_id: str = "") -> tuple[str, str]:
    """The error's status, and a message that Triton can carry. A server fault's names the id to look for in the log."""
    status, message = describe(error)
    if status == "INTERNAL" and request_id and not message.endswith(reference := f" (request {request_id})"):
        message += reference
    return status, message.encode(errors="backslashreplace").decode().replace("\0", "\\0")


def error_response(error: BaseException, request_id: str = "") -> Any:
    status, message = report(error, request_id)
    code = getattr(pb_utils.TritonError, status.replace("INVALID_ARGUMENT", "INVALID_ARG"))
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code))


def read_parameters(request: Any) -> dict[str, Any]:
    return json.loads(request.parameters() or "{}")


def refuse_parameters(parameters: Iterable[str]) -> None:
    """`/generate` turns a key that is no input into a request parameter, where it would do nothing."""
    for name in parameters:
        if name != ON_BEHALF_OF and not name.startswith(("triton_", "binary_data")):
            nearest = difflib.get_close_matches(name, INPUTS, n=1, cutoff=0)[0]
            raise InvalidRequest(f"{name!r} is no input tensor; did you mean the input {nearest!r}?")


class TritonChannel:
    """Answers a request from any thread, after `execute` has returned."""

    def __init__(self, request: Any) -> None:
        self._request = request
        self._sender = request.get_response_sender()
        self._is_closed = False
        self._closing = threading.Lock()

    @cached_property
    def wanted(self) -> set[str]:
        return self._request.requested_output_names()

    def send(self, outputs: Values, is_last: bool) -> None:
        if is_last:
            _check_room(outputs)
        self.forward(write_tensors(outputs), is_last)

    def forward(self, tensors: list[Any], is_last: bool) -> None:
        if is_last:
            self._close_with(pb_utils.InferenceResponse(tensors))
        else:
            self._sender.send(pb_utils.InferenceResponse(tensors))

    def fail(self, error: BaseException) -> None:
        self._close_with(error_response(error))

    def is_cancelled(self) -> bool:
        # The last response frees what Triton would look at to answer this, and looking then crashes the server.
        with self._closing:
            return not self._is_closed and self._sender.is_cancelled()

    def _close_with(self, response: Any) -> None:
        with self._closing:
            self._is_closed = True
        self._sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def _check_room(outputs: Values) -> None:
    """A last response that does not fit closes its sender unsent, which would leave the caller waiting."""
    size = sum(value.nbytes for value in outputs.values() if not getattr(value, "is_cuda", False))
    if size < _LARGE_RESPONSE:
        return
    room = shutil.disk_usage("/dev/shm").free + c_python_backend_utils.shared_memory.free_memory()
    if size > room:
        raise Overloaded(
            f"the response takes {size >> 20} MiB, but /dev/shm has {room >> 20} MiB free; "
            "raise its size (Docker: --shm-size)"
        )
