"""The plain format: a matrix of 16- or 32-bit floats."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch

from draftline.kernels.packing import expand
from draftline.kernels.records import Linear
from draftline.models.weights import Weight


@dataclass(frozen=True)
class DenseWeight:
    operand: Linear

    def join(self, *others: Weight) -> Weight:
        layers = [part.operand for part in (self, *others)]
        if any(layer.packing for layer in layers):
            _warn_of_mixed_formats()
        return DenseWeight(Linear(torch.cat([expand(layer).weight for layer in layers]), joined_bias(layers)))

    def reorder(self, order: torch.Tensor) -> Weight:
        matrix, bias = self.operand[:2]
        order = order.to(matrix.device)
        return DenseWeight(Linear(matrix[order], None if bias is None else bias[order]))


def joined_bias(layers: Sequence[Linear]) -> torch.Tensor | None:
    if all(layer.bias is None for layer in layers):
        return None
    device = layers[0].weight.device
    return torch.cat([torch.zeros(at.outputs, device=device) if at.bias is None else at.bias for at in layers])


@cache
def _warn_of_mixed_formats() -> None:
    logging.getLogger(__name__).warning(
        "some projections that run as one product, such as q, k and v, are stored in different formats; "
        "those are expanded, which takes more memory and time"
    )
