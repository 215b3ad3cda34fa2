"""The projectors that `vision.projector` can name."""

import math
import re

import torch
from torch import nn

from draftline.config.vision import BUILT_IN_PROJECTORS as BUILT_IN
from draftline.errors import SetupError
from draftline.models.vision.family import Family, Projection
from draftline.models.vision.onnx_part import OnnxPart
from draftline.models.vision.weights import Weights, named_weights, names_with, place, plugin_module


class PixelShuffle(nn.Module):
    """Joins each square of `factor` by `factor` patches into one token, line by line."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        side = math.isqrt(tokens.shape[1]) // self.factor
        squares = tokens.reshape(len(tokens), side, self.factor, side, self.factor, tokens.shape[2])
        return squares.transpose(2, 3).reshape(len(tokens), side * side, -1)


def load_custom_projection(family: Family) -> Projection:
    vision = family.vision
    kind = vision.projector or ""
    if kind.endswith(".onnx"):
        return OnnxPart(kind, "vision.projector", family.device)
    if kind not in BUILT_IN and ":" not in kind:
        raise SetupError(
            f"vision.projector must be {', '.join(BUILT_IN)}, module:factory or an .onnx file, got {vision.projector!r}"
        )
    found = named_weights(vision.projector_weights, family.checkpoint, "mm_projector")
    if kind not in BUILT_IN:
        module = plugin_module(kind, vision.projector_options, found, family.device, family.dtype)
        if found and len(stored := names_with(*found)) > len(module.state_dict()):
            raise SetupError(f"vision.projector has {len(module.state_dict())} tensors, but its weights are {stored}")
        return module
    if found is None:
        raise SetupError(f"a {kind} projector needs vision.projector_weights, or mm_projector keys in the model")
    layers = _layers(*found)
    if kind == "linear" and len(layers) > 1:
        raise SetupError(f"a linear projector has one layer, got the tensors {names_with(*found)}")
    if kind == "pixel_shuffle":
        layers.insert(0, PixelShuffle(vision.shuffle_factor))
    return place(nn.Sequential(*layers), family.device, family.dtype)


def _layers(weights: Weights, part: str) -> list[nn.Module]:
    """Reads an MLP off its tensors, in the order of their names: matrices with GELU between, and norms."""
    names = names_with(weights, part)
    prefixes = {name.removesuffix("weight").removesuffix("bias") for name in names}
    layers: list[nn.Module] = []
    for prefix in sorted(prefixes, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)):
        tensors = {kind: weights[prefix + kind] for kind in ("weight", "bias") if prefix + kind in names}
        shape = tensors["weight"].shape if "weight" in tensors else ()
        layer: nn.Module
        if len(shape) == 1:
            layer = nn.LayerNorm(shape[0], bias="bias" in tensors, device="meta")
        elif len(shape) == 2:
            layer = nn.Linear(shape[1], shape[0], bias="bias" in tensors, device="meta")
            if any(isinstance(earlier, nn.Linear) for earlier in layers):
                layers.append(nn.GELU())
        else:
            raise SetupError(f"{prefix} is no linear or norm layer; set vision.projector to file.py:factory")
        layer.load_state_dict(tensors, assign=True)
        layers.append(layer)
    return layers
