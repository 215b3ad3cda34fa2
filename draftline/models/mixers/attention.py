"""Grouped-query attention with RoPE, over the paged KV cache."""

from typing import Any

import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import AttentionInputs, KeyRange, LayerCache, Layout, Norm, Stream
from draftline.models.adapters.projection import Projection, TracedWeight
from draftline.models.key_ranges import key_range
from draftline.models.rope import Rope, paired_order
from draftline.models.weights.loader import WeightLoader


def head_size_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class Attention:
    norms_values = False
    shares_keys = False
    """Whether the values come from `k_proj` too."""

    def __init__(
        self,
        loader: WeightLoader,
        prefix: str,
        input_size: int | None = None,
        scale: float | None = None,
        window: int | None = None,
        rotary_size: int | None = None,
    ) -> None:
        """With `rotary_size`, RoPE pairs only so many of a head's first features. It is not read from the config, as
        the table's is: a head from `train-head` pairs them all, even where its target's table turns only some."""
        self._kernels = kernels_for(loader.device)
        config, head_size = loader.config, head_size_of(loader.config)
        query_size, kv_size = config.num_attention_heads * head_size, config.num_key_value_heads * head_size
        inputs = input_size or config.hidden_size

        def paired(features: int) -> torch.Tensor:
            return paired_order(features, head_size, rotary_size)

        def head_norm(name: str) -> Norm | None:
            if not loader.has(f"{prefix}{name}.weight"):
                return None
            gain, eps = loader.norm(prefix + name, head_size)
            return Norm(gain[paired(head_size)], eps)

        queries = self._load_queries(loader, f"{prefix}q_proj", query_size, inputs).reorder(paired(query_size))
        keys = loader.adaptable(f"{prefix}k_proj", kv_size, inputs)
        values = keys if self.shares_keys else loader.adaptable(f"{prefix}v_proj", kv_size, inputs)
        keys = keys.reorder(paired(kv_size))
        self._qkv, self._key_bias = Projection(queries.join(keys, values), loader.device), keys.weight.operand.bias
        self._head_norms = head_norm("q_norm"), head_norm("k_norm")
        self._output = Projection(loader.adaptable(f"{prefix}o_proj", config.hidden_size, query_size), loader.device)
        self._scale, self._window = head_size**-0.5 if scale is None else scale, window

    def forward(self, stream: Stream, layout: Layout, cache: LayerCache, next_norm: Norm | None) -> Stream:
        layout = layout.within(self._window) if self._window else layout
        attended = self._kernels.attend(self._project_qkv(stream, layout, cache), cache, layout, self._scale)
        return self._kernels.add_projection(stream, attended, self._output.of(attended, layout.adapters), next_norm)

    def remember(self, stream: Stream, layout: Layout, cache: LayerCache) -> None:
        """Fills the cache as `forward` does, and computes no output."""
        self._project_qkv(stream, layout, cache)

    def key_range(self, rope: Rope) -> KeyRange:
        """For an FP8 cache."""
        table = rope.sliding_table if self._window and rope.sliding_table is not None else rope.table
        norm = self._head_norms[1]
        return key_range(self._key_bias, norm.gain if norm else None, table)

    def _project_qkv(self, stream: Stream, layout: Layout, cache: LayerCache) -> torch.Tensor:
        inputs = AttentionInputs(self._qkv.of(stream, layout.adapters), *self._head_norms, self.norms_values)
        return self._kernels.project_qkv(stream, inputs, layout, cache)

    def _load_queries(self, loader: WeightLoader, name: str, outputs: int, inputs: int) -> TracedWeight:
        return loader.adaptable(name, outputs, inputs)


class GatedAttention(Attention):
    """`q_proj` also gives each head a gate for its output."""

    def forward(self, stream: Stream, layout: Layout, cache: LayerCache, next_norm: Norm | None) -> Stream:
        kernels = self._kernels
        gates = kernels.project(stream, self._gates.of(stream, layout.adapters))
        queries = self._project_qkv(stream, layout, cache)
        attended = kernels.gate(kernels.attend(queries, cache, layout, self._scale), gates)
        return kernels.add_projection(stream, attended, self._output.of(attended, layout.adapters), next_norm)

    def _load_queries(self, loader: WeightLoader, name: str, outputs: int, inputs: int) -> TracedWeight:
        both = loader.adaptable(name, 2 * outputs, inputs)
        queries, gates = torch.arange(2 * outputs).view(-1, 2, head_size_of(loader.config)).unbind(1)
        self._gates = Projection(both.reorder(gates.flatten()), loader.device)
        return both.reorder(queries.flatten())
