"""MLPs: the half of a layer that works on each token by itself."""

from typing import Protocol

from draftline.kernels.adapters import Adapters
from draftline.kernels.records import Norm, Stream


class Mlp(Protocol):
    def forward(self, stream: Stream, next_norm: Norm | None, adapters: Adapters | None) -> Stream:
        """Adds its output to the residual stream."""
