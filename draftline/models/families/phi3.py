"""Phi-3: Llama's layer, with its projections stored in two stacks."""

from typing import Any

from draftline.models.families.naming import Naming

NAMING = Naming(
    {"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj"}
    | {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}
)


def covers(config: Any) -> bool:
    """Not Phi-4-mini, whose RoPE turns only part of a head."""
    if config.model_type != "phi3":
        return False
    return config.hidden_act == "silu" and config.rope_parameters.get("partial_rotary_factor", 1) == 1


def in_current_words(config: dict[str, Any]) -> dict[str, Any]:
    """InternVL2-4B calls LongRoPE `su`, which transformers 5.17 fails to read."""
    scaling = config.get("rope_scaling") or {}
    return config | {"rope_scaling": scaling | {"type": "longrope"}} if scaling.get("type") == "su" else config
