"""The language families that our own decoder runs. Each composes its layers from shared mixers and MLPs."""

from collections.abc import Callable
from typing import Any

from draftline.models.families import llama
from draftline.models.layer import Stack
from draftline.models.weights.loader import WeightLoader


def stack_loader(config: Any) -> Callable[[WeightLoader], Stack] | None:
    """None if no family covers the model."""
    return llama.load_stack if llama.covers(config) else None
