"""Gathers a round's small writes to the batch state into one upload and one kernel."""

from collections.abc import Sequence

import torch

from draftline.kernels.records import upload


class Scatter:
    """It gathers them in lists: torch's and NumPy's calls let go of the GIL, which a busy server is slow to return."""

    def __init__(self, buffer: torch.Tensor) -> None:
        self._words = buffer.view(torch.int32)
        self._places: list[int] = []
        self._values: list[int] = []

    def put(self, tensor: torch.Tensor, first: tuple[int, ...], values: Sequence[int], axis: int = -1) -> None:
        """Writes along `axis` from `tensor[first]`, an int32 part of the buffer. Writes to one place must agree."""
        if first[axis] + len(values) > tensor.shape[axis]:
            raise IndexError(f"{len(values)} values from {first} do not fit in {list(tensor.shape)}")
        strides = tensor.stride()
        start = (tensor.data_ptr() - self._words.data_ptr()) // self._words.element_size()
        start += sum(index * stride for index, stride in zip(first, strides, strict=True))
        self._places += range(start, start + len(values) * strides[axis], strides[axis])
        self._values += values

    def flush(self) -> None:
        if self._places:
            places, values = upload([self._places, self._values], self._words.device)
            self._words[places] = values
            self._places, self._values = [], []
