"""Puts a model's weights on its device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from draftline.kernels.records import Linear, Norm
from draftline.models.adapters.projection import Module, TracedWeight
from draftline.models.weights import Weight
from draftline.models.weights.dense import DenseWeight
from draftline.models.weights.tensors import WeightReader


@dataclass(frozen=True)
class WeightLoader:
    read: WeightReader
    has: Callable[[str], bool]
    config: Any
    device: torch.device
    dtype: torch.dtype
    shape_of: Callable[[str], tuple[int, ...] | None] = lambda _: None
    """For tensors that are published in more than one layout."""
    gain_offset: float = 0
    """Some families store a norm's gain less 1."""
    modules: list[Module] = field(default_factory=list)
    """Those that `adaptable` has loaded."""

    def matrix(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype).contiguous()

    def vector(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype).float()

    def norm(self, name: str, width: int | None = None) -> Norm:
        gain = self.read(f"{name}.weight", (width or self.config.hidden_size,))
        return Norm(self.vector(gain) + self.gain_offset, self.config.rms_norm_eps)

    def weight(self, name: str, outputs: int, inputs: int) -> Weight:
        """A layer's projection. Only this and `stack` pick a format."""
        return DenseWeight(self.dense(name, outputs, inputs))

    def adaptable(self, name: str, outputs: int, inputs: int) -> TracedWeight:
        """As `weight`, for a `Projection`."""
        numbers = torch.full((outputs,), len(self.modules))
        self.modules.append(Module(name, outputs, inputs))
        return TracedWeight(self.weight(name, outputs, inputs), numbers, torch.arange(outputs))

    def stack(self, name: str, count: int, outputs: int, inputs: int, is_transposed: bool) -> Weight:
        """The projections in one tensor of three dimensions, joined."""
        stored = self.read(name, (count, inputs, outputs) if is_transposed else (count, outputs, inputs))
        stored = stored.to(self.device)  # A GPU transposes far quicker.
        return DenseWeight(Linear(self.matrix(stored.mT if is_transposed else stored).flatten(0, 1)))

    def dense(self, name: str, outputs: int, inputs: int) -> Linear:
        """A projection whose user needs the plain matrix."""
        weight = self.matrix(self.read(f"{name}.weight", (outputs, inputs)))
        has_bias = self.has(f"{name}.bias")
        return Linear(weight, self.vector(self.read(f"{name}.bias", (outputs,))) if has_bias else None)
