"""Gemma 4 31B and 26B-A4B: Gemma 3's layer, with wider heads in the full layers and perhaps experts beside the MLP."""

from typing import Any

from draftline.models.families import gemma3
from draftline.models.layer import Layer, Stack
from draftline.models.mixers.sandwich_attention import BorrowingAttention, SandwichAttention
from draftline.models.mlps.geglu import GeGlu, GeGluAndExperts
from draftline.models.weights.loader import WeightLoader


def covers(config: Any) -> bool:
    """Not E2B and E4B, whose layers look up embeddings and share caches."""
    if config.model_type != "gemma4_text" or config.hidden_size_per_layer_input or config.num_kv_shared_layers:
        return False
    return config.use_bidirectional_attention != "all" and gemma3.has_built_layers(config)


def span_token(whole_config: Any) -> int | None:
    is_own = whole_config.model_type == "gemma4"
    return whole_config.image_token_id if is_own and whole_config.text_config.use_bidirectional_attention else None


def load_stack(loader: WeightLoader) -> Stack:
    config = loader.config

    def load_layer(own: WeightLoader, prefix: str, window: int | None) -> Layer:
        post_norm, scale = own.norm(f"{prefix}post_attention_layernorm"), _layer_scale(own, prefix)
        options = {
            "sees_ahead": bool(window),
            "norms_values": True,
            "shares_keys": config.attention_k_eq_v and not window,
        }
        attention = SandwichAttention(own, f"{prefix}self_attn.", post_norm, 1.0, window, **options)
        experts = config.num_experts, config.top_k_experts, config.moe_intermediate_size
        mlp = GeGluAndExperts(own, prefix, scale, *experts) if config.enable_moe_block else GeGlu(own, prefix, scale)
        return Layer(attention, own.norm(f"{prefix}pre_feedforward_layernorm"), mlp)

    return gemma3.stack_of(loader, load_layer)


def load_assistant_layer(loader: WeightLoader, prefix: str, window: int | None) -> Layer:
    post_norm = loader.norm(f"{prefix}post_attention_layernorm")
    return Layer(
        BorrowingAttention(loader, f"{prefix}self_attn.", post_norm, 1.0, window),
        loader.norm(f"{prefix}pre_feedforward_layernorm"),
        GeGlu(loader, prefix, _layer_scale(loader, prefix)),
    )


def _layer_scale(loader: WeightLoader, prefix: str) -> float:
    return float(loader.vector(loader.read(f"{prefix}layer_scalar", (1,))))
