"""The gated MLP: down(silu(gate) * up)."""

import torch

from draftline.kernels import kernels_for
from draftline.kernels.adapters import Adapters
from draftline.kernels.records import Norm, Stream
from draftline.models.adapters.projection import Projection
from draftline.models.weights.loader import WeightLoader


def gate_and_up_in_turn(inner: int, experts: int = 1) -> torch.Tensor:
    """The order in which any tile of the product holds both factors of its features."""
    return torch.arange(experts * 2 * inner).view(experts, 2, inner).mT.flatten()


class SwiGlu:
    def __init__(self, loader: WeightLoader, prefix: str) -> None:
        self._kernels = kernels_for(loader.device)
        hidden, inner = loader.config.hidden_size, loader.config.intermediate_size
        gate_up = loader.adaptable(f"{prefix}gate_proj", inner, hidden)
        gate_up = gate_up.join(loader.adaptable(f"{prefix}up_proj", inner, hidden))
        self._gate_up = Projection(gate_up.reorder(gate_and_up_in_turn(inner)), loader.device)
        self._down = Projection(loader.adaptable(f"{prefix}down_proj", hidden, inner), loader.device)

    def forward(self, stream: Stream, next_norm: Norm | None, adapters: Adapters | None) -> Stream:
        inner = self._kernels.gated(stream, self._gate_up.of(stream, adapters))
        return self._kernels.add_projection(stream, inner, self._down.of(inner, adapters), next_norm)
