"""Brings a round's report to the host, and tells when the device finished that round."""

import time

import numpy as np
import torch


class OutputDownload:
    def __init__(self, report: torch.Tensor) -> None:
        self._source = report
        self._copy = torch.empty(report.shape, dtype=report.dtype, pin_memory=report.is_cuda)
        self._array = self._copy.numpy()
        self._arrived = torch.cuda.Event(enable_timing=True) if report.is_cuda else None
        self._stream = torch.cuda.current_stream(report.device) if report.is_cuda else None
        self._posted = 0.0

    def post(self) -> None:
        self._copy.copy_(self._source, non_blocking=True)
        self._posted = time.perf_counter()
        if self._arrived:
            self._arrived.record(self._stream)

    def wait(self) -> np.ndarray:
        if self._arrived:
            self._arrived.synchronize()
        return self._array

    def seconds_after(self, earlier: "OutputDownload") -> float:
        """By the device's clock, since a busy host sees reports late and in bunches. Both must have arrived."""
        if self._arrived and earlier._arrived:
            return earlier._arrived.elapsed_time(self._arrived) / 1000
        return self._posted - earlier._posted
