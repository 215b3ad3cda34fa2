"""Arrays to and from Triton's gRPC messages, without tritonclient's per-tensor objects."""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

from draftline_client.inputs import Arrays
from draftline_client.tensors import DTYPES

_DATATYPES = {np.dtype(dtype): datatype for datatype, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")


def build_request(model: str, inputs: Arrays, outputs: Iterable[str], request_id: str = "") -> Any:
    request = service_pb2.ModelInferRequest(model_name=model, id=request_id)
    for name, array in inputs.items():
        add_input(request, name, array)
        request.raw_input_contents.append(_serialise(array))
    for name in outputs:
        request.outputs.add(name=name)
    return request


def add_input(request: Any, name: str, array: np.ndarray) -> Any:
    """Declares an input without its data."""
    return request.inputs.add(name=name, datatype=_DATATYPES[array.dtype], shape=array.shape)


def read_response(response: Any) -> Arrays:
    return {
        output.name: _deserialise(data, output.datatype).reshape(output.shape[:])
        for output, data in zip(response.outputs, response.raw_output_contents, strict=True)
    }


def _serialise(array: np.ndarray) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    return b"".join(part for item in array.flat for part in (_LENGTH.pack(len(item)), item))


def _deserialise(data: bytes, datatype: str) -> np.ndarray:
    if datatype != "BYTES":
        return np.frombuffer(data, DTYPES[datatype])
    items, end = [], 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        items.append(data[start:end])
    return np.array(items, dtype=object)
