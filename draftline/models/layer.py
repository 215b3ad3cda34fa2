"""A decoder layer is a mixer and an MLP."""

from typing import Any, NamedTuple

import torch

from draftline.kernels.records import Layout, Norm, Stream
from draftline.models.cache import CacheShape
from draftline.models.mixers import Mixer
from draftline.models.mlps import Mlp

FULL, SLIDING = "full_attention", "sliding_attention"
"""Kinds of layer, as a config's `layer_types` names them."""


class Layer(NamedTuple):
    """The mixer's norm is not here: a norm is fused into whatever comes before it."""

    mixer: Mixer
    mlp_norm: Norm
    mlp: Mlp

    def forward(
        self,
        stream: Stream,
        layout: Layout,
        cache: Any,
        next_norm: Norm | None,
        output_tokens: torch.Tensor | None = None,
    ) -> Stream:
        """Every token is cached. With `output_tokens`, only those go on through the MLP."""
        stream = self.mixer.forward(stream, layout, cache, self.mlp_norm)
        if output_tokens is not None:
            tensors = {name: part for name, part in stream._asdict().items() if isinstance(part, torch.Tensor)}
            kept: dict[str, Any] = {name: part.index_select(0, output_tokens) for name, part in tensors.items()}
            stream = stream._replace(**kept)
        return self.mlp.forward(stream, next_norm, layout.adapters)


class Stack(NamedTuple):
    """All that a family puts between the embedding table and the output head."""

    layers: list[Layer]
    input_norms: list[Norm]
    final_norm: Norm
    cache_shape: CacheShape
    input_scale: float = 1.0
    """From embeddings, looked up or given, to the residual stream."""
    logit_cap: float | None = None
