"""The language families that our own decoder runs. Each composes its layers from shared mixers and MLPs."""

from collections.abc import Callable, Iterable
from typing import Any

from draftline.models.families import internlm2, llama, phi3, qwen
from draftline.models.families.naming import Naming
from draftline.models.layer import Stack
from draftline.models.weights.loader import WeightLoader

_NAMINGS = {"phi3": phi3.NAMING, "qwen": qwen.NAMING}


def stack_loader(config: Any) -> Callable[[WeightLoader], Stack] | None:
    """None if no family covers the model."""
    return llama.load_stack if llama.covers(config) or phi3.covers(config) else None


def naming_of(model_type: str, tensor_names: Iterable[str]) -> Naming:
    """InternLM2 goes by its tensors, since copies with Llama's names keep its model type."""
    if any(name.endswith("attention.wqkv.weight") for name in tensor_names):
        return internlm2.NAMING
    return _NAMINGS.get(model_type, Naming({}))
