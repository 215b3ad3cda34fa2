"""Tiny Qwen, Phi-3 and InternLM2 checkpoints in the published ones' files and words. Each returns its oracle."""

import base64
import shutil

import torch
from safetensors.torch import save_file
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.tiny_models import longrope, rewrite, save_blurred_copy, save_tiny_model
from tests.support.tiny_tokenizers import byte_level_tokenizer
from tests.support.tiny_vision import write_json
from tests.vision.original_layouts import as_internlm2

TRAINED_LENGTH = 64
QWEN_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{number}|>" for number in range(205))]


def qwen_ranks():
    bytes_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocab = byte_level_tokenizer().get_vocab()
    tokens = [token for token in sorted(vocab, key=vocab.get) if token not in QWEN_CONTROLS]
    return {bytes(map(bytes_of.get, token)): rank for rank, token in enumerate(tokens)}


def write_qwen(folder, draft_folder=None, **config):
    sizes = {"num_key_value_heads": 4, "vocab_size": len(qwen_ranks()) + len(QWEN_CONTROLS), "rms_norm_eps": 1e-2}
    model = save_tiny_model(folder, "qwen2", rope_parameters={"rope_type": "default", "rope_theta": 500.0}, **sizes)
    _rewrite_as_qwen(model, folder, config)
    if draft_folder:
        _rewrite_as_qwen(save_blurred_copy(model, draft_folder), draft_folder, config)
    return model


def _rewrite_as_qwen(model, folder, changes):
    shutil.rmtree(folder)
    folder.mkdir()
    inner = model.model
    tensors = {"wte.weight": inner.embed_tokens.weight, "ln_f.weight": inner.norm.weight}
    for index, layer in enumerate(inner.layers):
        attention, mlp = layer.self_attn, layer.mlp
        thirds = attention.q_proj, attention.k_proj, attention.v_proj
        own = {
            "ln_1.weight": layer.input_layernorm.weight,
            "attn.c_attn.weight": torch.cat([third.weight for third in thirds]),
            "attn.c_attn.bias": torch.cat([third.bias for third in thirds]),
            "attn.c_proj.weight": attention.o_proj.weight,
            "ln_2.weight": layer.post_attention_layernorm.weight,
            "mlp.w1.weight": mlp.up_proj.weight,
            "mlp.w2.weight": mlp.gate_proj.weight,
            "mlp.c_proj.weight": mlp.down_proj.weight,
        }
        tensors |= {f"h.{index}.{name}": tensor for name, tensor in own.items()}
    tensors = {f"transformer.{name}": tensor for name, tensor in tensors.items()}
    save_file(tensors | {"lm_head.weight": model.lm_head.weight}, folder / "model.safetensors")
    config = {
        "model_type": "qwen",
        "auto_map": {"AutoConfig": "configuration_qwen.QWenConfig"},
        "vocab_size": model.config.vocab_size,
        "hidden_size": 64,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "kv_channels": 16,
        "layer_norm_epsilon": 1e-2,
        "rotary_emb_base": 500,
        "rotary_pct": 1.0,
        "no_bias": True,
        "seq_length": TRAINED_LENGTH,
        "max_position_embeddings": 256,
        "use_dynamic_ntk": True,
        "use_logn_attn": True,
        "tie_word_embeddings": False,
    }
    write_json(folder / "config.json", config | changes)
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in qwen_ranks().items())
    (folder / "qwen.tiktoken").write_text("".join(lines))
    classes = {"AutoTokenizer": ["tokenization_qwen.QWenTokenizer", None]}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "QWenTokenizer", "auto_map": classes})
    write_json(folder / "generation_config.json", {"chat_format": "chatml", "eos_token_id": len(qwen_ranks())})


def write_phi3(folder, draft_folder=None, **config):
    """With Phi-3-mini's head size and Phi-3-medium's grouped heads. transformers writes the published tensors."""
    sizes = {"hidden_size": 384, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2}
    rope, published_rope = longrope(96, TRAINED_LENGTH)
    model = save_tiny_model(folder, "phi3", head_dim=96, initializer_range=0.08, **sizes, **rope)
    own = {"model_type": "phi3", "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}, "num_hidden_layers": 2}
    own |= {"vocab_size": model.config.vocab_size, "eos_token_id": 0, "pad_token_id": 0, "tie_word_embeddings": False}
    write_json(folder / "config.json", own | sizes | published_rope | config)
    if draft_folder:
        save_blurred_copy(model, draft_folder, noise=0.005)
    return model


def write_internlm2(folder, bias=False):
    model = save_tiny_model(folder, attention_bias=bias)
    head = {"language_model.output.weight": model.lm_head.weight}
    save_file(as_internlm2(model.model) | head, folder / "model.safetensors")
    rewrite(folder, lambda _: None, model_type="internlm2", bias=bias)
    return model
