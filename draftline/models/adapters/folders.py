"""Tells adapters' folders from others, and finds their files. Loads no torch."""

import os
from pathlib import Path

from draftline.errors import SetupError
from draftline.models.adapters.config import CONFIG_FILE, AdapterConfig
from draftline.models.files.weight_files import model_files

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
OTHER_TRAINED_FILE = "non_lora_trainables.bin"
"""LLaVA's trainer leaves its projector there."""


def is_adapter(folder: Path) -> bool:
    """It may hold the base too."""
    return any((folder / file).exists() for file in (CONFIG_FILE, *WEIGHT_FILES))


def adapter_names(parent: str | None) -> list[str]:
    """Hidden folders are left out, so that an adapter can be written beside the others and then renamed."""
    found = Path(parent).glob(f"[!.]*/{CONFIG_FILE}") if parent else ()
    return sorted(os.fsencode(file.parent.name).decode(errors="replace") for file in found)


def adapter_folder(parent: str | None, name: str) -> Path | None:
    """Of one of `adapter_names`, which is never a path."""
    if not parent or not name or "/" in name or name.startswith("."):
        return None
    folder = Path(parent, name)
    return folder if os.path.exists(folder / CONFIG_FILE) else None  # noqa: PTH110 - Too long a name is no error.


def weights_file(folder: Path, name: str) -> Path:
    if (folder / OTHER_TRAINED_FILE).exists():
        raise SetupError(f"{name} comes with {OTHER_TRAINED_FILE}, which is not read; merge both into the base")
    for file in WEIGHT_FILES:
        if (folder / file).exists():
            return folder / file
    raise SetupError(f"{name} has {CONFIG_FILE}, but no {' or '.join(WEIGHT_FILES)}")


def base_of(folder: Path, name: str) -> str | None:
    """The id or folder of the base, if this is an adapter that does not hold its own."""
    if not is_adapter(folder):
        return None
    if not (folder / CONFIG_FILE).exists():
        raise SetupError(
            f"{name} has {weights_file(folder, name).name}, but no {CONFIG_FILE} that says how to apply it"
        )
    config = AdapterConfig.read(folder, name)
    if model_files(folder):
        return None
    remedy = "put the base's files beside it, or serve the base with the adapter in lora.adapter_dir"
    if not config.base_model_name_or_path:
        raise SetupError(f"the adapter {name} has no base_model_name_or_path; {remedy}")
    if config.revision not in (None, "main"):
        raise SetupError(f"the adapter {name} asks for revision {config.revision!r}, which is not fetched; {remedy}")
    return config.base_model_name_or_path
