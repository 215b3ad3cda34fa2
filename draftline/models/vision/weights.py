"""Fills a module from a checkpoint, under whichever prefix the checkpoint keeps it."""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import nn

from draftline.errors import SetupError


class Weights(Protocol):
    """A `Checkpoint` or a dict of tensors."""

    def keys(self) -> Iterable[str]: ...

    def __getitem__(self, key: str, /) -> torch.Tensor: ...


def names_with(weights: Weights, part: str) -> list[str]:
    return [name for name in weights.keys() if part in name]  # noqa: SIM118 (no mapping)


def load_module(
    build: Callable[[], nn.Module], weights: Weights, part: str, device: torch.device, dtype: torch.dtype
) -> nn.Module:
    """Skips the random initialisation, which takes longer than reading the weights."""
    from transformers.initialization import no_init_weights

    with no_init_weights():
        module = build()
    fill(module, weights, part)
    return place(module, device, dtype)


def fill(module: nn.Module, weights: Weights, part: str) -> None:
    """Reads only the tensors that the module has, from those with `part` in their names."""
    wanted = module.state_dict()
    if not wanted:
        return
    # transformers has both nested and flattened its CLIP-like towers, so files come either way.
    stems = {name: name.removeprefix("vision_model.") for name in wanted}
    prefix = _best_prefix(list(stems.values()), set(names_with(weights, part)), part)
    tensors = {name: weights[prefix + stem] for name, stem in stems.items()}
    for name, tensor in tensors.items():
        if tensor.shape != wanted[name].shape:
            raise SetupError(
                f"the tensor {prefix}{stems[name]} must have shape {list(wanted[name].shape)}, got {list(tensor.shape)}"
            )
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
        raise SetupError(
            f"the {part or 'given'} weights lack a tensor named {lacking}; they have {sorted(names)[:4]}"
        )
    return best
