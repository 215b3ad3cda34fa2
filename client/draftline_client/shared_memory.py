"""Passes large inputs to a server on the same host through Triton's system shared memory."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from draftline_client.errors import RequestError
from draftline_client.inputs import Arrays
from draftline_client.messages import add_input

_WORTH_SHARING = 2**16
_TRIES_AT_CLOSE = 30


def is_worth_sharing(array: np.ndarray) -> bool:
    return array.dtype != object and array.nbytes >= _WORTH_SHARING


class SharedRegions:
    """The regions that one client has registered: one for each request in flight."""

    def __init__(self, service: Any) -> None:
        self._service = service
        self._finished: set[str] = set()

    def share(self, request: Any, arrays: Arrays) -> str:
        """Adds the arrays to the request, and returns the region to release once it is answered."""
        try:
            # The server keeps its own mapping, so the name can go at once, and a crash leaves no file.
            with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix=f"draftline-client-{os.getpid()}-") as file:
                region = Path(file.name).name
                for name, array in arrays.items():
                    parameters = add_input(request, name, array).parameters
                    parameters["shared_memory_region"].string_param = region
                    parameters["shared_memory_offset"].int64_param = file.tell()
                    parameters["shared_memory_byte_size"].int64_param = array.nbytes
                    file.write(array.data)
                file.flush()
                self._service.SystemSharedMemoryRegister(
                    service_pb2.SystemSharedMemoryRegisterRequest(name=region, key=f"/{region}", byte_size=file.tell())
                )
        except OSError as error:
            raise RequestError(f"cannot put the inputs in /dev/shm: {error.strerror}") from error
        except grpc.RpcError as error:
            raise RequestError(
                f"shared_memory needs a running server that sees this host's /dev/shm: {error.details()}"
            ) from error
        return region

    def release(self, *regions: str) -> None:
        """The server holds on to a cancelled request's region for a moment; the next call retries those."""
        self._finished.update(regions)
        for region in list(self._finished):
            if self._unregister(region):
                self._finished.discard(region)

    def close(self) -> None:
        for _ in range(_TRIES_AT_CLOSE):
            self.release()
            if not self._finished:
                return
            time.sleep(0.1)

    def _unregister(self, region: str) -> bool:
        """False if it is worth trying again."""
        try:
            request = service_pb2.SystemSharedMemoryUnregisterRequest(name=region)
            self._service.SystemSharedMemoryUnregister(request, timeout=5)
        except grpc.RpcError as error:
            return error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
        except ValueError:  # The channel is closed.
            pass
        return True
