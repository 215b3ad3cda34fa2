"""Chooses among a folder's weight files, and opens them. Only opening loads torch."""

import logging
import os
import re
import zipfile
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import safe_open

from draftline.errors import SetupError, first_line_of
from draftline.models.files.formats import optional_table, quantisation_of
from draftline.textfiles import read_json

_INDEX = "model.safetensors.index.json"
_TRANSFORMERS_ORDER = ("model.safetensors", _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
MTP_OR_VISION = re.compile(r"mtp|vision|visual|projector|connector|image_newline|^mlp1\.")


def open_tensors(folder: Path) -> dict[str, Any]:
    """The open file that holds each tensor. Other files may add to the model's own, but never override them."""
    safetensors = set(folder.glob("*.safetensors")) - {folder / "adapter_model.safetensors"}
    own = model_files(folder) or sorted(safetensors) or sorted(folder.glob("pytorch_model*.bin"))
    held: dict[str, Any] = {}
    for path in own:
        file = _open(path)
        if twice := held.keys() & file.keys():
            _warn(f"{path} overrides {len(twice)} tensors of the files before it, such as {min(twice)}")
        held |= dict.fromkeys(file.keys(), file)
    for path in sorted({*safetensors, *folder.glob("pytorch_model*.bin")} - set(own)):
        if path.suffix == ".bin" and own[0].suffix != ".bin":  # A second copy, and costly to open.
            _warn(f"skipped {path}: the weights are read from {own[0].name}")
        else:
            held |= _additions(path, held)
    if (folder / _INDEX).exists() and own == [folder / "model.safetensors"]:
        _warn(f"skipped {folder / _INDEX}: the weights are read from model.safetensors")
    if scheme := quantisation_of(folder, str(folder)):
        from draftline.models.weights.stored import with_stored_modules

        return with_stored_modules(held, scheme)
    return held


def model_files(folder: Path) -> list[Path]:
    """The files that transformers would read, else shards that have no index. Some may be missing."""
    for name in (_config(folder).get("transformers_weights"), *_TRANSFORMERS_ORDER):
        if name and (folder / name).exists():
            files = _listed(folder / name)
            # A download of safetensors brings along the index of the other format, without its shards.
            if name == _INDEX or all(file.exists() for file in files):
                return files
    return sorted(folder.glob("model-*-of-*.safetensors")) or sorted(folder.glob("pytorch_model-*-of-*.bin"))


def indexed_names(folder: Path) -> list[str]:
    """The tensors that an index lists, whether or not their files are there."""
    indexes = [optional_table(folder / name) for name in _TRANSFORMERS_ORDER if name.endswith(".json")]
    return next((list(index["weight_map"]) for index in indexes if index.get("weight_map")), [])


def _listed(path: Path) -> list[Path]:
    if path.suffix != ".json":
        return [path]
    match read_json(path):
        case {"weight_map": dict(places)} if places:
            return [path.parent / name for name in sorted(set(places.values()))]
    raise SetupError(f'{path} lists no shards under "weight_map"; download it again, or remove it')


def _config(folder: Path) -> dict[str, Any]:
    return optional_table(folder / "config.json")


def _additions(path: Path, held: Collection[str]) -> dict[str, Any]:
    try:
        file = _open(path)
    except SetupError as error:
        _warn(f"skipped a spare file: {error}")
        return {}
    names = file.keys()
    new = [name for name in names if name not in held]
    # A file that repeats nothing may be a further shard. One that does is a copy, whose leftovers must stay out.
    parts = _parts(path.parent, held) if len(new) == len(names) else set()
    if not new or not all(MTP_OR_VISION.search(name) or name.partition(".")[0] in parts for name in new):
        _warn(f"skipped {path}: its tensors are a second copy, or no part of the model")
        return {}
    if len(new) < len(names):
        _warn(f"skipped {len(names) - len(new)} tensors in {path} that the model's own files hold")
    return dict.fromkeys(new, file)


def _parts(folder: Path, held: Collection[str]) -> set[str]:
    """The first words of the names that the model's tensors may have."""
    head = [] if _config(folder).get("tie_word_embeddings") else ["lm_head"]
    return {"model", "language_model", *head, *(name.partition(".")[0] for name in held)}


def _open(path: Path) -> Any:
    import torch

    if path.exists() and not os.access(path, os.R_OK):
        raise SetupError(f"cannot read weights from {path}: this user has no permission to read it")
    try:
        if path.suffix == ".bin":  # The format from before torch 1.6 is no archive, and cannot be mapped.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return safe_open(path, framework="pt")
    except Exception as error:  # Pickle, zip and safetensors errors have no common base.
        raise SetupError(f"cannot read weights from {path}; download it again ({first_line_of(error)})") from error


@cache
def _warn(message: str) -> None:
    """Once, though a process opens a checkpoint many times."""
    logging.getLogger(__name__).warning(message)
