"""Mixers: the half of a layer in which a token sees those before it."""

from typing import Any, Protocol

from draftline.kernels.records import Layout, Norm, Stream


class Mixer(Protocol):
    def forward(self, stream: Stream, layout: Layout, cache: Any, next_norm: Norm | None) -> Stream:
        """Adds its output to the residual stream. The cache is the layer's own, of the mixer's kind."""
