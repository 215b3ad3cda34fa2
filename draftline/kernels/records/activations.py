"""What one kernel hands to the next."""

from typing import NamedTuple

import torch

from draftline.kernels.records.weights import Linear, Norm


class Stream(NamedTuple):
    """The residual stream, and what the next projection reads of it.

    On a GPU a norm has no kernel: the projection before it multiplies by the gain and sums the squares,
    and the one after it divides by their root.
    """

    residual: torch.Tensor
    """float32 [N, H]."""
    values: torch.Tensor
    """The normed rows; if there are `squares`, still to be divided by their root mean."""
    squares: torch.Tensor | None = None
    eps: float = 0.0
    zeros: torch.Tensor | None = None
    """Where the next norm's squares will be summed."""


class AttentionInputs(NamedTuple):
    """Query and key features are ordered so that RoPE turns neighbours."""

    qkv: Linear
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    norms_values: bool = False
    """As it does the keys, but without a gain."""


class LatentInputs(NamedTuple):
    projection: Linear
    """To the queries or their low-rank form, the latent, and the part of the key that RoPE turns."""
    query_norm: Norm | None
    latent_norm: Norm
