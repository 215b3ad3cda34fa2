"""Llama and the models that share its layer: full attention, then SwiGLU."""

from collections.abc import Callable
from typing import Any

import torch

from draftline.models.cache import CacheShape
from draftline.models.layer import Layer, Stack
from draftline.models.mixers.attention import Attention, head_size_of
from draftline.models.mlps.swiglu import SwiGlu
from draftline.models.weights.loader import WeightLoader

_MODEL_TYPES = {"llama", "mistral", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"}


def covers(config: Any) -> bool:
    return config.model_type in _MODEL_TYPES and config.hidden_act == "silu"


def cache_shape(config: Any, dtype: torch.dtype) -> CacheShape:
    return CacheShape(config.num_hidden_layers, config.num_key_value_heads, head_size_of(config), dtype)


def load_stack(
    loader: WeightLoader,
    own_layer: Callable[[WeightLoader, int, str], Layer] | None = None,
    own_cache: Callable[[Any, torch.dtype], CacheShape] = cache_shape,
) -> Stack:
    """`own_layer` is for a family that keeps the rest. It gets each layer's number and prefix."""
    config = loader.config
    prefixes = [f"layers.{index}." for index in range(config.num_hidden_layers)]
    return Stack(
        [own_layer(loader, n, at) if own_layer else load_layer(loader, at) for n, at in enumerate(prefixes)],
        [loader.norm(f"{prefix}input_layernorm") for prefix in prefixes],
        loader.norm("norm"),
        own_cache(config, loader.dtype),
    )


def load_layer(loader: WeightLoader, prefix: str, input_size: int | None = None) -> Layer:
    return Layer(
        Attention(loader, f"{prefix}self_attn.", input_size),
        loader.norm(f"{prefix}post_attention_layernorm"),
        SwiGlu(loader, f"{prefix}mlp."),
    )
