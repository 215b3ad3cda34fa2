"""The first Qwen, which transformers does not ship: Qwen2's layer in other words, up to its trained length."""

from typing import Any

from draftline.models.families.naming import Naming

NAMING = Naming(
    {
        "embed_tokens": "wte",
        "layers": "h",
        "input_layernorm": "ln_1",
        "self_attn.q_proj": "attn.c_attn",
        "self_attn.k_proj": "attn.c_attn",
        "self_attn.v_proj": "attn.c_attn",
        "self_attn.o_proj": "attn.c_proj",
        "post_attention_layernorm": "ln_2",
        "mlp.gate_proj": "mlp.w2",
        "mlp.up_proj": "mlp.w1",
        "mlp.down_proj": "mlp.c_proj",
        "norm": "ln_f",
    }
)
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
_PAST_SEQ_LENGTH = {"use_dynamic_ntk": "dynamic NTK", "use_logn_attn": "logn attention"}
"""Neither is built. Both are on by default, and change nothing in the first `seq_length` tokens."""


def as_qwen2(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of the Qwen2 config that computes the same."""
    if missing := [key for key in (*_SIZES, "intermediate_size", "kv_channels", "seq_length") if key not in config]:
        raise ValueError(f"config.json lacks {', '.join(missing)}")
    if config.get("rotary_pct", 1) != 1:
        raise ValueError(f"RoPE on part of a head is not built, and rotary_pct is {config['rotary_pct']}")
    unbuilt = " and ".join(name for key, name in _PAST_SEQ_LENGTH.items() if config.get(key, True))
    return {key: config[key] for key in _SIZES} | {
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": config["kv_channels"],
        "intermediate_size": config["intermediate_size"] // 2,  # It counts gate and up.
        "rms_norm_eps": config.get("layer_norm_epsilon", 1e-6),
        "rope_theta": config.get("rotary_emb_base", 10000),
        "max_position_embeddings": config["seq_length"] if unbuilt else config.get("max_position_embeddings", 8192),
        "unbuilt_past_context": unbuilt,
    }
