"""Finds checkpoints without loading torch, unless they must be downloaded."""

from pathlib import Path
from typing import Any

from draftline.config import Settings
from draftline.config.settings import DRAFT_KEYWORDS
from draftline.models.formats import read_table, require_known_format
from draftline.models.weight_files import model_files


def download_checkpoints(settings: Settings) -> None:
    """Once and with progress bars, before every model's process asks for the same files."""
    names = [settings.model, *([] if settings.draft in DRAFT_KEYWORDS else [settings.draft])]
    for name in names:
        if folder := cached_folder(name):
            require_known_format(folder, name)
    if missing := [name for name in names if not has_weights(name)]:
        from draftline.models.checkpoint import locate

        for name in missing:
            locate(name)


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
