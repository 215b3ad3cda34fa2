"""Gathers a round's small writes to the board into one upload and one kernel."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from draftline.kernels.records import upload


class Scatter:
    """Each torch call lets go of the GIL, which a busy server is slow to hand back. NumPy's small ones keep it."""

    def __init__(self, buffer: torch.Tensor) -> None:
        self._words = buffer.view(torch.int32)
        self._places: list[np.ndarray] = []
        self._values: list[np.ndarray] = []

    def put(self, tensor: torch.Tensor, index: tuple[int | np.ndarray, ...], values: ArrayLike) -> None:
        """Notes `tensor[index] = values`, for an int32 part of the buffer. Writes to one place must agree."""
        start = (tensor.data_ptr() - self._words.data_ptr()) // self._words.element_size()
        self._places.append(start + np.ravel_multi_index(index, tensor.shape).ravel())
        self._values.append(np.ravel(values))

    def flush(self) -> None:
        if self._places:
            pairs = [np.concatenate(self._places), np.concatenate(self._values)]
            places, values = upload(pairs, self._words.device)
            self._words[places] = values
            self._places, self._values = [], []
