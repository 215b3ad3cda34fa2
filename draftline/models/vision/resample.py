"""Pillow's 8-bit resize, bit for bit, on any torch device.

Pillow filters each axis with integer weights and rounds to 8 bits in between. The sums stay far below
2**53, so float64 matrix products give them exactly, in whatever order the device adds.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import PIL
import torch
from PIL import Image
from PIL.Image import Resampling

_PILLOW = tuple(map(int, PIL.__version__.split(".")[:2]))
_ONE = 2**22
"""Pillow's fixed-point scale."""
_BLOCK_ELEMENTS = 2**20
"""The weight matrix is a narrow band; blocks along it bound the memory and skip most zeros."""


def _lanczos(x: np.ndarray) -> np.ndarray:
    return np.where((x >= -3) & (x < 3), np.sinc(x) * np.sinc(x / 3), 0)


def _bicubic(x: np.ndarray) -> np.ndarray:
    x = np.abs(x)
    return np.select([x < 1, x < 2], [(1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5])


def _bilinear(x: np.ndarray) -> np.ndarray:
    return np.maximum(1 - np.abs(x), 0)


FILTERS: dict[int, tuple[Callable[[np.ndarray], np.ndarray], int]] = {
    Resampling.LANCZOS: (_lanczos, 3),
    Resampling.BICUBIC: (_bicubic, 2),
    Resampling.BILINEAR: (_bilinear, 1),
}
"""Each filter with its radius."""


def resize_where_it_is(image: torch.Tensor, height: int, width: int, resample: int) -> torch.Tensor:
    """As `resize`. On a CPU, Pillow itself gives those pixels several times faster."""
    if image.is_cuda or image.shape[1:] == (height, width):
        return resize(image, height, width, resample)
    resized = Image.fromarray(image.permute(1, 2, 0).numpy()).resize((width, height), resample)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)


def resize(image: torch.Tensor, height: int, width: int, resample: int) -> torch.Tensor:
    """uint8 [3, h, w] to uint8 [3, height, width]."""
    if _height_goes_first(image.shape[1], image.shape[2], height, width):
        return _resize_last_axis(_resize_last_axis(image.mT, height, resample).mT, width, resample)
    return _resize_last_axis(_resize_last_axis(image, width, resample).mT, height, resample).mT


def _height_goes_first(height: int, width: int, new_height: int, new_width: int) -> bool:
    """The order of the axes shows in the rounding, and Pillow has changed it twice."""
    if _PILLOW >= (13, 0):
        return height - new_height > max(0, 2 * (width - new_width))
    return _PILLOW >= (12, 2) and new_height < height and height > 100 * width


def _resize_last_axis(image: torch.Tensor, size: int, resample: int) -> torch.Tensor:
    source_size = image.shape[-1]
    if size == source_size:
        return image
    sources, weights = _taps(source_size, size, resample)
    device_sources, device_weights = (torch.from_numpy(part).to(image.device) for part in (sources, weights))
    resized = image.new_empty(*image.shape[:-1], size)
    step = max(1, math.isqrt(_BLOCK_ELEMENTS * size // source_size))
    for start in range(0, size, step):
        block = slice(start, min(start + step, size))
        first, end = int(sources[start, 0]), int(sources[block.stop - 1, -1]) + 1
        matrix = device_weights.new_zeros(block.stop - start, end - first)
        matrix.scatter_add_(1, device_sources[block] - first, device_weights[block])
        window = image[..., first:end].to(torch.float64, memory_format=torch.contiguous_format)
        resized[..., block] = (window @ matrix.T).add_(0.5).floor_().clamp_(0, 255)
    return resized


@lru_cache(maxsize=32)
def _taps(source_size: int, size: int, resample: int) -> tuple[np.ndarray, np.ndarray]:
    """For each output pixel, the source pixels it reads and their weights, both [size, taps]."""
    kernel, radius = FILTERS[resample]
    scale = source_size / size
    stretch = max(scale, 1.0)
    reach = radius * stretch
    centres = (np.arange(size)[:, None] + 0.5) * scale
    sources = np.maximum((centres - reach + 0.5).astype(np.int64), 0) + np.arange(2 * math.ceil(reach) + 1)
    ends = np.minimum((centres + reach + 0.5).astype(np.int64), source_size)
    weights = np.where(sources < ends, kernel((sources - centres + 0.5) * (1 / stretch)), 0)
    weights /= weights.cumsum(axis=1)[:, -1:]  # Left to right, as Pillow adds them.
    return np.minimum(sources, source_size - 1), np.trunc(weights * _ONE + np.copysign(0.5, weights)) / _ONE
