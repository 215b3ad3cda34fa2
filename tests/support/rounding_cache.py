"""The oracle for an FP8 cache: one of transformers' that rounds what it is given."""

import torch
from transformers import DynamicCache


def rounded(numbers):
    return numbers.clamp(-448, 448).to(torch.float8_e4m3fn).to(numbers.dtype)


class RoundingCache(DynamicCache):
    def __init__(self, config=None, key_range=lambda layer: (0, 1)):
        """`key_range` gives a layer's centre and scale."""
        super().__init__(config=config)
        self._key_range = key_range

    def update(self, keys, values, layer, *args, **kwargs):
        centre, scale = self._key_range(layer)
        return super().update(
            rounded((keys - centre) / scale) * scale + centre, rounded(values), layer, *args, **kwargs
        )
