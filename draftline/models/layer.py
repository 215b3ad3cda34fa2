"""One decoder layer of the Llama family."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import AttentionInputs, LayerCache, Layout, Linear, Norm, Stream
from draftline.models.rope import pair_features
from draftline.models.weights.loader import WeightLoader


def head_size_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class Layer:
    """The norm before attention is not here: whatever feeds the layer applies it."""

    def __init__(self, weights: WeightLoader, prefix: str, input_size: int | None = None) -> None:
        self._kernels = kernels_for(weights.device)
        config, prepare = weights.config, self._kernels.prepare
        hidden, inner, head_size = config.hidden_size, config.intermediate_size, head_size_of(config)
        query_size, kv_size = config.num_attention_heads * head_size, config.num_key_value_heads * head_size
        attention, inputs = f"{prefix}self_attn.", input_size or hidden

        def paired(name: str, outputs: int) -> Linear:
            weight, bias = weights.linear(attention + name, outputs, inputs)
            return Linear(pair_features(weight, head_size), None if bias is None else pair_features(bias, head_size))

        def head_norm(name: str) -> Norm | None:
            if not weights.has(f"{attention}{name}.weight"):
                return None
            gain, eps = weights.norm(attention + name, head_size)
            return Norm(pair_features(gain, head_size), eps)

        qkv = (
            paired("q_proj", query_size),
            paired("k_proj", kv_size),
            weights.linear(f"{attention}v_proj", kv_size, inputs),
        )
        gate_and_up = [weights.linear(f"{prefix}mlp.{name}_proj", inner, hidden) for name in ("gate", "up")]
        self._inputs = AttentionInputs(prepare(_merge(qkv, torch.cat)), head_norm("q_norm"), head_norm("k_norm"))
        self._output = prepare(weights.linear(f"{attention}o_proj", hidden, query_size))
        self._mlp_norm = weights.norm(f"{prefix}post_attention_layernorm")
        self._gate_up = prepare(_merge(gate_and_up, lambda parts: torch.stack(parts, dim=1).flatten(0, 1)))
        self._down = prepare(weights.linear(f"{prefix}mlp.down_proj", hidden, inner))
        self._scale = head_size**-0.5

    def forward(self, stream: Stream, layout: Layout, cache: LayerCache, next_norm: Norm | None) -> Stream:
        kernels = self._kernels
        queries = kernels.project_qkv(stream, self._inputs, layout, cache)
        attended = kernels.attend(queries, cache, layout, self._scale)
        stream = kernels.add_projection(stream, attended, self._output, self._mlp_norm)
        return kernels.add_projection(stream, kernels.gated(stream, self._gate_up), self._down, next_norm)

    def remember(self, stream: Stream, layout: Layout, cache: LayerCache) -> None:
        """Only caches the rows' keys and values."""
        self._kernels.project_qkv(stream, self._inputs, layout, cache)


def _merge(layers: Sequence[Linear], join: Callable[[list[torch.Tensor]], torch.Tensor]) -> Linear:
    weights, biases = zip(*layers, strict=True)
    return Linear(join(list(weights)), None if biases[0] is None else join(list(biases)))
