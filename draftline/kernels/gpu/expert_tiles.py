"""Tiles for the CUDA kernel in `ops/csrc/experts.cu`. Like the others, they decide speed alone."""

import math
from typing import NamedTuple

import torch

from draftline.kernels.gpu.tiles import hopper_processors
from draftline.kernels.packing import LINE_BITS
from draftline.kernels.records import Experts, Linear

_WHOLE_BYTES, _HALF_BYTES = 226 * 1024, 112 * 1024
"""Of shared memory, for a block that has a processor to itself or shares it."""


class ExpertsTile(NamedTuple):
    rows: int
    warps: int
    depth: int
    stages: int
    knobs: int = 2
    ahead: int = 0


def routes_itself(tokens: int, experts: Experts) -> bool:
    """Whether the kernel can choose the experts too."""
    has_groups = experts.sigmoid and experts.sigmoid.best_groups < experts.sigmoid.groups
    return tokens <= 8 and experts.routed <= 256 and experts.top_k < 32 and not has_groups


def choose_experts_tiles(rows: torch.Tensor, experts: Experts) -> tuple[ExpertsTile, ExpertsTile] | None:
    """For the gated product and the down product. None where that kernel does not apply."""
    (tokens, hidden), stacks = rows.shape, (experts.gate_up, experts.down)
    processors = hopper_processors(hidden, hidden, rows.dtype, rows.device)
    if not processors or experts.width % 64 or experts.shared_apart or not all(map(_can_unpack, stacks)):
        return None
    rows_each = tokens * experts.top_k / experts.routed
    if rows_each > 16 and any(stack.packing for stack in stacks):
        return None
    touched = experts.routed * (1 - (1 - experts.top_k / experts.routed) ** tokens) + experts.has_shared
    tables = 4 * experts.stacked * (1 + tokens * routes_itself(tokens, experts))

    def tile(stack: Linear, ahead: int) -> ExpertsTile:
        if rows_each > 10 and not stack.packing:
            return filled(min(32 * math.ceil(rows_each * 1.5 / 32), 192), 8, 16, _WHOLE_BYTES - tables)
        units = stack.outputs // experts.stacked // 16
        warps = min(range(10, 2, -1), key=lambda w: w * math.ceil(touched * math.ceil(units / w) / processors - 1e-9))
        height = 8 if tokens <= 8 or rows_each <= 4 else 16
        return filled(height, warps, stack.bits, _HALF_BYTES - tables)._replace(ahead=ahead)

    return tile(experts.gate_up, 0), tile(experts.down, 200_000)


def _can_unpack(stack: Linear) -> bool:
    return not stack.packing or (stack.bits, stack.packing.group) != (8, 32)


def stage_bytes(rows: int, warps: int, bits: int, depth: int) -> int:
    """With room for the scales of the smallest groups."""
    scales = {16: 0, 8: warps / 4, 4: 2 * warps}[bits]
    return 1024 * math.ceil(depth * (2 * warps * bits + scales) / 1024) + 2 * rows * depth


def filled(rows: int, warps: int, bits: int, room: int) -> ExpertsTile:
    """In three stages or more, as deep as may be."""
    depths = [depth for depth in (512, 256, 128, 64) if depth * bits >= LINE_BITS]
    depth = next((depth for depth in depths if 3 * stage_bytes(rows, warps, bits, depth) <= room), depths[-1])
    return ExpertsTile(rows, warps, depth, max(room // stage_bytes(rows, warps, bits, depth), 2))
