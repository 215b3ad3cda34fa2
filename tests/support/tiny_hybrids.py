"""Tiny Qwen3.5 checkpoints with their MTP layer, which transformers neither builds nor saves."""

import copy

import torch
from torch import nn

from tests.support.expert_layouts import as_in_memory, publish
from tests.support.own_mtp import OwnMtp, add_to_checkpoint, causal_mask
from tests.support.tiny_models import save_tiny_model

LAYERS = ["linear_attention", "linear_attention", "full_attention", "linear_attention"]
# Keys and values differ in size and in their count of heads.
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "layer_types": LAYERS,
    "num_hidden_layers": len(LAYERS),
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
}
ROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.5}


def write_hybrid(folder, has_experts=False, **config):
    """A text-only release. Returns the oracle."""
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, **ROPE}}
    usual = (
        DELTA_NET
        | rope
        | {"initializer_range": 0.15, "max_position_embeddings": 2048}
        | (EXPERTS if has_experts else {})
    )
    model = save_tiny_model(folder, "qwen3_5_moe_text" if has_experts else "qwen3_5_text", **usual | config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # From heads that forget in a few tokens to those that hardly do.
            parameter.copy_(torch.linspace(-7, 0, len(parameter)))
        elif "norm" in name and "linear_attn" not in name:
            parameter -= 1
    publish(model, folder, as_in_memory)
    return model


class HybridMtp(OwnMtp):
    def __init__(self, target, layout=as_in_memory):
        super().__init__(target)
        self._layout, inner = layout, target.model
        self.layers = nn.ModuleList([copy.deepcopy(inner.layers[LAYERS.index("full_attention")])])
        self.norm, self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (copy.deepcopy(inner.norm) for _ in range(3))
        self.fc = nn.Linear(2 * target.config.hidden_size, target.config.hidden_size, bias=False)
        torch.manual_seed(2)
        for parameter in self.requires_grad_(False).parameters():
            parameter.normal_(0, 0.15)

    def save(self, target_folder, _folder=None):
        own = {
            new: part for item in self.state_dict(prefix="mtp.").items() for new, part in self._layout(*item).items()
        }
        add_to_checkpoint(target_folder, own)
        return "auto"

    def step(self, _module, embedded, hidden):
        target, count = self._target[0], len(embedded)
        rows = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], dim=1))[None]
        turns = target.model.rotary_emb(rows, torch.arange(1, count + 1).expand(3, 1, -1))
        last = self.norm(self.layers[0](rows, position_embeddings=turns, attention_mask=causal_mask(count)))[0, -1]
        return last, target.lm_head(last)
