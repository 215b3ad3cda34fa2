"""Two heads of one shape, and the ways in which an operator puts one in the other's place."""

import shutil

import torch
from safetensors.torch import load_file, save_file

POLL = {"speculation__head_poll_seconds": 0.02}
TAKEN, KEPT = "took up the new head", "kept the running head"


def save_other(head, folder, change=None):
    """With the config of the head in the folder `head`, and by default all other weights."""
    shutil.copytree(head, folder)
    weights, generator = load_file(head / "model.safetensors"), torch.Generator().manual_seed(1)
    for name, tensor in weights.items():
        if tensor.is_floating_point() and "embed_tokens" not in name:
            weights[name] = tensor + tensor.abs().mean() * torch.randn(tensor.shape, generator=generator)
    if "token_ids" in weights:
        weights["token_ids"] = weights["token_ids"].roll(1)
    save_file(weights | (change(weights) if change else {}), folder / "model.safetensors")
    return folder


def put(head, served, in_place=False):
    """As `train-head` does, or as `cp` does."""
    file = served / "model.safetensors"
    shutil.copyfile(head / file.name, written := file if in_place else served / "model.part")
    written.replace(file)
