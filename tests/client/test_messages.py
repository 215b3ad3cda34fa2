import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from draftline_client.messages import build_request, serialise


@pytest.mark.parametrize("size", [0, 1, 127, 128, 2**14 - 1, 2**14, 2**21])
def test_protobuf_reads_back_the_data_that_is_appended(size):
    inputs = {
        "pixels": np.arange(size).astype(np.uint8)[None],
        "rows": np.arange(6, dtype=np.float16).reshape(1, 2, 3).transpose(0, 2, 1),
        "words": np.array([[b"a", b""]], object),
    }

    request = service_pb2.ModelInferRequest.FromString(serialise(build_request("model", inputs, ["ids"]), inputs))

    assert [entry.name for entry in request.inputs] == list(inputs)
    assert request.raw_input_contents == [inputs["pixels"].tobytes(), inputs["rows"].tobytes(), b"\1\0\0\0a\0\0\0\0"]
