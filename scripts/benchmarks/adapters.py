"""Random LoRA adapters for a Llama shape, in peft's layout."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

NAMES = [f"adapter-{number}" for number in range(8)]
RANK = 16


def write_adapters(folder: Path, shape: dict[str, Any]) -> Path:
    for seed, name in enumerate(NAMES):
        write_adapter(folder / name, shape, seed)
    return folder


def write_adapter(
    folder: Path, shape: dict[str, Any], seed: int, rank: int = RANK, only: tuple[str, ...] | None = None
) -> None:
    """For all seven projections of each layer, or `only` for some."""
    hidden, inner, heads = shape["hidden_size"], shape["intermediate_size"], shape["num_attention_heads"]
    head_size = shape.get("head_dim") or hidden // heads
    queries, keys = heads * head_size, shape["num_key_value_heads"] * head_size
    sizes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    sizes = {module: size for module, size in sizes.items() if module.endswith(only or "")}
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        f"base_model.model.model.layers.{layer}.{module}.lora_{letter}.weight": (
            0.02 * torch.randn(size, generator=generator)
        ).bfloat16()
        for layer in range(shape["num_hidden_layers"])
        for module, (outputs, inputs) in sizes.items()
        for letter, size in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [module.rpartition(".")[2] for module in sizes]
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
