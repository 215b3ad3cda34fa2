"""Where a model's tensors come from: a checkpoint, checked, or a seeded draw."""

from collections.abc import Callable

import torch
import xxhash

from draftline.devices import dtype_name
from draftline.errors import SetupError

WeightReader = Callable[[str, tuple[int, ...]], torch.Tensor]
"""Gives the tensor with a name, which must have the shape."""


def checked(tensor: torch.Tensor, shape: tuple[int, ...], label: str) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.element_size() < 2:  # Without their scales they would be noise.
        dtype = dtype_name(tensor.dtype)
        raise SetupError(f"{label} is {dtype}, but lacks its scales or a quantization_config that describes it")
    require_shape(tuple(tensor.shape), shape, label)
    return tensor


def require_shape(actual: tuple[int, ...], shape: tuple[int, ...], label: str) -> None:
    if actual != shape:
        raise SetupError(f"{label} has shape {list(actual)}, expected {list(shape)}")


def random_weight(name: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Seeded by name, so that every process draws the same model."""
    if len(shape) == 1:
        return torch.ones(shape, device=device)
    generator = torch.Generator(device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, 0.02, generator=generator)


def random_mixture_weight(name: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """For a model with experts. Beside small embeddings, attention's averages would soon make all of a text's rows
    alike, and they would choose the same few experts."""
    weight = random_weight(name, shape, device)
    return weight.mul_(400) if name == "embed_tokens.weight" else weight
