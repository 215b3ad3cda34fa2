"""A projector made of a convolution, for `vision.projector`."""

import math

import torch
from torch import nn

from draftline.models.checkpoint import Checkpoint


class ConvProjector(nn.Module):
    """Turns each square of `stride` by `stride` patches into one row."""

    def __init__(self, tower_width: int, hidden_size: int, stride: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(tower_width, hidden_size, stride, stride, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """[tiles, patches, tower_width] to [tiles, rows, hidden_size]."""
        side = math.isqrt(tokens.shape[1])
        return self.conv(tokens.mT.unflatten(2, (side, side))).flatten(2).mT


def from_smolvlm(model: str) -> ConvProjector:
    """SmolVLM's pixel shuffle and linear layer amount to a strided convolution, so this needs no training."""
    checkpoint = Checkpoint(model)
    stride = checkpoint.config["scale_factor"]
    matrix = checkpoint["model.connector.modality_projection.proj.weight"]
    kernel = matrix.unflatten(1, (stride, stride, -1)).permute(0, 3, 1, 2)
    projector = ConvProjector(tower_width=kernel.shape[1], hidden_size=len(kernel), stride=stride)
    projector.load_state_dict({"conv.weight": kernel})
    return projector
