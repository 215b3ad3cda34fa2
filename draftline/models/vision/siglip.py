"""SigLIP's layers on transformers' weights, with the steps between the products fused."""

from typing import Any

import torch
from torch.nn import functional

from draftline.kernels import kernels_for


class SiglipLayers:
    """Takes over the `encoder` and `post_layernorm` of a loaded tower."""

    def __init__(self, tower: Any) -> None:
        self._layers = list(tower.encoder.layers)
        self._norms = [*(layer.layer_norm1 for layer in self._layers), tower.post_layernorm]
        self._qkv = [_take_qkv(layer.self_attn) for layer in self._layers]
        self._heads = tower.config.num_attention_heads
        self._has_tanh_gelu = tower.config.hidden_act == "gelu_pytorch_tanh"
        self._kernels = kernels_for(tower.post_layernorm.weight.device)

    def __call__(self, patches: torch.Tensor) -> torch.Tensor:
        """[tiles, tokens, width], which it overwrites, to the same shape."""
        kernels, residual = self._kernels, patches.flatten(0, 1)
        rows = self._norms[0](residual)
        for layer, qkv, next_norm in zip(self._layers, self._qkv, self._norms[1:], strict=True):
            heads = functional.linear(rows, *qkv).view(*patches.shape[:2], 3, self._heads, -1)
            queries, keys, values = heads.permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2)
            rows = kernels.add_layer_norm(residual, layer.self_attn.out_proj(mixed.reshape_as(rows)), layer.layer_norm2)
            update = layer.mlp.fc2(kernels.linear_gelu(rows, layer.mlp.fc1)) if self._has_tanh_gelu else layer.mlp(rows)
            rows = kernels.add_layer_norm(residual, update, next_norm)
        return rows.view(patches.shape)


def _take_qkv(attention: Any) -> tuple[torch.Tensor, torch.Tensor]:
    parts = attention.q_proj, attention.k_proj, attention.v_proj
    del attention.q_proj, attention.k_proj, attention.v_proj
    return torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
