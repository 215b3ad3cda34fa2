"""InternLM2: Llama's layer, with queries, keys and values stored by KV head."""

from typing import Any

import torch

from draftline.errors import SetupError
from draftline.models.families.naming import Naming


def _cut(name: str, tensor: torch.Tensor, config: Any) -> torch.Tensor:
    """The tensor holds, for each KV head, its query heads, then its key, then its value."""
    outputs = (config.num_attention_heads + 2 * config.num_key_value_heads) * config.head_dim
    if len(tensor) != outputs:
        raise SetupError(f"{NAMING.stored_name(name)} has {len(tensor)} outputs, but config.json describes {outputs}")
    heads = tensor.unflatten(0, (config.num_key_value_heads, -1, config.head_dim))
    return heads.tensor_split([-2, -1], dim=1)["qkv".index(name.split(".")[-2][0])].flatten(0, 2)


NAMING = Naming(
    {
        "embed_tokens": "tok_embeddings",
        "input_layernorm": "attention_norm",
        "self_attn.q_proj": "attention.wqkv",
        "self_attn.k_proj": "attention.wqkv",
        "self_attn.v_proj": "attention.wqkv",
        "self_attn.o_proj": "attention.wo",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
    },
    _cut,
)
