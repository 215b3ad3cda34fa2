"""The language families that our own decoder runs. Each composes its layers from shared mixers and MLPs."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from draftline.models.cache import CacheShape, RecurrentShape, SlidingShape
from draftline.models.families import (
    deepseek_v3,
    gemma3,
    gemma4,
    granite_moe,
    internlm2,
    llama,
    phi3,
    qwen,
    qwen3_5,
    qwen3_moe,
)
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
    norms_heads: Callable[[Any], bool] = llama.norms_heads
    """Whether its checkpoints must have `q_norm` and `k_norm`."""
    plain_config: Callable[[Any, str], Any] = lambda config, _: config
    """The sizes and the RoPE of a kind of layer, where Llama's config has them."""
    span_token: Callable[[Any], int | None] = lambda _: None
    """From the whole model's config: given embeddings in a run of this id see each other."""
    scales_embeddings: bool = False
    """By the root of the hidden size. Given embeddings are scaled already."""
    is_vast: bool = False
    """Whether its residual stream needs `rms_norm`'s flag of this name."""


LLAMA = LanguageFamily(llama.covers, llama.load_stack)
_GEMMA_3 = LanguageFamily(
    gemma3.covers,
    gemma3.load_stack,
    gemma3.cache_shape,
    norms_heads=lambda _: True,
    plain_config=gemma3.plain_config,
    span_token=gemma3.span_token,
    scales_embeddings=True,
    is_vast=True,
)
_FAMILIES = (
    LLAMA,
    LanguageFamily(phi3.covers, llama.load_stack),
    LanguageFamily(granite_moe.covers, granite_moe.load_stack),
    LanguageFamily(qwen3_moe.covers, qwen3_moe.load_stack),
    LanguageFamily(
        qwen3_5.covers,
        qwen3_5.load_stack,
        qwen3_5.cache_shape,
        qwen3_5.load_mtp_layer,
        plain_config=qwen3_5.plain_config,
    ),
    LanguageFamily(deepseek_v3.covers, deepseek_v3.load_stack, deepseek_v3.cache_shape, deepseek_v3.load_mtp_layer),
    _GEMMA_3,
    _GEMMA_3._replace(covers=gemma4.covers, load_stack=gemma4.load_stack, span_token=gemma4.span_token),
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
