"""The maths of a student's layer. Rows may have any leading dimensions."""

from typing import Any

import torch
from torch.nn import functional

from draftline.models.mixers.attention import head_size_of


def turns_of(rope_rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rows of a RoPE table, in the form that a layer takes."""
    cosines, sines = rope_rows.to(dtype).unflatten(1, (-1, 2)).unbind(2)
    return torch.cat([cosines, cosines, -sines, sines], dim=1)[:, None]


class StudentLayer:
    """The weights under a prefix."""

    def __init__(self, weights: dict[str, torch.Tensor], prefix: str, config: Any) -> None:
        self._weights, self._prefix = weights, prefix
        self._eps, self._head_size = config.rms_norm_eps, head_size_of(config)

    def normed(self, stream: torch.Tensor) -> torch.Tensor:
        return self.norm("input_layernorm", stream)

    def queries(self, normed: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
        heads = self.linear("self_attn.q_proj", normed).unflatten(-1, (-1, self._head_size))
        return self._turn("self_attn.q_norm", heads, turns)

    def keys_and_values(self, normed: torch.Tensor, turns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self.linear("keys_values", normed).unflatten(-1, (2, -1, self._head_size)).unbind(-3)
        return self._turn("self_attn.k_norm", keys, turns), values.contiguous()

    def finish(self, stream: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        stream = stream + self.linear("self_attn.o_proj", attended.flatten(-2))
        normed = self.norm("post_attention_layernorm", stream)
        # Two products, since elementwise kernels are much slower on the strided halves of one.
        gate, up = (functional.linear(normed, half) for half in self._weights[f"{self._prefix}gate_up"].chunk(2))
        return stream + self.linear("mlp.down_proj", functional.silu(gate) * up)

    def norm(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(rows, rows.shape[-1:], self._weights[self._prefix + name], self._eps)

    def linear(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        return functional.linear(rows, self._weights[self._prefix + name])

    def _turn(self, norm: str, heads: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
        if self._prefix + norm in self._weights:
            heads = self.norm(norm, heads)
        cosines, signed_sines = turns.chunk(2, dim=-1)
        return torch.addcmul(heads * cosines, heads.roll(self._head_size // 2, dims=-1), signed_sines)
