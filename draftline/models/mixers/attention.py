"""Grouped-query attention with RoPE, over the paged KV cache."""

from typing import Any

from draftline.kernels import kernels_for
from draftline.kernels.records import AttentionInputs, LayerCache, Layout, Norm, Stream
from draftline.models.rope import paired_order
from draftline.models.weights import Weight
from draftline.models.weights.loader import WeightLoader


def head_size_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class Attention:
    def __init__(
        self, loader: WeightLoader, prefix: str, input_size: int | None = None, scale: float | None = None
    ) -> None:
        kernels = self._kernels = kernels_for(loader.device)
        config, head_size = loader.config, head_size_of(loader.config)
        query_size, kv_size = config.num_attention_heads * head_size, config.num_key_value_heads * head_size
        inputs = input_size or config.hidden_size

        def paired(name: str, outputs: int) -> Weight:
            return loader.weight(prefix + name, outputs, inputs).reorder(paired_order(outputs, head_size))

        def head_norm(name: str) -> Norm | None:
            if not loader.has(f"{prefix}{name}.weight"):
                return None
            gain, eps = loader.norm(prefix + name, head_size)
            return Norm(gain[paired_order(head_size, head_size)], eps)

        queries, keys = paired("q_proj", query_size), paired("k_proj", kv_size)
        qkv = queries.join(keys, loader.weight(f"{prefix}v_proj", kv_size, inputs))
        self._inputs = AttentionInputs(kernels.prepare(qkv.operand), head_norm("q_norm"), head_norm("k_norm"))
        self._output = kernels.prepare(loader.weight(f"{prefix}o_proj", config.hidden_size, query_size).operand)
        self._scale = head_size**-0.5 if scale is None else scale

    def forward(self, stream: Stream, layout: Layout, cache: LayerCache, next_norm: Norm | None) -> Stream:
        queries = self._kernels.project_qkv(stream, self._inputs, layout, cache)
        attended = self._kernels.attend(queries, cache, layout, self._scale)
        return self._kernels.add_projection(stream, attended, self._output, next_norm)

    def remember(self, stream: Stream, layout: Layout, cache: LayerCache) -> None:
        self._kernels.project_qkv(stream, self._inputs, layout, cache)
