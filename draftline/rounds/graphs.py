"""Capture and replay of CUDA graphs."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from draftline.rounds.spec import RoundSpec
from draftline.rounds.stream import Stream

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
        self.captured: dict[tuple[str, RoundSpec], torch.cuda.CUDAGraph] = {}
        self._is_inside = False
        if self.enabled:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream, self._launcher = torch.cuda.Stream(device), Stream(device)

    def run(self, name: str, spec: RoundSpec, stage: Callable[[RoundSpec], None]) -> None:
        """Runs a stage as a graph, or as part of the one that is being made. For equal specs it must launch the
        same kernels on the same addresses."""
        if graph := not self._is_inside and self.captured.get((name, spec)):
            self._launcher.replay(graph)
        elif self._is_inside or not (self.enabled and spec.is_static):
            stage(spec)
        else:
            self._is_inside = True
            try:
                stage(spec)  # Does this round's work, and compiles and uploads what capture cannot.
                self.captured[name, spec] = self._capture(partial(stage, spec))
            finally:
                self._is_inside = False

    def _capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # Not torch.cuda.graph, which would also drain the device and empty the allocator each time.
        graph = torch.cuda.CUDAGraph()
        with undisturbed(), torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph
