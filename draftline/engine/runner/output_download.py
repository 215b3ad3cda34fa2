"""Brings a round's report to the host, and tells when the device finished that round."""

import time
from itertools import cycle

import numpy as np
import torch

from draftline.rounds.batch_state import BatchState


def download(tensor: torch.Tensor) -> np.ndarray:
    """The array is filled once the work queued so far is done."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return host.copy_(tensor, non_blocking=True).numpy()


class OutputDownload:
    """One round's output record, until the buffers are used again."""

    def __init__(self, report: np.ndarray, scores: np.ndarray, arrived: torch.cuda.Event | None) -> None:
        self._report, self.scores, self._arrived, self._posted = report, scores, arrived, time.perf_counter()

    @property
    def has_arrived(self) -> bool:
        """Asking keeps the GIL."""
        return self._arrived is None or self._arrived.query()

    def wait(self) -> list[list[int]]:
        if self._arrived and not self.has_arrived:
            self._arrived.synchronize()
        return self._report.tolist()

    def seconds_after(self, earlier: "OutputDownload") -> float:
        """By the device's clock, since a busy host sees reports late and in bunches. Both must have arrived."""
        if self._arrived and earlier._arrived:
            return earlier._arrived.elapsed_time(self._arrived) / 1000
        return self._posted - earlier._posted


class OutputDownloader:
    def __init__(self, state: BatchState, scores: torch.Tensor, in_flight: int) -> None:
        self._stream, self._sources, on_gpu = state.stream, (state.report, scores), state.device.type == "cuda"

        def pinned(tensor: torch.Tensor) -> np.ndarray:
            return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=on_gpu).numpy()

        def event() -> torch.cuda.Event | None:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)) if on_gpu else None

        # With the one that they are timed from.
        self._buffers = cycle([(pinned(state.report), pinned(scores), event()) for _ in range(in_flight + 1)])

    def post(self, entries: int, columns: int | None, scored: range) -> OutputDownload:
        """Only so many of the report's `columns` are handed out."""
        report, scores, arrived = next(self._buffers)
        for array, source, part in zip((report, scores), self._sources, (range(entries), scored), strict=True):
            if part:
                start, size = part.start * array.strides[0], len(part) * array.strides[0]
                self._stream.copy(array.ctypes.data + start, source.data_ptr() + start, size)
        if arrived:
            self._stream.record(arrived)
        return OutputDownload(report[:entries, :columns], scores, arrived)
