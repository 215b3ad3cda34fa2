"""Brings a round's report to the host, and tells when the device finished that round."""

import threading
import time
from itertools import cycle

import numpy as np
import torch


def download(tensor: torch.Tensor) -> np.ndarray:
    """The array is filled once the work queued so far is done."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return host.copy_(tensor, non_blocking=True).numpy()


class OutputDownload:
    """One round's report. Guides read it too, on their own threads."""

    def __init__(self, array: np.ndarray, arrived: torch.cuda.Event | None) -> None:
        self._array, self._arrived, self._posted = array, arrived, time.perf_counter()
        self._lock = threading.Lock()
        self._rows: list[list[int]] | None = None

    def wait(self) -> list[list[int]]:
        if self._arrived:
            self._arrived.synchronize()
        with self._lock:  # The first reader copies it, since the loop soon uses the array again.
            if self._rows is None:
                self._rows = self._array.tolist()
            return self._rows

    def seconds_after(self, earlier: "OutputDownload") -> float:
        """By the device's clock, since a busy host sees reports late and in bunches. Both must have arrived."""
        if self._arrived and earlier._arrived:
            return earlier._arrived.elapsed_time(self._arrived) / 1000
        return self._posted - earlier._posted


class OutputDownloader:
    def __init__(self, report: torch.Tensor, in_flight: int) -> None:
        self._report = report
        copies = torch.empty(in_flight, *report.shape, dtype=report.dtype, pin_memory=report.is_cuda)
        self._copies = cycle([(copy, copy.numpy()) for copy in copies])
        self._stream = torch.cuda.current_stream(report.device) if report.is_cuda else None

    def post(self, entries: int) -> OutputDownload:
        copy, array = next(self._copies)
        copy.copy_(self._report, non_blocking=True)
        arrived = self._stream.record_event(torch.cuda.Event(enable_timing=True)) if self._stream else None
        return OutputDownload(array[:entries], arrived)
