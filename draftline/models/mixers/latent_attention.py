"""Multi-head latent attention. The cache holds one latent a token, which all heads take as both key and value.

A head's own keys and values are never made: their matrices move to the query and the output. That has other bits than
the usual form, so prompts take this one too.
"""

import math
from typing import Any

import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import LatentInputs, LayerCache, Layout, Norm, Stream
from draftline.models.adapters.projection import Projection
from draftline.models.rope import paired_order
from draftline.models.weights.loader import WeightLoader
from draftline.models.weights.resident import resident

_INNER_EPS = 1e-6
"""The published code gives the two inner norms this, whatever the config says."""


class LatentAttention:
    def __init__(self, loader: WeightLoader, prefix: str) -> None:
        self._kernels, config, device = kernels_for(loader.device), loader.config, loader.device
        hidden, heads, rank, latent = (
            config.hidden_size,
            config.num_attention_heads,
            config.q_lora_rank,
            config.kv_lora_rank,
        )
        still, turning, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        pairs = torch.arange(turning) if getattr(config, "rope_interleave", True) else paired_order(turning, turning)

        def inner_norm(name: str, width: int) -> Norm:
            return loader.norm(prefix + name, width)._replace(eps=_INNER_EPS)

        query_size = heads * (still + turning)
        queries = loader.adaptable(f"{prefix}q_a_proj" if rank else f"{prefix}q_proj", rank or query_size, hidden)
        latents = loader.adaptable(f"{prefix}kv_a_proj_with_mqa", latent + turning, hidden)
        joined = queries.join(latents.reorder(torch.cat([torch.arange(latent), latent + pairs])))
        self._input = Projection(joined, device)
        self._norms = inner_norm("q_a_layernorm", rank) if rank else None, inner_norm("kv_a_layernorm", latent)
        self._queries = Projection(loader.adaptable(f"{prefix}q_b_proj", query_size, rank), device) if rank else None

        expansion = loader.matrix(loader.read(f"{prefix}kv_b_proj.weight", (heads * (still + value), latent)))
        keys, values = expansion.unflatten(0, (heads, -1)).split([still, value], dim=1)
        self._to_latent = resident(keys.new_zeros(heads, latent + turning, still + turning))
        self._to_latent[:, :latent, :still] = keys.mT
        self._to_latent[:, latent + torch.arange(turning), still + pairs] = 1  # These pass through, to be turned.
        self._from_latent = resident(values.contiguous())
        self._output = Projection(loader.adaptable(f"{prefix}o_proj", hidden, heads * value), device)
        self._scale = (still + turning) ** -0.5 * _yarn_gain(config.rope_parameters) ** 2

    def forward(self, stream: Stream, layout: Layout, cache: LayerCache, next_norm: Norm | None) -> Stream:
        kernels, heads = self._kernels, len(self._to_latent)
        queries = self._cache_latents(stream, layout, cache)
        if self._queries:
            queries = kernels.linear(queries, self._queries.of(queries, layout.adapters))
        queries = kernels.project_heads(queries.unflatten(1, (heads, -1)), self._to_latent, layout)
        attended = kernels.attend(queries, cache, layout, self._scale)
        values = kernels.project_heads(attended.unflatten(1, (heads, -1)), self._from_latent).flatten(1)
        return kernels.add_projection(stream, values, self._output.of(values, layout.adapters), next_norm)

    def remember(self, stream: Stream, layout: Layout, cache: LayerCache) -> None:
        self._cache_latents(stream, layout, cache)

    def _cache_latents(self, stream: Stream, layout: Layout, cache: LayerCache) -> torch.Tensor:
        inputs = LatentInputs(self._input.of(stream, layout.adapters), *self._norms)
        return self._kernels.cache_latents(stream, inputs, layout, cache)


def _yarn_gain(rope: dict[str, Any]) -> float:
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1
    return 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1)) + 1
