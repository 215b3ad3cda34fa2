"""Pillow's 8-bit resize, bit for bit, on any torch device.

Pillow filters each axis with integer weights and rounds to 8 bits in between, so no order of adding changes a pixel.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import PIL
import torch
from PIL import Image
from PIL.Image import Resampling

from draftline.kernels import kernels_for
from draftline.kernels.cpu.vision import WEIGHT_BITS

_PILLOW = tuple(map(int, PIL.__version__.split(".")[:2]))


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
        return _resize_axis(_resize_axis(image, 1, height, resample), 2, width, resample)
    return _resize_axis(_resize_axis(image, 2, width, resample), 1, height, resample)


def _height_goes_first(height: int, width: int, new_height: int, new_width: int) -> bool:
    """The order of the axes shows in the rounding, and Pillow has changed it twice."""
    if _PILLOW >= (13, 0):
        return height - new_height > max(0, 2 * (width - new_width))
    return _PILLOW >= (12, 2) and new_height < height and height > 100 * width


def _resize_axis(image: torch.Tensor, axis: int, size: int, resample: int) -> torch.Tensor:
    if size == image.shape[axis]:
        return image
    taps = _taps(image.shape[axis], size, resample).to(image.device, non_blocking=True)
    return kernels_for(image.device).resample(image, taps, axis)


@lru_cache(maxsize=64)
def _taps(source_size: int, size: int, resample: int) -> torch.Tensor:
    """For each output pixel a column: the first source pixel that it reads, then the weights."""
    kernel, radius = FILTERS[resample]
    scale = source_size / size
    stretch = max(scale, 1.0)
    reach = radius * stretch
    centres = (np.arange(size)[:, None] + 0.5) * scale
    sources = np.maximum((centres - reach + 0.5).astype(np.int64), 0) + np.arange(2 * math.ceil(reach) + 1)
    ends = np.minimum((centres + reach + 0.5).astype(np.int64), source_size)
    weights = np.where(sources < ends, kernel((sources - centres + 0.5) * (1 / stretch)), 0)
    weights /= weights.cumsum(axis=1)[:, -1:]  # Left to right, as Pillow adds them.
    fixed = np.trunc(weights * 2**WEIGHT_BITS + np.copysign(0.5, weights))
    return torch.from_numpy(np.vstack([sources[:, 0], fixed.T]).astype(np.int32, order="C"))
