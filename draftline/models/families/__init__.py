"""The language families that our own decoder runs. Each composes its layers from shared mixers and MLPs."""

from collections.abc import Callable, Collection
from typing import Any

from draftline.models.families import granite_moe, internlm2, llama, phi3, qwen, qwen3_moe
from draftline.models.families.naming import Naming
from draftline.models.layer import Stack
from draftline.models.weights.loader import WeightLoader

_NAMINGS = {"phi3": phi3.NAMING, "qwen": qwen.NAMING, "granitemoe": granite_moe.NAMING}


def stack_loader(config: Any) -> Callable[[WeightLoader], Stack] | None:
    """None if no family covers the model."""
    if llama.covers(config) or phi3.covers(config):
        return llama.load_stack
    return next((family.load_stack for family in (granite_moe, qwen3_moe) if family.covers(config)), None)


def naming_of(model_type: str, tensor_names: Collection[str]) -> Naming:
    """InternLM2 goes by its tensors, since copies with Llama's names keep its model type."""
    if any(name.endswith("attention.wqkv.weight") for name in tensor_names):
        return internlm2.NAMING
    if model_type == "granitemoe" and any(name.endswith("experts.down_proj") for name in tensor_names):
        return granite_moe.RESAVED_NAMING
    return _NAMINGS.get(model_type, Naming({}))
