"""Finds checkpoints without loading torch, unless they must be downloaded."""

from pathlib import Path
from typing import Any

from draftline.config import Settings
from draftline.config.settings import DRAFT_KEYWORDS
from draftline.textfiles import read_json


def download_checkpoints(settings: Settings) -> bool:
    """Once and with progress bars, before every model's process asks for the same files. Tells if any was missing."""
    names = (settings.model, *([] if settings.draft in DRAFT_KEYWORDS else [settings.draft]))
    missing = [name for name in names if not Path(name).exists() and cached_config(name) is None]
    for name in missing:
        from draftline.models.checkpoint import locate

        locate(name)
    return bool(missing)


def cached_config(name: str) -> dict[str, Any] | None:
    """The `config.json` of a folder or of a hub id, if it is on this machine."""
    path: object = Path(name).expanduser() / "config.json"
    if not Path(name).expanduser().is_dir():
        from huggingface_hub import try_to_load_from_cache

        try:
            path = try_to_load_from_cache(name, "config.json")
        except ValueError:  # Not a hub id.
            return None
    return read_json(Path(path)) if isinstance(path, str | Path) and Path(path).is_file() else None
