"""Folders that describe a model, or a head, for `engine.random_weights` to fill."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from draftline.config import Settings
from draftline.models.checkpoint import locate_configs
from draftline.models.heads.spec import HeadConfig, HeadTarget
from draftline.textfiles import read_json

_OUTER_KEYS = ("tie_word_embeddings", "quantization_config")
_MTP_MARKS = ("input_layernorm", "self_attn.q_norm", "self_attn.k_norm")


def write_shape(folder: Path, shape: dict[str, Any], tokenizer_folder: Path) -> Path:
    LlamaConfig(**shape, architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(folder)
    return _with_tokenizer(folder, tokenizer_folder)


def write_language_model(folder: Path, config_file: Path, tokenizer_folder: Path) -> Path:
    """Of a published config. Its vision tower is left out, since that would need the processor's files too."""
    config = read_json(config_file)
    if text := config.get("text_config"):
        config = text | {key: config[key] for key in _OUTER_KEYS if key in config}
        config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[text["model_type"]]]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if config.get("mtp_num_hidden_layers"):  # A checkpoint's MTP layer is found by its tensors' names.
        save_file({f"mtp.layers.0.{name}.weight": torch.zeros(0) for name in _MTP_MARKS}, folder / "model.safetensors")
    return _with_tokenizer(folder, tokenizer_folder)


def write_cut(config_file: Path, layers: int, folder: Path, **changes: Any) -> str:
    """A published config's first layers, with the default model's tokenizer."""
    config = read_json(write_language_model(folder, config_file, locate_configs(Settings().model)) / "config.json")
    config |= {name: config[name][:layers] for name in ("layer_types", "mlp_layer_types") if name in config}
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers} | changes))
    return str(folder)


def _with_tokenizer(folder: Path, tokenizer_folder: Path) -> Path:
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
