"""Gumbel noise as a pure function of (seed, sequence index, position, token id): SplitMix64 as a hash."""

from typing import TypeVar

import numpy as np
import torch

GOLDEN = 0x9E3779B97F4A7C15
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9
SECOND_MULTIPLIER = 0x94D049BB133111EB
BELOW_ONE = 1 - 2**-24

Bits = TypeVar("Bits", torch.Tensor, np.ndarray)


def signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def noise_key(seed: int, sequence_index: int) -> int:
    start, first, second = np.array([[0], [signed(seed)], [sequence_index]], dtype=np.int64)
    return _absorb(_absorb(start, first), second).item()


def uniform(keys: torch.Tensor, positions: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """float32 [rows, ids] in (0, 1), finely spaced near 0."""
    bits = _absorb(_absorb(keys, positions.long())[:, None], ids.long())
    return ((_shift(bits, 11).float() + 0.5) * 2.0**-53).clamp(max=BELOW_ONE)


def gumbel(keys: torch.Tensor, positions: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    # Small uniforms make the large noises that decide a sample, so that end gets the resolution.
    return -torch.log(-torch.log1p(-uniform(keys, positions, ids)))


def _absorb(state: Bits, counter: Bits) -> Bits:
    state = state + (counter + 1) * signed(GOLDEN)
    state = (state ^ _shift(state, 30)) * signed(FIRST_MULTIPLIER)
    state = (state ^ _shift(state, 27)) * signed(SECOND_MULTIPLIER)
    return state ^ _shift(state, 31)


def _shift(bits: Bits, count: int) -> Bits:
    return (bits >> count) & ((1 << (64 - count)) - 1)
