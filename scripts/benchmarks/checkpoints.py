"""Folders that describe a model, or a head, for `engine.random_weights` to fill."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig

from draftline.models.heads.spec import HeadConfig, HeadTarget


def write_shape(folder: Path, shape: dict[str, Any], tokenizer_folder: Path) -> Path:
    LlamaConfig(**shape, architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_folder / name, folder / name)
    return folder


def write_head_shape(folder: Path, shape: dict[str, Any], draft_vocab: int) -> Path:
    """One MTP module as large as a layer of the target."""
    sizes = {name: shape[name] for name in ("hidden_size", "vocab_size", "num_hidden_layers")}
    config = HeadConfig(
        target=HeadTarget(name="random weights", fingerprint="", **sizes),
        num_modules=1,
        intermediate_size=shape["intermediate_size"],
        feature_layers=[shape["num_hidden_layers"]],
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(config.model_dump_json())
    save_file({"token_ids": torch.arange(draft_vocab)}, folder / "model.safetensors")
    return folder
