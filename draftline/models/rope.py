"""Rotary position embeddings, as a table."""

from typing import Any

import torch
from torch.nn import functional
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from draftline.errors import SetupError


class Rope:
    sliding_table: torch.Tensor | None = None
    """If a model's sliding layers turn otherwise."""

    def __init__(self, config: Any, head_size: int, positions: int, device: torch.device) -> None:
        """If the config has a `rotary_size`, later features turn by no angle, so the kernels need not know of them."""
        rotary_size = getattr(config, "rotary_size", head_size)
        frequencies, scale = rope_frequencies(config, rotary_size)
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
        self.table = torch.tensor([1.0, 0.0], device=device).repeat(positions, head_size // 2)
        self.table[:, :rotary_size] = (torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1) * scale).to(device)
        axes = functional.pad(_axes(config, rotary_size // 2), (0, (head_size - rotary_size) // 2))
        self._axes, self.is_multimodal = axes.repeat_interleave(2).to(device), bool(axes.any())

    def at(self, positions: torch.Tensor) -> torch.Tensor:
        """A table entry for each (time, height, width) triple of multimodal RoPE."""
        return self.table.gather(0, positions.long()[:, self._axes])


def rope_frequencies(config: Any, head_size: int) -> tuple[torch.Tensor, float]:
    """The angle per position of each feature pair, and the scale of the cosines and sines."""
    kind = config.rope_parameters.get("rope_type", "default")
    if kind in ("default", "mrope"):
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
        return 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    if kind not in ROPE_INIT_FUNCTIONS:
        raise SetupError(f"unknown RoPE scaling {kind!r}; known: {', '.join(ROPE_INIT_FUNCTIONS)}")
    return ROPE_INIT_FUNCTIONS[kind](config)


def rope_bound(config: Any) -> tuple[int, str | None]:
    """How far one set of frequencies goes and, if the model goes further, what it would need that is not built."""
    rope = getattr(config, "rope_parameters", None) or {}
    limit = getattr(config, "max_position_embeddings", None) or 2048
    unbuilt = getattr(config, "unbuilt_past_context", None) or None
    match rope.get("rope_type"):
        case "yarn":
            limit = max(limit, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))
        case "longrope":
            limit, unbuilt = rope["original_max_position_embeddings"], "LongRoPE's long factors"
        case "dynamic":
            unbuilt = "dynamic NTK"
    return limit, unbuilt


def paired_order(features: int, head_size: int, rotary_size: int | None = None) -> torch.Tensor:
    """The order in which the two features of a head that turn together are neighbours."""
    turning, still = torch.arange(features).view(-1, head_size).tensor_split([rotary_size or head_size], dim=1)
    return torch.cat([turning.unflatten(1, (2, -1)).mT.flatten(1), still], dim=1).flatten()


def _axes(config: Any, pairs: int) -> torch.Tensor:
    """Which of the three positions turns each pair."""
    sections = config.rope_parameters.get("mrope_section")
    axes = torch.zeros(pairs, dtype=torch.int64)
    if sections and config.rope_parameters.get("mrope_interleaved"):
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
    elif sections:
        axes = torch.arange(3).repeat_interleave(torch.tensor(sections))
    return axes
