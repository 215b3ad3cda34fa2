"""Fits a layer's keys to FP8 from its weights alone, so that no request can change another's bits."""

import math

import torch

from draftline.kernels.records import FP8_LARGEST, KeyRange

TYPICAL_POSITIONS = 4096
"""The centre is a mean over so many. Large biases lie in features that RoPE has hardly turned by then."""


def key_range(bias: torch.Tensor | None, gain: torch.Tensor | None, rope_table: torch.Tensor) -> KeyRange:
    """`bias` is the keys' for all heads, and `gain` that of their norm."""
    turns = rope_table.view(torch.complex64)
    rope_scale = float(turns[0].abs().max())
    if gain is not None:  # No normed feature exceeds the root of their number.
        return KeyRange(None, _scale_for(len(gain) ** 0.5 * float(gain.abs().max()) * rope_scale))
    if bias is None or not bias.any():
        return KeyRange()
    # With three bits of mantissa, a large bias would drown the small part of a key that tells it from the others.
    pairs = torch.view_as_complex(bias.float().view(-1, turns.shape[1], 2))
    centre = torch.view_as_real(pairs * turns.mean(dim=0)).flatten()
    # Turned away from the centre a bias counts twice, and a third share is for the rest of the key.
    return KeyRange(centre, _scale_for(3 * float(pairs.abs().max()) * rope_scale))


def _scale_for(largest: float) -> float:
    return 2.0 ** math.ceil(math.log2(max(largest / FP8_LARGEST, 1)))
