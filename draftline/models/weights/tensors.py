"""Where a model's tensors come from: a checkpoint, checked, or a seeded draw."""

from collections.abc import Callable

import torch
import xxhash

from draftline.errors import SetupError
from draftline.models.formats import NO_QUANTISATION

WeightReader = Callable[[str, tuple[int, ...]], torch.Tensor]
"""Gives the tensor with a name, which must have the shape."""


def checked(tensor: torch.Tensor, shape: tuple[int, ...], label: str) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.element_size() < 2:  # Without their scales they would be noise.
        raise SetupError(f"{label} is {str(tensor.dtype).removeprefix('torch.')}; {NO_QUANTISATION}")
    if tuple(tensor.shape) != shape:
        raise SetupError(f"{label} has shape {list(tensor.shape)}, expected {list(shape)}")
    return tensor


def random_weight(name: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Seeded by name, so that every process draws the same model."""
    if len(shape) == 1:
        return torch.ones(shape, device=device)
    generator = torch.Generator(device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, 0.02, generator=generator)
