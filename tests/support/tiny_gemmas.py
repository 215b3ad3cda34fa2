"""Tiny Gemmas and an assistant, with the tensor names and the config's words of the published ones."""

import copy
import json

import torch
import transformers as tf
from safetensors.torch import save_file

from tests.support.tiny_tokenizers import byte_level_tokenizer, parts_template

WINDOW = 24
S, F = "sliding_attention", "full_attention"
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
}
_SIZES |= {"num_hidden_layers": 4, "max_position_embeddings": 4096, "sliding_window": WINDOW}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
GEMMA_3 = _SIZES | {
    "model_type": "gemma3_text",
    "query_pre_attn_scalar": 7,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    "sliding_window_pattern": 3,
}
GEMMA_4 = _SIZES | {
    "model_type": "gemma4_text",
    "attention_k_eq_v": True,
    "final_logit_softcapping": 5.0,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "layer_types": [S, F, S, F],
    "num_global_key_value_heads": 1,
    "rope_parameters": {
        F: {"partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"},
        S: {"rope_theta": 10000.0, "rope_type": "default"},
    },
    "use_bidirectional_attention": "vision",
}
EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
GEMMAS = {"gemma3": GEMMA_3, "gemma4": GEMMA_4, "gemma4_moe": GEMMA_4 | EXPERTS}
_GEMMA_3_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_GEMMA_4_TOKENS = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "video_token": "<|video|>",
}
_GEMMA_4_TOKENS |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
_GEMMA_3_NAMES = {
    "model.language_model.": "language_model.model.",
    "model.vision_tower.vision_model.": "vision_tower.vision_model.",
    "model.vision_tower.": "vision_tower.vision_model.",
    "model.multi_modal_projector.": "multi_modal_projector.",
}


def write_gemma(folder, name, noise=0.0, **text):
    """Returns the model, its tokenizer and its image processor. With `noise` it is a draft model."""
    is_third = name == "gemma3"
    named, marker = (_GEMMA_3_TOKENS, "<start_of_image>") if is_third else (_GEMMA_4_TOKENS, "<|image|>")
    tokenizer = byte_level_tokenizer(
        named.values(), parts_template(marker), extra_special_tokens=named, pad_token="<|endoftext|>"
    )
    config = {"text_config": GEMMAS[name] | {"vocab_size": len(tokenizer)} | text}
    for key, token in named.items():
        config[f"{key}_{'index' if is_third else 'id'}"] = tokenizer.convert_tokens_to_ids(token)
    if is_third:
        tower = {"model_type": "siglip_vision_model", "image_size": 48, "patch_size": 4, "vision_use_head": False}
        config |= {"model_type": "gemma3", "mm_tokens_per_image": 36, "vision_config": _TOWER | tower}
        model_class, images = (
            tf.Gemma3ForConditionalGeneration,
            tf.Gemma3ImageProcessorPil(size={"height": 48, "width": 48}),
        )
    else:
        tower = {
            "num_key_value_heads": 2,
            "head_dim": 16,
            "patch_size": 4,
            "position_embedding_size": 400,
            "standardize": True,
        }
        config |= {"model_type": "gemma4", "audio_config": None, "vision_config": _TOWER | tower}
        model_class, images = (
            tf.Gemma4ForConditionalGeneration,
            tf.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70),
        )
    model = _write(folder, model_class, config, _GEMMA_3_NAMES if is_third else {}, noise)
    images.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer, images


def write_assistant(folder, target, **text):
    own = {"hidden_size": 32, "intermediate_size": 40, "layer_types": [S, S, S, F], "num_kv_shared_layers": 4}
    own |= {"final_logit_softcapping": None, "use_bidirectional_attention": None, "vocab_size_per_layer_input": 0}
    config = {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": target.config.text_config.hidden_size,
        "text_config": GEMMA_4 | own | {"vocab_size": target.config.text_config.vocab_size} | text,
        "tie_word_embeddings": True,
        "use_ordered_embeddings": False,
    }
    return _write(folder, tf.Gemma4AssistantForCausalLM, config, {}, final_gain=40)


def _write(folder, model_class, config, renames, noise=0.0, final_gain=4):
    generator, blur = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    model = model_class(tf.AutoConfig.for_model(**copy.deepcopy(config))).eval().requires_grad_(False)
    model.generation_config = tf.GenerationConfig(pad_token_id=0)
    tensors = {}
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight":
            continue
        if tensor.ndim > 1:
            tensor.normal_(0, tensor.shape[-1] ** -0.5, generator=generator)
        else:
            is_zero = name.endswith("bias") or (renames and "tower" not in name)
            tensor.normal_(0 if is_zero else 1, 0.15, generator=generator)
        if name.endswith("q_norm.weight") and not renames:  # Gemma 4 does not scale its scores.
            tensor *= 1.5 * len(tensor) ** -0.5
        if name.endswith(("embed_tokens.weight", "model.norm.weight")):  # Or each token would predict itself.
            tensor *= 0.25 if tensor.ndim > 1 else final_gain
        tensor *= 1 + noise * torch.randn(tensor.shape, generator=blur)
        stored = next((name.replace(ours, theirs) for ours, theirs in renames.items() if name.startswith(ours)), name)
        tensors[stored] = tensor.contiguous()
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return model
