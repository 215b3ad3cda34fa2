"""RoPE over the first features of each head, from kernels that turn them all: the rest turn by no angle."""

import copy
from typing import Any

import torch

from draftline.models.rope import Rope


class PartialRope(Rope):
    def __init__(self, config: Any, head_size: int, rotary_size: int, positions: int, device: torch.device) -> None:
        narrowed = copy.copy(config)
        narrowed.head_dim = rotary_size
        super().__init__(narrowed, head_size, positions, device, rotary_size)


def with_turning_pairs_first(tensor: torch.Tensor, head_size: int, rotary_size: int) -> torch.Tensor:
    """Reorders the outputs of a query or key projection, or the gains of their norm. Partners in a turn then stand
    half a head apart, as in full RoPE. Queries and keys move alike, so their products stay."""
    turning, still = torch.arange(head_size).split([rotary_size, head_size - rotary_size])
    order = torch.cat([turning.view(2, -1), still.view(2, -1)], dim=1).flatten()
    return tensor.unflatten(0, (-1, head_size))[:, order].flatten(0, 1)
