"""Llama and the models that share its layer: attention, in full or within a window, then SwiGLU."""

from collections.abc import Callable
from typing import Any

import torch

from draftline.models.cache import CacheShape, SlidingShape
from draftline.models.layer import SLIDING, Layer, Stack
from draftline.models.mixers.attention import Attention, head_size_of
from draftline.models.mlps.swiglu import SwiGlu
from draftline.models.rope import rope_bound
from draftline.models.weights.loader import WeightLoader

_MODEL_TYPES = {"llama", "mistral", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"}
_MAY_SLIDE = {"mistral", "phi3", "qwen2", "qwen3", "qwen3_moe", "qwen2_vl_text", "qwen2_5_vl_text"}
"""transformers gives no other model of this layer a window, whatever its config holds."""


def covers(config: Any) -> bool:
    return config.model_type in _MODEL_TYPES and config.hidden_act == "silu"


def norms_heads(config: Any) -> bool:
    return config.model_type.startswith("qwen3")


def window_of(config: Any, index: int) -> int | None:
    """Of a layer. One that holds the whole context is none."""
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    slides = config.model_type in _MAY_SLIDE and (not kinds or kinds[index] == SLIDING)
    return window if slides and window and window < rope_bound(config)[0] else None


def cache_shape(config: Any, dtype: torch.dtype) -> CacheShape:
    heads = config.num_key_value_heads, head_size_of(config)
    layers = tuple(index for index in range(config.num_hidden_layers) if window_of(config, index))
    sliding = SlidingShape(layers, config.sliding_window, *heads) if layers else None
    return CacheShape(config.num_hidden_layers - len(layers), *heads, dtype, sliding=sliding)


def load_stack(
    loader: WeightLoader,
    own_layer: Callable[[WeightLoader, int, str], Layer] | None = None,
    own_cache: Callable[[Any, torch.dtype], CacheShape] = cache_shape,
) -> Stack:
    """`own_layer` is for a family that keeps the rest. It gets each layer's number and prefix."""
    config = loader.config
    prefixes = [f"layers.{index}." for index in range(config.num_hidden_layers)]
    return Stack(
        [(own_layer or load_numbered_layer)(loader, index, prefix) for index, prefix in enumerate(prefixes)],
        [loader.norm(f"{prefix}input_layernorm") for prefix in prefixes],
        loader.norm("norm"),
        own_cache(config, loader.dtype),
    )


def load_numbered_layer(loader: WeightLoader, index: int, prefix: str) -> Layer:
    return load_layer(loader, prefix, window=window_of(loader.config, index))


def load_layer(loader: WeightLoader, prefix: str, **attention: int | None) -> Layer:
    """`attention` holds further arguments of `Attention`."""
    return Layer(
        Attention(loader, f"{prefix}self_attn.", **attention),
        loader.norm(f"{prefix}post_attention_layernorm"),
        SwiGlu(loader, f"{prefix}mlp."),
    )
