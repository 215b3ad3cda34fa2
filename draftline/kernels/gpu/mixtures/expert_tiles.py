"""Tiles for the CUDA kernel in `ops/csrc/experts.cu`. Like the others, they decide speed alone."""

import math
from typing import NamedTuple

import torch

from draftline.kernels.gpu.products.tiles import hopper_processors
from draftline.kernels.records import Experts, Linear

_WHOLE_BYTES, _HALF_BYTES = 226 * 1024, 111 * 1024
"""Of shared memory, for a block that has a processor to itself or shares it."""
_PACKED_ROWS = 16
"""The mean expert's, up to which one tile holds them."""
_ROUTED_TOKENS, _ROUTED_EXPERTS = 8, 256
"""The most that the kernel routes by itself."""


class ExpertsTile(NamedTuple):
    rows: int
    warps: int
    depth: int
    stages: int


def routes_itself(tokens: int, experts: Experts) -> bool:
    """Whether the kernel can choose the experts too."""
    has_groups = experts.sigmoid and experts.sigmoid.best_groups < experts.sigmoid.groups
    return tokens <= _ROUTED_TOKENS and experts.routed <= _ROUTED_EXPERTS and experts.top_k < 32 and not has_groups


def choose_experts_tiles(rows: torch.Tensor, experts: Experts) -> tuple[ExpertsTile, ExpertsTile] | None:
    """For the gated product and the down product. None where that kernel does not apply, or is no quicker."""
    (tokens, hidden), stacks = rows.shape, (experts.gate_up, experts.down)
    processors = hopper_processors(hidden, hidden, rows.dtype, rows.device)
    if not processors or experts.width % 64 or experts.shared_apart or not all(map(_can_unpack, stacks)):
        return None
    rows_each, are_packed = tokens * experts.top_k / experts.routed, all(stack.packing for stack in stacks)
    if tokens > _ROUTED_TOKENS and (rows_each > _PACKED_ROWS or not are_packed):
        return None
    height = 8 if tokens <= _ROUTED_TOKENS or rows_each <= 4 else 16
    tables = 4 * experts.stacked * (1 + tokens * routes_itself(tokens, experts))

    def filled(stack: Linear, warps: int, depth: int, room: int) -> ExpertsTile:
        stages = (room - tables) // _stage_bytes(height, warps, stack.bits, depth)
        return ExpertsTile(height, warps, depth, max(stages, 2))

    def even(stack: Linear, most_warps: int) -> ExpertsTile:
        """For one token: it leaves the busiest processor least to read, and room for a block of the other product."""
        units, chosen = stack.outputs // experts.stacked // 16, experts.top_k + experts.has_shared
        loads = {
            warps: warps * math.ceil(chosen * math.ceil(units / warps) / processors)
            for warps in range(most_warps, 2, -1)
        }
        return filled(stack, min(loads, key=loads.__getitem__), 256, _HALF_BYTES)

    gate_up, down = stacks
    if are_packed:
        gated = even(gate_up, 8) if tokens == 1 else filled(gate_up, 8, 256, _WHOLE_BYTES)
        return gated, filled(down, 8, 512, _HALF_BYTES)
    if tokens == 1:
        return even(gate_up, 8), even(down, 5)
    return ExpertsTile(height, 4, 256, 3), filled(down, 4, 512, _HALF_BYTES)


def _can_unpack(stack: Linear) -> bool:
    return not stack.packing or (stack.bits, stack.packing.group) != (8, 32)


def _stage_bytes(rows: int, warps: int, bits: int, depth: int) -> int:
    """With room for the scales of the smallest groups."""
    scales = {16: 0, 8: warps / 4, 4: 2 * warps}[bits]
    return 1024 * math.ceil(depth * (2 * warps * bits + scales) / 1024) + 2 * rows * depth
