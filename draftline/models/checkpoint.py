"""Finds a checkpoint and reads its tensors one at a time."""

import logging
from collections.abc import KeysView
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import tqdm

from draftline.errors import SetupError
from draftline.models.weight_files import model_files, open_tensors
from draftline.textfiles import read_json

NO_QUANTISATION = "quantised weights are not read, so use the 16- or 32-bit checkpoint"
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
_OTHER_FORMATS = ["*/*", "consolidated*"]

# SmolVLM's config sets off this warning in every process, about a default padding id that nothing reads.
logging.getLogger("transformers.configuration_utils").addFilter(
    lambda record: "pad_token_id" not in record.getMessage()
)


class Checkpoint:
    """A folder in transformers' layout: `config.json` beside one or many weight files."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = locate(name)

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    def keys(self) -> KeysView[str]:
        return self._files.keys()

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def __getitem__(self, key: str) -> torch.Tensor:
        if key not in self._files:
            advice = f"; {NO_QUANTISATION}" if "quantization_config" in self.config else ""
            raise SetupError(f"{self.name} has no tensor named {key}{advice}")
        file = self._files[key]
        return file[key] if isinstance(file, dict) else file.get_tensor(key)

    def under(self, prefix: str) -> dict[str, torch.Tensor]:
        """The tensors whose names start with `prefix`, with it removed."""
        return {key.removeprefix(prefix): self[key] for key in self._files if key.startswith(prefix)}

    @cached_property
    def _files(self) -> dict[str, Any]:
        return open_tensors(self.folder)


@cache
def locate(name: str) -> Path:
    """The folder for a path or a hub id, downloading with a progress bar if it is not cached."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_absolute() or name.startswith("."):
        raise SetupError(f"model folder {name} does not exist; give a folder or a Hugging Face id")
    try:
        folder = _download(name, "*.safetensors")
        return folder if model_files(folder) else _download(name, "pytorch_model*.bin")
    except Exception as error:  # The hub's errors have no common base.
        reason = (str(error) or type(error).__name__).splitlines()[0]
        raise SetupError(
            f"model {name} is neither a folder nor a Hugging Face id that can be downloaded; "
            f"check the name, the network and HF_TOKEN ({reason})"
        ) from error


def _download(repo_id: str, weights: str) -> Path:
    # Each of a server's processes comes here; only a download of weights deserves a progress bar.
    config = try_to_load_from_cache(repo_id, "config.json")
    cached = model_files(Path(config).parent) if isinstance(config, str) else []
    bar = _Silent if cached and all(file.exists() for file in cached) else None
    patterns = [*_SMALL_FILES, weights]
    return Path(snapshot_download(repo_id, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS, tqdm_class=bar))


class _Silent(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})
