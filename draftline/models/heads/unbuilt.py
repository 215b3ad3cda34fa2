"""What a published drafter's config may ask for that Draftline does not compute."""

from typing import Any

from draftline.errors import SetupError
from draftline.models.checkpoint import Checkpoint

_OFF = (None, False)
_QWEN_VL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
_SPECULATORS_TYPES = (None, "eagle3", "dflash", "dspark", "dflash2")
_BUILT_VALUES: dict[str, tuple[Any, ...]] = {
    "model_type": (None, "llama", "mistral", "qwen2", "qwen3", *_QWEN_VL, *(f"{name}_text" for name in _QWEN_VL)),
    **dict.fromkeys(("hidden_act", "hidden_activation"), ("silu",)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), _OFF),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "attention_chunk_size"), _OFF),
    **dict.fromkeys(("attention_k_eq_v", "attention_sink_bias", "attn_output_gate", "use_qk_norm", "use_swa"), _OFF),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "no_rope_layers", "rope_interleave", "rope_local_base_freq"), _OFF),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "enable_moe_block"), _OFF),
    **dict.fromkeys(("embedding_multiplier", "input_embedding_scale", "residual_multiplier"), (None, 1)),
    **dict.fromkeys(("logit_scale", "logits_scaling", "output_multiplier", "attention_value_scale"), (None, 1)),
    **dict.fromkeys(("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"), (True,)),
    **dict.fromkeys(("use_mtp_layernorm", "eh_proj_before_attn", "parallel_drafting"), _OFF),
    "parallel_draft_step": (None, 1),
    "is_causal": (None, True),
    "quantization_config": (None,),
}
"""Keys that change a layer's forward pass, each with the values that leave it as Llama's."""
CHECKED_KEYS = _BUILT_VALUES.keys()


def refuse_unbuilt_keys(name: str, values: dict[str, Any]) -> None:
    for key, built in _BUILT_VALUES.items():
        if key in values and values[key] not in built:
            raise unbuilt(name, key, values[key])


def unbuilt(name: str, key: str, value: Any) -> SetupError:
    return SetupError(f"head {name}: config.json sets {key} to {value!r}, which Draftline does not compute")


def refuse_unbuilt_design(checkpoint: Checkpoint) -> None:
    if design := _design_in(checkpoint.config):
        raise SetupError(
            f"{checkpoint.name} is {design}, which Draftline does not run; "
            "use an EAGLE, MTP or block head, or train one with `draftline train-head`"
        )


def _design_in(config: dict[str, Any]) -> str | None:
    if config.get("model_type") == "gemma4_unified_assistant":
        return "the assistant of a unified Gemma 4"
    if config.get("use_ordered_embeddings"):
        return "a Gemma 4 assistant with use_ordered_embeddings"
    algorithm = config.get("speculators_model_type")
    return None if algorithm in _SPECULATORS_TYPES else f"a speculators drafter of type {algorithm!r}"
