"""Puts a model's weights on its device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from draftline.kernels.packing import Codes, pack
from draftline.kernels.records import Linear, Norm
from draftline.models.adapters.projection import Module, TracedWeight
from draftline.models.files.schemes import Scheme
from draftline.models.weights import Weight
from draftline.models.weights.dense import DenseWeight
from draftline.models.weights.packed import PackedWeight
from draftline.models.weights.rounding import quantise
from draftline.models.weights.stored import StoredModule
from draftline.models.weights.tensors import WeightReader, require_shape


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
    quantised: Callable[[str], StoredModule | None] = lambda _: None
    """A tensor that is stored so. `read` would expand it."""
    rounding: Scheme | None = None
    """How to quantise the others."""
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
        if not (codes := self._codes(f"{name}.weight", (outputs, inputs))):
            return DenseWeight(self.dense(name, outputs, inputs))
        bias = self._bias(name, outputs)  # AutoGPTQ writes zeros for a module that has none.
        return PackedWeight(pack(codes, self.dtype, bias if bias is not None and bias.any() else None))

    def adaptable(self, name: str, outputs: int, inputs: int) -> TracedWeight:
        """As `weight`, for a `Projection`."""
        numbers = torch.full((outputs,), len(self.modules))
        self.modules.append(Module(name, outputs, inputs))
        return TracedWeight(self.weight(name, outputs, inputs), numbers, torch.arange(outputs))

    def stack(self, name: str, count: int, outputs: int, inputs: int, is_transposed: bool) -> Weight:
        """The projections in one tensor of three dimensions, joined."""
        shape = (count, inputs, outputs) if is_transposed else (count, outputs, inputs)
        if codes := self._codes(name, shape, is_transposed):
            return PackedWeight(pack(codes, self.dtype))
        stored = self.read(name, shape).to(self.device)  # A GPU transposes far quicker.
        return DenseWeight(Linear(self.matrix(stored.mT if is_transposed else stored).flatten(0, 1)))

    def dense(self, name: str, outputs: int, inputs: int) -> Linear:
        """A projection whose user needs the plain matrix."""
        return Linear(self.matrix(self.read(f"{name}.weight", (outputs, inputs))), self._bias(name, outputs))

    def _bias(self, name: str, outputs: int) -> torch.Tensor | None:
        return self.vector(self.read(f"{name}.bias", (outputs,))) if self.has(f"{name}.bias") else None

    def _codes(self, name: str, shape: tuple[int, ...], is_transposed: bool = False) -> Codes | None:
        if module := self.quantised(name):
            require_shape(module.shape, shape, module.label)
            return module.codes(self.device, is_transposed)
        if self.rounding and (form := self.rounding.format_of(name.removesuffix(".weight"))):
            plain = self.read(name, shape)
            return quantise((plain.to(self.device).mT if is_transposed else plain).flatten(0, -2), form, self.device)
        return None
