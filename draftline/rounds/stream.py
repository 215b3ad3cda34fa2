"""Queues a round's copies and graphs through the CUDA driver.

Each torch call, down to a slice, lets go of the GIL, and in a busy server the loop then waits its turn to get it
back: a launch of 0.15 ms took 2 ms. These calls keep it.
"""

import ctypes
from functools import cache
from typing import Any

import torch

from draftline.errors import DraftlineError


@cache
def _driver() -> ctypes.PyDLL:
    return ctypes.PyDLL("libcuda.so.1")


class Stream:
    """The current stream of a device. On a CPU a copy is done at once."""

    def __init__(self, device: torch.device) -> None:
        self._handle = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream) if device.type == "cuda" else None

    def copy(self, destination: int, source: int, size: int) -> None:
        """By address. The host's side must be pinned."""
        if self._handle is None:
            ctypes.memmove(destination, source, size)
        else:
            self._call("cuMemcpyAsync", *map(ctypes.c_uint64, (destination, source, size)), self._handle)

    def replay(self, graph: torch.cuda.CUDAGraph) -> None:
        self._call("cuGraphLaunch", ctypes.c_void_p(graph.raw_cuda_graph_exec()), self._handle)

    def record(self, event: torch.cuda.Event) -> None:
        """The event must have been recorded by torch once, which creates it."""
        self._call("cuEventRecord", ctypes.c_void_p(event.cuda_event), self._handle)

    def write_word(self, address: int, value: int) -> None:
        self._call("cuStreamWriteValue32_v2", self._handle, ctypes.c_uint64(address), ctypes.c_uint32(value), 0)

    def await_word(self, address: int, least: int) -> None:
        """The comparison allows for wrapping around."""
        self._call("cuStreamWaitValue32_v2", self._handle, ctypes.c_uint64(address), ctypes.c_uint32(least), 0)

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(_driver(), function)(*arguments):
            raise DraftlineError(f"the CUDA driver's {function} returned {status}")
