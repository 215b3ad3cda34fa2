"""Finds a checkpoint and reads its tensors one at a time."""

import logging
from collections.abc import Callable, KeysView
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm

from draftline.errors import SetupError, first_line_of
from draftline.models.adapters.folders import OTHER_TRAINED_FILE, WEIGHT_FILES, base_of, is_adapter
from draftline.models.files.downloads import has_weights
from draftline.models.files.formats import quantisation_of, read_table, require_known_format
from draftline.models.files.schemes import Scheme
from draftline.models.files.weight_files import indexed_names, model_files, open_tensors
from draftline.models.weights.stored import StoredModule

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_OTHER_FORMATS = ["*/*", "consolidated*"]

# SmolVLM's config sets off this warning in every process, about a default padding id that nothing reads.
logging.getLogger("transformers.configuration_utils").addFilter(
    lambda record: "pad_token_id" not in record.getMessage()
)
# So does Phi-3's, about spelling LongRoPE as it was published.
logging.getLogger("transformers.modeling_rope_utils").addFilter(
    lambda record: "Please set the `factor` field" not in record.getMessage()
)


class Checkpoint:
    """A folder in transformers' layout: `config.json` beside one or many weight files."""

    has_tensors = True

    def __init__(self, name: str, folder: Path | None = None) -> None:
        self.name = name
        self.folder = folder or locate(name)
        self.read_names: set[str] = set()

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_table(self.folder / "config.json")

    @cached_property
    def scheme(self) -> Scheme | None:
        return quantisation_of(self.folder, self.name)

    def keys(self) -> KeysView[str]:
        return self._files.keys()

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def __getitem__(self, key: str) -> torch.Tensor:
        if key not in self._files:
            module = key.rpartition(".")[0] + "."
            others = ", ".join(sorted(name.removeprefix(module) for name in self._files if name.startswith(module)))
            raise SetupError(f"{self.name} has no tensor named {key}" + (others and f"; that module has {others}"))
        self.read_names.add(key)
        file = self._files[key]
        return file[key] if isinstance(file, dict) else file.get_tensor(key)

    def quantised(self, key: str) -> StoredModule | None:
        """The weight as it is stored, if that is quantised. Indexing gives it expanded."""
        if not isinstance(module := self._files.get(key), StoredModule):
            return None
        self.read_names.add(key)
        return module

    def shape(self, key: str) -> tuple[int, ...]:
        module = self.quantised(key)
        return module.shape if module else tuple(self[key].shape)

    def under(self, prefix: str) -> dict[str, torch.Tensor]:
        """The tensors whose names start with `prefix`, with it removed."""
        return {key.removeprefix(prefix): self[key] for key in self._files if key.startswith(prefix)}

    @cached_property
    def _files(self) -> dict[str, Any]:
        return open_tensors(self.folder)


class Outline(Checkpoint):
    """Downloads no weights. Where they are missing, it knows the names in their index, if there is one."""

    def __init__(self, name: str) -> None:
        super().__init__(name, locate_configs(name))
        self.has_tensors = has_weights(str(self.folder))

    @cached_property
    def _files(self) -> dict[str, Any]:
        return open_tensors(self.folder) if self.has_tensors else dict.fromkeys(indexed_names(self.folder))


def locate(name: str) -> Path:
    """The folder for a path or a hub id, downloading with a progress bar if it is not cached. For an adapter it is
    the base's."""
    return _with_base(name, _named_folder)


def locate_configs(name: str) -> Path:
    """As `locate`, but downloads no weights."""
    return _with_base(name, _named_configs)


def locate_adapter(name: str, with_weights: bool = True) -> Path | None:
    """None if the name is a plain model's."""
    folder = _named_folder(name) if with_weights else _named_configs(name)
    return folder if is_adapter(folder) else None


def refuse_adapter(name: str, role: str) -> None:
    """For callers that would take the base and leave the adapter out."""
    if locate_adapter(name, with_weights=False):
        raise SetupError(f"{name} is a LoRA adapter, which cannot be {role}; merge it with peft's merge_and_unload()")


def _with_base(name: str, find: Callable[[str], Path]) -> Path:
    folder = find(name)
    if base := base_of(folder, name):
        try:
            refuse_adapter(base, "a base")
            return find(base)
        except SetupError as error:
            raise SetupError(f"the base of the adapter {name} cannot be used: {error}") from error
    return folder


def _named_folder(name: str) -> Path:
    return _own_folder(name) or _download_weights(name)


def _named_configs(name: str) -> Path:
    return _own_folder(name) or _download_configs(name)


def _own_folder(name: str) -> Path | None:
    path = Path(name).expanduser()
    if path.is_dir():
        return _checked(path, name)
    if path.is_file():
        raise SetupError(f"model {name} is a file; give the folder that holds config.json, or a Hugging Face id")
    if path.is_absolute() or name.startswith("."):
        raise SetupError(f"model folder {name} does not exist; give a folder or a Hugging Face id")
    return None


def _checked(folder: Path, name: str) -> Path:
    if not base_of(folder, name):  # Trainers leave a config.json beside an adapter, of the base as they held it.
        require_known_format(folder, name)
    return folder


@cache
def _download_configs(repo_id: str) -> Path:
    return _download(repo_id, is_quiet=True)


@cache
def _download_weights(repo_id: str) -> Path:
    # Each of a server's processes comes here; only a download of weights deserves a progress bar.
    if not (is_cached := has_weights(repo_id)):
        locate_configs(repo_id)  # Refuses a format while that costs nothing.
    folder = _download(repo_id, "*.safetensors", is_quiet=is_cached)
    if is_adapter(folder):
        older = [] if (folder / WEIGHT_FILES[0]).exists() else WEIGHT_FILES
        folder = _download(repo_id, *older, OTHER_TRAINED_FILE, is_quiet=is_cached)
    return folder if model_files(folder) else _download(repo_id, "pytorch_model*.bin", is_quiet=is_cached)


def _download(repo_id: str, *weights: str, is_quiet: bool) -> Path:
    patterns, bar = [*_SMALL_FILES, *weights], _Silent if is_quiet else None
    try:
        folder = snapshot_download(repo_id, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS, tqdm_class=bar)
    except Exception as error:  # The hub's errors have no common base.
        raise SetupError(
            f"model {repo_id} is neither a folder nor a Hugging Face id that can be downloaded; "
            f"check the name, the network and HF_TOKEN ({first_line_of(error)})"
        ) from error
    return _checked(Path(folder), repo_id)


class _Silent(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})
