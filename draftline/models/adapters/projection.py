"""Projections that adapters may add to. An adapter for any other module is refused."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from draftline.kernels import kernels_for
from draftline.kernels.adapters import MOST_MODULES, Adapters, Origins
from draftline.kernels.records import Linear, Stream, upload
from draftline.models.weights import Weight
from draftline.models.weights.resident import resident


class Module(NamedTuple):
    """One of the checkpoint's matrices, by Llama's name."""

    name: str
    outputs: int
    inputs: int


@dataclass(frozen=True)
class TracedWeight:
    """A weight that notes where each output came from, so that adapters can stay in the checkpoint's order."""

    weight: Weight
    modules: torch.Tensor
    """For each output, its module's number."""
    outputs: torch.Tensor
    """For each output, its number in that module."""

    def join(self, *others: "TracedWeight") -> "TracedWeight":
        return TracedWeight(
            self.weight.join(*(other.weight for other in others)),
            torch.cat([part.modules for part in (self, *others)]),
            torch.cat([part.outputs for part in (self, *others)]),
        )

    def reorder(self, order: torch.Tensor) -> "TracedWeight":
        return TracedWeight(self.weight.reorder(order), self.modules[order], self.outputs[order])


class Projection:
    def __init__(self, traced: TracedWeight, device: torch.device) -> None:
        self._kernels, self._device = kernels_for(device), device
        self._linear = resident(self._kernels.prepare(traced.weight.operand))
        self._modules = range(int(traced.modules.min()), int(traced.modules.max()) + 1)
        assert len(self._modules) <= MOST_MODULES, "load the modules of one product one after another"
        self._sources = (traced.outputs * MOST_MODULES + traced.modules - self._modules.start).int()

    def of(self, inputs: Stream | torch.Tensor, adapters: Adapters | None) -> Linear:
        """The operand for one product with these inputs."""
        if adapters is None:
            return self._linear
        return self._linear._replace(addend=self._kernels.lora_addend(inputs, self._origins, adapters))

    @cached_property
    def _origins(self) -> Origins:
        return Origins(self._modules.start, len(self._modules), upload(self._sources, self._device))
