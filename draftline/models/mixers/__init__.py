"""Mixers: the half of a layer in which a token sees those before it."""

from typing import Protocol

from draftline.kernels.records import LayerCache, Layout, Norm, Stream


class Mixer(Protocol):
    def forward(self, stream: Stream, layout: Layout, cache: LayerCache, next_norm: Norm | None) -> Stream:
        """Adds its output to the residual stream."""

    def remember(self, stream: Stream, layout: Layout, cache: LayerCache) -> None:
        """Fills the cache as `forward` does, and computes no output."""
