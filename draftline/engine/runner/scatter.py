"""Gathers a round's small writes to the batch state into one upload. The target's pass applies them."""

from array import array
from collections.abc import Sequence
from itertools import cycle

import torch

from draftline.rounds.batch_state import INBOX_WRITES, BatchState

_UPLOADS_IN_FLIGHT = 3


class Scatter:
    """It gathers them in arrays: torch's and NumPy's calls let go of the GIL, which a busy server is slow to return."""

    def __init__(self, state: BatchState) -> None:
        self._state, self._base = state, state.buffer.data_ptr()
        self._places, self._values = array("i"), array("i")
        staged = torch.empty(_UPLOADS_IN_FLIGHT, len(state.inbox), dtype=torch.int32, pin_memory=state.inbox.is_cuda)
        self._staging = cycle([(row.data_ptr(), memoryview(row.numpy()).cast("B").cast("i")) for row in staged])

    def put(self, tensor: torch.Tensor, first: tuple[int, ...], values: Sequence[int], axis: int = -1) -> None:
        """Writes along `axis` from `tensor[first]`, an int32 part of the buffer. Writes to one place must agree."""
        if first[axis] + len(values) > tensor.shape[axis]:
            raise IndexError(f"{len(values)} values from {first} do not fit in {list(tensor.shape)}")
        strides = tensor.stride()
        start = (tensor.data_ptr() - self._base) // 4
        start += sum(index * stride for index, stride in zip(first, strides, strict=True))
        self._places.extend(range(start, start + len(values) * strides[axis], strides[axis]))
        self._values.extend(values)

    def put_wide(self, tensor: torch.Tensor, index: int, value: int) -> None:
        """Writes one int64."""
        start = (tensor.data_ptr() - self._base) // 4 + 2 * index
        self._places.extend((start, start + 1))
        self._values.frombytes(array("q", [value]).tobytes())

    def flush(self) -> None:
        """Once a launch."""
        state = self._state
        while len(self._places) > INBOX_WRITES:
            self._upload(INBOX_WRITES)
            state.empty_inbox()
            state.inbox[0].item()  # Waits, since the staging buffers are counted for one upload a launch.
        if self._places:
            self._upload(len(self._places))

    def _upload(self, count: int) -> None:
        address, words = next(self._staging)
        words[: 1 + 2 * count] = array("i", [count]) + self._places[:count] + self._values[:count]
        del self._places[:count], self._values[:count]
        self._state.stream.copy(self._state.inbox.data_ptr(), address, 4 * (1 + 2 * count))


def float_bits(*values: float) -> array:
    """As the int32 words that `put` takes."""
    return array("i", array("f", values).tobytes())


def write(destination: torch.Tensor, values: torch.Tensor) -> None:
    """Fills the start of `destination` with what is too large to scatter, without waiting for the device."""
    if destination.is_cuda:
        values = torch.empty(values.shape, dtype=destination.dtype, pin_memory=True).copy_(values)
    destination[: len(values)].copy_(values, non_blocking=True)
