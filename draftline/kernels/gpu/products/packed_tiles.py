"""Which kernel and tile multiply by a packed weight. Like the others, they decide speed alone."""

import math
from functools import cache
from typing import NamedTuple

import torch

from draftline.kernels.gpu.products.tiles import Tile, hopper_processors
from draftline.kernels.packing import LINE_BITS
from draftline.kernels.records import Linear

_EXPANDED_FROM = 640
"""With so many rows, a dense copy and the dense kernel take less time than any packed tile but a wide one."""
_RING_BYTES = 226 * 1024
_FEW_ROWS_RING_BYTES = 150 * 1024
"""Shallower stages start sooner. With less than half of all, two blocks may land on one processor and finish late."""
_WIDE_WARPS = 16


class PackedTile(NamedTuple):
    """For the CUDA kernels in `ops/csrc/*packed_*.cu`."""

    rows: int
    warps: int
    """Its columns, in sixteens. A wide tile has 16 of those, and a kernel of its own."""
    depth: int
    stages: int


class Problem(NamedTuple):
    rows: int
    """A multiple of 8."""
    columns: int
    bits: int
    group: int
    is_residual: bool
    may_be_wide: bool


def is_worth_expanding(rows: torch.Tensor, tile: PackedTile | None) -> bool:
    is_slow = len(rows) >= _EXPANDED_FROM and not (tile and tile.warps == _WIDE_WARPS)
    return is_slow and rows.is_cuda and rows.element_size() == 2 and rows.shape[1] % 64 == 0


def choose_cuda_tile(rows: torch.Tensor, layer: Linear, is_residual: bool, may_be_wide: bool) -> PackedTile | None:
    """None where those kernels do not apply."""
    if not layer.packing or not (processors := _processors(rows, layer, layer.outputs)):
        return None
    problem = Problem(-(-len(rows) // 8) * 8, layer.outputs, layer.bits, layer.packing.group, is_residual, may_be_wide)
    return packed_tile(problem, processors)


def _processors(rows: torch.Tensor, layer: Linear, columns: int) -> int:
    if not layer.packing or columns % 16 or (layer.bits, layer.packing.group) == (8, 32):
        return 0
    return hopper_processors(columns, layer.packing.inputs, rows.dtype, rows.device)


@cache
def packed_tile(problem: Problem, processors: int) -> PackedTile:
    rows, columns, bits, group, is_residual, may_be_wide = problem
    shapes = [(size, warps) for size in (8, 16, 32, 64, 128) for warps in range(1, 9) if size < 2 * rows]
    shapes += [(size, _WIDE_WARPS) for size in (96, 112, 128, 144) if may_be_wide and group != 32]
    tile_rows, warps = min(shapes, key=lambda shape: _cycles(shape[0], shape[1], problem, processors))
    if warps == _WIDE_WARPS:
        return filled(tile_rows, warps, bits, _RING_BYTES, group)
    turns = math.ceil(_tiles(tile_rows, warps, rows, columns) / processors)
    spreads = turns > 1 or (is_residual and rows <= 16)  # Measured: for other single turns it gains nothing.
    while spreads and warps > 1 and _tiles(tile_rows, warps - 1, rows, columns) <= turns * processors:
        warps -= 1  # More processors take part, in as many turns.
    return filled(tile_rows, warps, bits, _FEW_ROWS_RING_BYTES if rows <= 16 else _RING_BYTES, group)


def filled(rows: int, warps: int, bits: int, ring_bytes: int, group: int) -> PackedTile:
    """In three stages or more, as deep as may be."""

    def stages(depth: int) -> int:
        scales = 16 * warps * (4 if bits == 4 else 2) * math.ceil(depth / group)
        return ring_bytes // (2 * depth * (warps * bits + rows) + math.ceil(scales / 1024) * 1024)

    depth = next((depth for depth in (1024, 512, 256) if stages(depth) >= 3), LINE_BITS // bits)
    return PackedTile(rows, warps, depth, max(stages(depth), 2))


def _tiles(tile_rows: int, warps: int, rows: int, columns: int) -> int:
    return math.ceil(rows / tile_rows) * math.ceil(columns / 16 / warps)


def _cycles(tile_rows: int, warps: int, problem: Problem, processors: int) -> float:
    """For 16 of the depth: a soft maximum of what a processor, L2 and memory allow. Fitted on Hopper."""
    rows, columns, bits = problem.rows, problem.columns, problem.bits
    tiles, per_scheduler = _tiles(tile_rows, warps, rows, columns), math.ceil(warps / 4)
    if warps == _WIDE_WARPS:
        each = 85 + 1.35 * tile_rows
    elif problem.is_residual and warps <= 2 and tile_rows <= 32:
        each = 26 + tile_rows / 8
    elif tile_rows <= 16:
        each = (27 if warps <= 2 else 18 + 13 * per_scheduler) + tile_rows / 2 * per_scheduler
    else:
        each = max(20 + 22 * per_scheduler, 18 + tile_rows / 2 * per_scheduler)
    from_cache = tiles * 32 * (warps * bits + min(rows, tile_rows)) / processors / 45
    limits = math.ceil(tiles / processors) * each, from_cache, 2 * columns * bits / processors / 13
    return sum(limit**4 for limit in limits) ** 0.25


def choose_triton_tile(rows: float, columns: int, layer: Linear) -> Tile:
    """For a stack, `rows` are those of the mean matrix, and `columns` those of all that have any."""
    assert layer.packing
    if layer.packing.scales.dtype == torch.float32 or layer.weight.is_cpu:
        return Tile(16, 32, 32, 4, 2)
    if rows <= 12:
        tile = Tile(16, 64 if columns >= 2**14 else 32, 128, 4, 4)
    else:
        tile = (
            Tile(32, 64, 128, 4, 3)
            if rows <= 32
            else Tile(64, 128, 64, 4, 3)
            if rows <= 64
            else Tile(128, 128, 64, 8, 3)
        )
    return tile.within(layer.packing.inputs, least=32)
