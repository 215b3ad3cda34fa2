"""The server that the tests of the gateway and of the scripts share."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.server import Server
from tests.support.tiny_vision import tiny

API_KEY = "a-test-key"
MAX_EMBEDDING_BYTES = 2**20


def save_noisy_draft(folder):
    """A draft model that is often, but not always, right about the tiny vision model."""
    shutil.copytree(tiny("idefics3").folder, folder, dirs_exist_ok=True)
    noise, weights = torch.Generator().manual_seed(0), load_file(folder / "model.safetensors")
    noisy = {name: value + 0.01 * torch.randn(value.shape, generator=noise) for name, value in weights.items()}
    save_file(noisy, folder / "model.safetensors", {"format": "pt"})
    return folder


def gateway_server(draft_folder, adapter_dir):
    return Server(
        tiny("idefics3").folder,
        save_noisy_draft(draft_folder),
        openai=True,
        prefix=["env", f"DRAFTLINE_API_KEY={API_KEY}"],
        colocate=True,
        lora__adapter_dir=adapter_dir,
        limits__max_embedding_bytes=MAX_EMBEDDING_BYTES,
        limits__max_image_bytes=MAX_EMBEDDING_BYTES,
    )
