"""Capture and replay of CUDA graphs."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from draftline.rounds.spec import RoundSpec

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
        self.captured: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._is_inside = False
        if self.enabled:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(device)

    @property
    def can_start(self) -> bool:
        """False inside a graph, which whatever runs there joins."""
        return self.enabled and not self._is_inside

    def run(self, name: str, spec: RoundSpec, stage: Callable[[RoundSpec], None]) -> None:
        """Runs a stage that reads and writes only the batch state, as a graph if its spec recurs."""
        if self.can_start and spec.is_static:
            self.replay((name, spec), partial(stage, spec))
        else:
            stage(spec)

    def replay(self, key: Hashable, work: Callable[[], None]) -> None:
        """`work` must launch the same kernels on the same addresses whenever `key` is the same."""
        if graph := self.captured.get(key):
            graph.replay()
            return
        self._is_inside = True
        try:
            work()  # Does this round's work, and compiles and uploads what capture cannot.
            self.captured[key] = self._capture(work)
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
