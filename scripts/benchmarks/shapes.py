"""The two model shapes that speed is stated for."""

from typing import Any

SMALL, LARGE = "SmolVLM-500M", "Llama-3-8B shape"

LLAMA_8B: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
SMOLVLM_500M: dict[str, Any] = LLAMA_8B | {
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "vocab_size": 49280,
    "rope_theta": 100000.0,
}


def bytes_per_token(shape: dict[str, Any]) -> int:
    """The 16-bit weights that one decoding step must read."""
    return 2 * (_layer_weights(shape) + shape["hidden_size"] * shape["vocab_size"])


def prefill_operations(shape: dict[str, Any], length: int) -> int:
    """Of the matrix products, and of attention to half the prompt on average."""
    return 2 * length * (_layer_weights(shape) + shape["num_hidden_layers"] * shape["hidden_size"] * length)


def _layer_weights(shape: dict[str, Any]) -> int:
    hidden = shape["hidden_size"]
    kv = hidden // shape["num_attention_heads"] * shape["num_key_value_heads"]
    return shape["num_hidden_layers"] * hidden * (2 * hidden + 2 * kv + 3 * shape["intermediate_size"])
