"""DeepSeek-V3 and GLM-4.7-Flash: latent attention and, after the first layers, experts behind a sigmoid router."""

from typing import Any

import torch

from draftline.models.cache import CacheShape
from draftline.models.families import llama
from draftline.models.layer import Layer, Stack
from draftline.models.mixers.latent_attention import LatentAttention
from draftline.models.mlps import Mlp
from draftline.models.mlps.experts import SigmoidExperts
from draftline.models.mlps.swiglu import SwiGlu
from draftline.models.weights.loader import WeightLoader


def covers(config: Any) -> bool:
    return config.model_type in ("deepseek_v3", "glm4_moe_lite") and config.hidden_act == "silu"


def cache_shape(config: Any, dtype: torch.dtype) -> CacheShape:
    latent = config.kv_lora_rank
    return CacheShape(config.num_hidden_layers, 1, latent + config.qk_rope_head_dim, dtype, latent_size=latent)


def load_stack(loader: WeightLoader) -> Stack:
    return llama.load_stack(loader, _load_layer, cache_shape)


def load_mtp_layer(loader: WeightLoader, prefix: str) -> Layer:
    return _with_attention(loader, prefix, SigmoidExperts(loader, f"{prefix}mlp."))


def _load_layer(loader: WeightLoader, index: int, prefix: str) -> Layer:
    config = loader.config
    is_glm = config.model_type == "glm4_moe_lite"
    if config.mlp_layer_types[index] == "sparse" if is_glm else index >= config.first_k_dense_replace:
        return load_mtp_layer(loader, prefix)
    return _with_attention(loader, prefix, SwiGlu(loader, f"{prefix}mlp."))


def _with_attention(loader: WeightLoader, prefix: str, mlp: Mlp) -> Layer:
    return Layer(LatentAttention(loader, f"{prefix}self_attn."), loader.norm(f"{prefix}post_attention_layernorm"), mlp)
