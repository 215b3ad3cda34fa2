"""Rewrites tiny checkpoints in the layouts that the authors of LLaVA, InternVL2 and Qwen-VL publish."""

import re
from functools import cache

import torch
from safetensors.torch import save_file

from tests.support.tiny_tokenizers import CHATML, sentencepiece_tokenizer
from tests.support.tiny_vision import PINPOINTS, new_folder, tiny, write_json


@cache
def tower_folder():
    """The tiny LLaVA's CLIP tower, saved by itself."""
    folder = new_folder("tower")
    tiny("llava").model.model.vision_tower.save_pretrained(folder)
    tiny("llava").processor.image_processor.save_pretrained(folder)
    return folder


def write_original_llava(folder, name="llava", with_tower=False, projector=None, **config):
    """`projector` replaces the MLP's tensors."""
    model = tiny(name).model
    inner = model.model
    mlp = inner.multi_modal_projector
    projector = projector or _prefixed("0.", mlp.linear_1) | _prefixed("2.", mlp.linear_2)
    tensors = _prefixed("model.", inner.language_model) | _prefixed("lm_head.", model.lm_head)
    tensors |= {f"model.mm_projector.{key}": tensor for key, tensor in projector.items()}
    if with_tower:
        tower = {key.removeprefix("vision_model."): value for key, value in inner.vision_tower.state_dict().items()}
        tensors |= {f"model.vision_tower.vision_tower.vision_model.{key}": value for key, value in tower.items()}
    text = model.config.text_config
    settings = {
        "model_type": f"llava_{text.model_type}",
        "architectures": [f"Llava{text.model_type.title()}ForCausalLM"],
        "mm_vision_tower": str(tower_folder()),
        "mm_vision_select_layer": -2,
        "mm_vision_select_feature": "patch",
        "mm_projector_type": "mlp2x_gelu",
    }
    if name == "llava_next":
        tensors["model.image_newline"] = inner.image_newline
        settings |= {
            "image_aspect_ratio": "anyres",
            "mm_patch_merge_type": "spatial_unpad",
            "image_grid_pinpoints": [[width, height] for height, width in PINPOINTS],
        }
    _save(folder, tensors, text.to_dict() | settings | config)
    sentencepiece_tokenizer(chat_template=None).save_pretrained(folder)
    return folder


def write_original_internvl(folder, name, **config):
    """`internvl_llama` becomes InternLM2; the others keep their language model."""
    model = tiny(name).model
    inner, vision = model.model, model.config.vision_config
    mlp = inner.multi_modal_projector
    tensors = _intern_vit(inner.vision_tower) | _prefixed("mlp1.0.", mlp.layer_norm)
    tensors |= _prefixed("mlp1.1.", mlp.linear_1) | _prefixed("mlp1.3.", mlp.linear_2)
    text = model.config.text_config.to_dict()
    if name == "internvl_llama":
        tensors |= as_internlm2(inner.language_model) | _prefixed("language_model.output.", model.lm_head)
        text |= {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"], "bias": False}
    else:
        tensors |= _prefixed("language_model.model.", inner.language_model)
        tensors |= _prefixed("language_model.lm_head.", model.lm_head)
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "norm_type")
    tower = {size: getattr(vision, size) for size in sizes} | {"model_type": "intern_vit_6b"}
    tower |= {"image_size": 32, "patch_size": 8}
    tower |= {"qkv_bias": vision.attention_bias, "qk_normalization": vision.use_qk_norm}
    settings = {
        "model_type": "internvl_chat",
        "auto_map": {"AutoConfig": "configuration_internvl_chat.InternVLChatConfig"},
        "llm_config": text,
        "vision_config": tower,
        "ps_version": "v2",
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "max_dynamic_patch": 6,
    }
    _save(folder, tensors, settings | config)
    tiny(name).processor.tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(CHATML)
    return folder


def write_published_qwen_vl(folder, name):
    """As Qwen2-VL-2B and Qwen2.5-VL-3B: one flat config in transformers 4's words, and no output head."""
    model, processor = tiny(name).model, tiny(name).processor
    text, tower = model.config.text_config, model.config.vision_config.to_dict()
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    config = {key: getattr(text, key) for key in (*sizes, "vocab_size", "rms_norm_eps", "max_position_embeddings")}
    config |= {key: value for key, value in model.config.to_dict().items() if re.match(r"(vi|image).*_token_id", key)}
    tower["in_chans"] = tower.pop("in_channels")
    config |= {
        "model_type": name,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "rope_theta": text.rope_parameters["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": text.rope_parameters["mrope_section"]},
        "sliding_window": 32,
        "use_sliding_window": False,
        "tie_word_embeddings": True,
        "vision_config": {key: value for key, value in tower.items() if key not in ("model_type", "rope_parameters")},
    }
    _save(folder, _prefixed("model.", model.model.language_model) | _prefixed("visual.", model.model.visual), config)
    processor.tokenizer.save_pretrained(folder)
    pixels = {"min_pixels": 16 * 16, "max_pixels": 64 * 64, "patch_size": 4, "merge_size": 2}
    write_json(folder / "preprocessor_config.json", pixels | {"image_processor_type": "Qwen2VLImageProcessor"})
    return folder


def _intern_vit(tower):
    embeddings = tower.embeddings
    tensors = _prefixed("embeddings.patch_embedding.", embeddings.patch_embeddings.projection)
    tensors["embeddings.class_embedding"] = embeddings.cls_token
    tensors["embeddings.position_embedding"] = embeddings.position_embeddings
    for index, layer in enumerate(tower.encoder.layer):
        attention = layer.attention
        own = {"ls1": layer.lambda_1, "ls2": layer.lambda_2} | _prefixed("mlp.", layer.mlp)
        own |= _prefixed("norm1.", layer.layernorm_before) | _prefixed("norm2.", layer.layernorm_after)
        own |= _prefixed("attn.q_norm.", attention.q_norm) | _prefixed("attn.k_norm.", attention.k_norm)
        own |= _prefixed("attn.proj.", attention.projection_layer)
        for kind in attention.q_proj.state_dict():
            thirds = (attention.q_proj, attention.k_proj, attention.v_proj)
            own[f"attn.qkv.{kind}"] = torch.cat([getattr(third, kind) for third in thirds])
        tensors |= {f"encoder.layers.{index}.{key}": tensor for key, tensor in own.items()}
    return {f"vision_model.{key}": tensor for key, tensor in tensors.items()}


def as_internlm2(decoder):
    names = {
        "embed_tokens": "tok_embeddings",
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
    }
    tensors = {
        re.sub("|".join(names), lambda match: names[match[0]], key): tensor
        for key, tensor in decoder.state_dict().items()
        if not re.search(r"[qkv]_proj", key)
    }
    groups = decoder.config.num_key_value_heads
    for index, layer in enumerate(decoder.layers):
        parts = (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj)
        for kind in parts[0].state_dict():
            grouped = torch.cat([getattr(part, kind).unflatten(0, (groups, -1)) for part in parts], dim=1)
            tensors[f"layers.{index}.attention.wqkv.{kind}"] = grouped.flatten(0, 1)
    return {f"language_model.model.{key}": tensor for key, tensor in tensors.items()}


def _prefixed(prefix, module):
    return module.state_dict(prefix=prefix)


def _save(folder, tensors, config):
    save_file({key: tensor.detach().clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    write_json(folder / "config.json", config)
