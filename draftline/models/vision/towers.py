"""The towers that `vision.tower` can name."""

from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from draftline.config.vision import VisionSettings
from draftline.errors import SetupError
from draftline.models.checkpoint import Checkpoint, locate, refuse_adapter
from draftline.models.unread import require_layers_whole
from draftline.models.vision.family import Family, ImageLayout, Tower
from draftline.models.vision.onnx_part import OnnxPart
from draftline.models.vision.weights import Part, load_module, named_weights, names_with, plugin_module

_Forward = Callable[[torch.Tensor], Any]


def is_transformers_tower(vision: VisionSettings) -> bool:
    return vision.tower is not None and ":" not in vision.tower and not vision.tower.endswith(".onnx")


def tower_folder(vision: VisionSettings) -> Path:
    assert vision.tower
    try:
        refuse_adapter(vision.tower, "a vision tower")
        return locate(vision.tower)
    except SetupError as error:
        raise SetupError(f"cannot find the vision tower; set vision.tower: {error}") from error


def tower_config(vision: VisionSettings) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(tower_folder(vision), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise SetupError(f"vision.tower {vision.tower} is no transformers model; give module:factory") from error
    return getattr(config, "vision_config", config)


def load_custom_tower(family: Family) -> Tower:
    vision = family.vision
    if vision.tower is None:
        raise SetupError("set vision.tower, or vision.encoder_model")
    found = named_weights(vision.tower_weights, family.checkpoint, "vision_tower")
    forward: _Forward
    if vision.tower.endswith(".onnx"):
        forward = OnnxPart(vision.tower, "vision.tower", family.device)
    elif vision.tower.startswith("timm:"):
        forward = _timm_tower(family, found)
    elif is_transformers_tower(vision):
        forward = _transformers_tower(family, found or (Checkpoint(str(tower_folder(vision))), ""))
    else:
        forward = plugin_module(vision.tower, vision.tower_options, found, family.device, family.dtype)

    def encode(pixels: torch.Tensor, layout: ImageLayout) -> torch.Tensor:
        output = forward(pixels)
        features = getattr(output, "last_hidden_state", output)
        if not isinstance(features, torch.Tensor) or features.ndim not in (3, 4):
            got = list(features.shape) if isinstance(features, torch.Tensor) else type(features).__name__
            raise SetupError(f"vision.tower must give [n, tokens, width] or [n, width, h, w], got {got}")
        tokens = features.flatten(2).mT if features.ndim == 4 else features
        return tokens[:, vision.drop_tokens or 0 :]

    return encode


def timm_image_processor(vision: VisionSettings) -> Any:
    """timm's evaluation transform, which is CLIP's: resize the short edge, crop the centre, normalise."""
    assert vision.tower
    config = _timm().models.get_pretrained_cfg(vision.tower.removeprefix("timm:"))
    if config is None:
        raise SetupError(f"timm has no preprocessing for {vision.tower}; set vision.input_size")
    edge = config.input_size[-1]
    resized = int(edge / config.crop_pct)
    return transformers.CLIPImageProcessorPil(
        size={"height": resized, "width": resized} if config.crop_mode == "squash" else {"shortest_edge": resized},
        crop_size={"height": edge, "width": edge},
        resample=Image.Resampling[config.interpolation.upper()],
        image_mean=config.mean,
        image_std=config.std,
    )


def _transformers_tower(family: Family, weights: Part) -> _Forward:
    vision, config = family.vision, tower_config(family.vision)
    config.vision_use_head = False
    tensors, part = weights
    names = names_with(tensors, part or "vision_model") or names_with(tensors, "")
    levels = zip(*(name.split(".") for name in names), strict=False)
    prefix = "".join(f"{words[0]}." for words in takewhile(lambda words: len(set(words)) == 1, levels))
    model_class: Any = transformers.MODEL_MAPPING[type(config)]
    # Through from_pretrained, because many architectures are saved under names that it has to translate.
    tower, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict={name.removeprefix(prefix): tensors[name] for name in names},
        dtype=family.dtype,
        output_loading_info=True,
    )
    if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
        raise SetupError(f"the weights of vision.tower lack {len(missing)} tensors, such as {missing[0]}")
    unread = [name.removeprefix("vision_model.") for name in report["unexpected_keys"]]
    read = [name.removeprefix("vision_model.") for name in tower.state_dict()]
    require_layers_whole(unread, read, "vision.tower", model_class.__name__)
    tower.to(family.device)

    def forward(pixels: torch.Tensor) -> torch.Tensor:
        output = tower(pixel_values=pixels, output_hidden_states=vision.feature_layer is not None)
        tokens = (
            output.last_hidden_state if vision.feature_layer is None else output.hidden_states[vision.feature_layer]
        )
        if vision.drop_tokens is not None or tokens.ndim == 4:
            return tokens
        return tokens[:, -(pixels.shape[2] // config.patch_size) * (pixels.shape[3] // config.patch_size) :]

    return forward


def _timm_tower(family: Family, weights: Part | None) -> _Forward:
    vision = family.vision
    assert vision.tower
    name = vision.tower.removeprefix("timm:")

    def build() -> torch.nn.Module:
        try:
            return _timm().create_model(name, pretrained=weights is None, num_classes=0, **vision.tower_options)
        except (RuntimeError, OSError, TypeError) as error:
            raise SetupError(f"timm cannot build vision.tower {name}: {error}") from error

    tower: Any = load_module(build, weights, family.device, family.dtype)
    prefix_tokens = getattr(tower, "num_prefix_tokens", 0) if vision.drop_tokens is None else 0

    def forward(pixels: torch.Tensor) -> torch.Tensor:
        features = tower.forward_features(pixels)
        if features.ndim == 3:
            return features[:, prefix_tokens:]
        return features.flatten(1, 2) if getattr(tower, "output_fmt", "") == "NHWC" else features

    return forward


def _timm() -> Any:
    try:
        import timm
    except ImportError as error:
        raise SetupError("a timm tower needs timm: pip install timm") from error
    return timm
