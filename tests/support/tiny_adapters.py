"""LoRA adapters, written and applied by peft."""

import copy

import torch
from peft import LoraConfig, PeftModel, get_peft_model


def save_adapter(model, folder, seed=0, **config):
    """Returns the oracle, as peft reads it back. `model` stays as it is."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config)
    trained = get_peft_model(copy.deepcopy(model), config).requires_grad_(False)
    for name, parameter in trained.named_parameters():
        if "lora_B" in name:
            parameter.normal_(0, 0.15)
    trained.save_pretrained(folder, save_embedding_layers=False)
    return PeftModel.from_pretrained(copy.deepcopy(model), folder).requires_grad_(False)
