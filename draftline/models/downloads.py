"""Finds checkpoints without loading torch, unless they must be downloaded."""

from pathlib import Path
from typing import Any

from draftline.config import Settings
from draftline.config.settings import DRAFT_KEYWORDS
from draftline.models.formats import read_table
from draftline.models.weight_files import model_files


def download_checkpoints(settings: Settings) -> bool:
    """Once and with progress bars, before every model's process asks for the same files. Tells if any was missing."""
    missing = [name for name in checkpoint_names(settings) if not (Path(name).exists() or has_weights(name))]
    for name in missing:
        from draftline.models.checkpoint import locate

        locate(name)
    return bool(missing)


def checkpoint_names(settings: Settings) -> list[str]:
    return [settings.model, *([] if settings.draft in DRAFT_KEYWORDS else [settings.draft])]


def cached_folder(name: str) -> Path | None:
    """A folder itself, or as much of a hub id as is on this machine."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # Not a hub id.
        return None
    return Path(config).parent if isinstance(config, str) else None


def cached_config(name: str) -> dict[str, Any] | None:
    """The `config.json` of a folder or of a hub id, if it is on this machine."""
    folder = cached_folder(name)
    return read_table(folder / "config.json") if folder and (folder / "config.json").is_file() else None


def has_weights(name: str) -> bool:
    """Whether they are all on this machine."""
    folder = cached_folder(name)
    files = model_files(folder) if folder else []
    return bool(files) and all(file.exists() for file in files)
