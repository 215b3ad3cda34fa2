"""Orders two processes' GPU work without either host waiting, so that a BLS hop overlaps that work."""

import ctypes

import torch

from draftline.errors import DraftlineError
from draftline.serving.split.shared_state import libcuda

COUNTER_BYTES = 256
"""Of the shared buffer, for each semaphore."""
_AT_LEAST = 0  # CU_STREAM_WAIT_VALUE_GEQ, which allows for wrapping around.


class GpuSemaphore:
    """Each side counts the turns that it has finished, in memory that both map, and its stream waits for the
    other's count. Unlike a CUDA event, a count can be waited for before the work that raises it is queued.

    On a CPU a call is done when it returns, and there is nothing to order.
    """

    def __init__(self, counters: torch.Tensor, is_caller: bool) -> None:
        """`counters` start as zeros."""
        self._device = counters.device
        addresses = [ctypes.c_uint64(counters.data_ptr() + offset) for offset in (0, COUNTER_BYTES // 2)]
        self._ours, self._theirs = addresses if is_caller else reversed(addresses)
        self._signalled = self._awaited = 0

    def signal(self) -> None:
        self._signalled += 1
        self._queue("cuStreamWriteValue32_v2", self._ours, self._signalled, 0)

    def wait(self) -> None:
        self._awaited += 1
        self._queue("cuStreamWaitValue32_v2", self._theirs, self._awaited, _AT_LEAST)

    def _queue(self, function: str, address: ctypes.c_uint64, count: int, flags: int) -> None:
        if self._device.type == "cpu":
            return
        stream = ctypes.c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
        if status := getattr(libcuda(), function)(stream, address, ctypes.c_uint32(count), flags):
            raise DraftlineError(f"cannot order GPU work between Triton's processes: {function} returned {status}")
