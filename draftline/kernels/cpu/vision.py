"""What resizing a picture and a ViT's layer need."""

import torch
from torch import nn
from torch.nn import functional

WEIGHT_BITS = 22
"""Pillow's fixed point."""


def resample(image: torch.Tensor, taps: torch.Tensor, axis: int) -> torch.Tensor:
    """Filters uint8 [3, h, w] along axis 1 or 2. In int32 `taps`, each output pixel has a column: its first source
    pixel, then the weights from there on, which are 0 past the image's end."""
    lines = image.movedim(axis, -1)
    sources = (taps[0] + torch.arange(len(taps) - 1)[:, None]).clamp(max=lines.shape[-1] - 1)
    sums = (lines[..., sources] * taps[1:]).sum(-2) + (1 << WEIGHT_BITS - 1)
    return (sums >> WEIGHT_BITS).clamp(0, 255).byte().movedim(-1, axis)


def add_layer_norm(residual: torch.Tensor, update: torch.Tensor, norm: nn.LayerNorm) -> torch.Tensor:
    """Adds `update` to the contiguous `residual` in place, and returns the sum's norm."""
    return norm(residual.add_(update))


def linear_gelu(rows: torch.Tensor, linear: nn.Linear) -> torch.Tensor:
    return functional.gelu(linear(rows), approximate="tanh")
