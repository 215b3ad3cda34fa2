"""Finds checkpoints without loading torch, unless they must be downloaded."""

from pathlib import Path
from typing import Any

from draftline.config import Settings
from draftline.config.settings import DRAFT_KEYWORDS
from draftline.models.adapters.config import CONFIG_FILE
from draftline.models.adapters.folders import WEIGHT_FILES, base_of, is_adapter
from draftline.models.files.formats import read_table
from draftline.models.files.weight_files import model_files


def download_checkpoints(settings: Settings) -> bool:
    """Once and with progress bars, before every model's process asks for the same files. Tells if any was missing."""
    missing = [
        name for name in checkpoint_names(settings) if not (Path(_base_or_self(name)).exists() or has_weights(name))
    ]
    for name in missing:
        from draftline.models.checkpoint import locate

        locate(name)
    return bool(missing)


def checkpoint_names(settings: Settings) -> list[str]:
    return [settings.model, *([] if settings.draft in DRAFT_KEYWORDS else [settings.draft])]


def cached_folder(name: str) -> Path | None:
    """A folder itself, or as much of a hub id as is on this machine. For an adapter it is the base's."""
    return _named_folder(_base_or_self(name))


def _base_or_self(name: str) -> str:
    folder = _named_folder(name)
    return (base_of(folder, name) if folder else None) or name


def _named_folder(name: str) -> Path | None:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import try_to_load_from_cache

    try:
        configs = [try_to_load_from_cache(name, file) for file in ("config.json", CONFIG_FILE)]
    except ValueError:  # Not a hub id.
        return None
    return next((Path(config).parent for config in configs if isinstance(config, str)), None)


def cached_config(name: str) -> dict[str, Any] | None:
    """The `config.json` of a folder or of a hub id, if it is on this machine."""
    folder = cached_folder(name)
    return read_table(folder / "config.json") if folder and (folder / "config.json").is_file() else None


def has_weights(name: str) -> bool:
    """Whether they are all on this machine."""
    named, folder = _named_folder(name), cached_folder(name)
    if named and is_adapter(named) and not any((named / file).exists() for file in WEIGHT_FILES):
        return False
    files = model_files(folder) if folder else []
    return bool(files) and all(file.exists() for file in files)
