"""Capture and replay of CUDA graphs."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from draftline.rounds.shape import Shape

_capturing = threading.Lock()


@contextmanager
def undisturbed() -> Iterator[None]:
    """Freeing device memory or an old graph spoils a capture. So captures and such frees take turns here,
    and the garbage collector waits."""
    with _capturing:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()


class Graphs:
    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.enabled = enabled and device.type == "cuda"
        self.captured: dict[tuple[str, Shape], torch.cuda.CUDAGraph] = {}
        self._is_inside = False
        if self.enabled:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(device)

    def run(self, name: str, shape: Shape, stage: Callable[[Shape], None]) -> None:
        """Runs a stage that reads and writes only the board. A stage run inside another joins its graph."""
        if self._is_inside or not (self.enabled and shape.is_static):
            stage(shape)
        elif graph := self.captured.get((name, shape)):
            graph.replay()
        else:
            self._is_inside = True
            try:
                stage(shape)  # Does this round's work, and compiles and uploads what capture cannot.
                self.captured[name, shape] = self._capture(shape, stage)
            finally:
                self._is_inside = False

    def _capture(self, shape: Shape, stage: Callable[[Shape], None]) -> torch.cuda.CUDAGraph:
        # Not torch.cuda.graph, which would also drain the device and empty the allocator each time.
        graph = torch.cuda.CUDAGraph()
        with undisturbed(), torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                stage(shape)
            finally:
                graph.capture_end()
        return graph
