"""Tiny random text checkpoints, saved by transformers."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tiny_tokenizers import byte_level_tokenizer

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    # Wide enough that every token of the context moves the logits, and that near-ties are rare.
    "initializer_range": 0.25,
    "tie_word_embeddings": False,
}


def save_tiny_model(folder, model_type="llama", seed=0, tokenizer=None, max_shard_size="1GB", **config):
    """Returns the model, to serve as the oracle. Its vocabulary is the tokenizer's unless `config` pads it."""
    tokenizer = tokenizer or byte_level_tokenizer()
    ids = {
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "bos_token_id": None,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | ids | config))
    model.eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:  # Gains of one and biases of zero would hide their own misuse.
            parameter.normal_(1 if "norm" in name and "bias" not in name else 0, 0.2)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    tokenizer.save_pretrained(folder)
    return model


def save_blurred_copy(model, folder, noise=0.01, vocab_size=None, tokenizer=None):
    """A draft model that is often, but not always, right about `model`."""
    torch.manual_seed(1)
    copy = AutoModelForCausalLM.from_config(type(model.config).from_dict(model.config.to_dict()))
    copy.load_state_dict({name: value + noise * torch.randn_like(value) for name, value in model.state_dict().items()})
    if vocab_size:
        copy.resize_token_embeddings(vocab_size, mean_resizing=False)
    copy.save_pretrained(folder)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return copy.eval().requires_grad_(False)


def rewrite(folder, change, **config):
    """`change` edits the dict of stored tensors."""
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def oracle_ids(model, ids=None, count=16, embeds=None, **options):
    """transformers' greedy continuation, with no end token unless `options` gives one."""
    inputs = {} if ids is None else {"input_ids": torch.tensor([list(ids)])}
    if embeds is not None:
        inputs["inputs_embeds"] = embeds[None]
    mask = torch.ones(1, len(embeds if ids is None else ids), dtype=torch.int64)
    options = {"eos_token_id": None, "pad_token_id": 0} | options
    output = model.generate(**inputs, attention_mask=mask, max_new_tokens=count, do_sample=False, **options)
    return output[0, 0 if ids is None else len(ids) :].tolist()


def longrope(head_size, trained_length, name="longrope"):
    """As transformers 5 takes it, and as the published configs spell it."""
    factors = {
        "short_factor": torch.linspace(1.05, 3, head_size // 2).tolist(),
        "long_factor": torch.linspace(1.03, 65, head_size // 2).tolist(),
    }
    lengths = {"original_max_position_embeddings": trained_length, "max_position_embeddings": 32 * trained_length}
    return (
        lengths | {"rope_parameters": {"rope_type": "longrope", "rope_theta": 10000.0, **factors}},
        lengths | {"rope_theta": 10000.0, "rope_scaling": {"type": name, **factors}, "sliding_window": 262144},
    )
