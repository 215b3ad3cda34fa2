"""Tiny GLM-4.7-Flash and DeepSeek-V3 checkpoints with their MTP layer, which transformers does not save."""

import copy

import torch
from torch import nn

from tests.support.expert_layouts import by_expert, publish
from tests.support.own_mtp import OwnMtp, add_to_checkpoint, causal_mask
from tests.support.tiny_models import save_blurred_copy, save_tiny_model

GLM = {
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 0.01,
    "initializer_range": 0.15,
}
YARN = {"factor": 40.0, "original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0}
DEEPSEEK = GLM | {
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 640,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 10000.0, **YARN},
}


def write_latent(folder, model_type, draft_folder=None, **config):
    """Returns the oracle."""
    model = save_tiny_model(folder, model_type, **(GLM if model_type == "glm4_moe_lite" else DEEPSEEK) | config)
    model.model.layers[-1].mlp.gate.e_score_correction_bias.normal_(0, 0.2)
    publish(model, folder, by_expert)
    if draft_folder:
        publish(save_blurred_copy(model, draft_folder), draft_folder, by_expert)
    return model


class LatentMtp(OwnMtp):
    def __init__(self, target):
        super().__init__(target)
        inner = target.model
        self.layer, self.eh_proj = copy.deepcopy(inner.layers[-1]), nn.Linear(128, 64, bias=False)
        self.enorm, self.hnorm = copy.deepcopy(inner.norm), copy.deepcopy(inner.norm)
        self.shared_head = nn.ModuleDict({"norm": copy.deepcopy(inner.norm)})
        torch.manual_seed(2)
        for parameter in self.requires_grad_(False).parameters():
            parameter.normal_(parameter.ndim == 1, 0.15)

    def save(self, target_folder, _folder=None):
        target = self._target[0]
        own = {
            new: part
            for name, tensor in self.state_dict().items()
            for new, part in by_expert(name.removeprefix("layer."), tensor).items()
        }
        own |= {
            "embed_tokens.weight": target.model.embed_tokens.weight,
            "shared_head.head.weight": target.lm_head.weight,
        }
        prefix = f"model.layers.{len(target.model.layers)}."
        add_to_checkpoint(target_folder, {prefix + name: part for name, part in own.items()})
        return "auto"

    def step(self, _module, embedded, hidden):
        target, count = self._target[0], len(embedded)
        rows = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=1))[None]
        turns = target.model.rotary_emb(rows, torch.arange(1, count + 1)[None])
        last = self.shared_head.norm(self.layer(rows, position_embeddings=turns, attention_mask=causal_mask(count)))[
            0, -1
        ]
        return last, target.lm_head(last)
