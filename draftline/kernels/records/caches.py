"""A layer's KV cache or recurrent state."""

from typing import NamedTuple

import torch

PAGE = 16
"""Positions in a block of the KV cache."""
FP8, FP8_LARGEST = torch.float8_e4m3fn, 448.0
_MOST_SPARE = 8


class KeyRange(NamedTuple):
    """An FP8 cache holds (key - centre) / scale. The centre moves all of a row's scores alike: no reader needs it."""

    centre: torch.Tensor | None = None
    """float32 [KV heads * head size]."""
    scale: float = 1.0
    """A power of two."""


class LayerCache(NamedTuple):
    keys: torch.Tensor
    """[blocks * PAGE, KV heads, head size], in the model's dtype or in FP8."""
    values: torch.Tensor
    """The same, or, in latent attention, a view of each key's first features."""
    scratch: torch.Tensor
    """float32 room for attention's partial results, shared by all layers."""
    key_range: KeyRange = KeyRange()


class RecurrentCache(NamedTuple):
    """One layer's. Rows are slots and then snapshots. The other three are rings of the latest positions."""

    states: torch.Tensor
    """float32 [rows, heads, key size, value size]."""
    inputs: torch.Tensor
    """[rows, ring, channels], before the convolution."""
    mixed: torch.Tensor
    """[slots, ring, channels], after it."""
    rates: torch.Tensor
    """float32 [slots, ring, 2 * heads]."""

    @property
    def ring(self) -> int:
        return self.inputs.shape[1]

    @property
    def spare(self) -> int:
        """A run of so many rows overwrites nothing in the rings that its pass reads."""
        return min(self.ring // 2, _MOST_SPARE)

    @staticmethod
    def ring_for(drafts: int, taps: int) -> int:
        read = max(drafts + 1, taps - 1)
        return read + min(read, _MOST_SPARE)


class Recurrence(NamedTuple):
    """By slot. A pass takes the state from `held` to its run's end, or to just before the newest token."""

    held: torch.Tensor
    """How many tokens the state has taken in."""
    lengths: torch.Tensor
    marks: torch.Tensor
    """With so many tokens taken in, the state is also copied to the row in `snapshots`."""
    snapshots: torch.Tensor


def cache_cells(block_table: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Where positions are in the cache. Padding goes to block 0."""
    inside = positions.clamp(min=0)
    cells = block_table[slots, inside // PAGE].long() * PAGE + inside % PAGE
    return cells * (positions >= 0)
