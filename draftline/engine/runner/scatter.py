"""Gathers a round's small writes to the batch state into one upload. The target's pass applies them."""

from array import array
from collections.abc import Sequence
from itertools import cycle

import torch

from draftline.rounds.batch_config import INBOX_WRITES, LAUNCHES_IN_FLIGHT
from draftline.rounds.batch_state import BatchState

_UPLOADS_IN_FLIGHT = 2 * LAUNCHES_IN_FLIGHT + 1
"""A launch may hold two plans."""


class Scatter:
    """It gathers them in arrays: torch's and NumPy's calls let go of the GIL, which a busy server is slow to return.

    A write's place is sent as the step from the one before, so that a long run costs the host two copies.
    """

    def __init__(self, state: BatchState) -> None:
        self._state, self._inbox = state, state.inbox.data_ptr()
        self._steps, self._values, self._place = array("i"), array("i"), 0
        staged = torch.empty(_UPLOADS_IN_FLIGHT, len(state.inbox), dtype=torch.int32, pin_memory=state.inbox.is_cuda)
        self._staging = cycle([(row.data_ptr(), memoryview(row.numpy()).cast("B").cast("i")) for row in staged])

    def table(self, tensor: torch.Tensor) -> "Table":
        """For a matrix of int32 in the batch state's buffer."""
        return Table(self, (tensor.data_ptr() - self._state.buffer.data_ptr()) // 4, tensor)

    def add(self, place: int, stride: int, values: Sequence[int]) -> None:
        """Writes to one place must agree."""
        if values:
            self._steps.append(place - self._place)
            self._steps += array("i", [stride]) * (len(values) - 1)
            self._values += values if isinstance(values, array) else array("i", values)
            self._place = place + stride * (len(values) - 1)

    def flush(self) -> None:
        """Once a plan."""
        while len(self._steps) > INBOX_WRITES:
            self._steps[INBOX_WRITES] = sum(self._steps[: INBOX_WRITES + 1])
            self._upload(INBOX_WRITES)
            self._state.empty_inbox()
            self._state.inbox[0].item()  # Waits, since the staging buffers are counted for one upload a plan.
        if self._steps:
            self._upload(len(self._steps))
        self._place = 0

    def _upload(self, count: int) -> None:
        address, words = next(self._staging)
        words[: 1 + 2 * count] = array("i", [count]) + self._steps[:count] + self._values[:count]
        del self._steps[:count], self._values[:count]
        self._state.stream.copy(self._inbox, address, 4 * (1 + 2 * count))


class Table:
    def __init__(self, scatter: Scatter, first: int, tensor: torch.Tensor) -> None:
        self._scatter, self._first, self._length = scatter, first, tensor.shape[1]
        self._row_stride, self._stride = tensor.stride()

    def put(self, row: int, values: Sequence[int], start: int = 0) -> None:
        if start + len(values) > self._length:
            raise IndexError(f"{len(values)} values from {start} do not fit in a row of {self._length}")
        self._scatter.add(self._first + row * self._row_stride + start * self._stride, self._stride, values)


def words(kind: str, *values: float) -> array:
    """Floats ("f") or int64s ("q"), as the int32s that a table takes."""
    return array("i", array(kind, values).tobytes())


def write(destination: torch.Tensor, values: torch.Tensor) -> None:
    """Fills the start of `destination` with what is too large to scatter, without waiting for the device."""
    if destination.is_cuda:
        values = torch.empty(values.shape, dtype=destination.dtype, pin_memory=True).copy_(values)
    destination[: len(values)].copy_(values, non_blocking=True)
