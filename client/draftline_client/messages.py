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
_RAW_INPUT_TAG = bytes([service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | 2])


def build_request(model: str, inputs: Arrays, outputs: Iterable[str], request_id: str = "") -> Any:
    """Without the inputs' data, which `serialise` adds."""
    request = service_pb2.ModelInferRequest(model_name=model, id=request_id)
    for name, array in inputs.items():
        add_input(request, name, array)
    for name in outputs:
        request.outputs.add(name=name)
    return request


def add_input(request: Any, name: str, array: np.ndarray) -> Any:
    """Declares an input without its data."""
    return request.inputs.add(name=name, datatype=_DATATYPES[array.dtype], shape=array.shape)


def serialise(request: Any, inputs: Arrays) -> bytes:
    """Appends the data in protobuf's wire format. Protobuf itself would copy it several times, holding the GIL."""
    parts = [request.SerializeToString()]
    for data in map(_contents, inputs.values()):
        parts += (_RAW_INPUT_TAG, _varint(len(data)), data)
    return b"".join(parts)


def read_response(response: Any) -> Arrays:
    return {
        output.name: _deserialise(data, output.datatype).reshape(output.shape[:])
        for output, data in zip(response.outputs, response.raw_output_contents, strict=True)
    }


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _contents(array: np.ndarray) -> bytes | memoryview:
    if array.dtype != object:
        return array.ravel().view(np.uint8).data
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
