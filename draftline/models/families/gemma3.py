"""Gemma 3: norms before and after each branch, and most layers within a window, with a RoPE of their own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import LlamaConfig

from draftline.models.cache import CacheShape, SlidingShape
from draftline.models.families import llama
from draftline.models.layer import FULL, SLIDING, Layer, Stack
from draftline.models.mixers.sandwich_attention import SandwichAttention
from draftline.models.mlps.geglu import GeGlu
from draftline.models.weights.loader import WeightLoader

_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps")


def covers(config: Any) -> bool:
    is_plain = config.model_type == "gemma3_text" and not config.use_bidirectional_attention
    return is_plain and not config.attn_logit_softcapping and has_built_layers(config)


def has_built_layers(config: Any) -> bool:
    ropes = {config.rope_parameters.get(kind, {}).get("rope_type") for kind in config.layer_types}
    kinds = {FULL, SLIDING} if config.sliding_window else {FULL}
    is_gelu = config.hidden_activation == "gelu_pytorch_tanh"
    return is_gelu and set(config.layer_types) <= kinds and ropes <= {"default", "linear", "proportional"}


def plain_config(config: Any, kind: str) -> Any:
    """A model that lacks the kind gives its other."""
    kind = kind if kind in config.layer_types else config.layer_types[0]
    own = config.per_layer_config[config.layer_types.index(kind)]
    plain = LlamaConfig(rope_parameters=dict(config.rope_parameters[kind]))
    # Set afterwards, since Llama's class wants the heads to divide the hidden size.
    plain.update({name: getattr(own, name) for name in (*_SIZES, "num_hidden_layers")})
    return plain


def cache_shape(config: Any, dtype: torch.dtype) -> CacheShape:
    full, own = (plain_config(config, kind) for kind in (FULL, SLIDING))
    layers = tuple(index for index, kind in enumerate(config.layer_types) if kind == SLIDING)
    sliding = SlidingShape(layers, config.sliding_window, own.num_key_value_heads, own.head_dim) if layers else None
    return CacheShape(config.layer_types.count(FULL), full.num_key_value_heads, full.head_dim, dtype, sliding=sliding)


def span_token(whole_config: Any) -> int | None:
    return whole_config.image_token_id if whole_config.model_type == "gemma3" else None


def load_stack(loader: WeightLoader) -> Stack:
    scale = loader.config.query_pre_attn_scalar**-0.5

    def load_layer(own: WeightLoader, prefix: str, window: int | None) -> Layer:
        post_norm = own.norm(f"{prefix}post_attention_layernorm")
        attention = SandwichAttention(own, f"{prefix}self_attn.", post_norm, scale, window)
        return Layer(attention, own.norm(f"{prefix}pre_feedforward_layernorm"), GeGlu(own, prefix))

    return stack_of(replace(loader, gain_offset=1), load_layer)


def stack_of(loader: WeightLoader, load_layer: Callable[[WeightLoader, str, int | None], Layer]) -> Stack:
    """`load_layer` gets a loader with its kind's sizes, its prefix and its window."""
    config = loader.config
    loaders = {kind: replace(loader, config=plain_config(config, kind)) for kind in (FULL, SLIDING)}

    def load_numbered(_: WeightLoader, index: int, prefix: str) -> Layer:
        kind = config.layer_types[index]
        return load_layer(loaders[kind], prefix, config.sliding_window if kind == SLIDING else None)

    return llama.load_stack(loader, load_numbered, cache_shape)._replace(logit_cap=config.final_logit_softcapping)
