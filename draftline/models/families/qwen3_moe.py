"""Qwen3-MoE and Qwen3-VL-MoE: Qwen3, with experts in place of most MLPs."""

from typing import Any

from draftline.models.families import llama
from draftline.models.layer import Layer, Stack
from draftline.models.mixers.attention import Attention
from draftline.models.mlps.experts import SoftmaxExperts
from draftline.models.weights.loader import WeightLoader


def covers(config: Any) -> bool:
    return config.model_type in ("qwen3_moe", "qwen3_vl_moe_text") and config.hidden_act == "silu"


def load_stack(loader: WeightLoader) -> Stack:
    return llama.load_stack(loader, _load_layer)


def _load_layer(loader: WeightLoader, index: int, prefix: str) -> Layer:
    config = loader.config
    if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
        return llama.load_numbered_layer(loader, index, prefix)
    renormalises = config.model_type == "qwen3_vl_moe_text" or config.norm_topk_prob
    return Layer(
        Attention(loader, f"{prefix}self_attn.", window=llama.window_of(config, index)),
        loader.norm(f"{prefix}post_attention_layernorm"),
        SoftmaxExperts(loader, f"{prefix}mlp.", config.num_experts, config.moe_intermediate_size, renormalises),
    )
