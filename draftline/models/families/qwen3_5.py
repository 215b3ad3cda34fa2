"""Qwen3.5, 3.6 and 3.8, dense or with experts: Gated DeltaNet, with gated attention in every few layers."""

import copy
from dataclasses import replace
from typing import Any

import torch

from draftline.errors import SetupError
from draftline.models.cache import CacheShape, RecurrentShape
from draftline.models.families import llama
from draftline.models.layer import Layer, Stack
from draftline.models.mixers import Mixer
from draftline.models.mixers.attention import GatedAttention
from draftline.models.mixers.delta_net import GatedDeltaNet, delta_sizes
from draftline.models.mlps import Mlp
from draftline.models.mlps.experts import SoftmaxExperts
from draftline.models.mlps.swiglu import SwiGlu
from draftline.models.weights.loader import WeightLoader

_DENSE, _SPARSE = "qwen3_5_text", "qwen3_5_moe_text"


def covers(config: Any) -> bool:
    return config.model_type in (_DENSE, _SPARSE) and config.hidden_act == "silu"


def cache_shape(config: Any, dtype: torch.dtype) -> CacheShape:
    if unknown := set(config.layer_types) - {"linear_attention", "full_attention"}:
        raise SetupError(f"cannot run model type {config.model_type!r}: it has {min(unknown)} layers")
    if "full_attention" not in config.layer_types:
        raise SetupError(f"cannot run model type {config.model_type!r} without a full_attention layer")
    if not getattr(config, "attn_output_gate", True):
        raise SetupError(f"cannot run model type {config.model_type!r} with attn_output_gate false")
    layers = tuple(index for index, kind in enumerate(config.layer_types) if kind == "linear_attention")
    recurrent = RecurrentShape(layers, delta_sizes(config)) if layers else None
    return llama.cache_shape(config, dtype)._replace(layers=config.num_hidden_layers - len(layers), recurrent=recurrent)


def plain_config(config: Any, _kind: str) -> Any:
    plain = copy.copy(config)
    plain.rotary_size = _rotary_size(config)
    return plain


def load_stack(loader: WeightLoader) -> Stack:
    return llama.load_stack(replace(loader, gain_offset=1), _load_layer, cache_shape)


def load_mtp_layer(loader: WeightLoader, prefix: str) -> Layer:
    return _with_mlp(
        loader, prefix, GatedAttention(loader, f"{prefix}self_attn.", rotary_size=_rotary_size(loader.config))
    )


def _load_layer(loader: WeightLoader, index: int, prefix: str) -> Layer:
    if loader.config.layer_types[index] == "full_attention":
        return load_mtp_layer(loader, prefix)
    return _with_mlp(loader, prefix, GatedDeltaNet(loader, f"{prefix}linear_attn."))


def _rotary_size(config: Any) -> int:
    return int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1))


def _with_mlp(loader: WeightLoader, prefix: str, mixer: Mixer) -> Layer:
    config, mlp_prefix = loader.config, f"{prefix}mlp."
    if config.model_type == _DENSE:
        mlp: Mlp = SwiGlu(loader, mlp_prefix)
    else:
        sizes = config.num_experts, config.moe_intermediate_size
        mlp = SoftmaxExperts(loader, mlp_prefix, *sizes, True, config.shared_expert_intermediate_size)
    return Layer(mixer, loader.norm(f"{prefix}post_attention_layernorm"), mlp)
