"""Where a family's checkpoints keep the tensors that our decoder asks for by Llama's names."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from draftline.models.mixers.attention import head_size_of


def cut_stacked(name: str, tensor: torch.Tensor, config: Any) -> torch.Tensor:
    """From all queries, keys and values in that order, or from the gate and then up."""
    if "self_attn" in name:
        head_size = head_size_of(config)
        queries, keys = config.num_attention_heads * head_size, config.num_key_value_heads * head_size
        return tensor.tensor_split([queries, queries + keys])["qkv".index(name.split(".")[-2][0])]
    return tensor.tensor_split([config.intermediate_size])["up_proj" in name]


class Naming(NamedTuple):
    modules: Mapping[str, str]
    """The family's words for Llama's. Modules that get the same word share one tensor."""
    cut: Callable[[str, torch.Tensor, Any], torch.Tensor] = cut_stacked
    """Takes a module's outputs from a shared tensor. It must leave none over, so that a wrong size shows."""

    def stored_name(self, name: str) -> str:
        for ours, theirs in self.modules.items():
            name = f".{name}.".replace(f".{ours}.", f".{theirs}.")[1:-1]
        return name

    def part(self, name: str, tensor: torch.Tensor, config: Any) -> torch.Tensor:
        words = list(self.modules.values())
        is_shared = any(f".{ours}." in name and words.count(theirs) > 1 for ours, theirs in self.modules.items())
        return self.cut(name, tensor, config) if is_shared else tensor
