"""Tiny mixtures of experts, with their experts and configs as each publisher writes them."""

import json

from safetensors.torch import save_file

from tests.support.tiny_models import save_blurred_copy, save_tiny_model

# H, I and 2I all differ, and the count is no power of two.
QWEN = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
GRANITE = {
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "intermediate_size": 24,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.22,
    "logits_scaling": 2.0,
    "rms_norm_eps": 0.1,
}


def as_in_memory(name, tensor):
    return {name: tensor}


def by_expert(name, tensor):
    prefix, _, stack = name.rpartition("experts.")
    if stack == "gate_up_proj":
        halves = {"gate": tensor[:, : tensor.shape[1] // 2], "up": tensor[:, tensor.shape[1] // 2 :]}
    elif stack == "down_proj":
        halves = {"down": tensor}
    else:
        return {name: tensor}
    return {f"{prefix}experts.{n}.{part}_proj.weight": own for part in halves for n, own in enumerate(halves[part])}


def transposed(name, tensor):
    return {name: tensor.mT if ".experts." in name else tensor}


def as_granite(name, tensor):
    words = {"experts.gate_up_proj": "input_linear.weight", "experts.down_proj": "output_linear.weight"}
    for ours, theirs in (words | {"router.weight": "router.layer.weight"}).items():
        name = name.replace(ours, theirs)
    return {name: tensor}


def publish(model, folder, layout):
    """Rewrites what `save_pretrained` left, in the words of its time."""
    stored = [*model.named_parameters(), *((n, part) for n, part in model.named_buffers() if n.endswith("_bias"))]
    tensors = {new: part for item in stored for new, part in layout(*item).items()}
    save_file({name: part.contiguous().clone() for name, part in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    if "qwen" in text["model_type"] and "num_local_experts" in text:
        text["num_experts"] = text.pop("num_local_experts")
    if not text["model_type"].startswith("qwen3_5"):
        rope = text.pop("rope_parameters")
        text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope if len(rope) > 1 else None}
    (folder / "config.json").write_text(json.dumps(config))


def write_mixture(folder, model_type, layout, draft_folder=None, **config):
    """Returns the oracle."""
    model = save_tiny_model(folder, model_type, **(GRANITE if model_type == "granitemoe" else QWEN) | config)
    publish(model, folder, layout)
    if draft_folder:
        publish(save_blurred_copy(model, draft_folder), draft_folder, layout)
    return model
