"""Fills a module from a checkpoint, under whichever prefix the checkpoint keeps it."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import safetensors.torch
import torch
from torch import nn

from draftline.errors import SetupError, first_line_of
from draftline.models.unread import require_layers_whole
from draftline.plugins import load_plugin


class Weights(Protocol):
    """A `Checkpoint` or a dict of tensors."""

    def keys(self) -> Iterable[str]: ...

    def __getitem__(self, key: str, /) -> torch.Tensor: ...


Part = tuple[Weights, str]
"""Where a module's tensors are: those of the weights that have the string in their names."""


def names_with(weights: Weights, part: str) -> list[str]:
    return [name for name in weights.keys() if part in name]  # noqa: SIM118 (no mapping)


def named_weights(path: str | None, checkpoint: Weights, part: str) -> Part | None:
    """Where a custom part's tensors are: in the file at `path`, else under `part` in the checkpoint."""
    if path is None:
        return (checkpoint, part) if names_with(checkpoint, part) else None
    try:
        is_safetensors = path.endswith(".safetensors")
        tensors = safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # Pickle, zip and safetensors errors have no common base.
        raise SetupError(f"cannot read weights from {path}: {first_line_of(error)}") from error
    if not isinstance(tensors, Mapping):
        raise SetupError(f"cannot read weights from {path}: it holds a {type(tensors).__name__}, not a state dict")
    return tensors, part if names_with(tensors, part) else ""


def plugin_module(
    reference: str, options: dict[str, Any], found: Part | None, device: torch.device, dtype: torch.dtype
) -> nn.Module:
    def build() -> nn.Module:
        try:
            module = load_plugin(reference)(**options)
        except TypeError as error:
            raise SetupError(f"cannot call {reference} with the options {options}: {error}") from error
        if not isinstance(module, nn.Module):
            raise SetupError(f"{reference} must return a torch.nn.Module, got {type(module).__name__}")
        if found is None and module.state_dict():
            logging.getLogger(__name__).warning(
                "no weights were given for %s, so they are random unless it loads its own", reference
            )
        return module

    return load_module(build, found, device, dtype)


def load_module(
    build: Callable[[], nn.Module], found: Part | None, device: torch.device, dtype: torch.dtype
) -> nn.Module:
    """With nothing `found`, the module keeps the weights that `build` gave it."""
    from transformers.initialization import no_init_weights

    if found is None:
        return place(build(), device, dtype)
    with no_init_weights():  # Drawing random weights takes longer than reading the real ones.
        module = build()
    fill(module, *found)
    return place(module, device, dtype)


def stored_names(module: nn.Module, weights: Weights, part: str) -> dict[str, str]:
    """Where each of the module's tensors is, among those with `part` in their names."""
    # transformers has both nested and flattened its CLIP-like towers, so files come either way.
    stems = {name: name.removeprefix("vision_model.") for name in module.state_dict()}
    prefix = _best_prefix(list(stems.values()), set(names_with(weights, part)), part) if stems else ""
    return {name: prefix + stem for name, stem in stems.items()}


def fill(module: nn.Module, weights: Weights, part: str) -> None:
    """Reads only the tensors that the module has."""
    wanted, places = module.state_dict(), stored_names(module, weights, part)
    read = set(places.values())
    require_layers_whole(set(weights.keys()) - read, read, part or "the weight file", type(module).__name__)
    tensors = {name: weights[place] for name, place in places.items()}
    for name, tensor in tensors.items():
        if tensor.shape != wanted[name].shape:
            expected = list(wanted[name].shape)
            raise SetupError(f"{places[name]} must have shape {expected}, got {list(tensor.shape)}")
    module.load_state_dict(tensors, assign=True)


def place(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Converts what is saved with the module. Computed buffers, such as RoPE frequencies, stay float32."""
    module.requires_grad_(False)
    for tensor in module.state_dict(keep_vars=True).values():
        tensor.data = tensor.data.to(device, dtype if tensor.is_floating_point() else None)
    return module.to(device).eval()


def _best_prefix(stems: list[str], names: set[str], part: str) -> str:
    prefixes = {name.removesuffix(stems[0]) for name in names if f".{name}".endswith(f".{stems[0]}")}
    missing = {prefix: [stem for stem in stems if prefix + stem not in names] for prefix in prefixes}
    best = min(prefixes, key=lambda prefix: (len(missing[prefix]), len(prefix), prefix), default=None)
    if best is None or missing[best]:
        lacking = stems[0] if best is None else best + missing[best][0]
        raise SetupError(f"the {part or 'given'} weights lack a tensor named {lacking}; they have {sorted(names)[:4]}")
    return best
