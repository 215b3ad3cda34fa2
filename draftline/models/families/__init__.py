"""The language families that our own decoder runs. Each composes its layers from shared mixers and MLPs."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from draftline.models.cache import CacheShape, RecurrentShape, SlidingShape
from draftline.models.families import deepseek_v3, granite_moe, internlm2, llama, phi3, qwen, qwen3_5, qwen3_moe
from draftline.models.families.naming import Naming
from draftline.models.layer import Layer, Stack
from draftline.models.weights.loader import WeightLoader

_NAMINGS = {"phi3": phi3.NAMING, "qwen": qwen.NAMING, "granitemoe": granite_moe.NAMING}


class LanguageFamily(NamedTuple):
    covers: Callable[[Any], bool]
    load_stack: Callable[[WeightLoader], Stack]
    cache_shape: Callable[[Any, torch.dtype], CacheShape] = llama.cache_shape
    load_mtp_layer: Callable[[WeightLoader, str], Layer] = llama.load_layer
    """For the model's own MTP modules, whose cache is that of one attending layer."""


LLAMA = LanguageFamily(llama.covers, llama.load_stack)
_FAMILIES = (
    LLAMA,
    LanguageFamily(phi3.covers, llama.load_stack),
    LanguageFamily(granite_moe.covers, granite_moe.load_stack),
    LanguageFamily(qwen3_moe.covers, qwen3_moe.load_stack),
    LanguageFamily(qwen3_5.covers, qwen3_5.load_stack, qwen3_5.cache_shape, qwen3_5.load_mtp_layer),
    LanguageFamily(deepseek_v3.covers, deepseek_v3.load_stack, deepseek_v3.cache_shape, deepseek_v3.load_mtp_layer),
)


def language_family(config: Any) -> LanguageFamily | None:
    return next((family for family in _FAMILIES if family.covers(config)), None)


def recurrent_shape(config: Any) -> RecurrentShape | None:
    """None unless it is a hybrid that a family covers."""
    family = language_family(config)
    return family.cache_shape(config, torch.float32).recurrent if family else None


def sliding_shape(config: Any) -> SlidingShape | None:
    """None unless it has sliding layers that a family covers."""
    family = language_family(config)
    return family.cache_shape(config, torch.float32).sliding if family else None


def naming_of(model_type: str, tensor_names: Collection[str]) -> Naming:
    """InternLM2 goes by its tensors, since copies with Llama's names keep its model type."""
    if any(name.endswith("attention.wqkv.weight") for name in tensor_names):
        return internlm2.NAMING
    if model_type == "granitemoe" and any(name.endswith("experts.down_proj") for name in tensor_names):
        return granite_moe.RESAVED_NAMING
    return _NAMINGS.get(model_type, Naming({}))
