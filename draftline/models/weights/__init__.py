"""Weights in their formats, and how they are read."""

from typing import Protocol

import torch

from draftline.kernels.records import Linear


class Weight(Protocol):
    """A projection's matrix and bias. Mixers and MLPs arrange it through these methods alone, whatever its format.

    They move only whole output features, so a format takes along whatever it keeps for each, such as scales.
    """

    @property
    def operand(self) -> Linear:
        """The record that the product kernels take."""

    def join(self, *others: "Weight") -> "Weight":
        """One projection with these outputs, then those of the others."""

    def reorder(self, order: torch.Tensor) -> "Weight":
        """Output i becomes what output `order[i]` was. Those that it does not name are dropped."""
