"""The language families that our own decoder runs. Each composes its layers from shared mixers and MLPs."""

from collections.abc import Callable, Collection
from typing import Any

from draftline.models.cache import RecurrentShape
from draftline.models.families import granite_moe, internlm2, llama, phi3, qwen, qwen3_5, qwen3_moe
from draftline.models.families.naming import Naming
from draftline.models.layer import Layer, Stack
from draftline.models.weights.loader import WeightLoader

_NAMINGS = {"phi3": phi3.NAMING, "qwen": qwen.NAMING, "granitemoe": granite_moe.NAMING}


def stack_loader(config: Any) -> Callable[[WeightLoader], Stack] | None:
    """None if no family covers the model."""
    if llama.covers(config) or phi3.covers(config):
        return llama.load_stack
    return next((family.load_stack for family in (granite_moe, qwen3_moe, qwen3_5) if family.covers(config)), None)


def recurrent_shape(config: Any) -> RecurrentShape | None:
    """None unless it is a hybrid that a family covers."""
    return qwen3_5.recurrent_shape(config) if qwen3_5.covers(config) else None


def mtp_layer_loader(config: Any) -> Callable[[WeightLoader, str], Layer]:
    """For the layer of the model's own MTP modules."""
    return qwen3_5.load_mtp_layer if qwen3_5.covers(config) else llama.load_layer


def naming_of(model_type: str, tensor_names: Collection[str]) -> Naming:
    """InternLM2 goes by its tensors, since copies with Llama's names keep its model type."""
    if any(name.endswith("attention.wqkv.weight") for name in tensor_names):
        return internlm2.NAMING
    if model_type == "granitemoe" and any(name.endswith("experts.down_proj") for name in tensor_names):
        return granite_moe.RESAVED_NAMING
    return _NAMINGS.get(model_type, Naming({}))
